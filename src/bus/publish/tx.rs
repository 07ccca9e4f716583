//! The handles that events are published through.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;
use uuid::Uuid;

use super::append::{self, Firing, Published};
use super::call::PublishCall;
use super::draft::{Checked, Draft, Options, check_batch, event_options};
use super::schedules::set_schedule;
use super::scope::{Interruption, TxScope, TxState};
use crate::common::error::chain;
use crate::common::handler::ENDED_BY_HANDLER;
use crate::common::session::{Attempts, Session, Transient, TxFailure};
use crate::common::task::detached;
use crate::store::{ScheduleTerms, StoredEvent, StoredSchedule};
use crate::worker::{HandlerStopped, Slot};
use crate::{Error, HandlerError, HandlerResult, RelayBus, Result};

/// After a timeout, how long a test read may take. If it gets no answer in this time, the timeout
/// is blamed on the database and not on the work.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// An open transaction of [`RelayBus::transaction`] or of a transactional handler.
///
/// It is only ever lent, so nothing can publish through it after the transaction has ended:
///
/// ```compile_fail,E0521
/// # use relaybus::{Draft, Tx};
/// fn publish_later(tx: &mut Tx, event: Draft) {
///     tokio::spawn(async move { tx.publish(event).await });
/// }
/// ```
pub struct Tx<S: Send + 'static = ClientSession> {
    bus: RelayBus<S>,
    pub(crate) session: Session<S>,
    pub(super) state: TxState,
}

/// The caller's own transaction, as [`RelayBus::join`] lends it to the bus.
pub struct Joined<'s, S = ClientSession> {
    bus: &'s RelayBus<S>,
    session: &'s mut S,
    state: TxState,
}

impl<S: Send + 'static> Tx<S> {
    pub(super) fn call(&mut self) -> PublishCall<'_, S> {
        PublishCall::new(self.scope())
    }

    pub(super) fn scope(&mut self) -> TxScope<'_, S> {
        TxScope::new(&self.bus, self.session.raw(), &mut self.state)
    }

    pub(crate) fn new(bus: &RelayBus<S>, session: Session<S>) -> Self {
        Self { bus: bus.clone(), session, state: TxState::default() }
    }

    pub(crate) async fn begin(&mut self) -> Result<()> {
        self.state = TxState { turns: self.state.turns.take(), ..TxState::default() };
        self.session.begin().await
    }

    /// The id under which a lease names the session of the next transaction.
    pub(crate) async fn name_session(&mut self) -> Result<Option<Uuid>> {
        self.session.revive().await?;
        Ok(self.bus.name_session(&mut self.session))
    }

    /// Begins a handler's transaction. If it is guarded, only the crate can commit it.
    pub(crate) async fn begin_for_handler(&mut self, is_guarded: bool) -> Result<()> {
        self.state = TxState::default();
        let backend = self.bus.backend();
        self.session.begin_with(if is_guarded { &backend.guarded } else { &backend.own }).await
    }

    /// Returns the handler's result, or an error if the handler has committed or aborted the
    /// transaction itself. Any later write in the session would then commit on its own.
    pub(crate) async fn unless_ended(&mut self, returned: HandlerResult) -> HandlerResult {
        if self.bus.backend().own.in_transaction(self.session.raw()).await {
            return returned;
        }
        // The server may have rejected the handler's commit or abort, and still have the
        // transaction open.
        self.session.reset().await;
        let problem = "the handler committed or aborted `tx.session()`; leave both to the bus";
        Err(HandlerError::retry(problem).code(ENDED_BY_HANDLER))
    }

    /// Passes on the result of a handler's call. If the handler was stopped, its session is reset,
    /// since an operation may still be in flight. A handler that timed out while the database was
    /// unreachable is not to blame, and counts as interrupted.
    pub(crate) async fn after_handler(
        &mut self,
        returned: Result<HandlerResult, HandlerStopped>,
        slot: &Slot,
        part: &str,
    ) -> Result<HandlerResult, HandlerStopped> {
        let has_timed_out = match &returned {
            Ok(Ok(())) => false,
            Ok(Err(error)) => chain(error.as_ref())
                .any(|cause| matches!(cause.downcast_ref(), Some(Error::Timeout { .. }))),
            Err(stopped) => stopped.is_timeout(),
        };
        let is_excused = has_timed_out && !self.bus.answers().await;
        if is_excused || returned.is_err() {
            self.session.reset().await;
        }
        if is_excused {
            slot.back_off(part, "commit", &Error::Timeout { limit: ANSWER_WAIT }).await;
            return Err(HandlerStopped::Interrupted);
        }
        returned
    }

    pub(in crate::bus) fn set_cause(&mut self, event: Option<Arc<StoredEvent>>) {
        self.state.cause = event;
    }

    /// Returns the result of the work, or a failure if the work ignored a publish that failed or
    /// was dropped.
    pub(crate) async fn fail_if_interrupted<T, E: From<Error>>(
        &mut self,
        result: Result<T, TxFailure<E>>,
    ) -> Result<T, TxFailure<E>> {
        match self.state.interruption {
            None => result,
            Some(Interruption::Transient) if matches!(result, Err(TxFailure::Transient(_))) => {
                result
            }
            Some(Interruption::Transient) => Err(TxFailure::Transient(Transient::Conflict)),
            Some(Interruption::Lasting) => {
                self.session.reset().await;
                result.and_then(|_| Err(Error::PublishInterrupted.into()))
            }
        }
    }

    pub(in crate::bus) async fn fire(&mut self, firings: &[Firing]) -> Result<()> {
        append::fire(&mut self.scope(), firings).await
    }

    /// Publishes the drafts in order. If some have the id of a different event, it publishes none,
    /// and returns the positions of those drafts.
    pub(in crate::bus) async fn adopt(&mut self, drafts: Vec<Checked>) -> Result<Vec<usize>> {
        let reused = append::add(&mut self.scope(), drafts).await?.err().unwrap_or_default();
        Ok(reused.into_iter().map(|(position, _)| position).collect())
    }

    pub(in crate::bus) async fn store_schedule(
        &mut self,
        terms: ScheduleTerms,
    ) -> Result<Option<StoredSchedule>> {
        self.call().run(Ok(terms), |scope, terms| set_schedule(scope, terms).boxed()).await
    }

    /// Runs the crate's own work, and again after a transient error, as `Session::transact` does.
    pub(in crate::bus) async fn run<C: Sync, T>(
        &mut self,
        attempts: &mut Attempts,
        context: &C,
        work: impl for<'a> Fn(&'a C, &'a mut Self) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        loop {
            let result = match self.begin().await {
                Ok(()) => work(context, self).await,
                Err(error) => Err(error),
            };
            let result = result.map_err(TxFailure::from);
            if let Some(outcome) = attempts.conclude(&mut self.session, result).await {
                return outcome.inspect(|_| self.wake_subscribers());
            }
        }
    }

    pub(in crate::bus) fn bus(&self) -> RelayBus<S> {
        self.bus.clone()
    }

    pub(crate) fn wake_subscribers(&mut self) {
        for origin in self.state.due_soon.drain(..) {
            self.bus.0.wakes.firing(origin).notify_one();
        }
        self.bus.0.wakes.tell_published(std::mem::take(&mut self.state.inserted));
        self.state.hints.drain(..).for_each(|hint| self.bus.0.wakes.hint(hint));
    }
}

