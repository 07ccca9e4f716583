//! The commands that show and set how long things are kept, and that purge events.

use std::time::Duration;

use clap::Args;
use serde::Serialize;

use super::exit::WorkLeft;
#[cfg(feature = "mail")]
use super::mail::retention as mail;
use super::summary::Summary;
use super::tables::layout::{counted, retention_line};
use super::terminal::{Consent, ProgressLine, Terminal, tell};
use crate::operations::duration::HumanDuration;
use crate::operations::{Admin, Answer};
use crate::store::Periods;
use crate::{Error, Purged, Retention, StoredRetention};

const AWAITS_OWNER: &str = "the store has no retention yet, so nothing is purged; give a worker \
                            one, or run `relaybus retention --finished 7days`";

#[derive(Args)]
pub(super) struct PurgeArgs {
    /// Keep completed and cancelled deliveries this long, unless the stored retention is longer
    #[arg(long, value_name = "DURATION")]
    finished: Option<HumanDuration>,
    /// Keep dead letters this long, unless the stored retention is longer
    #[arg(long, value_name = "DURATION")]
    dead: Option<HumanDuration>,
    /// Also delete the counters of keys with no retained event, and none published for this long
    #[arg(long, value_name = "DURATION")]
    idle_keys: Option<HumanDuration>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
pub(super) struct RetentionArgs {
    /// Keep completed and cancelled deliveries, and their events, this long
    #[arg(long, value_name = "DURATION")]
    finished: Option<HumanDuration>,
    /// Purge dead letters too, after this long
    #[arg(long, value_name = "DURATION")]
    dead: Option<HumanDuration>,
    /// Keep dead letters until somebody decides them
    #[arg(long, conflicts_with = "dead")]
    keep_dead: bool,
    /// Purge the counter of a key with no retained event, and none published for this long
    #[arg(long, value_name = "DURATION")]
    idle_keys: Option<HumanDuration>,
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

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EventRetentionView {
    finished_seconds: Option<f64>,
    dead_seconds: Option<f64>,
    idle_keys_seconds: Option<f64>,
    set_by: Vec<String>,
}

fn retention(Periods { finished, dead, idle_keys }: Periods) -> Retention {
    let retention = dead.map_or(Retention::of(finished), |dead| Retention::new(finished, dead));
    idle_keys.into_iter().fold(retention, Retention::idle_keys)
}

fn periods_of(stored: &StoredRetention) -> Option<Periods> {
    Some(Periods { finished: stored.finished?, dead: stored.dead, idle_keys: stored.idle_keys })
}

fn describe_events(Periods { finished, dead, idle_keys }: Periods) -> String {
    let dead =
        dead.map_or("until they are decided".into(), |dead| format!("for {}", HumanDuration(dead)));
    let keys = idle_keys
        .map(|idle| format!(", idle keys for {}", HumanDuration(idle)))
        .unwrap_or_default();
    format!("finished events for {}{keys}, and dead letters {dead}", HumanDuration(finished))
}

impl PurgeArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let stored = operator.retention().await?;
        let Some(stored_finished) = stored.finished else {
            return Err(WorkLeft(AWAITS_OWNER.into()).into());
        };
        let finished = self.finished.map_or(stored_finished, |it| it.0);
        let dead = self.dead.map(|it| it.0).or(stored.dead.map(|dead| dead.max(finished)));
        let asked = retention(Periods { finished, dead, idle_keys: stored.idle_keys });
        asked.check()?;
        let obeyed = operator.retention_with(&asked).await?;
        if (obeyed.finished, obeyed.dead) != (Some(finished), dead) {
            tell("The stored retention is longer, and counts. `relaybus retention` changes it.");
        }
        let keys =
            self.idle_keys.map(|idle| format!(" Keys idle for {idle} would begin at 1 again."));
        self.consent.ask(format!(
            "This would keep {}, and delete the rest.{}",
            periods_of(&obeyed).map_or("every event".into(), describe_events),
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
            events.map(describe_events),
            #[cfg(feature = "mail")]
            mail.as_ref().map(mail::describe),
        ];
        let kept = Vec::from_iter(changes.into_iter().flatten()).join("; and ");
        if !kept.is_empty() {
            self.consent.ask(format!("Every process would keep {kept}, and purge the rest."))?;
            tell("A program that sets a longer retention stores it again when it next starts.");
        }
        if let Some(periods) = events {
            admin.operator()?.set_retention(retention(periods)).await?;
        }
        #[cfg(feature = "mail")]
        if let Some(mail) = mail {
            admin.outbox()?.set_retention(mail).await?;
        }
        show(&admin, terminal).await
    }

    /// The bus's periods, if a flag changes any.
    async fn for_events(&self, admin: &Admin) -> Answer<Option<Periods>> {
        if self.finished.or(self.dead).or(self.idle_keys).is_none()
            && !self.keep_dead
            && !self.keep_keys
        {
            return Ok(None);
        }
        let stored = admin.operator()?.retention().await?;
        let unset = || Error::invalid("retention", "none is stored yet; give --finished too");
        let finished = self.finished.map(|it| it.0).or(stored.finished).ok_or_else(unset)?;
        let dead = self.dead.map(|it| it.0).or(stored.dead.map(|dead| dead.max(finished)));
        let dead = dead.filter(|_| !self.keep_dead);
        let idle_keys =
            self.idle_keys.map(|it| it.0).or(stored.idle_keys).filter(|_| !self.keep_keys);
        let periods = Periods { finished, dead, idle_keys };
        retention(periods).check()?;
        Ok(Some(periods))
    }
}

async fn show(admin: &Admin, terminal: Terminal) -> anyhow::Result<()> {
    let seconds = |period: Option<Duration>| period.map(|it| it.as_secs_f64());
    let mut result = RetentionView::default();
    let mut lines = Vec::new();
    if let Some(operator) = &admin.operator {
        let stored = operator.retention().await?;
        lines.push(retention_line(
            "The bus",
            periods_of(&stored).map(describe_events),
            &stored.set_by,
        ));
        let StoredRetention { finished, dead, idle_keys, set_by } = stored;
        result.events = Some(EventRetentionView {
            finished_seconds: seconds(finished),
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
