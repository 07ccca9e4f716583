//! What the end of an attempt does to its record, and who hears of it.

use super::schema::Counter;
use super::settle::Settled;
use super::source::RecordSource;
use super::store::{Change, Hold, Settlement};
use super::{Record, RecordContext};
use crate::clock::Timestamp;
use crate::handler::{Attempt, Verdict};
use crate::task::{lock, quietly};
use crate::worker::{Control, Lease, Source};
use crate::{Error, Failure, HandlerError};

/// How an attempt ended.
pub(super) enum Outcome {
    Done,
    /// Done, and stored by the handler's transaction.
    Committed,
    Failed(HandlerError),
    /// The handler did not start, or nothing that it did has lasted.
    Untouched,
    /// The handler was stopped halfway, through no fault of its own.
    Interrupted,
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        match error {
            // Giving back is guarded by the token, which is gone if the commit went through.
            Error::CommitUnknown { .. } | Error::Timeout { .. } => Self::Untouched,
            error => Self::Failed(HandlerError::retry(error).code("transaction")),
        }
    }
}

/// What the report and the hooks are told.
enum News {
    Completed,
    Retried(Failure),
    Deferred,
    Dead(Failure),
    Lost,
    Nothing,
}

pub(super) fn undecodable(problem: String) -> Outcome {
    Outcome::Failed(
        HandlerError::fatal(format!("the record does not decode: {problem}")).code("decode"),
    )
}

impl<R: Record> RecordSource<R> {
    pub(super) async fn conclude(
        &self,
        lease: &Lease<Hold>,
        outcome: Outcome,
        cx: &RecordContext,
        control: &Control,
    ) {
        let records = &self.records;
        let has_run = !matches!(outcome, Outcome::Untouched);
        let (change, news) = match outcome {
            Outcome::Committed => (None, News::Completed),
            Outcome::Done => (Some(Change::Done(records.clock.now())), News::Completed),
            Outcome::Failed(error) => {
                let (change, news) = self.verdict(&error, cx);
                (Some(change), news)
            }
            Outcome::Interrupted if !self.worker.reclaim => (None, News::Nothing),
            Outcome::Untouched | Outcome::Interrupted => (
                Some(Change::Other(records.entering(&records.states.queued, records.clock.now()))),
                News::Nothing,
            ),
        };
        let settled = match change {
            Some(change) => self.store(lease, change, control).await,
            None => Settled::Stored,
        };
        let news = match settled {
            Settled::Stored => news,
            Settled::Refused(failure) => News::Dead(failure),
            Settled::Lost if has_run => News::Lost,
            Settled::Lost => News::Nothing,
        };
        let hooks = &self.worker.hooks;
        match news {
            News::Completed => {
                control.count(&self.settings().meter, |report| report.completed += 1);
                quietly(|| hooks.complete.as_ref().map(|hook| hook(cx)));
            }
            News::Retried(failure) => {
                control.count(&self.settings().meter, |report| report.retried += 1);
                quietly(|| hooks.retry.as_ref().map(|hook| hook(cx, &failure)));
            }
            News::Dead(failure) => {
                control.count(&self.settings().meter, |report| report.dead += 1);
                quietly(|| hooks.fail.as_ref().map(|hook| hook(cx, &failure)));
            }
            News::Deferred => control.count(&self.settings().meter, |report| report.deferred += 1),
            News::Lost => {
                let part = &self.settings().name;
                tracing::warn!(part, "a record's lease was lost, and its outcome dropped");
                control.count(&self.settings().meter, |report| report.lost += 1);
            }
            News::Nothing => {}
        }
    }

    fn verdict(&self, error: &HandlerError, cx: &RecordContext) -> (Change, News) {
        let (records, fields, now) =
            (&self.records, &self.records.fields, self.records.clock.now());
        let queued_for = |due_at: Timestamp| {
            let mut next_retry = lock(&self.next_retry);
            *next_retry = Some(next_retry.map_or(due_at, |sooner| sooner.min(due_at)));
            let queued = records
                .entering(&records.states.queued, now)
                .set(&fields.available_at, records.time_format.encode(due_at));
            queued.remove([fields.crashes.as_str()])
        };
        let attempt =
            Attempt { part: &self.settings().name, event_type: None, number: cx.attempt, now };
        let (patch, news) = match error.verdict(&self.worker.retry, attempt) {
            Verdict::Defer(due_at) => return (Change::Other(queued_for(due_at)), News::Deferred),
            Verdict::Retry(due_at, failure) => (
                queued_for(due_at).set(&fields.last_error, &failure.message),
                News::Retried(failure),
            ),
            Verdict::GiveUp(failure) => {
                (records.failed(&failure.message, now), News::Dead(failure))
            }
        };
        let counted = Counter::at(&cx.document, &fields.attempt)
            .map_or(1.into(), |counter| counter.plus_one());
        (Change::Other(patch.set(&fields.attempt, counted)), news)
    }

    /// Tries for the length of a lease.
    async fn store(&self, lease: &Lease<Hold>, change: Change, control: &Control) -> Settled {
        let (hold, settings) = (lease.pin().await, self.settings());
        let settlement = Settlement { hold: hold.clone(), change };
        let write =
            || async { self.settler.submit(settlement.clone()).await.unwrap_or(Ok(Settled::Lost)) };
        control.persist(&settings.name, settings.timing.lease, write).await.unwrap_or(Settled::Lost)
    }
}
