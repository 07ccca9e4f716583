//! Runs a plain subscriber's handlers: a slice's events in order, then one settlement for each run.
//!
//! A run stops at the first event that does not complete, and the rest of it stays pending. A batch
//! that fails is halved until one event fails by itself, and only that one is charged.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::DeliverySource;
use super::batch::Batch;
use super::consumer::Consumer;
use super::leases::RunLease;
use super::settle::{DeliveryOutcome, Settler};
use crate::HandlerResult;
use crate::bus::subscriber::{HandlerTable, PlainFn};
use crate::common::handler::RetryRequest;
use crate::common::task::mute;
use crate::store::Target;
use crate::worker::{Control, HandlerStopped, Lease, Leased, Slot};

/// The least time between two writes of a run's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn run<S: Send + 'static>(
    consumer: &Consumer<S>,
    handlers: &HandlerTable<PlainFn>,
    settler: &Settler<S>,
    slice: Vec<Leased<DeliverySource<S>>>,
    mut slot: Slot,
) {
    let control = slot.control.clone();
    let (progress, completed) = watch::channel(0);
    let calls = async {
        let outcomes = call_in_order(consumer, handlers, &slice, &mut slot, progress).await;
        drop(slot);
        outcomes
    };
    let (mut outcomes, stored) =
        tokio::join!(calls, store_progress(settler, &slice[0], completed, &control));
    outcomes[0].drain(..stored);
    let settling = slice.iter().zip(outcomes);
    let settling = settling.map(|(run, outcomes)| settler.settle(&run.lease, outcomes, &control));
    join_all(Vec::from_iter(settling)).await;
}

/// Stores what a run has `completed` while its handlers go on, so that a crash repeats little of a long
/// one. Returns how many of its deliveries it has stored when they stop.
async fn store_progress<S: Send + 'static>(
    settler: &Settler<S>,
    leased: &Leased<DeliverySource<S>>,
    mut completed: watch::Receiver<usize>,
    control: &Arc<Control>,
) -> usize {
    let items = &leased.run.items;
    let mut stored = 0;
    loop {
        let calls_end = completed.wait_for(|_| false).map(drop);
        if timeout(PROGRESS_INTERVAL, calls_end).await.is_ok() {
            return stored;
        }
        let more = completed.wait_for(|count| (stored + 1..items.len()).contains(count));
        let Ok(count) = more.await.map(|count| *count) else { return stored };
        if !settler.advance(&leased.lease, &items[stored..count], &items[count], control).await {
            return stored;
        }
        stored = count;
    }
}

/// Returns what became of each run's events. Before each call, it tells how far the first run has come.
async fn call_in_order<S: Send + 'static>(
    consumer: &Consumer<S>,
    handlers: &HandlerTable<PlainFn>,
    slice: &[Leased<DeliverySource<S>>],
    slot: &mut Slot,
    progress: watch::Sender<usize>,
) -> Vec<Vec<(Target, DeliveryOutcome)>> {
    let mut left = Vec::from_iter(slice.iter().map(|leased| &leased.run.items[..]));
    let mut outcomes = vec![Vec::new(); slice.len()];
    // After a batch has failed: the size of its halves, and how many of them have yet to run.
    let mut half = 0;
    let mut halves_left = 0_u8;
    loop {
        let size = if halves_left > 0 { half } else { consumer.policy.batch_size };
        let Some(batch) = Batch::next(handlers, &left, size) else { break };
        tokio::task::coop::consume_budget().await;
        let leases = Vec::from_iter(batch.parts.iter().map(|(run, _)| &*slice[*run].lease));
        let next = &batch.parts[0].1[0];
        if !consumer.goes_on(slot, slice.len(), halves_left > 0, next).await
            || !leases.iter().all(|lease| lease.is_usable())
        {
            break;
        }
        if batch.parts[0].0 == 0 {
            progress.send_replace(outcomes[0].len());
        }
        halves_left = halves_left.saturating_sub(1);
        match call(consumer, &batch, &leases, slot).await {
            Ok(Ok(())) => {
                for (run, items) in &batch.parts {
                    let completed =
                        items.iter().map(|it| (it.row.target.clone(), DeliveryOutcome::Complete));
                    outcomes[*run].extend(completed);
                }
                batch.take_from(&mut left);
            }
            Ok(Err(error)) | Err(HandlerStopped::Failed(error)) => {
                if batch.len() > 1 && !matches!(error.next, RetryRequest::Defer(_)) {
                    half = batch.len().div_ceil(2);
                    halves_left = 2;
                    continue;
                }
                for (run, items) in &batch.parts {
                    let row = &items[0].row;
                    outcomes[*run].push((row.target.clone(), consumer.outcome_of(row, &error)));
                    left[*run] = &[];
                }
            }
            Err(HandlerStopped::Interrupted) => break,
        }
        slot.ran(batch.len());
    }
    outcomes
}

async fn call<S: Send + 'static>(
    consumer: &Consumer<S>,
    batch: &Batch<'_, '_, PlainFn>,
    leases: &[&Lease<RunLease>],
    slot: &Slot,
) -> Result<HandlerResult, HandlerStopped> {
    let cancellation = slot.cancellation();
    let (handler, contexts, span) =
        consumer.prepare(batch, &cancellation).map_err(HandlerStopped::Failed)?;
    let call = mute::scope(batch.is_muted(), async { handler(contexts).await });
    slot.guard_handler(leases, consumer.timeout, &cancellation, call).instrument(span).await
}
