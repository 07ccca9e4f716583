//! One attempt at a record.
//!
//! A transactional handler's record is completed *after* the handler, in the same transaction. So
//! the application can still change or cancel the record meanwhile, and the commit then fails.

use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::Bson;
use tracing::Instrument;

use super::schema::{Counter, get};
use super::settle::{Change, Settlement};
use super::source::{RecordSource, Run};
use super::store::Hold;
use super::worker::{Handler, TransactionalFn};
use super::{Record, RecordContext};
use crate::clock::Timestamp;
use crate::error::wraps_transient;
use crate::handler::Next;
use crate::session::{Attempts, Setback};
use crate::task::{DATABASE_WAIT, detached, lock, quietly};
use crate::telemetry::spans::Process;
use crate::worker::{Control, Halt, Lease, Slot, Source};
use crate::{Error, Failure, HandlerError, RelayBus, Tx};

/// How an attempt ended.
enum Outcome {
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

/// What follows once an outcome is stored.
enum News {
    Completed,
    Retried(Failure),
    Deferred,
    Dead(Failure),
    Nothing,
}

fn undecodable(problem: String) -> Outcome {
    Outcome::Failed(
        HandlerError::fatal(format!("the record does not decode: {problem}")).code("decode"),
    )
}

impl<R: Record> RecordSource<R> {
    pub(super) async fn work(&self, lease: &Arc<Lease<Hold>>, run: Run<R>, mut slot: Slot) {
        let Run { document, record, permit: _until_settled } = run;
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
        if let Some(Bson::DateTime(due_at)) = get(&cx.document, &self.records.fields.available_at) {
            let lag = self.records.clock.now().since(Timestamp(due_at.timestamp_millis()));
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

    async fn transact(
        &self,
        bus: &RelayBus,
        handler: &TransactionalFn<R>,
        lease: &Lease<Hold>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> Outcome {
        let mut tx = match bus.session().await {
            Ok(session) => Tx::new(bus, session),
            Err(error) => return error.into(),
        };
        let _no_renewal = lease.pin().await;
        let mut attempts = Attempts::within(self.worker.handler_timeout());
        let outcome = loop {
            let result = self.try_once(&mut tx, handler, lease, cx, slot).await;
            let result = tx.vet(result).await;
            match attempts.conclude(&mut tx.session, result).await {
                Some(Ok(())) => break Outcome::Committed,
                Some(Err(outcome)) => break outcome,
                None => {}
            }
        };
        if matches!(outcome, Outcome::Committed) {
            tx.wake_subscribers();
        }
        // The lease names the session until it is settled, and whoever finds it expired kills that.
        if !matches!(outcome, Outcome::Committed) || !lease.is_usable() {
            bus.retire(tx.session);
        }
        outcome
    }

    async fn try_once(
        &self,
        tx: &mut Tx,
        handler: &TransactionalFn<R>,
        lease: &Lease<Hold>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> Result<(), Setback<Outcome>> {
        let records = &self.records;
        tx.session.revive().await?;
        let (extender, holds, length, session_id) =
            (records.clone(), [cx.hold.clone()], cx.lease_length, tx.session.id());
        let extending = detached(DATABASE_WAIT, async move {
            let until = extender.clock.synced().await? + length;
            Ok((extender.extend(&holds, until, session_id).await? == [true], until))
        });
        let (is_held, until) = match extending.await {
            Ok(extended) => extended,
            Err(error) if error.is_refusal() => return Err(error.into()),
            Err(error) => {
                slot.back_off(&self.settings().name, "begin", &error).await;
                return Err(Setback::Final(Outcome::Untouched));
            }
        };
        lease.renewed(is_held, until);

        // The record is read afresh on each try, and the guard's limits cover the queue's steps too.
        let (mut early, mut is_settled) = (None, false);
        let whole = async {
            tx.begin().await?;
            let record =
                match records.read::<R>(tx.session(), &[cx.id()], &cx.hold.token).await?.pop() {
                    Some((_, Ok(record))) => record,
                    other => {
                        early = Some(
                            other
                                .and_then(|read| read.1.err())
                                .map_or(Outcome::Untouched, undecodable),
                        );
                        return Ok(());
                    }
                };
            handler(record, cx.clone(), &mut *tx).await?;
            tx.require_open().await?;
            let done =
                records.done(records.clock.now()).on([cx.id()], records.owned(&cx.hold.token));
            is_settled = records.write_in(&mut tx.session.conn()?, vec![done]).await? == 1;
            Ok(())
        };
        let returned = slot
            .guard_handler(&[lease], self.worker.handler_timeout(), &cx.cancellation, whole)
            .await;
        if returned.is_err() {
            tx.session.reset().await;
        }
        match returned {
            Ok(Ok(())) if is_settled => Ok(()),
            Ok(Ok(())) if early.is_none() => {
                let problem = "the handler changed the record's state or lease; use `release_on_return` for that";
                Err(Setback::Final(Outcome::Failed(
                    HandlerError::fatal(problem).code("transaction"),
                )))
            }
            Ok(Ok(())) | Err(Halt::Interrupted) => {
                Err(Setback::Final(early.unwrap_or(Outcome::Untouched)))
            }
            Ok(Err(error)) if wraps_transient(error.as_ref()) => Err(Setback::Transient),
            Ok(Err(error)) | Err(Halt::Failed(error)) => {
                Err(Setback::Final(Outcome::Failed(error)))
            }
        }
    }

    async fn conclude(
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
        if let Some(change) = change
            && !self.store(lease, change, control).await
        {
            if has_run {
                tracing::warn!(
                    part = self.settings().name,
                    "a record's lease was lost, and its outcome dropped"
                );
                control.count(&self.settings().meter, |report| report.lost += 1);
            }
            return;
        }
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
            News::Nothing => {}
        }
    }

    fn verdict(&self, error: &HandlerError, cx: &RecordContext) -> (Change, News) {
        let (records, fields, now) =
            (&self.records, &self.records.fields, self.records.clock.now());
        let queued_in = |delay: Duration| {
            let due_at = now + delay;
            let mut next_retry = lock(&self.next_retry);
            *next_retry = Some(next_retry.map_or(due_at, |sooner| sooner.min(due_at)));
            let queued =
                records.entering(&records.states.queued, now).set(&fields.available_at, due_at);
            queued.remove([fields.crashes.as_str()])
        };
        let (failure, part, attempt) =
            (Failure::new(error.code, error, now), &self.settings().name, cx.attempt);
        let (patch, news) = match (error.next, error.wait(&self.worker.retry, attempt)) {
            (Next::Defer(_), Some(delay)) => {
                return (Change::Other(queued_in(delay)), News::Deferred);
            }
            (_, Some(delay)) => {
                tracing::warn!(part, attempt, code = error.code, ?delay, "a handler failed");
                (queued_in(delay).set(&fields.last_error, &failure.message), News::Retried(failure))
            }
            (_, None) => {
                tracing::error!(part, attempt, code = error.code, "a handler failed for good");
                (records.failed(&failure.message, now), News::Dead(failure))
            }
        };
        let counted = Counter::at(&cx.document, &fields.attempt)
            .map_or(1.into(), |counter| counter.plus_one());
        (Change::Other(patch.set(&fields.attempt, counted)), news)
    }

    /// Tries for the length of a lease.
    async fn store(&self, lease: &Lease<Hold>, change: Change, control: &Control) -> bool {
        let (hold, settings) = (lease.pin().await, self.settings());
        let settlement = Settlement { hold: hold.clone(), change };
        let write = || async { self.settler.submit(settlement.clone()).await.unwrap_or(Ok(false)) };
        control.persist(&settings.name, settings.timing.lease, write).await.unwrap_or(false)
    }
}
