//! Repairs of deliveries.

use serde::Deserialize;

use super::input::Selection;
use super::views::DeliveryView;
use super::{Admin, Answer, Refusal};
use crate::{Deliveries, DeliveryState, Error, Operator, Repair, Result};

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RepairKind {
    Requeue,
    Bury,
    RunNow,
    Cancel,
}

/// How a repair of many deliveries or mails runs.
#[derive(Clone, Copy)]
pub(crate) struct RepairOptions {
    pub dry_run: bool,
    /// How many the user has confirmed. The repair is refused if more match by now.
    pub at_most: Option<u64>,
}

impl RepairKind {
    /// The filter for this repair. An empty selection is refused unless `all` is set, since it is
    /// more often a mistake than a wish to change everything.
    pub fn filter(self, selection: Selection, all: bool) -> Result<Deliveries> {
        if selection == Selection::default() && !all {
            let problem = "it is empty; name a subscriber or a filter, or ask for `all`";
            return Err(Error::invalid("selection", problem));
        }
        self.check_takes_all(&selection.states()?)?;
        selection.filter()
    }

    /// Applies `check_takes` to each selected state. If the repair applies to at least one of the
    /// states, the selection may also name states that the repair leads to, which is harmless.
    fn check_takes_all(self, states: &[DeliveryState]) -> Result<()> {
        let is_reached = |state| match self {
            Self::Requeue => [DeliveryState::Pending, DeliveryState::Running].contains(&state),
            Self::RunNow => state == DeliveryState::Running,
            Self::Bury => state == DeliveryState::Dead,
            Self::Cancel => state == DeliveryState::Cancelled,
        };
        let takes_any = states.iter().any(|state| self.check_takes(*state).is_ok());
        let mut others = states.iter().filter(|state| !(takes_any && is_reached(**state)));
        others.try_for_each(|state| self.check_takes(*state))
    }

    /// Refuses a state that the repair does not apply to, with an error that says what to do
    /// instead.
    pub fn check_takes(self, state: DeliveryState) -> Result<()> {
        use DeliveryState::{Cancelled, Completed, Dead, Held, Pending, Running};
        let problem = match (self, state) {
            (Self::Requeue, Dead | Held | Cancelled)
            | (Self::Bury, Pending | Running | Held)
            | (Self::RunNow, Pending)
            | (Self::Cancel, Pending | Running | Held | Dead) => return Ok(()),
            (Self::Requeue | Self::RunNow, Completed) => {
                "has been handled; to run it again, use `relaybus replay ID --rerun --since TIME`"
            }
            (Self::Requeue, Pending) => "is queued already; to end its wait, run it now",
            (Self::Requeue | Self::RunNow, Running) => "has started already; wait for its outcome",
            (Self::RunNow, Dead | Held | Cancelled) => "has no wait to end; requeue it",
            (Self::Bury, Dead) => "is a dead letter already, and holds no key; select `held` ones",
            (Self::Bury | Self::Cancel, Completed | Cancelled) => {
                "has ended already; select unfinished ones"
            }
        };
        Err(Error::invalid("state", format!("a {} delivery {problem}", state.as_str())))
    }

    pub fn of<'o, S: Send + 'static>(
        self,
        operator: &'o Operator<S>,
        filter: &Deliveries,
        options: RepairOptions,
    ) -> Repair<'o> {
        let repair = match self {
            Self::Requeue => operator.requeue(filter),
            Self::Bury => operator.bury(filter),
            Self::RunNow => operator.run_now(filter),
            Self::Cancel => operator.cancel(filter),
        };
        let repair = options.at_most.into_iter().fold(repair, Repair::at_most);
        if options.dry_run { repair.dry_run() } else { repair }
    }
}

impl<S: Send + 'static> Admin<S> {
    /// A filter for the one selected delivery, if the delivery still has the revision that the user
    /// saw. The filter names the current state, so a repair skips the delivery if its state changes
    /// after this check.
    pub async fn delivery_as_seen(
        &self,
        selection: Selection,
        revision: &str,
    ) -> Answer<Deliveries> {
        if selection.subscriber.is_none() || selection.event.is_none() {
            let problem = "it belongs to one delivery; select that by `subscriber` and `event`";
            return Err(Error::invalid("revision", problem).into());
        }
        let filter = selection.filter()?;
        match self.operator()?.list(&filter).await?.items.pop().map(DeliveryView::from) {
            Some(found) if found.revision == revision => Ok(filter.state(found.state)),
            _ => Err(Refusal::Stale("delivery")),
        }
    }
}
