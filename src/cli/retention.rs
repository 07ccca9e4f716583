//! The commands that show and set how long things are kept, and that purge events.

use std::time::Duration;

use clap::Args;
use mongodb::ClientSession;
use serde_json::json;

use super::Unfinished;
use super::bulk::deliveries;
use super::terminal::{Consent, Progress, Terminal, tell};
use crate::admin::span::Span;
use crate::{Retention, StoredRetention};

type Admin = crate::admin::Admin<ClientSession>;

const AWAITS_OWNER: &str = "the store has no retention yet, so nothing is purged; give a worker \
                            one, or run `relaybus retention --finished 7days`";

#[derive(Args)]
pub(super) struct Purge {
    /// Keep completed and cancelled deliveries this long, unless the stored retention is longer
    #[arg(long, value_name = "SPAN")]
    finished: Option<Span>,
    /// Keep dead letters this long, unless the stored retention is longer
    #[arg(long, value_name = "SPAN")]
    dead: Option<Span>,
    /// Also delete the counters of keys with no retained event, and none published for this long
    #[arg(long, value_name = "SPAN")]
    idle_keys: Option<Span>,
    #[command(flatten)]
    consent: Consent,
}

fn retention(finished: Duration, dead: Option<Duration>) -> Retention {
    dead.map_or(Retention::of(finished), |dead| Retention::new(finished, dead))
}

fn describe(it: &StoredRetention) -> String {
    let Some(finished) = it.finished.map(Span) else { return "every event".into() };
    match it.dead.map(Span) {
        Some(dead) => format!("finished events for {finished}, and dead letters for {dead}"),
        None => format!("finished events for {finished}, and dead letters until they are decided"),
    }
}

impl Purge {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let stored = operator.retention().await?;
        let Some(stored_finished) = stored.finished else {
            return Err(Unfinished(AWAITS_OWNER.into()).into());
        };
        let finished = self.finished.map_or(stored_finished, |it| it.0);
        let dead = self.dead.map(|it| it.0).or(stored.dead.map(|dead| dead.max(finished)));
        let asked = retention(finished, dead);
        asked.check()?;
        let obeyed = operator.retention_with(&asked).await?;
        if (obeyed.finished, obeyed.dead) != (Some(finished), dead) {
            tell("The stored retention is longer, and counts. `relaybus retention` changes it.");
        }
        let keys =
            self.idle_keys.map(|idle| format!(" Keys idle for {idle} would begin at 1 again."));
        self.consent.ask(format!(
            "This would keep {}, and delete the rest.{}",
            describe(&obeyed),
            keys.unwrap_or_default()
        ))?;

        let mut progress = Progress::new();
        let mut purge = operator.purge(asked).on_progress(move |it| {
            progress.update(format_args!("Deleted {} events and {} keys", it.events, it.keys))
        });
        if let Some(Span(idle)) = self.idle_keys {
            purge = purge.idle_keys(idle);
        }
        let it = purge.await?;
        let result = json!({ "events": it.events, "deliveries": it.deliveries, "keys": it.keys });
        terminal.show(&result, |_| {
            format!(
                "Deleted {} events, {} and {} keys.",
                it.events,
                deliveries(it.deliveries),
                it.keys
            )
        })?;
        let left =
            "a subscriber awaits a replay, which stops every purge; `relaybus stats` names it";
        if it.stopped_by_replay { Err(Unfinished(left.into()).into()) } else { Ok(()) }
    }
}
