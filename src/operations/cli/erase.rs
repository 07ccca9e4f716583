//! `relaybus erase` and `relaybus export`.

use clap::{ArgGroup, Args, ValueEnum};

use super::exit::WorkLeft;
#[cfg(feature = "mail")]
use super::mail::erase::{MailErasureArgs, Queues};
use super::stores::Stores;
use super::tables::layout::counted;
use super::terminal::{Consent, Terminal, print_json, tell};
use crate::common::lineage::Label;
use crate::erasure::ErasureTarget;
use crate::operations::{Admin, Answer};
use crate::{DataItem, Erased, Erasure, Error, Operator};

/// Whose data is meant.
#[derive(Args)]
#[command(group(ArgGroup::new("whose").required(true).multiple(true)))]
pub(super) struct PersonArgs {
    /// All that is about this person, and all that descends from that, in every mail queue too
    #[arg(long, value_name = "ID", group = "whose", conflicts_with_all = ["key", "tenant"])]
    subject: Option<String>,
    /// The same for all that has this key
    #[arg(long, group = "whose", conflicts_with = "tenant")]
    key: Option<String>,
    /// The same for this tenant
    #[arg(long, group = "whose")]
    tenant: Option<String>,
    #[cfg(feature = "mail")]
    #[command(flatten)]
    mail: MailErasureArgs,
    /// Take this mixed item as theirs. It can be repeated
    #[arg(long, value_name = "ID")]
    include: Vec<String>,
    /// Leave this mixed item alone. It can be repeated
    #[arg(long, value_name = "ID")]
    exempt: Vec<String>,
    /// What to do with every other mixed item
    #[arg(long, ignore_case = true)]
    mixed: Option<Mixed>,
    /// Go on, now and in future, although some documents from before the upgrade may be anybody's
    #[arg(long)]
    acknowledge_orphans: bool,
    /// Go on, now and in future, without this outbox, which is gone for good
    #[arg(long, value_name = "LOCATION")]
    forget_outbox: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Mixed {
    Include,
    Exempt,
}

#[derive(Args)]
pub(super) struct EraseArgs {
    #[command(flatten)]
    person: PersonArgs,
    /// Of payloads and headers, blank only this field, such as customer.email. Repeat it, or use commas
    #[arg(long = "field", value_name = "PATH", value_delimiter = ',')]
    fields: Vec<String>,
    /// Cancel what is unfinished or a dead letter, in place of refusing
    #[arg(long)]
    cancel: bool,
    /// Count what would be erased, list what stands in the way, and change nothing
    #[arg(long, conflicts_with_all = ["acknowledge_orphans", "forget_outbox"])]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

/// The person, and the stores that may have their data.
struct ErasureSelection {
    person: PersonArgs,
    admin: Admin,
    #[cfg(feature = "mail")]
    queues: Queues,
}

impl EraseArgs {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        if !self.person.is_named() && !self.fields.is_empty() {
            let problem =
                "it is for events, and mail is erased whole; add --subject, --key or --tenant";
            return Err(Error::invalid("--field", problem).into());
        }
        let selection = self.person.select(stores).await?;
        let erase = async |is_dry| -> Answer<Erased> {
            let mut total = Erased::default();
            for (position, mut erasure) in selection.erasures()?.into_iter().enumerate() {
                // Only the first erasure can cover events. Any others are for mail addresses.
                erasure =
                    self.fields.iter().filter(|_| position == 0).fold(erasure, Erasure::field);
                erasure = if self.cancel { erasure.cancel_unfinished() } else { erasure };
                total.add(if is_dry { erasure.dry_run() } else { erasure }.await?);
            }
            Ok(total)
        };
        let found = erase(true).await?;
        let plan = format!("This would erase {}, for good.", describe(&found));
        if self.dry_run {
            doubt(&found)
                .iter()
                .for_each(|problem| tell(format_args!("It would be refused, since {problem}.")));
            let lists = listed("Unfinished", &found.cancelled) + &listed("Mixed", &found.mixed);
            let text = format!("{plan} Unfinished: {}.{lists}", found.unfinished);
            return terminal.say(&found, text);
        }
        let unfinished = || {
            let problem = format!(
                "its work is unfinished ({} in all); --dry-run lists that, and --cancel ends it",
                found.unfinished
            );
            (found.unfinished > 0 && !self.cancel).then_some(problem)
        };
        if let Some(problem) = doubt(&found).or_else(unfinished) {
            return Err(Error::NotErased {
                problem: format!("nothing was changed, since {problem}"),
            }
            .into());
        }
        if found != Erased::default() {
            self.consent
                .ask(format_args!("{plan}{}", listed("It first cancels", &found.cancelled)))?;
        }
        let erased = erase(false).await?;
        let text = if erased == Erased::default() {
            "Nothing is left to erase. If you expected something, check its exact spelling.".into()
        } else {
            format!("Erased {}.{}", describe(&erased), listed("Cancelled", &erased.cancelled))
        };
        terminal.say(&erased, text)
    }
}

impl PersonArgs {
    pub async fn export(self, stores: &Stores) -> anyhow::Result<()> {
        let selection = self.select(stores).await?;
        for erasure in selection.erasures()? {
            if let Some(problem) = doubt(&erasure.dry_run().await?) {
                return Err(
                    WorkLeft(format!("the export may be incomplete, since {problem}")).into()
                );
            }
        }
        let mut items = Vec::<Box<serde_json::value::RawValue>>::new();
        for erasure in selection.erasures()? {
            items.append(&mut serde_json::from_str(&erasure.export().await?)?);
        }
        // The same mail can be found both by its lineage and by its address, so duplicates are
        // dropped.
        let mut seen = std::collections::HashSet::new();
        let items =
            Vec::from_iter(items.iter().map(|item| item.get()).filter(|item| seen.insert(*item)));
        print_json(&format!("[{}]", items.join(",\n")))
    }

