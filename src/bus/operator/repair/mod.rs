//! Requeueing, burying, hurrying and cancelling by hand.
//!
//! Each page is one transaction, and pages go in key order, so a worker never sees a later dead
//! letter of a key requeued without the earlier ones.

mod pages;

use futures::future::BoxFuture;
use mongodb::ClientSession;

use self::pages::Action;
use super::{Deliveries, OnProgress, Operator};
use crate::Result;
use crate::store::DeliveryState;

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
}

/// A repair that runs when it is awaited. One that is cut off keeps the pages that it has done, and
/// can be run again.
#[must_use = "a repair runs only when it is awaited"]
pub struct Repair<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    filter: Deliveries,
    action: Action,
    is_dry: bool,
    on_progress: OnProgress<'o, Changed>,
}

impl<'o, S> Repair<'o, S> {
    /// Counts what would change, and changes nothing.
    pub fn dry_run(self) -> Self {
        Self { is_dry: true, ..self }
    }

    /// Calls `hook` with the totals so far, after each page.
    pub fn on_progress(self, hook: impl FnMut(&Changed) + Send + 'o) -> Self {
        Self { on_progress: Box::new(hook), ..self }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Makes the selected dead letters pending again, with fresh attempts.
    ///
    /// Each goes before whatever of its key is not yet claimed, and waits for what is.
    pub fn requeue(&self, filter: &Deliveries) -> Repair<'_, S> {
        self.repair(filter.clone().dead(), Action::Requeue)
    }

    /// Makes the selected unfinished deliveries dead letters, which lets their keys go on.
    pub fn bury(&self, filter: &Deliveries) -> Repair<'_, S> {
        self.repair(filter.clone().states(&UNFINISHED), Action::Bury)
    }

    /// Ends the delays of the selected deliveries, and their waits for a retry. Each still waits
    /// for the earlier ones of its key.
    pub fn run_now(&self, filter: &Deliveries) -> Repair<'_, S> {
        self.repair(filter.clone().state(DeliveryState::Pending), Action::RunNow)
    }

    /// Cancels the selected unfinished deliveries for good. Dead letters that have let their key go
    /// on are cancelled only if the filter names their state.
    pub fn cancel(&self, filter: &Deliveries) -> Repair<'_, S> {
        let mut states = UNFINISHED.to_vec();
        states.extend((filter.states != DeliveryState::ALL).then_some(DeliveryState::Dead));
        self.repair(filter.clone().states(&states), Action::Cancel)
    }

    /// Cancels those of the selected deliveries whose subscriber or type has been removed.
    pub(super) fn cancel_removed(&self, filter: Deliveries) -> Repair<'_, S> {
        self.repair(filter.states(&UNFINISHED), Action::CancelRemoved)
    }

    fn repair(&self, filter: Deliveries, action: Action) -> Repair<'_, S> {
        Repair { operator: self, filter, action, is_dry: false, on_progress: Box::new(|_| ()) }
    }
}

impl<'o, S: Send + 'static> IntoFuture for Repair<'o, S> {
    type Output = Result<Changed>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { operator, filter, action, is_dry, mut on_progress } = self;
        Box::pin(async move {
            let mut total = Changed::default();
            for subscriber in operator.subscribers_in(&filter).await? {
                let mut listing = filter.listing(&subscriber, PAGE_ROWS)?;
                let (mut kept, mut is_full) = (None, true);
                while is_full {
                    let mut rows = operator.rows(&filter, listing.clone()).await?;
                    listing.after = rows.last().map(|last| (last.route().clone(), last.sequence));
                    is_full = rows.len() == PAGE_ROWS;
                    rows.splice(..0, kept.take());
                    // A key's first row waits for the key's last page, or workers would run the rest meanwhile.
                    if is_full
                        && action.frees_keys()
                        && let Some((route, _)) = &listing.after
                    {
                        kept = rows
                            .iter()
                            .position(|row| row.route() == route)
                            .map(|at| rows.remove(at));
                    }
                    let id = subscriber.clone();
                    let page = operator.call(|bus, _| async move {
                        match is_dry {
                            true => bus.rehearse_page(&id, rows, action).await,
                            false => bus.repair_page(&id, rows, action).await,
                        }
                    });
                    let Changed { changed, busy } = page.await?;
                    total = Changed { changed: total.changed + changed, busy: total.busy + busy };
                    on_progress(&total);
                }
            }
            Ok(total)
        })
    }
}

opaque_debug!(Repair<'o, S>);
