//! What both kinds of transaction can do.

use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::{CancelOutcome, IntoDraft, Joined, Publish, Published, Tx, When};
use crate::{Result, Schedule};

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

/// Implements [`Publisher`] by the type's own methods.
macro_rules! publisher {
    ($transaction:ty) => {
        impl<S: Send + 'static> sealed::Sealed for $transaction {}

        impl<S: Send + 'static> Publisher<S> for $transaction {
            fn session(&mut self) -> &mut S {
                self.session()
            }

            fn publish<M>(&mut self, event: impl IntoDraft<M>) -> Publish<'_, S> {
                self.publish(event)
            }

            fn publish_all<M>(
                &mut self,
                events: impl IntoIterator<Item: IntoDraft<M>>,
            ) -> BoxFuture<'_, Result<Vec<Published>>> {
                self.publish_all(events)
            }

            fn cancel(&mut self, id: impl AsRef<str>) -> BoxFuture<'_, Result<CancelOutcome>> {
                Box::pin(self.cancel(id.as_ref().to_owned()))
            }

            fn set_timer<M>(
                &mut self,
                name: impl Into<String>,
                when: impl Into<When>,
                event: impl IntoDraft<M>,
            ) -> BoxFuture<'_, Result<()>> {
                self.set_timer(name, when, event)
            }

            fn cancel_timer(
                &mut self,
                name: &str,
                key: &str,
            ) -> BoxFuture<'_, Result<CancelOutcome>> {
                self.cancel_timer(name, key)
            }

            fn set_schedule(&mut self, schedule: Schedule) -> BoxFuture<'_, Result<()>> {
                self.set_schedule(schedule)
            }

            fn remove_schedule(&mut self, name: &str) -> BoxFuture<'_, Result<bool>> {
                self.remove_schedule(name)
            }
        }
    };
}

publisher!(Tx<S>);
publisher!(Joined<'_, S>);
