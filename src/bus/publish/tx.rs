//! The handles that events are published through.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::draft::{Options, event_options};
use super::{CancelOutcome, Draft, IntoDraft, Published};
use crate::session::{Conn, Session, Setback};
use crate::store::StoredEvent;
use crate::{Error, RelayBus, Result, limits};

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
    state: TxState,
}

/// The caller's own transaction, as [`RelayBus::join`] lends it to the bus.
pub struct Joined<'s, S = ClientSession> {
    bus: &'s RelayBus<S>,
    session: &'s mut S,
    state: TxState,
}

#[derive(Default)]
pub(super) struct TxState {
    /// The event that is being handled.
    pub cause: Option<Arc<StoredEvent>>,
    /// The subscribers to wake after the commit.
    pub to_wake: BTreeSet<String>,
    damage: Option<Damage>,
}

#[derive(Clone, Copy, PartialEq)]
enum Damage {
    Transient,
    Lasting,
}

impl TxState {
    /// Runs operations on the session. Unless they succeed, the transaction must not commit.
    pub async fn track<T>(&mut self, operations: impl Future<Output = Result<T>>) -> Result<T> {
        match self.damage.replace(Damage::Lasting) {
            None => {}
            Some(Damage::Lasting) => return Err(Error::PublishInterrupted),
            Some(Damage::Transient) => {
                self.damage = Some(Damage::Transient);
                return Err(Error::Conflict);
            }
        }
        let result = operations.await;
        self.damage = match &result {
            Ok(_) => None,
            Err(error) if error.is_transient() => Some(Damage::Transient),
            Err(_) => Some(Damage::Lasting),
        };
        result
    }
}

/// One call's use of a transaction.
pub(super) struct Scope<'t, S> {
    pub bus: &'t RelayBus<S>,
    pub conn: Conn<'t, S>,
    pub state: &'t mut TxState,
}

impl<S: Send + 'static> Scope<'_, S> {
    /// After a commit or an abort, the driver would silently run each write by itself.
    pub async fn require_transaction(&mut self) -> Result<()> {
        let is_open = self.bus.backend().own.in_transaction(self.conn.session).await;
        if is_open { Ok(()) } else { Err(Error::NoTransaction) }
    }
}

/// What can be done in a transaction, for a type whose `scope` method lends one.
macro_rules! publishing {
    () => {
        /// Publishes an event when awaited. Set its options first.
        pub fn publish<M>(&mut self, event: impl IntoDraft<M>) -> Publish<'_, S> {
            Publish { scope: self.scope(), draft: event.into_draft() }
        }

        /// Publishes many events in order, for the round trips of one. Use [`Draft`]s to mix types
        /// or to set options. If any event is refused, none is published.
        pub fn publish_all<M>(
            &mut self,
            events: impl IntoIterator<Item: IntoDraft<M>>,
        ) -> BoxFuture<'_, Result<Vec<Published>>> {
            let events = events.into_iter().take(limits::BATCH_EVENTS + 1);
            Box::pin(self.scope().append(events.map(IntoDraft::into_draft).collect()))
        }

        /// Cancels a delayed event for all its subscribers, unless it is due. The publishers of
        /// its key may have to wait for this transaction.
        pub async fn cancel(&mut self, event_id: impl AsRef<str>) -> Result<CancelOutcome> {
            self.scope().cancel(event_id.as_ref()).await
        }
    };
}

impl<S: Send + 'static> Tx<S> {
    /// The session to pass to every operation that belongs to the transaction. Leave the commit
    /// and the abort to the bus.
    pub fn session(&mut self) -> &mut S {
        self.session.raw()
    }

    publishing!();

    fn scope(&mut self) -> Scope<'_, S> {
        let conn = Conn { session: self.session.raw(), in_transaction: true };
        Scope { bus: &self.bus, conn, state: &mut self.state }
    }

    pub(crate) fn new(bus: &RelayBus<S>, session: Session<S>) -> Self {
        Self { bus: bus.clone(), session, state: TxState::default() }
    }

    pub(crate) async fn begin(&mut self) -> Result<()> {
        self.state = TxState::default();
        self.session.begin().await
    }

    /// Fails if the work has committed or aborted the transaction by itself.
    pub(crate) async fn require_open(&mut self) -> Result<()> {
        self.scope().require_transaction().await
    }

    pub(in crate::bus) fn set_cause(&mut self, event: Option<Arc<StoredEvent>>) {
        self.state.cause = event;
    }

    /// The result of the work, overruled if the work ignored a publish that went wrong.
    pub(crate) async fn vet<T, E: From<Error>>(
        &mut self,
        result: Result<T, Setback<E>>,
    ) -> Result<T, Setback<E>> {
        match self.state.damage {
            None => result,
            Some(Damage::Transient) => Err(Setback::Transient),
            Some(Damage::Lasting) => {
                self.session.reset().await;
                result.and_then(|_| Err(Error::PublishInterrupted.into()))
            }
        }
    }

    pub(crate) fn wake_subscribers(&self) {
        self.state.to_wake.iter().for_each(|subscriber| self.bus.0.wakes.wake(Some(subscriber)));
    }
}

impl<S: Send + 'static> RelayBus<S> {
    /// Publishes inside a transaction that the caller has started, and will commit or retry.
    ///
    /// The session must belong to the bus's client. If a call on the result fails with a database
    /// error or is dropped, abort the transaction: the bus cannot stop you from committing half of
    /// a publish.
    pub fn join<'s>(&'s self, session: &'s mut S) -> Joined<'s, S> {
        Joined { bus: self, session, state: TxState::default() }
    }
}

impl<S: Send + 'static> Joined<'_, S> {
    /// The caller's session.
    pub fn session(&mut self) -> &mut S {
        self.session
    }

    publishing!();

    fn scope(&mut self) -> Scope<'_, S> {
        // The caller may have aborted and begun again, so no call judges by an earlier one.
        self.state = TxState::default();
        let conn = Conn { session: &mut *self.session, in_transaction: true };
        Scope { bus: self.bus, conn, state: &mut self.state }
    }
}

/// A publish that is still taking options. It does nothing until it is awaited.
#[must_use = "an event is published only when this is awaited"]
pub struct Publish<'t, S = ClientSession> {
    scope: Scope<'t, S>,
    draft: Draft,
}

impl<S> Publish<'_, S> {
    fn options(&mut self) -> &mut Options {
        &mut self.draft.options
    }

    event_options!();
}

impl<'t, S: Send + 'static> IntoFuture for Publish<'t, S> {
    type Output = Result<Published>;
    type IntoFuture = BoxFuture<'t, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { Ok(self.scope.append(vec![self.draft]).await?.remove(0)) })
    }
}

opaque_debug!(Tx<S> where S: Send + 'static);
opaque_debug!(Joined<'s, S>);
opaque_debug!(Publish<'t, S>);
