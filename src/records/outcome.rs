//! How the outcome of an attempt changes its record, and how it is reported to the metrics and the
//! hooks.

use super::schema::Counter;
use super::settle::Settled;
use super::source::RecordSource;
use super::store::{RecordChange, RecordLeaseId, RecordSettlement};
use super::{Record, RecordContext};
use crate::common::clock::Timestamp;
use crate::common::handler::{EndedAttempt, RetryDecision};
use crate::common::task::{catch_panic, lock};
use crate::worker::{Control, Lease, Source};
use crate::{Error, Failure, HandlerError};

/// How an attempt ended.
pub(super) enum RecordOutcome {
    Done,
    /// Done, and stored by the handler's transaction.
    Committed,
    Failed(HandlerError),
    /// The handler did not start, or nothing that it did has lasted.
    Untouched,
    /// The handler was stopped halfway, through no fault of its own.
    Interrupted,
}

impl From<Error> for RecordOutcome {
    fn from(error: Error) -> Self {
        match error {
            // It is safe to give the record back even if the commit went through. That write is
            // guarded by the lease's token, which the commit removes.
            Error::CommitUnknown { .. } | Error::Timeout { .. } => Self::Untouched,
            error => Self::Failed(HandlerError::retry(error).code("transaction")),
        }
    }
}

/// What the report and the hooks are told.
enum Reported {
    Completed,
    Retried(Failure),
    Deferred,
    Dead(Failure),
    Lost,
    Nothing,
}

pub(super) fn undecodable(problem: String) -> RecordOutcome {
    RecordOutcome::Failed(
        HandlerError::fatal(format!("the record does not decode: {problem}")).code("decode"),
    )
}

impl<R: Record> RecordSource<R> {
    pub(super) async fn conclude(
        &self,
        lease: &Lease<RecordLeaseId>,
        outcome: RecordOutcome,
        cx: &RecordContext,
        control: &Control,
    ) {
        let records = &self.records;
        let has_run = !matches!(outcome, RecordOutcome::Untouched);
        let (change, reported) = match outcome {
            RecordOutcome::Committed => (None, Reported::Completed),
            RecordOutcome::Done => {
                (Some(RecordChange::Done(records.clock.now())), Reported::Completed)
            }
            RecordOutcome::Failed(error) => {
                let (change, reported) = self.after_failure(&error, cx);
                (Some(change), reported)
            }
            RecordOutcome::Interrupted if !self.worker.reclaim => (None, Reported::Nothing),
            RecordOutcome::Untouched | RecordOutcome::Interrupted => (
                Some(RecordChange::Other(
                    records.entering(&records.states.queued, records.clock.now()),
                )),
                Reported::Nothing,
            ),
        };
        let settled = match change {
            Some(change) => self.store(lease, change, control).await,
            None => Settled::Stored,
        };
        let reported = match settled {
            Settled::Stored => reported,
            Settled::Refused(failure) => Reported::Dead(failure),
            Settled::Lost if has_run => Reported::Lost,
            Settled::Lost => Reported::Nothing,
        };
        let hooks = &self.worker.hooks;
        match reported {
            Reported::Completed => {
                control.count(&self.settings().meter, |report| report.completed += 1);
                if let Some(hook) = &hooks.complete {
                    catch_panic(|| hook(cx));
                }
            }
            Reported::Retried(failure) => {
                control.count(&self.settings().meter, |report| report.retried += 1);
                if let Some(hook) = &hooks.retry {
                    catch_panic(|| hook(cx, &failure));
                }
            }
            Reported::Dead(failure) => {
                control.count(&self.settings().meter, |report| report.dead += 1);
                if let Some(hook) = &hooks.fail {
                    catch_panic(|| hook(cx, &failure));
                }
            }
            Reported::Deferred => {
                control.count(&self.settings().meter, |report| report.deferred += 1)
            }
            Reported::Lost => {
                let part = &self.settings().name;
                tracing::warn!(part, "a record's lease was lost, and its outcome dropped");
                control.count(&self.settings().meter, |report| report.lost += 1);
            }
            Reported::Nothing => {}
        }
    }

    fn after_failure(&self, error: &HandlerError, cx: &RecordContext) -> (RecordChange, Reported) {
        let records = &self.records;
        let fields = &self.records.fields;
        let now = self.records.clock.now();
        let queued_for = |due_at: Timestamp| {
            let mut next_retry = lock(&self.next_retry);
            *next_retry = Some(next_retry.map_or(due_at, |sooner| sooner.min(due_at)));
            let queued = records
                .entering(&records.states.queued, now)
                .set(&fields.available_at, records.time_format.encode(due_at));
            queued.remove([fields.crashes.as_str()])
        };
        let attempt =
            EndedAttempt { part: &self.settings().name, event_type: None, number: cx.attempt, now };
        let (patch, reported) = match error.verdict(&self.worker.retry, attempt) {
            RetryDecision::Defer(due_at) => {
                return (RecordChange::Other(queued_for(due_at)), Reported::Deferred);
            }
            RetryDecision::Retry(due_at, failure) => (
                queued_for(due_at).set(&fields.last_error, &failure.message),
                Reported::Retried(failure),
            ),
            RetryDecision::GiveUp(failure) => {
                (records.failed(&failure.message, now), Reported::Dead(failure))
            }
        };
        let counted = Counter::at(&cx.document, &fields.attempt)
            .map_or(1.into(), |counter| counter.plus_one());
        (RecordChange::Other(patch.set(&fields.attempt, counted)), reported)
    }

    /// Stores the change, and retries for up to the duration of a lease.
    async fn store(
        &self,
        lease: &Lease<RecordLeaseId>,
        change: RecordChange,
        control: &Control,
    ) -> Settled {
        let lease_id = lease.pin().await;
        let settings = self.settings();
        let settlement = RecordSettlement { lease_id: lease_id.clone(), change };
        let write =
            || async { self.settler.submit(settlement.clone()).await.unwrap_or(Ok(Settled::Lost)) };
        control.persist(&settings.name, settings.timing.lease, write).await.unwrap_or(Settled::Lost)
    }
}
