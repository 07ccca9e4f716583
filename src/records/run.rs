//! One attempt at a record.

use std::sync::Arc;

use tracing::Instrument;

use super::outcome::{Outcome, undecodable};
use super::schema::Counter;
use super::source::{RecordSource, Run};
use super::store::Hold;
use super::worker::Handler;
use super::{Record, RecordContext};
use crate::task::quietly;
use crate::telemetry::spans::Process;
use crate::worker::{Halt, Lease, Slot, Source};

impl<R: Record> RecordSource<R> {
    pub(super) async fn work(&self, lease: &Arc<Lease<Hold>>, run: Run<R>, mut slot: Slot) {
        let Run { document, record, due_at, permit: _until_settled } = run;
        let failed =
            Counter::at(&document, &self.records.fields.attempt).map_or(0, |counter| counter.value);
        let cx = RecordContext {
            records: self.records.clone(),
            hold: lease.pin().await.clone(),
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
        let (destination, attempt) = (self.records.collection.name(), cx.attempt);
        let span = Process { destination, subscriber: None, id: None, count: 1, attempt }.span();
        let outcome = self.attempt(lease, record, &cx, &slot).instrument(span).await;
        slot.ran(1);
        let control = slot.control.clone();
        drop(slot);
        self.conclude(lease, outcome, &cx, &control).await;
    }

    async fn attempt(
        &self,
        lease: &Lease<Hold>,
        record: Result<R, String>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> Outcome {
        if !slot.may_start(false) || !lease.is_usable() {
            return Outcome::Untouched;
        }
        quietly(|| self.worker.hooks.claim.as_ref().map(|hook| hook(cx)));
        match (record, &self.worker.handler) {
            (Err(problem), _) => undecodable(problem),
            (Ok(_), Handler::Transactional(bus, handler)) => {
                self.transact(bus, handler, lease, cx, slot).await
            }
            (Ok(record), Handler::Plain(handler)) => {
                let call = async { handler(record, cx.clone()).await };
                match slot
                    .guard_handler(&[lease], self.worker.handler_timeout(), &cx.cancellation, call)
                    .await
                {
                    Ok(Ok(())) => Outcome::Done,
                    Ok(Err(error)) | Err(Halt::Failed(error)) => Outcome::Failed(error),
                    Err(Halt::Interrupted) => Outcome::Interrupted,
                }
            }
        }
    }
}
