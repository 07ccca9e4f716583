//! An operator's repairs of deliveries: requeueing, burying, running now and cancelling.
//!
//! Each page is one transaction, and pages go in key order, so a worker never sees a later dead
//! letter of a key requeued without the earlier ones.

mod pages;

use futures::future::BoxFuture;
use mongodb::ClientSession;

use self::pages::{RepairAction, RepairPage};
use super::{Deliveries, OnProgress, Operator};
use crate::store::DeliveryState;
use crate::{Error, Result};

const PAGE_ROWS: usize = 500;
const UNFINISHED: [DeliveryState; 3] =
    [DeliveryState::Pending, DeliveryState::Running, DeliveryState::Held];

/// What a repair did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changed {
    /// The deliveries that were changed.
    pub changed: u64,
    /// The deliveries that were left alone, because a worker is running them or their key. Try
    /// again, or pause the subscriber first.
    pub busy: u64,
    /// The selected deliveries that a requeue has left alone: their subscriber has been removed,
    /// their publisher has cancelled them, or their event has been erased.
    pub skipped: u64,
}

/// A repair that runs when it is awaited. One that is cut off keeps the pages that it has done, and
/// can be run again.
#[must_use = "a repair runs only when it is awaited"]
pub struct Repair<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    filter: Deliveries,
    action: RepairAction,
    is_dry: bool,
    confirmed: Option<u64>,
    on_progress: OnProgress<'o, Changed>,
}

impl<'o, S> Repair<'o, S> {
    /// Counts what would change, and changes nothing.
    pub fn dry_run(self) -> Self {
        Self { is_dry: true, ..self }
    }

    /// Changes no more deliveries than an operator has confirmed after a dry run. If more match by
    /// now, it changes none and fails with [`Error::Changed`].
    pub fn at_most(self, confirmed: u64) -> Self {
        Self { confirmed: Some(confirmed), ..self }
    }

    /// Calls `hook` with the totals so far, after each page.
    pub fn on_progress(self, hook: impl FnMut(&Changed) + Send + 'o) -> Self {
        Self { on_progress: Box::new(hook), ..self }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Makes the selected dead letters pending again, with fresh attempts.
    ///
    /// A requeued delivery runs before the later deliveries of its key that are not yet claimed,
    /// and waits for any that are already claimed. If the filter names the cancelled state,
    /// deliveries that an operator has cancelled are requeued too, and keep their delay.
    pub fn requeue(&self, filter: &Deliveries) -> Repair<'_, S> {
        let mut states = vec![DeliveryState::Dead, DeliveryState::Held];
        states.extend(filter.names_states().then_some(DeliveryState::Cancelled));
        self.repair(filter.clone().states(&states), RepairAction::Requeue)
    }

    /// Makes the selected unfinished deliveries dead letters, which lets their keys go on.
    pub fn bury(&self, filter: &Deliveries) -> Repair<'_, S> {
        self.repair(filter.clone().states(&UNFINISHED), RepairAction::Bury)
    }

    /// Ends the delays of the selected deliveries, and their waits for a retry. Each still waits
    /// for the earlier ones of its key.
    pub fn run_now(&self, filter: &Deliveries) -> Repair<'_, S> {
        self.repair(filter.clone().state(DeliveryState::Pending), RepairAction::RunNow)
    }

    /// Cancels the selected unfinished deliveries. Until they are purged, a [requeue](Self::requeue)
    /// can bring them back. Dead letters that have let their key go on are cancelled only if the
    /// filter names their state.
    pub fn cancel(&self, filter: &Deliveries) -> Repair<'_, S> {
        let mut states = UNFINISHED.to_vec();
        states.extend(filter.names_states().then_some(DeliveryState::Dead));
        self.repair(filter.clone().states(&states), RepairAction::Cancel)
    }

    /// Cancels those of the selected deliveries whose subscriber or type has been removed.
    pub(super) fn cancel_removed(&self, filter: Deliveries) -> Repair<'_, S> {
        self.repair(filter.states(&UNFINISHED), RepairAction::CancelRemoved)
    }

    fn repair(&self, filter: Deliveries, action: RepairAction) -> Repair<'_, S> {
        let on_progress = Box::new(|_: &_| ());
        Repair { operator: self, filter, action, is_dry: false, confirmed: None, on_progress }
    }
}

impl<S: Send + 'static> Repair<'_, S> {
    async fn run(mut self) -> Result<Changed> {
        if let Some(confirmed) = self.confirmed {
            let Changed { changed, busy, .. } =
                self.operator.repair(self.filter.clone(), self.action).dry_run().await?;
            if changed + busy > confirmed {
                return Err(Error::Changed { confirmed, found: changed + busy });
            }
        }
        let mut total = Changed::default();
        let live = match (self.action, &self.filter.subscriber) {
            (RepairAction::Requeue, None) => Some(self.operator.subscribers().await?),
            _ => None,
        };
        for subscriber in self.operator.subscribers_in(&self.filter).await? {
            // No worker would run a delivery that is requeued for a removed subscriber.
            let is_skipped = live.as_ref().is_some_and(|live| !live.contains(&subscriber));
            self.run_for(&subscriber, is_skipped, &mut total).await?;
        }
        Ok(total)
    }

    async fn run_for(
        &mut self,
        subscriber: &str,
        is_skipped: bool,
        total: &mut Changed,
    ) -> Result<()> {
        let mut listing = self.filter.listing(subscriber, PAGE_ROWS)?;
        let mut kept = None;
        loop {
            let mut rows = self.operator.rows(&self.filter, listing.clone()).await?;
            listing.after = rows.last().map(|last| (last.route().clone(), last.sequence));
            let is_full = rows.len() == PAGE_ROWS;
            if is_skipped {
                total.skipped += std::mem::take(&mut rows).len() as u64;
            }
            rows.splice(..0, kept.take());
            // The last key of a full page may continue on the next page. Its first row is held over
            // until the key's last page. Otherwise the key would be unblocked early, and workers
            // would run its remaining rows before the repair reached them.
            if is_full
                && self.action.frees_keys()
                && let Some((route, _)) = &listing.after
            {
                kept = rows.iter().position(|row| row.route() == route).map(|at| rows.remove(at));
            }
            // More deliveries may have come to match since the count, so each page is limited to
            // what is left of the confirmed number.
            let room = self.confirmed.map_or(u64::MAX, |most| most.saturating_sub(total.changed));
            let page =
                RepairPage { subscriber: subscriber.into(), rows, action: self.action, room };
            let is_dry = self.is_dry;
            let outcome = self.operator.call(|bus, _| async move {
                if is_dry {
                    bus.operator().dry_run_page(page).await
                } else {
                    if matches!(page.action, RepairAction::CancelRemoved) {
                        bus.operator().refile(&page.subscriber, &page.rows).await?;
                    }
                    bus.operator().repair_page(page).await
                }
            });
            let Changed { changed, busy, skipped } = outcome.await?;
            total.skipped += skipped;
            total.changed += changed;
            total.busy += busy;
            (self.on_progress)(total);
            if !is_full {
                return Ok(());
            }
        }
    }
}

impl<'o, S: Send + 'static> IntoFuture for Repair<'o, S> {
    type Output = Result<Changed>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(Repair<'o, S>);
