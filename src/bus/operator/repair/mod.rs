//! An operator's repairs of deliveries: requeueing, burying, running now and cancelling.
//!
//! Each page is one transaction, and pages go in key order, so a worker never sees a later dead
//! letter of a key requeued without the earlier ones.

mod pages;

use async_trait::async_trait;

pub(super) use self::pages::{RepairAction, Repairer};
use super::{Deliveries, Operator};
use crate::common::repair::{RepairPages, RepairPass};
use crate::store::{DeliveryState, Row};
use crate::{Changed, Repair, Result};

const PAGE_ROWS: usize = 500;
const UNFINISHED: [DeliveryState; 3] =
    [DeliveryState::Pending, DeliveryState::Running, DeliveryState::Held];

struct DeliveryRepair<'o, S> {
    operator: &'o Operator<S>,
    filter: Deliveries,
    action: RepairAction,
}

impl<S: Send + 'static> Operator<S> {
    /// Makes the selected dead letters pending again, with fresh attempts.
    ///
    /// A requeued delivery runs before the later deliveries of its key that are not yet claimed,
    /// and waits for any that are already claimed. If the filter names the cancelled state,
    /// deliveries that an operator has cancelled are requeued too, and keep their delay.
    pub fn requeue(&self, filter: &Deliveries) -> Repair<'_> {
        let mut states = vec![DeliveryState::Dead, DeliveryState::Held];
        states.extend(filter.names_states().then_some(DeliveryState::Cancelled));
        self.repair(filter.clone().states(&states), RepairAction::Requeue)
    }

    /// Makes the selected unfinished deliveries dead letters, which lets their keys go on.
    pub fn bury(&self, filter: &Deliveries) -> Repair<'_> {
        self.repair(filter.clone().states(&UNFINISHED), RepairAction::Bury)
    }

    /// Ends the delays of the selected deliveries, and their waits for a retry. Each still waits
    /// for the earlier ones of its key.
    pub fn run_now(&self, filter: &Deliveries) -> Repair<'_> {
        self.repair(filter.clone().state(DeliveryState::Pending), RepairAction::RunNow)
    }

    /// Cancels the selected unfinished deliveries. Until they are purged, a [requeue](Self::requeue)
    /// can bring them back. Dead letters that have let their key go on are cancelled only if the
    /// filter names their state.
    pub fn cancel(&self, filter: &Deliveries) -> Repair<'_> {
        let mut states = UNFINISHED.to_vec();
        states.extend(filter.names_states().then_some(DeliveryState::Dead));
        self.repair(filter.clone().states(&states), RepairAction::Cancel)
    }

    /// Cancels those of the selected deliveries whose subscriber or type has been removed.
    pub(super) fn cancel_removed(&self, filter: Deliveries) -> Repair<'_> {
        self.repair(filter.states(&UNFINISHED), RepairAction::CancelRemoved)
    }

    /// Cancels the `rows` whose event type has been removed from the subscriber, or
    /// [refiles](Repairer::refile) them if the subscriber still wants them.
    pub(in crate::bus) async fn cancel_if_removed(
        &self,
        subscriber: &str,
        rows: Vec<Row>,
    ) -> Result<Changed> {
        let repairer = Repairer::new(&self.bus, subscriber, RepairAction::CancelRemoved);
        let refiled = repairer.refile(&rows).await?;
        let rest = repairer.repair(rows, u64::MAX).await?;
        Ok(Changed { changed: rest.changed + refiled, ..rest })
    }

    fn repair(&self, filter: Deliveries, action: RepairAction) -> Repair<'_> {
        Repair::new(DeliveryRepair { operator: self, filter, action })
    }
}

#[async_trait]
impl<S: Send + 'static> RepairPages for DeliveryRepair<'_, S> {
    async fn repair(&self, pass: &mut RepairPass<'_>) -> Result<()> {
        let live = match (self.action, &self.filter.subscriber) {
            (RepairAction::Requeue, None) => Some(self.operator.subscribers().await?),
            _ => None,
        };
        for subscriber in self.operator.subscribers_in(&self.filter).await? {
            // No worker would run a delivery that is requeued for a removed subscriber.
            let is_skipped = live.as_ref().is_some_and(|live| !live.contains(&subscriber));
            self.repair_for(&subscriber, is_skipped, pass).await?;
        }
        Ok(())
    }
}

impl<S: Send + 'static> DeliveryRepair<'_, S> {
    async fn repair_for(
        &self,
        subscriber: &str,
        is_skipped: bool,
        pass: &mut RepairPass<'_>,
    ) -> Result<()> {
        let mut listing = self.filter.listing(subscriber, PAGE_ROWS)?;
        let mut kept = None;
        loop {
            let mut rows = self.operator.rows(&self.filter, listing.clone()).await?;
            listing.after = rows.last().map(|last| (last.route().clone(), last.sequence));
            let is_full = rows.len() == PAGE_ROWS;
            let skipped = if is_skipped { std::mem::take(&mut rows).len() as u64 } else { 0 };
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
            let (room, is_dry, action) = (pass.room(), pass.is_dry_run, self.action);
            let repairer = Repairer::new(&self.operator.bus, subscriber, action);
            let outcome = self.operator.call(|_, _| async move {
                if is_dry {
                    return repairer.dry_run(rows).await;
                }
                if matches!(action, RepairAction::CancelRemoved) {
                    repairer.refile(&rows).await?;
                }
                repairer.repair(rows, room).await
            });
            let page = outcome.await?;
            pass.count(Changed { skipped: page.skipped + skipped, ..page }, 0);
            if !is_full {
                return Ok(());
            }
        }
    }
}
