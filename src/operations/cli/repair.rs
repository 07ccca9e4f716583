//! The repair of many deliveries, and the steps that it shares with the repair of many mails.

use clap::Args;

use super::exit::WorkLeft;
use super::tables::layout::counted;
use super::terminal::{Consent, ProgressLine, Terminal};
use crate::operations::input::Selection;
use crate::operations::repair::{RepairKind, RepairOptions};
use crate::operations::{Admin, Refusal};
use crate::{Changed, Delivery, Error, Result};

#[derive(Args)]
pub(super) struct RepairArgs {
    #[command(flatten)]
    selection: Selection,
    /// Go on without a subscriber or a filter, and select every delivery
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    confirmation: Confirmation,
}

#[derive(Args)]
pub(super) struct Confirmation {
    /// Count what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

impl Confirmation {
    /// Has `repair` count, asks the operator about the `plan` for that count, and then has `repair`
    /// change no more than was counted. With `--dry-run` it only counts, and with `--yes` it only
    /// changes.
    pub async fn run(
        &self,
        mut repair: impl AsyncFnMut(RepairOptions) -> Result<Changed>,
        plan: impl FnOnce(&Changed) -> String,
    ) -> anyhow::Result<Changed> {
        if self.consent.yes && !self.dry_run {
            return Ok(repair(RepairOptions { dry_run: false, at_most: None }).await?);
        }
        let found = repair(RepairOptions { dry_run: true, at_most: None }).await?;
        let count = found.changed + found.busy;
        if self.dry_run || count == 0 {
            return Ok(found);
        }
        self.consent.ask(plan(&found))?;
        let done = repair(RepairOptions { dry_run: false, at_most: Some(count) }).await?;
        // A repair may stop at the last item that it changes, and so not count later items that it
        // would skip. The dry run has counted them.
        Ok(Changed { skipped: done.skipped.max(found.skipped), ..done })
    }
}

impl RepairArgs {
    pub async fn run(
        self,
        kind: RepairKind,
        admin: Admin,
        terminal: Terminal,
    ) -> anyhow::Result<()> {
        let Self { selection, all, mut confirmation } = self;
        let (verb, done) = match kind {
            RepairKind::Requeue => ("requeue", "Requeued"),
            RepairKind::Bury => ("bury", "Buried"),
            RepairKind::RunNow => ("make due", "Made due"),
            RepairKind::Cancel => ("cancel", "Cancelled"),
        };
        // Naming one delivery is consent enough.
        let is_single = selection.subscriber.is_some() && selection.event.is_some();
        confirmation.consent.yes |= is_single;
        let operator = admin.operator()?;
        let in_any_state = Selection { state: None, ..selection.clone() }.filter()?;
        let filter = kind.filter(selection, all)?;
        let repair = async |options: RepairOptions| {
            let mut progress = ProgressLine::new();
            let doing = if options.dry_run { "Counted" } else { done };
            let show = move |it: &Changed| progress.update(format_args!("{doing} {}", it.changed));
            kind.of(&operator, &filter, options).on_progress(show).await
        };
        let plan = |it: &Changed| {
            format!("This would {verb} {}.", counted(it.changed + it.busy, "delivery"))
        };
        let it = confirmation.run(repair, plan).await?;
        if confirmation.dry_run {
            let text = format!("{} Busy: {}. Left out: {}.", plan(&it), it.busy, it.skipped);
            return terminal.say(&it, text);
        }
        if is_single && it == Changed::default() {
            let found = operator.list(&in_any_state).await?.items.pop();
            return Err(unrepaired(kind, found).into());
        }
        conclude(terminal, done, it)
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
    terminal.say(&it, format!("{done} {}.", counted(it.changed, "delivery")))?;
    let mut left = Vec::new();
    if it.busy > 0 {
        left.push(format!(
            "a worker is busy with the keys of {}; try again, or pause the subscriber first",
            counted(it.busy, "delivery")
        ));
    }
    if it.skipped > 0 {
        left.push(format!(
            "left out {} of a removed subscriber, or of an event that was erased or that its \
             publisher cancelled; a subscriber comes back when its worker starts",
            counted(it.skipped, "delivery")
        ));
    }
    if left.is_empty() { Ok(()) } else { Err(WorkLeft(left.join("; and ")).into()) }
}
