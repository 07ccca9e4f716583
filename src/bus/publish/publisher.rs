//! What both kinds of transaction can do.

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::append::{self, Published};
use super::cancel::{CancelOutcome, cancel};
use super::draft::{IntoDraft, check_batch};
use super::schedules::{remove_schedule, set_schedule};
use super::timers::{When, cancel_timer, set_timer, timer_id};
use super::tx::{Joined, Publish, Tx};
use crate::bus::schedule::check_name;
use crate::{Result, Schedule, limits};

/// Either kind of transaction, so that one function can serve a handler, a closure of
/// [`transaction`](crate::RelayBus::transaction) and a caller of [`join`](crate::RelayBus::join).
///
/// ```no_run
/// # use relaybus::mongodb::{Collection, bson::{Document, doc}};
/// # use relaybus::{Draft, Publisher};
/// async fn credit(tx: &mut impl Publisher, credits: &Collection<Document>, event: Draft) -> anyhow::Result<()> {
///     credits.insert_one(doc! { "cents": 1250 }).session(tx.session()).await?;
///     tx.publish(event).await?;
///     Ok(())
/// }
/// ```
pub trait Publisher<S: Send + 'static = ClientSession>: Send + sealed::Sealed {
    /// See [`Tx::session`].
    fn session(&mut self) -> &mut S;

    /// See [`Tx::publish`].
    fn publish<M>(&mut self, event: impl IntoDraft<M>) -> Publish<'_, S>;

    /// See [`Tx::publish_all`].
    fn publish_all<M>(
        &mut self,
        events: impl IntoIterator<Item: IntoDraft<M>>,
    ) -> BoxFuture<'_, Result<Vec<Published>>>;

    /// See [`Tx::cancel`].
    fn cancel(&mut self, event_id: impl AsRef<str>) -> BoxFuture<'_, Result<CancelOutcome>>;

    /// See [`Tx::set_timer`].
    fn set_timer<M>(
        &mut self,
        name: impl Into<String>,
        when: impl Into<When>,
        event: impl IntoDraft<M>,
    ) -> BoxFuture<'_, Result<()>>;

    /// See [`Tx::cancel_timer`].
    fn cancel_timer(&mut self, name: &str, key: &str) -> BoxFuture<'_, Result<CancelOutcome>>;

    /// See [`Tx::set_schedule`].
    fn set_schedule(&mut self, schedule: Schedule) -> BoxFuture<'_, Result<()>>;

    /// See [`Tx::remove_schedule`].
    fn remove_schedule(&mut self, name: &str) -> BoxFuture<'_, Result<bool>>;
}

mod sealed {
    pub trait Sealed {}
}

impl<S: Send + 'static> sealed::Sealed for Tx<S> {}
impl<S> sealed::Sealed for Joined<'_, S> {}

/// Defines the methods that `Tx` and `Joined` share. Each has them as its own too, so that a caller
/// need not import [`Publisher`].
macro_rules! publishing {
    ($($visibility:ident)?) => {
        /// The session to pass to every operation that belongs to the transaction. With a [`Tx`],
        /// leave the commit and the abort to the bus.
        $($visibility)? fn session(&mut self) -> &mut S {
            self.scope().conn.session
        }

        /// Publishes an event when awaited. Set its options first.
        $($visibility)? fn publish<M>(&mut self, event: impl IntoDraft<M>) -> Publish<'_, S> {
            Publish { call: self.call(), draft: event.into_draft() }
        }

        /// Publishes many events in order, for the round trips of one. Use [`Draft`](crate::Draft)s to mix types
        /// or to set options. If any event is refused, none is published.
        $($visibility)? fn publish_all<M>(
            &mut self,
            events: impl IntoIterator<Item: IntoDraft<M>>,
        ) -> BoxFuture<'_, Result<Vec<Published>>> {
            let drafts = check_batch(events.into_iter().map(IntoDraft::into_draft));
            self.call().run(drafts, |scope, drafts| append::publish(scope, drafts).boxed())
        }

        /// Cancels a delayed event for all its subscribers, unless it is due. The publishers of
        /// its key may have to wait for this transaction.
        $($visibility)? fn cancel(
            &mut self,
            event_id: impl AsRef<str>,
        ) -> BoxFuture<'_, Result<CancelOutcome>> {
            let id = event_id.as_ref();
            let id = limits::check_id("event id", id, limits::ID_BYTES).map(|()| id.to_owned());
            self.call().run(id, |scope, id| cancel(scope, id).boxed())
        }

        /// Sets a timer on the event's key, after a `Duration` or at a `SystemTime`. It does not
        /// hold back the key's other events. When it is due, it becomes an ordinary event of that
        /// key, once.
        ///
        /// It replaces the key's timer of the same name, as if that had been
        /// [cancelled](Self::cancel_timer). If a handler sets it, it does not fire before that
        /// subscriber has handled the key's earlier events.
        $($visibility)? fn set_timer<M>(
            &mut self,
            name: impl Into<String>,
            when: impl Into<When>,
            event: impl IntoDraft<M>,
        ) -> BoxFuture<'_, Result<()>> {
            let event = event.into_draft().into_template(None);
            let timer = event
                .and_then(|event| Ok((timer_id(&name.into(), &event.key)?, when.into(), event)));
            self.call()
                .run(timer, |scope, (id, when, event)| set_timer(scope, id, when, event).boxed())
        }

        /// Cancels a key's timer. If that has fired, its event is withdrawn from every subscriber that
        /// has not started it, unless the caller is that event's own handler.
        $($visibility)? fn cancel_timer(
            &mut self,
            name: &str,
            key: &str,
        ) -> BoxFuture<'_, Result<CancelOutcome>> {
            self.call().run(timer_id(name, key), |scope, id| cancel_timer(scope, id).boxed())
        }

        /// Stores a schedule, or replaces the terms of the one with its name. One that is paused stays so. In a
        /// handler, its ticks have the handled event's tenant unless they have their own.
        $($visibility)? fn set_schedule(&mut self, schedule: Schedule) -> BoxFuture<'_, Result<()>> {
            let terms = schedule.into_terms();
            let stored = self.call().run(terms, |scope, terms| set_schedule(scope, terms).boxed());
            Box::pin(async move { stored.await.map(drop) })
        }

        /// Deletes a schedule, and says whether there was one. The ticks that it has published stay. A handler that a
        /// [replay](crate::Operator::replay) has muted deletes nothing.
        $($visibility)? fn remove_schedule(&mut self, name: &str) -> BoxFuture<'_, Result<bool>> {
            let name = check_name(name).map(|()| name.to_owned());
            self.call().run(name, |scope, name| remove_schedule(scope, name).boxed())
        }
    };
}

impl<S: Send + 'static> Tx<S> {
    publishing!(pub);
}

impl<S: Send + 'static> Publisher<S> for Tx<S> {
    publishing!();
}

impl<S: Send + 'static> Joined<'_, S> {
    publishing!(pub);
}

impl<S: Send + 'static> Publisher<S> for Joined<'_, S> {
    publishing!();
}