    /// Whether a subject, a key or a tenant is given, and not only mail addresses.
    fn is_named(&self) -> bool {
        self.subject.is_some() || self.key.is_some() || self.tenant.is_some()
    }

    async fn select(self, stores: &Stores) -> Answer<ErasureSelection> {
        #[cfg(feature = "mail")]
        let (queues, stores) = &self.mail.queues(stores).await?;
        #[cfg(feature = "mail")]
        let needs_mongodb = queues.uses_mongodb;
        #[cfg(not(feature = "mail"))]
        let needs_mongodb = true;
        let admin =
            if self.is_named() && needs_mongodb { stores.admin().await? } else { Admin::new(None) };
        for location in &self.forget_outbox {
            admin.operator()?.forget_outbox(location).await?;
        }
        if self.acknowledge_orphans {
            admin.operator()?.acknowledge_orphans().await?;
        }
        let mut selection = ErasureSelection {
            person: self,
            admin,
            #[cfg(feature = "mail")]
            queues: queues.clone(),
        };
        selection.drop_stray_spaces().await.map(|()| selection)
    }
}

impl ErasureSelection {
    /// One erasure for the subject, the key or the tenant, and one for each address, which covers
    /// every queue.
    fn erasures(&self) -> Answer<Vec<Erasure<'_>>> {
        let PersonArgs { include, exempt, mixed, .. } = &self.person;
        #[cfg_attr(not(feature = "mail"), expect(unused_mut))]
        let mut erasures =
            Vec::from_iter(self.person.is_named().then(|| self.named()).transpose()?);
        #[cfg(feature = "mail")]
        erasures.extend(self.queues.of_addresses(&self.person.mail));
        let decide = |mut erasure| {
            erasure = include.iter().map(|id| id.trim()).fold(erasure, Erasure::include);
            erasure = exempt.iter().map(|id| id.trim()).fold(erasure, Erasure::exempt);
            match mixed {
                Some(Mixed::Include) => Erasure::include_mixed(erasure),
                Some(Mixed::Exempt) => Erasure::exempt_mixed(erasure),
                None => erasure,
            }
        };
        Ok(erasures.into_iter().map(decide).collect())
    }

    fn named(&self) -> Answer<Erasure<'_>> {
        let PersonArgs { subject, key, tenant, .. } = &self.person;
        let (kind, name) = match (subject, key) {
            (Some(subject), _) => (Label::Subject, subject),
            (_, Some(key)) => (Label::Key, key),
            _ => (Label::Tenant, tenant.as_ref().unwrap_or(const { &String::new() })),
        };
        let operator: Option<&Operator> = self.admin.operator.as_ref();
        let erasure = Erasure::new(ErasureTarget::Named(kind, name.clone()), operator);
        // Mail has no key of its own, so an erasure by key needs a bus.
        #[cfg(feature = "mail")]
        if operator.is_some() || kind != Label::Key && !self.queues.is_empty() {
            return Ok(self.queues.join(erasure));
        }
        self.admin.operator().map(|_| erasure)
    }

    /// Trims the spaces around the subject, key or tenant, unless something is stored under the
    /// name exactly as it was typed.
    async fn drop_stray_spaces(&mut self) -> Answer<()> {
        let PersonArgs { subject, key, tenant, .. } = &self.person;
        let has_spaces =
            [subject, key, tenant].into_iter().flatten().any(|name| name.trim() != name);
        if has_spaces && describe(&self.named()?.dry_run().await?) == describe(&Erased::default()) {
            let PersonArgs { subject, key, tenant, .. } = &mut self.person;
            [subject, key, tenant]
                .into_iter()
                .flatten()
                .for_each(|name| *name = name.trim().into());
        }
        Ok(())
    }
}

/// The reason, if any, why the erasure cannot be sure to cover all of the person's data and nobody
/// else's. Unlike the library's message, it names the command's flags.
fn doubt(found: &Erased) -> Option<String> {
    let Erased { missing_outboxes, orphans, declared_schedules, mixed, .. } = found;
    if !missing_outboxes.is_empty() {
        return Some(format!(
            "the bus's handlers have put mail into {missing_outboxes:?}; name a BullMQ queue with --bullmq and --queue, \
             erase any other from code, or give --forget-outbox for one that is gone"
        ));
    }
    if !declared_schedules.is_empty() {
        return Some(format!(
            "a worker's code declares the schedules {declared_schedules:?}, and would store them again; take them out of \
             the code, and run `relaybus schedule remove`"
        ));
    }
    if *orphans > 0 {
        return Some(format!(
            "{orphans} documents from before the upgrade have a cause that was purged, and may be anybody's; give \
             --acknowledge-orphans once"
        ));
    }
    (!mixed.is_empty()).then(|| {
        format!(
            "it cannot tell whether {} mixed items are theirs; `erase --dry-run` lists those, and --include, --exempt \
             and --mixed decide",
            mixed.len()
        )
    })
}

fn listed(title: &str, items: &[DataItem]) -> String {
    let lines = String::from_iter(items.iter().map(|item| format!("\n  {item}")));
    if items.is_empty() { lines } else { format!("\n{title}:{lines}") }
}

fn describe(it: &Erased) -> String {
    format!(
        "{}, {}, {}, {} and {}",
        counted(it.events, "event"),
        counted(it.timers, "timer"),
        counted(it.schedules, "schedule"),
        counted(it.intake, "intake document"),
        counted(it.mails, "mail")
    )
}
