//! One attempt at a record.

use std::sync::Arc;

use tracing::Instrument;

use super::outcome::{RecordOutcome, undecodable};
use super::schema::Counter;
use super::source::{ClaimedRecord, RecordSource};
use super::store::RecordLeaseId;
use super::worker::RecordHandler;
use super::{Record, RecordContext};
use crate::common::task::catch_panic;
use crate::common::telemetry::spans::ProcessSpan;
use crate::worker::{HandlerStopped, Lease, Slot, Source};

impl<R: Record> RecordSource<R> {
    pub(super) async fn work(
        &self,
        lease: &Arc<Lease<RecordLeaseId>>,
        run: ClaimedRecord<R>,
        mut slot: Slot,
    ) {
        let ClaimedRecord { document, record, due_at, permit: _until_settled } = run;
        let failed =
            Counter::at(&document, &self.records.fields.attempt).map_or(0, |counter| counter.value);
        let cx = RecordContext {
            records: self.records.clone(),
            lease_id: lease.pin().await.clone(),
            lease: Arc::downgrade(lease),
            lease_length: self.worker.timing.lease,
            document,
            attempt: failed.saturating_add(1),
            is_last_attempt: self.worker.retry.is_last(failed.saturating_add(1)),
            cancellation: slot.cancellation(),
        };
        if let Some(due_at) = due_at {
            let lag = self.records.clock.now().since(due_at);
            self.settings().meter.instruments.record_lag(lag);
        }
        let destination = self.records.collection.name();
        let attempt = cx.attempt;
        let span =
            ProcessSpan { destination, subscriber: None, id: None, count: 1, attempt }.span();
        let outcome = self.attempt(lease, record, &cx, &slot).instrument(span).await;
        slot.ran(1);
        let control = slot.control.clone();
        drop(slot);
        self.conclude(lease, outcome, &cx, &control).await;
    }

    async fn attempt(
        &self,
        lease: &Lease<RecordLeaseId>,
        record: Result<R, String>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> RecordOutcome {
        if !slot.may_start(false) || !lease.is_usable() {
            return RecordOutcome::Untouched;
        }
        if let Some(hook) = &self.worker.hooks.claim {
            catch_panic(|| hook(cx));
        }
        match (record, &self.worker.handler) {
            (Err(problem), _) => undecodable(problem),
            (Ok(_), RecordHandler::Transactional(bus, handler)) => {
                self.transact(bus, handler, lease, cx, slot).await
            }
            (Ok(record), RecordHandler::Plain(handler)) => {
                let mut has_started = false;
                let call = async {
                    has_started = true;
                    handler(record, cx.clone()).await
                };
                let timeout = self.worker.handler_timeout();
                match slot.guard_handler(&[lease], timeout, &cx.cancellation, call).await {
                    Ok(Ok(())) => RecordOutcome::Done,
                    Ok(Err(error)) | Err(HandlerStopped::Failed(error)) => {
                        RecordOutcome::Failed(error)
                    }
                    Err(HandlerStopped::Interrupted) if has_started => RecordOutcome::Interrupted,
                    Err(HandlerStopped::Interrupted) => RecordOutcome::Untouched,
                }
            }
        }
    }
}
