//! Calls a subscriber's hook for each of its dead letters, until the hook's transaction commits.
//!
//! The write that stores a dead letter also holds its key and marks its hook as due. From then on
//! the row's due time is the time of the hook's next call, and guards each step:
//!
//! 1. A worker takes the call by moving that time beyond the call's end, and names its session in
//!    the row. Whoever takes the next call kills that session, in case its process has died in the
//!    transaction.
//! 2. The hook runs, and the same transaction then removes the mark, if the due time is still this
//!    worker's. So the row is locked only for the moment before the commit.
//! 3. After a failure, the worker stores that and the time of the next call.
//!
//! Requeuing, cancelling or burying the dead letter removes the mark too, so a call that is under
//! way is rolled back.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, stream};

use super::blocked_tenants::LimitTerms;
use super::consumer::{Consumer, unopened};
use super::run::{Batch, Item};
use super::take::load;
use crate::bus::subscriber::DeadLetterFn;
use crate::common::clock::Timestamp;
use crate::common::retry::uncounted_backoff;
use crate::common::session::{Attempts, NotCommitted, TxFailure};
use crate::common::task::handling::Handling;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::common::telemetry;
use crate::store::{
    Change, Effect, FinalState, FreedKeys, Guard, PutOff, PutOffCause, PutOffQuery, Row,
};
use crate::worker::{Control, HandlerStopped, WorkerPart, guard};
use crate::{Context, Failure, HandlerError, Result, Tx};

/// How many calls run at once, each in a transaction.
const CALLS_AT_ONCE: usize = 4;
const PAGE_ROWS: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How long the row is reserved for a call if the previous call never ended. The hook may be what
/// kills its process, so it must not be repeated quickly.
const WAIT_AFTER_CRASHES: Duration = Duration::from_secs(600);

