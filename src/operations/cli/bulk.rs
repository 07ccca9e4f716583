//! `relaybus remove`, `replay` and `rebuild`. Each says what it will do, and asks.

use clap::Args;
use serde::Serialize;

use super::exit::WorkLeft;
use super::summary::Summary;
use super::tables::layout::counted;
use super::terminal::{Consent, ProgressLine, Terminal, tell};
use crate::operations::Admin;
use crate::operations::time::in_filter;
use crate::operations::views::UtcTime;
use crate::{Changed, Damage, Deliveries};

#[derive(Args)]
pub(super) struct RemoveArgs {
    /// The subscriber
    #[arg(value_name = "ID")]
    subscriber: String,
    /// Only this event type of it
    #[arg(long = "type", value_name = "NAME")]
    event_type: Option<String>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
pub(super) struct ReplayArgs {
    /// The subscriber
    #[arg(value_name = "ID")]
    subscriber: String,
    /// Leave out the events before this time: 2030-01-31T09:00:00Z, or 2h for two hours ago
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Also run completed deliveries again, in a new generation
    #[arg(long)]
    rerun: bool,
    /// Let the replayed handlers publish and enqueue mail
    #[arg(long)]
    with_effects: bool,
    /// Finish a replay that was cut off, with the options that it began with
    #[arg(long, conflicts_with_all = ["since", "rerun", "with_effects"])]
    resume: bool,
    /// Only tell how far back events are retained, and whether the replay would be refused
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Args)]
pub(super) struct RebuildArgs {
    /// Count what is missing, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
struct RetainedView {
    oldest: Option<UtcTime>,
    purged_through: Option<UtcTime>,
}

#[derive(Serialize)]
struct ReplayView {
    #[serde(flatten)]
    retained: RetainedView,
    added: u64,
    reset: u64,
    erased: u64,
    generation: u32,
}

impl RemoveArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let (id, event_type) = (self.subscriber, self.event_type);
        let (what, filter) = match &event_type {
            None => (format!("`{id}`"), Deliveries::of(&id)),
            Some(name) => (format!("`{name}` from `{id}`"), Deliveries::of(&id).event_type(name)),
        };
        if !self.consent.yes {
            let Changed { changed, busy, .. } = operator.cancel(&filter).dry_run().await?;
            self.consent.ask(format!(
                "This would remove {what}, and cancel {}{}.",
                // Another of the subscriber's event types or patterns may still cover some of the
                // deliveries, and those are kept.
                if event_type.is_some() { "up to " } else { "" },
                counted(changed + busy, "delivery")
            ))?;
        }
        let it = match &event_type {
            None => operator.remove(&id).await?,
            Some(name) => operator.remove_event_type(&id, name).await?,
        };
        tell(format_args!(
            "A process that still subscribes will bring it back when it next starts. Until they are \
             purged, `relaybus requeue {id} --state cancelled` then brings its deliveries back."
        ));
        let cancelled = counted(it.changed, "delivery");
        let text = format!("Removed {what}. Cancelled {cancelled}, and {} more will be.", it.busy);
        terminal.say(&it, text)
    }
}

impl ReplayArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let id = self.subscriber;
        let since = in_filter("since", self.since)?;
        let mut replay =
            if self.resume { operator.resume_replay(&id) } else { operator.replay(&id) };
        if let Some(since) = since {
            replay = replay.since(since);
        }
        if self.rerun {
            replay = replay.rerun();
        }
        if self.with_effects {
            replay = replay.with_effects();
        }
        // Refuses before anything is asked, and in a dry run too.
        replay.check_history().await?;
        let stored = operator.retained().await?;
        let retained = RetainedView {
            oldest: stored.oldest.map(UtcTime),
            purged_through: stored.purged_through.map(UtcTime),
        };
        if self.dry_run {
            return terminal.say(&retained, describe(retained));
        }
        tell(describe(retained));
        let plan = format!(
            "This would stop `{id}`, and give it {} since {}. Its handlers would {}.",
            if self.rerun { "every event again" } else { "the events that it never got" },
            since.map_or("the beginning".into(), |since| UtcTime(since).to_string()),
            if self.with_effects {
                "publish and send mail, and a relay would post"
            } else {
                "publish nothing and send no mail, but a relay would post"
            }
        );
        if !self.resume {
            self.consent.ask(plan)?;
        }
        tell(
            "Waiting for running handlers and open transactions. If this is cut off, use --resume.",
        );

        let mut progress = ProgressLine::new();
        let replay = replay.on_progress(move |it| {
            let reached = it.reached.map(|at| UtcTime(at).to_string()).unwrap_or_default();
            progress
                .update(format_args!("Added {} and reset {}, up to {reached}", it.added, it.reset));
        });
        let it = replay.await?;
        let (added, reset, erased, generation) = (it.added, it.reset, it.erased, it.generation);
        let text = format!(
            "Added {} and reset {reset}. Erased events passed over: {erased}. `{id}` goes on in generation {generation}.",
            counted(added, "delivery")
        );
        terminal.say(&ReplayView { retained, added, reset, erased, generation }, text)
    }
}

fn describe(RetainedView { oldest, purged_through }: RetainedView) -> String {
    let oldest = oldest.map_or("No event is retained.".into(), |at| {
        format!("The oldest retained event is of {at}.")
    });
    match purged_through {
        None => format!("{oldest} None has been purged."),
        Some(at) => format!("{oldest} Purging has left gaps up to {at}."),
    }
}

impl RebuildArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let show = |it: &Damage, verb: &str| {
            let text =
                format!("{verb} {} and {} keys.", counted(it.deliveries, "delivery"), it.keys);
            terminal.say(&Summary::Rebuild { deliveries: it.deliveries, keys: it.keys }, text)?;
            let left = format!(
                "no rebuild brings back the subscriptions of {:?}; start their workers, which \
                 register again and catch up",
                it.unregistered
            );
            if it.unregistered.is_empty() { Ok(()) } else { Err(WorkLeft(left).into()) }
        };
        if self.dry_run || !self.consent.yes {
            let found = operator.find_damage().await?;
            if self.dry_run || found.deliveries + found.keys == 0 {
                return show(&found, "This would rebuild");
            }
            let missing = counted(found.deliveries, "delivery");
            self.consent.ask(format!("This would rebuild {missing} and {} keys.", found.keys))?;
        }
        let rebuilt = operator.rebuild().await?;
        if rebuilt.deliveries > 0 {
            tell(
                "Nothing shows which deliveries had been handled, so those that were due are dead \
                 letters now. Run them with `relaybus requeue ID --code lost`, perhaps only --since \
                 a time, and end the rest with `relaybus cancel ID --state dead,held --code lost`.",
            );
        }
        show(&rebuilt, "Rebuilt")
    }
}
