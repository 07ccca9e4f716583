//! One attempt at a record, and what the report and the hooks are told of it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tracing::Instrument;

use super::claim::ClaimedRecord;
use super::schema::Counter;
use super::settle::RecordSettler;
use super::store::{RecordLeaseId, Records};
use super::transact::{RecordTransaction, TransactionalRecordFn, undecodable};
use super::{Record, RecordContext};
use crate::common::clock::Timestamp;
use crate::common::handler::EndedAttempt;
use crate::common::outcome::Outcome;
use crate::common::task::catch_panic;
use crate::common::telemetry::spans::ProcessSpan;
use crate::worker::{HandlerStopped, Lease, Slot, SourceSettings};
use crate::{Failure, HandlerResult, RelayBus, Retry};

type PlainRecordFn<R> =
    Box<dyn Fn(R, RecordContext) -> BoxFuture<'static, HandlerResult> + Send + Sync>;
type Hook = Option<Box<dyn Fn(&RecordContext) + Send + Sync>>;
type FailureHook = Option<Box<dyn Fn(&RecordContext, &Failure) + Send + Sync>>;

pub(super) enum RecordHandler<R> {
    Plain(PlainRecordFn<R>),
    Transactional(RelayBus, TransactionalRecordFn<R>),
}

#[derive(Default)]
pub(super) struct Hooks {
    pub claim: Hook,
    pub complete: Hook,
    pub retry: FailureHook,
    pub fail: FailureHook,
}

impl Hooks {
    /// Calls the hook for an outcome that has been stored.
    fn tell(&self, outcome: &Outcome, cx: &RecordContext) {
        catch_panic(|| match (outcome, self) {
            (Outcome::Done, Self { complete: Some(hook), .. }) => hook(cx),
            (Outcome::Retry { failure, .. }, Self { retry: Some(hook), .. })
            | (Outcome::Dead(failure), Self { fail: Some(hook), .. }) => hook(cx, failure),
            _ => {}
        });
    }
}

pub(super) struct RecordRunner<R> {
    pub records: Arc<Records>,
    pub settings: Arc<SourceSettings>,
    pub settler: RecordSettler,
    pub handler: RecordHandler<R>,
    pub timeout: Duration,
    pub retry: Retry,
    pub hooks: Hooks,
    /// Whether a record may run again after its handler was stopped halfway.
    pub may_repeat: bool,
}

impl<R: Record> RecordRunner<R> {
    /// Runs and settles one record. Returns when it is due again, if it has been put off.
    pub async fn run(
        &self,
        lease: &Arc<Lease<RecordLeaseId>>,
        run: ClaimedRecord<R>,
        mut slot: Slot,
    ) -> Option<Timestamp> {
        let ClaimedRecord { document, record, due_at, permit: _until_settled } = run;
        let SourceSettings { name: part, meter, timing, clock, .. } = &*self.settings;
        let failed = Counter::at(&document, &self.records.fields.attempt);
        let attempt = failed.map_or(0, |counter| counter.value).saturating_add(1);
        let cx = RecordContext {
            records: self.records.clone(),
            lease_id: lease.pin().await.clone(),
            lease: Arc::downgrade(lease),
            lease_length: timing.lease,
            document,
            attempt,
            is_last_attempt: self.retry.is_last(attempt),
            cancellation: slot.cancellation(),
        };
        if let Some(due_at) = due_at {
            meter.instruments.record_lag(clock.now().since(due_at));
        }
        let destination = self.records.collection.name();
        let span =
            ProcessSpan { destination, subscriber: None, id: None, count: 1, attempt }.span();
        let outcome = self.attempt(lease, record, &cx, &slot).instrument(span).await;
        slot.ran(1);
        let control = slot.control.clone();
        drop(slot);

        let has_run = outcome.is_some();
        let outcome = outcome.unwrap_or(Outcome::Interrupted);
        let stored = match (&outcome, &self.handler) {
            (Outcome::Interrupted, _) if has_run && !self.may_repeat => return None,
            // The handler's transaction has stored the completion.
            (Outcome::Done, RecordHandler::Transactional(..)) => Some(Outcome::Done),
            _ => self.settler.settle(lease, &cx.document, &outcome, &control).await,
        };
        if let Some(stored) = stored {
            control.count(meter, |report| report.count(&stored, true, 1));
            self.hooks.tell(&stored, &cx);
        } else if has_run {
            tracing::warn!(part, "a record's lease was lost, and its outcome dropped");
            control.count(meter, |report| report.count(&outcome, false, 1));
        }
        outcome.due_at()
    }

    /// Returns `None` if the handler did not start, or if it was interrupted and nothing that it
    /// did has lasted.
    async fn attempt(
        &self,
        lease: &Lease<RecordLeaseId>,
        record: Result<R, String>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> Option<Outcome> {
        if !slot.may_start(false) || !lease.is_usable() {
            return None;
        }
        if let Some(hook) = &self.hooks.claim {
            catch_panic(|| hook(cx));
        }
        let (part, timeout) = (&self.settings.name, self.timeout);
        let returned = match (record, &self.handler) {
            (Err(problem), _) => Err(undecodable(problem)),
            (Ok(_), RecordHandler::Transactional(bus, handler)) => {
                RecordTransaction { part, handler, timeout, lease, cx, slot }.run(bus).await?
            }
            (Ok(record), RecordHandler::Plain(handler)) => {
                let mut has_started = false;
                let call = async {
                    has_started = true;
                    handler(record, cx.clone()).await
                };
                match slot.guard_handler(&[lease], timeout, &cx.cancellation, call).await {
                    Ok(returned) => returned,
                    Err(HandlerStopped::Failed(error)) => Err(error),
                    Err(HandlerStopped::Interrupted) => {
                        return has_started.then_some(Outcome::Interrupted);
                    }
                }
            }
        };
        let now = self.settings.clock.now();
        let attempt = EndedAttempt { part, event_type: None, number: cx.attempt, now };
        Some(returned.map_or_else(|error| error.verdict(&self.retry, attempt), |()| Outcome::Done))
    }
}