impl<S: Send + 'static> RelayBus<S> {
    /// Publishes inside a transaction that the caller has started, and will commit or retry.
    ///
    /// The session must belong to the bus's client. If a call on the result fails halfway or is
    /// dropped, the transaction is rolled back, and its commit fails with a transient error. The
    /// session may then have been exchanged for another, whose default options for transactions
    /// are the bus's.
    ///
    /// ```no_run
    /// # #[derive(serde::Serialize, serde::Deserialize)] struct Placed { order: String }
    /// # impl relaybus::Event for Placed { const NAME: &str = "order.placed"; }
    /// # async fn run(bus: relaybus::RelayBus, client: relaybus::mongodb::Client) -> anyhow::Result<()> {
    /// let mut session = client.start_session().await?;
    /// session.start_transaction().await?;
    /// bus.join(&mut session).publish(Placed { order: "o1".into() }).await?;
    /// session.commit_transaction().await?;
    /// # Ok(()) }
    /// ```
    pub fn join<'s>(&'s self, session: &'s mut S) -> Joined<'s, S> {
        Joined { bus: self, session, state: TxState::default() }
    }

    /// Whether the database answers at this moment.
    pub(in crate::bus) async fn answers(&self) -> bool {
        let store = self.backend().store.clone();
        detached(ANSWER_WAIT, async move { store.peek().await }).await.is_ok()
    }
}

impl<S: Send + 'static> Joined<'_, S> {
    pub(super) fn call(&mut self) -> PublishCall<'_, S> {
        // The caller may have aborted and started a new transaction, so no call may use the state
        // of an earlier call.
        self.state = TxState::default();
        PublishCall::joined(self.scope())
    }

    pub(super) fn scope(&mut self) -> TxScope<'_, S> {
        TxScope::new(self.bus, self.session, &mut self.state)
    }
}

/// A publish that is still taking options. It does nothing until it is awaited.
#[must_use = "an event is published only when this is awaited"]
pub struct Publish<'t, S: Send + 'static = ClientSession> {
    pub(super) call: PublishCall<'t, S>,
    pub(super) draft: Draft,
}

impl<S: Send + 'static> Publish<'_, S> {
    fn options(&mut self) -> &mut Options {
        &mut self.draft.options
    }

    event_options!();
}

impl<'t, S: Send + 'static> IntoFuture for Publish<'t, S> {
    type Output = Result<Published>;
    type IntoFuture = BoxFuture<'t, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let drafts = check_batch([self.draft]);
        self.call.run(drafts, |scope, drafts| {
            Box::pin(async move { Ok(append::publish(scope, drafts).await?.remove(0)) })
        })
    }
}

opaque_debug!(Tx<S> where S: Send + 'static);
opaque_debug!(Joined<'s, S>);
opaque_debug!(Publish<'t, S> where S: Send + 'static);
