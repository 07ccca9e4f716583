//! The commands that show and set how long things are kept, and that purge events.

use std::collections::BTreeMap;

use clap::Args;
use serde::Serialize;

use super::exit::WorkLeft;
#[cfg(feature = "mail")]
use super::mail::retention as mail;
use super::summary::Summary;
use super::tables::layout::{counted, retention_line};
use super::terminal::{Consent, ProgressLine, Terminal, tell};
use crate::common::retention::Period;
use crate::operations::duration::HumanDuration;
use crate::operations::{Admin, Answer};
use crate::store::EventPeriods;
use crate::{Error, Purged, Retention, StoredRetention};

const AWAITS_OWNER: &str = "the store has no retention yet, so nothing is purged; give a worker \
                            one, or run `relaybus retention --finished 7days`";

#[derive(Args)]
pub(super) struct PurgeArgs {
    /// Keep completed and cancelled deliveries this long, unless the stored retention is longer
    #[arg(long, value_name = "DURATION")]
    finished: Option<Period>,
    /// Keep dead letters this long, unless the stored retention is longer
    #[arg(long, value_name = "DURATION")]
    dead: Option<Period>,
    /// Also delete the counters of keys with no retained event, and none published for this long
    #[arg(long, value_name = "DURATION")]
    idle_keys: Option<HumanDuration>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
pub(super) struct RetentionArgs {
    /// Keep completed and cancelled deliveries, and their events, this long or `forever`
    #[arg(long, value_name = "DURATION")]
    finished: Option<Period>,
    /// Give an event type or a pattern a period of its own, or `default` to take that away
    #[arg(long = "type", value_name = "NAME=DURATION", value_parser = type_period)]
    types: Vec<(String, Option<Period>)>,
    /// Purge dead letters too, after this long
    #[arg(long, value_name = "DURATION")]
    dead: Option<Period>,
    /// Keep dead letters until somebody decides them
    #[arg(long, conflicts_with = "dead")]
    keep_dead: bool,
    /// Purge the counter of a key with no retained event, and none published for this long
    #[arg(long, value_name = "DURATION")]
    idle_keys: Option<Period>,
    /// Keep the counters of all keys for good
    #[arg(long, conflicts_with = "idle_keys")]
    keep_keys: bool,
    #[cfg(feature = "mail")]
    #[command(flatten)]
    mail: mail::MailRetentionArgs,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Default, Serialize)]
struct RetentionView {
    events: Option<EventRetentionView>,
    #[cfg(feature = "mail")]
    mail: Option<mail::MailRetentionView>,
    #[cfg(not(feature = "mail"))]
    mail: (),
}

/// A period is null if the data is kept for ever.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EventRetentionView {
    finished_seconds: Option<f64>,
    type_seconds: BTreeMap<String, Option<f64>>,
    dead_seconds: Option<f64>,
    idle_keys_seconds: Option<f64>,
    set_by: Vec<String>,
}

fn type_period(text: &str) -> Result<(String, Option<Period>), &'static str> {
    let (name, period) =
        text.split_once('=').ok_or("write a type and its period, as in order.*=forever")?;
    let is_default = period.trim().eq_ignore_ascii_case("default");
    Ok((name.trim().into(), if is_default { None } else { Some(period.parse()?) }))
}

fn periods_of(stored: &StoredRetention) -> Option<EventPeriods> {
    let or_forever = |length: Option<_>| length.map_or(Period::FOREVER, Period::new);
    Some(EventPeriods {
        finished: Period::new(stored.finished?),
        by_type: stored.by_type.iter().map(|(name, it)| (name.clone(), Period::new(*it))).collect(),
        dead: or_forever(stored.dead),
        idle_keys: or_forever(stored.idle_keys),
    })
}

/// The `stored` periods with those that flags give. Dead letters stay at least as long as the rest.
fn with_flags(
    stored: EventPeriods,
    finished: Option<Period>,
    dead: Option<Period>,
) -> EventPeriods {
    let finished = finished.unwrap_or(stored.finished);
    EventPeriods { finished, dead: dead.unwrap_or(stored.dead.max(finished)), ..stored }
}

fn retention(periods: EventPeriods) -> crate::Result<Retention> {
    let mut retention = Retention::default();
    retention.periods = Some(periods);
    retention.check().map(|()| retention)
}

fn describe_events(EventPeriods { finished, by_type, dead, idle_keys }: EventPeriods) -> String {
    let types = String::from_iter(by_type.iter().map(|(name, it)| format!(", `{name}` {it}")));
    let keys = idle_keys.finite().map(|_| format!(", idle keys {idle_keys}")).unwrap_or_default();
    let dead = dead.finite().map_or("until they are decided".into(), |_| dead.to_string());
    format!("finished events {finished}{types}{keys}, and dead letters {dead}")
}

