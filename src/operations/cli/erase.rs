//! `relaybus erase`.

use clap::{ArgGroup, Args};
use serde_json::{Value, json};

#[cfg(feature = "mail")]
use super::mail::erase::MailErasureArgs;
use super::stores::Stores;
use super::terminal::{Consent, Terminal};
use crate::operations::{Admin, Answer};
use crate::{Erased, Erasure, Events, Operator};

#[derive(Args)]
#[command(group(ArgGroup::new("whose").required(true).multiple(true)))]
pub(super) struct EraseArgs {
    /// The events and timers of this key, all that they caused, and their mail in every queue
    #[arg(long, group = "whose", conflicts_with = "tenant")]
    key: Option<String>,
    /// The same for this tenant, with all of its mail
    #[arg(long, group = "whose")]
    tenant: Option<String>,
    #[cfg(feature = "mail")]
    #[command(flatten)]
    mail: MailErasureArgs,
    /// Of payloads and headers, blank only this field, such as customer.email. Repeat it, or use commas
    #[arg(long = "field", value_name = "PATH", value_delimiter = ',')]
    fields: Vec<String>,
    /// Cancel what is unfinished or a dead letter, in place of refusing
    #[arg(long)]
    cancel: bool,
    /// Count what would be erased, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

impl EraseArgs {
    pub async fn run(mut self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        let has_events = self.key.is_some() || self.tenant.is_some();
        if !has_events && !self.fields.is_empty() {
            let problem = "it is for events, and mail is erased whole; add --key or --tenant";
            return Err(crate::Error::invalid("--field", problem).into());
        }
        #[cfg(feature = "mail")]
        let (queues, stores) = self.mail.queues(stores, has_events).await?;
        let admin = if has_events { stores.admin().await? } else { Admin::new(None) };
        if let Some(operator) = &admin.operator {
            self.drop_stray_spaces(operator).await?;
        }
        let erase = async |is_dry| -> Answer<Erased> {
            let mut total = Erased::default();
            if has_events {
                let operator = admin.operator()?;
                let erasure = self.of_events(&operator, is_dry);
                #[cfg(feature = "mail")]
                let erasure = queues.join(erasure);
                total = erasure.await?;
            }
            #[cfg(feature = "mail")]
            queues.erase_addresses(&self.mail, self.cancel, is_dry, &mut total).await?;
            Ok(total)
        };
        let found = erase(true).await?;
        let plan = format!("This would erase {}, for good.", describe(&found));
        if self.dry_run {
            return terminal
                .show(&view(&found), |_| format!("{plan} Unfinished: {}.", found.unfinished));
        }
        if found.unfinished > 0 && !self.cancel {
            let problem = format!(
                "its work is unfinished ({} in all), so nothing was changed; `relaybus why` shows that, \
                 and --cancel ends it",
                found.unfinished
            );
            return Err(crate::Error::NotErased { problem }.into());
        }
        if found != Erased::default() {
            self.consent.ask(format_args!(
                "{plan} Unfinished, and cancelled first: {}.",
                found.unfinished
            ))?;
        }
        let erased = erase(false).await?;
        terminal.show(&view(&erased), |_| match erased == Erased::default() {
            true => {
                "Nothing is left to erase. If you expected something, check its exact spelling."
                    .into()
            }
            false => format!("Erased {}.", describe(&erased)),
        })
    }

    /// Spaces around a name count only if some event has them too.
    async fn drop_stray_spaces(&mut self, operator: &Operator) -> crate::Result<()> {
        let filters: [fn(Events, String) -> Events; 2] = [Events::key, Events::tenant];
        for (name, filter) in [&mut self.key, &mut self.tenant].into_iter().zip(filters) {
            if let Some(name) = name.as_mut().filter(|name| name.trim() != *name)
                && operator
                    .events(&filter(Events::all(), name.clone()))
                    .limit(1)
                    .await?
                    .items
                    .is_empty()
            {
                *name = name.trim().into();
            }
        }
        Ok(())
    }

    fn of_events<'o>(&self, operator: &'o Operator, is_dry: bool) -> Erasure<'o> {
        let mut erasure = match &self.key {
            Some(key) => operator.erase_key(key),
            None => operator.erase_tenant(self.tenant.clone().unwrap_or_default()),
        };
        erasure = self.fields.iter().fold(erasure, Erasure::field);
        if self.cancel {
            erasure = erasure.cancel_unfinished();
        }
        if is_dry { erasure.dry_run() } else { erasure }
    }
}

fn describe(it: &Erased) -> String {
    let counts = [
        (it.events, "event"),
        (it.timers, "timer"),
        (it.intake, "intake document"),
        (it.mails, "mail"),
    ];
    let [a, b, c, d] =
        counts.map(|(count, name)| format!("{count} {name}{}", if count == 1 { "" } else { "s" }));
    format!("{a}, {b}, {c} and {d}")
}

fn view(&Erased { events, timers, intake, mails, unfinished }: &Erased) -> Value {
    json!({ "events": events, "timers": timers, "intake": intake, "mails": mails, "unfinished": unfinished })
}
