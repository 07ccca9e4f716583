//! Runs a plain subscriber's handlers: a run's events one after another, then one settlement.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::join_all;
use tracing::Instrument;

use super::{Feed, Hold, Item};
use crate::bus::subscriber::PlainFn;
use crate::store::{Effect, Target};
use crate::worker::{Halt, Lease, Leased, Slot};

type Handlers = HashMap<&'static str, Arc<PlainFn>>;

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn run_plain(
        &self,
        handlers: &Handlers,
        slice: Vec<Leased<Self>>,
        mut slot: Slot,
    ) {
        let mut outcomes = Vec::new();
        for Leased { lease, run, .. } in &slice {
            outcomes.push((lease, self.run_in_order(handlers, lease, &run.items, &mut slot).await));
        }
        let control = slot.control.clone();
        drop(slot);
        let settling =
            outcomes.into_iter().map(|(lease, steps)| self.settle(lease, steps, &control));
        join_all(Vec::from_iter(settling)).await;
    }

    /// Stops at the first event that does not complete. The rest stay pending, as they were.
    async fn run_in_order(
        &self,
        handlers: &Handlers,
        lease: &Lease<Hold>,
        items: &[Item],
        slot: &mut Slot,
    ) -> Vec<(Target, Effect)> {
        let mut steps = Vec::new();
        for item in items {
            tokio::task::coop::consume_budget().await;
            if slot.should_yield() || !lease.is_usable() {
                break;
            }
            let result = match self.prepare(handlers, item, slot) {
                Ok((handler, cx, span)) => {
                    let cancellation = cx.cancellation().clone();
                    let call = async { handler(cx).await }.instrument(span);
                    slot.guard_handler(lease, self.timeout, &cancellation, call).await
                }
                Err(error) => Ok(Err(error)),
            };
            slot.ran(1);
            match result {
                Ok(Ok(())) => steps.push((item.row.target.clone(), Effect::Complete)),
                Ok(Err(error)) | Err(Halt::Failed(error)) => {
                    steps.push((item.row.target.clone(), self.verdict(&item.row, &error)));
                    break;
                }
                Err(Halt::Interrupted) => break,
            }
        }
        steps
    }
}