impl PurgeArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let Some(stored) = periods_of(&operator.retention().await?) else {
            return Err(WorkLeft(AWAITS_OWNER.into()).into());
        };
        let mut asked = with_flags(stored, self.finished, self.dead);
        for period in asked.by_type.values_mut() {
            *period = self.finished.map_or(*period, |finished| finished.max(*period));
        }
        let asked = retention(asked)?;
        let obeyed = periods_of(&operator.retention_with(&asked).await?);
        if obeyed != asked.periods {
            tell("The stored retention is longer, and counts. `relaybus retention` changes it.");
        }
        let keys =
            self.idle_keys.map(|idle| format!(" Keys idle for {idle} would begin at 1 again."));
        self.consent.ask(format!(
            "This would keep {}, and delete the rest.{}",
            obeyed.map_or("every event".into(), describe_events),
            keys.unwrap_or_default()
        ))?;

        let mut progress = ProgressLine::new();
        let mut purge = operator.purge(asked).on_progress(move |it| {
            progress.update(format_args!("Deleted {} events and {} keys", it.events, it.keys))
        });
        if let Some(HumanDuration(idle)) = self.idle_keys {
            purge = purge.idle_keys(idle);
        }
        let it = purge.await?;
        let Purged { events, deliveries, keys, .. } = it;
        let text = format!(
            "Deleted {events} events, {} and {keys} keys.",
            counted(deliveries, "delivery")
        );
        terminal.say(&Summary::Purge { events, deliveries, keys }, text)?;
        let left =
            "a subscriber awaits a replay, which stops every purge; `relaybus stats` names it";
        if it.stopped_by_replay { Err(WorkLeft(left.into()).into()) } else { Ok(()) }
    }
}

impl RetentionArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        #[cfg(feature = "mail")]
        super::mail::stores::tell_of_other_queues(&admin).await?;
        let events = self.for_events(&admin).await?;
        #[cfg(feature = "mail")]
        let mail = self.mail.changed(&admin).await?;
        let changes = [
            events.clone().and_then(|it| it.periods).map(describe_events),
            #[cfg(feature = "mail")]
            mail.as_ref().map(mail::describe),
        ];
        let kept = Vec::from_iter(changes.into_iter().flatten()).join("; and ");
        if !kept.is_empty() {
            self.consent.ask(format!("Every process would keep {kept}, and purge the rest."))?;
            tell("A program that sets a longer retention stores it again when it next starts.");
        }
        if let Some(events) = events {
            admin.operator()?.set_retention(events).await?;
        }
        #[cfg(feature = "mail")]
        if let Some(mail) = mail {
            admin.outbox()?.set_retention(mail).await?;
        }
        show(&admin, terminal).await
    }

    /// The bus's retention, if a flag changes it.
    async fn for_events(&self, admin: &Admin) -> Answer<Option<Retention>> {
        let dead = self.dead.or(self.keep_dead.then_some(Period::FOREVER));
        let idle_keys = self.idle_keys.or(self.keep_keys.then_some(Period::FOREVER));
        if self.finished.or(dead).or(idle_keys).is_none() && self.types.is_empty() {
            return Ok(None);
        }
        let stored = periods_of(&admin.operator()?.retention().await?);
        let unset = || Error::invalid("retention", "none is stored yet; give --finished too");
        let stored = stored.or(self.finished.map(|_| EventPeriods::default())).ok_or_else(unset)?;
        let mut periods = with_flags(stored, self.finished, dead);
        periods.idle_keys = idle_keys.unwrap_or(periods.idle_keys);
        for (name, period) in &self.types {
            periods.by_type.remove(name);
            periods.by_type.extend(period.map(|period| (name.clone(), period)));
        }
        Ok(Some(retention(periods)?))
    }
}

async fn show(admin: &Admin, terminal: Terminal) -> anyhow::Result<()> {
    let seconds = |length: Option<_>| Period::new(length?).seconds();
    let mut result = RetentionView::default();
    let mut lines = Vec::new();
    if let Some(operator) = &admin.operator {
        let stored = operator.retention().await?;
        lines.push(retention_line(
            "The bus",
            periods_of(&stored).map(describe_events),
            &stored.set_by,
        ));
        let StoredRetention { finished, by_type, dead, idle_keys, set_by } = stored;
        result.events = Some(EventRetentionView {
            finished_seconds: seconds(finished),
            type_seconds: by_type.into_iter().map(|(name, it)| (name, seconds(Some(it)))).collect(),
            dead_seconds: seconds(dead),
            idle_keys_seconds: seconds(idle_keys),
            set_by,
        });
    }
    #[cfg(feature = "mail")]
    if let Some(outbox) = &admin.outbox {
        let (line, view) = mail::stored(outbox).await?;
        lines.push(line);
        result.mail = Some(view);
    }
    terminal.say(&result, lines.join("\n"))
}
