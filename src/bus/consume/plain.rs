//! Runs a plain subscriber's handlers: a slice's events in order, then one settlement for each run.
//!
//! A run stops at the first event that does not complete, and the rest of it stays pending. A batch
//! that fails is [bisected](super::bisection) to find the event that fails alone.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use super::DeliverySource;
use super::batch::Batch;
use super::bisection::{Bisection, stride};
use super::consumer::Consumer;
use super::leases::RunLease;
use super::settle::{DeliveryOutcome, Settler};
use crate::HandlerResult;
use crate::bus::subscriber::{HandlerTable, PlainFn};
use crate::common::handler::RetryRequest;
use crate::common::task::handling;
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
    let settling = settling.map(|(run, outcomes)| settler.settle_run(run, outcomes, &control));
    join_all(Vec::from_iter(settling)).await;
}

/// Stores a run's progress while its handlers go on, so that a crash repeats little of a long run.
/// Returns how many of the run's deliveries were stored by the time the handlers stopped.
async fn store_progress<S: Send + 'static>(
    settler: &Settler<S>,
    leased: &Leased<DeliverySource<S>>,
    mut completed: watch::Receiver<usize>,
    control: &Arc<Control>,
) -> usize {
    let items = &leased.run.items;
    let mut stored = 0;
    while stored + 1 < items.len() {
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
    stored
}

/// Returns the outcomes of each run's events. Before each call for the first run, sends the number
/// of that run's completed deliveries to `progress`.
async fn call_in_order<S: Send + 'static>(
    consumer: &Consumer<S>,
    handlers: &HandlerTable<PlainFn>,
    slice: &[Leased<DeliverySource<S>>],
    slot: &mut Slot,
    progress: watch::Sender<usize>,
) -> Vec<Vec<(Target, DeliveryOutcome)>> {
    // Two parallel lists, in the order in which the runs are served: each run's position in the
    // slice, and its remaining deliveries.
    let mut positions = Vec::from_iter(0..slice.len());
    let mut left = Vec::from_iter(slice.iter().map(|leased| &leased.run.items[..]));
    let mut outcomes = vec![Vec::new(); slice.len()];
    let mut bisection = Bisection::new(consumer.policy.batch_size);
    while let Some(next) = left.iter().find_map(|items| items.first()) {
        let Some(batch) = Batch::next(handlers, &left, consumer.size_for(next, &bisection)) else {
            break;
        };
        tokio::task::coop::consume_budget().await;
        let parts =
            Vec::from_iter(batch.parts.iter().map(|(run, items)| (positions[*run], *items)));
        let leases = Vec::from_iter(parts.iter().map(|(run, _)| &*slice[*run].lease));
        if !consumer.goes_on(slot, slice.len(), bisection.is_under_way(), next).await
            || !leases.iter().all(|lease| lease.is_usable())
            || batch.items().any(|item| consumer.is_paused(item))
        {
            break;
        }
        if parts[0].0 == 0 {
            progress.send_replace(outcomes[0].len());
        }
        let error = match call(consumer, &batch, &leases, slot).await {
            Ok(Ok(())) => {
                for (run, items) in parts {
                    let completed =
                        items.iter().map(|it| (it.row.target.clone(), DeliveryOutcome::Complete));
                    outcomes[run].extend(completed);
                }
                batch.take_from(&mut left);
                slot.ran(batch.len());
                bisection.succeeded();
                continue;
            }
            Ok(Err(error)) | Err(HandlerStopped::Failed(error)) => error,
            Err(HandlerStopped::Interrupted) => break,
        };
        let pauses_a_tenant = matches!(error.next, RetryRequest::PauseTenant(_));
        if batch.len() > 1 && error.is_charged() || pauses_a_tenant && batch.has_several_tenants() {
            bisection.halve(batch.len());
            continue;
        }
        slot.ran(batch.len());
        bisection.end();
        for (run, items) in &batch.parts {
            let outcome = consumer.outcome_of(&items[0], &error);
            outcomes[positions[*run]].push((items[0].row.target.clone(), outcome));
            left[*run] = &[];
        }
        if batch.is_for_many && error.is_charged() {
            if let Some(back_off) = consumer.failed_alone(&next.row, &mut bisection) {
                for (items, run) in left.iter_mut().zip(&positions) {
                    if let Some(first) = items.first().filter(|first| first.has_type_of(next)) {
                        outcomes[*run].push((first.row.target.clone(), back_off.clone()));
                        *items = &[];
                    }
                }
            }
            positions.rotate_left(stride(slice.len()));
            left.rotate_left(stride(slice.len()));
        }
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
    let call =
        handling::scope(Arc::new(consumer.handling(batch)), async { handler(contexts).await });
    let guarded = slot.guard_handler(leases, consumer.timeout, &cancellation, call);
    consumer.after_call(batch, guarded.instrument(span).await)
}
