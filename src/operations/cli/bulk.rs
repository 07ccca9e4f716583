//! The commands that change many things: each says what it will do, asks, and shows its progress.

use clap::Args;
use serde_json::json;

use super::Unfinished;
use super::terminal::{Consent, ProgressLine, Terminal, tell};
use crate::operations::input::{self, RepairKind, Selection};
use crate::operations::{Admin, Refusal, views};
use crate::{Changed, Damage, Deliveries, Delivery, Error, Retained};

#[derive(Args)]
pub(super) struct RepairArgs {
    #[command(flatten)]
    selection: Selection,
    /// Go on without a subscriber or a filter, and select every delivery
    #[arg(long)]
    all: bool,
    /// Count what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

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

pub(super) fn deliveries(count: u64) -> String {
    format!("{count} deliver{}", if count == 1 { "y" } else { "ies" })
}

impl RepairArgs {
    pub async fn run(
        self,
        kind: RepairKind,
        admin: Admin,
        terminal: Terminal,
    ) -> anyhow::Result<()> {
        let (verb, done) = match kind {
            RepairKind::Requeue => ("requeue", "Requeued"),
            RepairKind::Bury => ("bury", "Buried"),
            RepairKind::RunNow => ("make due", "Made due"),
            RepairKind::Cancel => ("cancel", "Cancelled"),
        };
        let is_single = self.selection.subscriber.is_some() && self.selection.event.is_some();
        let operator = admin.operator()?;
        let in_any_state = Selection { state: None, ..self.selection.clone() }.filter()?;
        let filter = self.selection.filter_to_change(kind, self.all)?;
        let run = async |is_dry: bool, confirmed: Option<u64>| {
            let mut progress = ProgressLine::new();
            let mut repair = kind.of(&operator, &filter);
            if let Some(confirmed) = confirmed {
                repair = repair.at_most(confirmed);
            }
            let (repair, doing) =
                if is_dry { (repair.dry_run(), "Counted") } else { (repair, done) };
            repair
                .on_progress(move |it| progress.update(format_args!("{doing} {}", it.changed)))
                .await
        };
        let mut confirmed = None;
        if self.dry_run || !(is_single || self.consent.yes) {
            let found = run(true, None).await?;
            let plan = format!("This would {verb} {}.", deliveries(found.changed + found.busy));
            if self.dry_run {
                return terminal.show(&views::changed(&found), |_| {
                    format!("{plan} Busy: {}. Left out: {}.", found.busy, found.skipped)
                });
            }
            if found.changed + found.busy == 0 {
                return conclude(terminal, done, found);
            }
            self.consent.ask(plan)?;
            confirmed = Some(found.changed + found.busy);
        }
        let changed = run(false, confirmed).await?;
        if is_single && changed == Changed::default() {
            let found = operator.list(&in_any_state).await?.items.pop();
            return Err(unrepaired(kind, found).into());
        }
        conclude(terminal, done, changed)
    }
}

/// Why the one selected delivery has not changed.
fn unrepaired(kind: RepairKind, found: Option<Delivery>) -> Refusal {
    let Some(Delivery { state, .. }) = found else {
        return Refusal::NotFound(
            "there is no such delivery; `relaybus event` shows the event's".into(),
        );
    };
    let problem = match (kind.check_takes(state), kind) {
        (Err(error), _) => return error.into(),
        (Ok(()), RepairKind::RunNow) => {
            "it is due already; `relaybus why` tells what it waits for".into()
        }
        (Ok(()), _) => format!("it is {0}; if you mean that, add --state {0}", state.as_str()),
    };
    Error::invalid("delivery", problem).into()
}

fn conclude(terminal: Terminal, done: &str, it: Changed) -> anyhow::Result<()> {
    terminal.show(&views::changed(&it), |_| format!("{done} {}.", deliveries(it.changed)))?;
    let mut left = Vec::new();
    if it.busy > 0 {
        left.push(format!(
            "a worker is busy with the keys of {}; try again, or pause the subscriber first",
            deliveries(it.busy)
        ));
    }
    if it.skipped > 0 {
        left.push(format!(
            "left out {} of a removed subscriber, or of an event that was erased or that its \
             publisher cancelled; a subscriber comes back when its worker starts",
            deliveries(it.skipped)
        ));
    }
    if left.is_empty() { Ok(()) } else { Err(Unfinished(left.join("; and ")).into()) }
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
                deliveries(changed + busy)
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
        terminal.show(&views::changed(&it), |_| {
            format!(
                "Removed {what}. Cancelled {}, and {} more will be.",
                deliveries(it.changed),
                it.busy
            )
        })
    }
}

impl ReplayArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let id = self.subscriber;
        let since = input::time("since", self.since)?;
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
        let retained = operator.retained().await?;
        let Retained { oldest, purged_through } = retained;
        let mut result = json!({ "oldest": oldest.map(views::time), "purgedThrough": purged_through.map(views::time) });
        if self.dry_run {
            return terminal.show(&result, |_| describe(retained));
        }
        tell(describe(retained));
        let plan = format!(
            "This would stop `{id}`, and give it {} since {}. Its handlers would {}.",
            if self.rerun { "every event again" } else { "the events that it never got" },
            since.map_or("the beginning".into(), views::time),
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
            let reached = it.reached.map(views::time).unwrap_or_default();
            progress
                .update(format_args!("Added {} and reset {}, up to {reached}", it.added, it.reset));
        });
        let it = replay.await?;
        result["added"] = it.added.into();
        result["reset"] = it.reset.into();
        result["erased"] = it.erased.into();
        result["generation"] = it.generation.into();
        terminal.show(&result, |_| {
            format!(
                "Added {} and reset {}. Erased events passed over: {}. `{id}` goes on in generation {}.",
                deliveries(it.added),
                it.reset,
                it.erased,
                it.generation
            )
        })
    }
}

fn describe(Retained { oldest, purged_through }: Retained) -> String {
    let oldest = oldest.map_or("No event is retained.".into(), |at| {
        format!("The oldest retained event is of {}.", views::time(at))
    });
    match purged_through {
        None => format!("{oldest} None has been purged."),
        Some(at) => format!("{oldest} Purging has left gaps up to {}.", views::time(at)),
    }
}

impl RebuildArgs {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        let show = |it: &Damage, verb: &str| {
            terminal.show(&json!({ "deliveries": it.deliveries, "keys": it.keys }), |_| {
                format!("{verb} {} and {} keys.", deliveries(it.deliveries), it.keys)
            })?;
            let left = format!(
                "no rebuild brings back the subscriptions of {:?}; start their workers, which \
                 register again and catch up",
                it.unregistered
            );
            if it.unregistered.is_empty() { Ok(()) } else { Err(Unfinished(left).into()) }
        };
        if self.dry_run || !self.consent.yes {
            let found = operator.find_damage().await?;
            if self.dry_run || found.deliveries + found.keys == 0 {
                return show(&found, "This would rebuild");
            }
            let missing = deliveries(found.deliveries);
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
