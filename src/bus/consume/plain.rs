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

use super::bisection::{Bisection, stride};
use super::complete::Completer;
use super::consumer::Consumer;
use super::run::{Batch, Run};
use super::settle::Settler;
use super::settlement::RunStop;
use crate::bus::subscriber::{HandlerTable, PlainFn};
use crate::common::handler::RetryRequest;
use crate::common::outcome::Outcome;
use crate::common::task::handling;
use crate::worker::{Control, HandlerStopped, Leased, Slot};

/// The least time between two writes of a run's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// How far the handlers got with one run.
#[derive(Clone, Default)]
struct RunResult {
    completed: usize,
    stop: Option<RunStop>,
}

pub(super) async fn run<S: Send + 'static>(
    consumer: &Consumer<S>,
    handlers: &HandlerTable<PlainFn>,
    settler: &Settler<S>,
    completer: &Completer<S>,
    slice: Vec<Leased<Run>>,
    mut slot: Slot,
) {
    let control = &slot.control.clone();
    let (progress, completed) = watch::channel(0);
    let calls = async {
        let results = call_in_order(consumer, handlers, &slice, &mut slot, progress).await;
        drop(slot);
        results
    };
    let (results, stored) =
        tokio::join!(calls, store_progress(settler, &slice[0], completed, control));
    let mut settling = Vec::new();
    for (position, RunResult { completed, stop }) in results.into_iter().enumerate() {
        let Leased { lease, run, .. } = &slice[position];
        let done = &run.items[if position == 0 { stored } else { 0 }..completed];
        settling.push(async move {
            // While the subscriber keeps up, a single completion shares its write with those of
            // the worker's other subscribers.
            if let ([item], None, true) = (done, &stop, run.was_hinted)
                && completer.complete(lease, item).await
            {
                control.count(&consumer.settings.meter, |it| it.count(&Outcome::Done, true, 1));
            } else {
                settler.settle(lease, done, stop, control).await;
            }
        });
    }
    join_all(settling).await;
}

/// Stores a run's progress while its handlers go on, so that a crash repeats little of a long run.
/// Returns how many of the run's deliveries were stored by the time the handlers stopped.
async fn store_progress<S: Send + 'static>(
    settler: &Settler<S>,
    leased: &Leased<Run>,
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

/// Returns how far each run got. Before each call for the first run, sends the number
/// of that run's completed deliveries to `progress`.
async fn call_in_order<S: Send + 'static>(
    consumer: &Consumer<S>,
    handlers: &HandlerTable<PlainFn>,
    slice: &[Leased<Run>],
    slot: &mut Slot,
    progress: watch::Sender<usize>,
) -> Vec<RunResult> {
    // Two parallel lists, in the order in which the runs are served: each run's position in the
    // slice, and its remaining deliveries.
    let mut positions = Vec::from_iter(0..slice.len());
    let mut left = Vec::from_iter(slice.iter().map(|leased| &leased.run.items[..]));
    let mut results = vec![RunResult::default(); slice.len()];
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
            progress.send_replace(results[0].completed);
        }
        let calling = async {
            let cancellation = slot.cancellation();
            let (handler, contexts, span) =
                consumer.prepare(&batch, &cancellation).map_err(HandlerStopped::Failed)?;
            let handling = Arc::new(consumer.handling(&batch));
            let call = handling::scope(handling, async { handler(contexts).await });
            let guarded = slot.guard_handler(&leases, consumer.timeout, &cancellation, call);
            guarded.instrument(span).await
        };
        let returned = calling.await;
        consumer.note_call(&batch, &returned);
        let error = match returned {
            Ok(Ok(())) => {
                for (run, items) in parts {
                    results[run].completed += items.len();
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
            results[positions[*run]].stop = Some(consumer.outcome_of(&items[0], &error));
            left[*run] = &[];
        }
        if batch.is_for_many && error.is_charged() {
            if let Some(back_off) = consumer.failed_alone(&next.row, &mut bisection) {
                for (items, run) in left.iter_mut().zip(&positions) {
                    if let Some(first) = items.first().filter(|first| first.has_type_of(next)) {
                        results[*run].stop = Some(back_off.at(first));
                        *items = &[];
                    }
                }
            }
            positions.rotate_left(stride(slice.len()));
            left.rotate_left(stride(slice.len()));
        }
    }
    results
}