pub(super) struct HookRunner<S: Send + 'static> {
    pub consumer: Arc<Consumer<S>>,
    pub hook: Arc<DeadLetterFn<S>>,
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for HookRunner<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        loop {
            match self.call_all_due(&control).await {
                Err(error) if error.is_fatal() || control.draining => return Err(error),
                Err(error) => control.report_error(self.consumer.id(), "dead_letter_hook", &error),
                Ok(()) => {}
            }
            let goes_on = tokio::select! {
                biased;
                goes_on = control.rest(self.consumer.settings.timing.poll) => goes_on,
                () = self.consumer.new_dead_letter.notified() => true,
            };
            if !goes_on {
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> HookRunner<S> {
    /// Goes once through the dead letters whose hook is due, the oldest first.
    async fn call_all_due(self: &Arc<Self>, control: &Arc<Control>) -> Result<()> {
        let due_by = self.consumer.settings.clock.synced().await?;
        let mut since = Timestamp(0);
        while !control.stop.is_cancelled() {
            let page = detached(DATABASE_WAIT, self.clone().due_page(since, due_by)).await?;
            let Some(last) = page.last() else { break };
            since = last.row.first_due_at();
            let limit = self.time_limit() + 3 * DATABASE_WAIT;
            let calls =
                page.into_iter().map(|it| detached(limit, self.clone().call(it, control.clone())));
            let calls = stream::iter(Vec::from_iter(calls)).buffer_unordered(CALLS_AT_ONCE);
            let taken: Result<Vec<bool>> = calls.collect::<Vec<_>>().await.into_iter().collect();
            // Stop if no call was taken. Another worker is handling these rows, or they are
            // malformed and would be read again forever.
            if !taken?.contains(&true) {
                break;
            }
        }
        Ok(())
    }

    async fn due_page(self: Arc<Self>, since: Timestamp, due_by: Timestamp) -> Result<Vec<Item>> {
        let Consumer { bus, types, .. } = &*self.consumer;
        let subscriber = self.consumer.id();
        let subscription = bus.subscription(subscriber).await?;
        let due = Some((due_by, &subscription.open_among(types)[..]));
        let query =
            PutOffQuery { subscriber, cause: PutOffCause::Hook, since, due, limit: PAGE_ROWS };
        let rows = bus.store().put_off(&mut bus.session().await?.conn()?, &query).await?;
        let (generation, terms) = (subscription.generation, LimitTerms::of(&subscription));
        Ok(rows.into_iter().map(|row| Item { row, event: None, generation, terms }).collect())
    }

    /// A hook has as long as a lease, or the subscriber's own timeout if that is longer.
    fn time_limit(&self) -> Duration {
        self.consumer.settings.timing.lease.max(self.consumer.policy.timeout.unwrap_or_default())
    }

    /// Calls the hook for one dead letter. Returns `false` if this worker did not take the call.
    async fn call(self: Arc<Self>, mut item: Item, control: Arc<Control>) -> Result<bool> {
        if control.stop.is_cancelled() {
            return Ok(false);
        }
        let Consumer { bus, lanes, signals, .. } = &*self.consumer;
        let mut tx = Tx::new(bus, bus.lease_session().await?);
        let Some(taken_until) = self.take(&item.row, &mut tx, &control).await? else {
            return Ok(false);
        };
        let id = [item.row.event_id.as_str()].into();
        let event = load(&self.consumer.bus, &mut tx.session.conn()?, &id).await?.pop();
        let is_sealed =
            event.as_ref().is_some_and(|it| it.sealed.is_some() && it.unreadable.is_none());
        item.event = event.map(Arc::new);
        if is_sealed
            || bus.sealer().open_failures(&mut item.row).await.is_err_and(|it| !it.is_lasting)
        {
            return self.put_off(&item.row, taken_until, &unopened()).await.map(|()| true);
        }

        let mut freed = lanes.freed_keys();
        let mut attempts = Attempts::within(self.time_limit());
        let outcome = loop {
            let result = self.write(&item, taken_until, &mut tx, &mut freed, &control).await;
            if let Some(outcome) = tx.end_try(&mut attempts, result).await {
                break outcome;
            }
        };
        match outcome.map_err(NotCommitted::into_failure) {
            Ok(()) => {
                control.note_progress();
                let unparked = lanes.unpark(&mut tx.session.conn()?, freed).await;
                signals.ask_for_scan();
                unparked?;
            }
            Err(Some(error)) => self.put_off(&item.row, taken_until, &error).await?,
            Err(None) => tracing::debug!("a dead letter was taken from under its hook"),
        }
        Ok(true)
    }

    /// Takes the next call for this worker. Returns the row's new due time, or `None` if another
    /// worker was first.
    async fn take(
        &self,
        row: &Row,
        tx: &mut Tx<S>,
        control: &Control,
    ) -> Result<Option<Timestamp>> {
        let Consumer { bus, settings, .. } = &*self.consumer;
        let Some(mark) = row.put_off.as_deref() else { return Ok(None) };
        let mut span = self.time_limit() + settings.timing.lease / 3;
        if let Some(abandoned) = mark.session {
            span = span.max(WAIT_AFTER_CRASHES);
            if let Err(error) = bus.backend().own.kill(&[abandoned]).await {
                control.report_error(self.consumer.id(), "kill_sessions", &error);
            }
        }
        let until = self.consumer.now() + span;
        let put_off = PutOff { session: tx.name_session().await?, ..mark.clone() };
        Ok(self.reschedule(row, row.due_at, until, put_off).await?.then_some(until))
    }

    async fn write(
        &self,
        item: &Item,
        taken_until: Timestamp,
        tx: &mut Tx<S>,
        freed: &mut FreedKeys,
        control: &Control,
    ) -> Result<(), TxFailure<NotCommitted>> {
        let row = &item.row;
        tx.begin_for_handler(true).await?;
        // Somebody may have deleted the event, and then there is nothing to call the hook with.
        let cx = self.consumer.context(item, &control.hurry.child_token());
        if let (Some(cx), Some(failure)) = (cx, row.failures.last()) {
            let cx = Context { attempt: row.attempts.max(1), ..cx };
            let parts = vec![(0, std::slice::from_ref(item))];
            let alone = Batch::<()> { handler: None, is_for_many: false, parts };
            // Unlike a handler, a hook gets no special treatment when it withdraws a timer's
            // events.
            let handling = Handling { timer_events: Vec::new(), ..self.consumer.handling(&alone) };
            tx.set_cause(Some(cx.event.clone()));
            let call = tx.call_handler(Some(handling), |tx| (self.hook)(failure.clone(), cx, tx));
            let shutdown = control.hurry.cancelled();
            let mut returned = guard(call, self.time_limit(), shutdown, &control.first_panic).await;
            if returned.is_err() {
                tx.session.reset().await;
            }
            // A hook has no lease to give back. Only a stored failure brings its next call forward.
            if matches!(returned, Err(HandlerStopped::Interrupted)) {
                returned = Ok(Err(HandlerError::retry("its worker shut down").code("timeout")));
            }
            tx.check_call(returned).await?;
        }
        let done = FinalState::HookDone(self.consumer.lasting_dead_end(row));
        let change = guarded(row, taken_until, freed.finish(&row.target, done));
        match self.consumer.bus.apply(&mut tx.session.conn()?, &[change]).await? {
            // An operator or another worker has taken the dead letter over.
            0 => Err(TxFailure::Final(NotCommitted::Interrupted)),
            _ => Ok(()),
        }
    }

    async fn put_off(&self, row: &Row, taken_until: Timestamp, error: &HandlerError) -> Result<()> {
        let (part, event_id, code) = (self.consumer.id(), &row.event_id, error.code);
        tracing::error!(
            part,
            event_id,
            code,
            "a dead letter's hook failed, and will be called again"
        );
        telemetry::count_error("dead_letter_hook");
        let (now, since) = (self.consumer.now(), row.first_due_at());
        let answer = Some(Failure::new(code, error, now));
        let put_off = PutOff { answer, ..PutOff::new(PutOffCause::Hook, since) };
        let due_at = now + uncounted_backoff(now.since(since), LONGEST_WAIT);
        self.reschedule(row, taken_until, due_at, put_off).await.map(drop)
    }

    /// Moves the hook's next call to `due_at`, if the row's due time is still `seen`. Returns
    /// whether it was.
    async fn reschedule(
        &self,
        row: &Row,
        seen: Timestamp,
        due_at: Timestamp,
        put_off: PutOff,
    ) -> Result<bool> {
        let bus = &self.consumer.bus;
        let change = guarded(row, seen, Effect::RescheduleHook { due_at, put_off });
        Ok(bus.apply(&mut bus.session().await?.conn()?, &[change]).await? > 0)
    }
}

fn guarded(row: &Row, due_at: Timestamp, effect: Effect) -> Change {
    Change { targets: vec![row.target.clone()], guard: Guard::HookDueAt(due_at), effect }
}
