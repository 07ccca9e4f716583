//! Runs a plain subscriber's handlers: a slice's events in order, then one settlement for each run.
//!
//! A run stops at the first event that does not complete, and the rest of it stays pending. A batch
//! that fails is halved until one event fails by itself, and only that one is charged.

use futures::future::join_all;
use tracing::Instrument;

use super::batch::Batch;
use super::{Feed, Hold};
use crate::bus::subscriber::{HandlerTable, PlainFn};
use crate::handler::Next;
use crate::store::{Effect, Target};
use crate::worker::{Halt, Lease, Leased, Slot};
use crate::{HandlerResult, mute};

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn run_plain(
        &self,
        handlers: &HandlerTable<PlainFn>,
        slice: Vec<Leased<Self>>,
        mut slot: Slot,
    ) {
        let steps = self.run_in_order(handlers, &slice, &mut slot).await;
        let control = slot.control.clone();
        drop(slot);
        let settling =
            slice.iter().zip(steps).map(|(run, steps)| self.settle(&run.lease, steps, &control));
        join_all(Vec::from_iter(settling)).await;
    }

    /// Returns what became of each run's events.
    async fn run_in_order(
        &self,
        handlers: &HandlerTable<PlainFn>,
        slice: &[Leased<Self>],
        slot: &mut Slot,
    ) -> Vec<Vec<(Target, Effect)>> {
        let mut left = Vec::from_iter(slice.iter().map(|leased| &leased.run.items[..]));
        let mut steps = vec![Vec::new(); slice.len()];
        // After a failure: the size of the halves, and how many may run before the slice yields.
        let (mut half, mut owed) = (0, 0_u8);
        while let Some(batch) =
            Batch::next(handlers, &left, if owed > 0 { half } else { self.policy.batch_size })
        {
            tokio::task::coop::consume_budget().await;
            let leases = Vec::from_iter(batch.parts.iter().map(|(run, _)| &*slice[*run].lease));
            if !slot.may_start(owed > 0) || !leases.iter().all(|lease| lease.is_usable()) {
                break;
            }
            owed = owed.saturating_sub(1);
            match self.call_plain(&batch, &leases, slot).await {
                Ok(Ok(())) => {
                    for (run, items) in &batch.parts {
                        steps[*run].extend(
                            items.iter().map(|it| (it.row.target.clone(), Effect::Complete)),
                        );
                    }
                    batch.take_from(&mut left);
                }
                Ok(Err(error)) | Err(Halt::Failed(error)) => {
                    if batch.len() > 1 && !matches!(error.next, Next::Defer(_)) {
                        (half, owed) = (batch.len().div_ceil(2), 2);
                        continue;
                    }
                    for (run, items) in &batch.parts {
                        let row = &items[0].row;
                        steps[*run].push((row.target.clone(), self.verdict(row, &error)));
                        left[*run] = &[];
                    }
                }
                Err(Halt::Interrupted) => break,
            }
            slot.ran(batch.len());
        }
        steps
    }

    async fn call_plain(
        &self,
        batch: &Batch<'_, '_, PlainFn>,
        leases: &[&Lease<Hold>],
        slot: &Slot,
    ) -> Result<HandlerResult, Halt> {
        let cancellation = slot.cancellation();
        let (handler, contexts, span) = self.prepare(batch, &cancellation).map_err(Halt::Failed)?;
        let call = mute::scope(batch.is_muted(), async { handler(contexts).await });
        slot.guard_handler(leases, self.timeout, &cancellation, call).instrument(span).await
    }
}
