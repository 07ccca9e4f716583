//! Subscribers whose handlers commit together with their deliveries.

use std::sync::Arc;

use futures::future::BoxFuture;
use mongodb::ClientSession;
use serde::de::DeserializeOwned;

use super::{
    AnySubscriber, Handler, HandlerList, Handlers, Policy, TransactionalFn, decode, names,
    subscriber_settings,
};
use crate::{Context, Event, Failure, HandlerResult, Tx};

/// A subscriber whose handlers take effect exactly once: what they write through the transaction,
/// and what they publish, commits together with the delivery's completion.
///
/// A handler may be *called* more than once, so keep out of it whatever a rollback does not undo.
///
/// ```no_run
/// # #[derive(serde::Serialize, serde::Deserialize)] struct Placed { order: String }
/// # impl relaybus::Event for Placed { const NAME: &str = "order.placed"; }
/// # use relaybus::mongodb::{Database, bson::doc};
/// # use relaybus::{Context, HandlerResult, Tx, TxSubscriber};
/// async fn invoice(db: Database, event: Placed, _: Context, tx: &mut Tx) -> HandlerResult {
///     db.collection("invoices").insert_one(doc! { "_id": event.order }).session(tx.session()).await?;
///     Ok(())
/// }
/// # fn run(db: Database) {
/// let invoices = TxSubscriber::new("invoices", db).on(invoice);
/// # }
/// ```
#[must_use]
pub struct TxSubscriber<T, S: Send + 'static = ClientSession> {
    state: T,
    policy: Policy,
    handlers: HandlerList<TransactionalFn<S>>,
}

/// A transactional handler. Like [`TxFn`](crate::TxFn), every async function and closure with the
/// right signature and a future that is `Send` implements it.
pub trait TxHandler<'t, S: Send + 'static, T, E, R>:
    FnOnce(T, E, Context, &'t mut Tx<S>) -> Self::Fut
{
    /// What calling it returns.
    type Fut: Future<Output = R> + Send;
}

impl<'t, S: Send + 'static, T, E, R, F, Fut> TxHandler<'t, S, T, E, R> for F
where
    F: FnOnce(T, E, Context, &'t mut Tx<S>) -> Fut,
    Fut: Future<Output = R> + Send,
{
    type Fut = Fut;
}

/// Like [`TxHandler`], for a transactional batch handler.
pub trait TxBatchHandler<'t, S: Send + 'static, T, E>:
    FnOnce(T, Vec<(E, Context)>, &'t mut Tx<S>) -> Self::Fut
{
    /// What calling it returns.
    type Fut: Future<Output = HandlerResult> + Send;
}

impl<'t, S: Send + 'static, T, E, F, Fut> TxBatchHandler<'t, S, T, E> for F
where
    F: FnOnce(T, Vec<(E, Context)>, &'t mut Tx<S>) -> Fut,
    Fut: Future<Output = HandlerResult> + Send,
{
    type Fut = Fut;
}

impl<T: Clone + Send + Sync + 'static, S: Send + 'static> TxSubscriber<T, S> {
    /// A subscriber with no handlers yet. Its deliveries are stored under `id`, so keep that fixed.
    pub fn new(id: impl Into<String>, state: T) -> Self {
        Self { state, policy: Policy::new(id.into(), 4), handlers: Vec::new() }
    }

    /// Handles the events of type `E`.
    pub fn on<E, F>(self, handler: F) -> Self
    where
        E: Event,
        F: AsyncFnOnce(T, E, Context, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.on_named_future(names::<E>(), handler)
    }

    /// Handles the events of a name or a pattern, as [`Subscriber::on_matching`](super::Subscriber::on_matching) does.
    pub fn on_matching<P, F>(self, pattern: &str, handler: F) -> Self
    where
        P: DeserializeOwned + Send + 'static,
        F: AsyncFnOnce(T, P, Context, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxHandler<'t, S, T, P, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.on_named_future(vec![pattern.trim().into()], handler)
    }

    fn on_named_future<E: DeserializeOwned + Send + 'static, F>(
        self,
        names: Vec<String>,
        handler: F,
    ) -> Self
    where
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.add(names, false, move |state, mut batch, tx| {
            let (handler, (event, cx)) = (handler.clone(), batch.remove(0));
            Box::pin(async move { handler(state, event, cx, tx).await })
        })
    }

    #[cfg(feature = "mail")]
    pub(crate) fn on_boxed<E: Event, F>(self, handler: F) -> Self
    where
        F: for<'t> Fn(T, E, Context, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult>,
        F: Clone + Send + Sync + 'static,
    {
        self.on_named_future::<E, F>(names::<E>(), handler)
    }

    /// Handles the events of type `E` in batches, as [`Subscriber::on_batch`](super::Subscriber::on_batch)
    /// does, so that a projection can do one bulk write. A batch that fails is rolled back.
    ///
    /// What it publishes has no cause, unless it names one with [`caused_by`](crate::Draft::caused_by).
    pub fn on_batch<E, F>(self, handler: F) -> Self
    where
        E: Event,
        F: AsyncFnOnce(T, Vec<(E, Context)>, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxBatchHandler<'t, S, T, E> + Clone + Send + Sync + 'static,
    {
        self.on_named_batch(names::<E>(), handler)
    }

    /// Like [`on_batch`](Self::on_batch), for a [pattern](Self::on_matching). A batch may then hold
    /// several types.
    pub fn on_batch_matching<P, F>(self, pattern: &str, handler: F) -> Self
    where
        P: DeserializeOwned + Send + 'static,
        F: AsyncFnOnce(T, Vec<(P, Context)>, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxBatchHandler<'t, S, T, P> + Clone + Send + Sync + 'static,
    {
        self.on_named_batch(vec![pattern.trim().into()], handler)
    }

    fn on_named_batch<E: DeserializeOwned + Send + 'static, F>(
        self,
        names: Vec<String>,
        handler: F,
    ) -> Self
    where
        F: for<'t> TxBatchHandler<'t, S, T, E> + Clone + Send + Sync + 'static,
    {
        self.add(names, true, move |state, batch, tx| {
            let handler = handler.clone();
            Box::pin(async move { handler(state, batch, tx).await })
        })
    }

    fn add<E: DeserializeOwned, F>(
        mut self,
        names: Vec<String>,
        takes_batches: bool,
        handler: F,
    ) -> Self
    where
        F: for<'t> Fn(T, Vec<(E, Context)>, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult>,
        F: Send + Sync + 'static,
    {
        let state = self.state.clone();
        let call: Arc<TransactionalFn<S>> = Arc::new(move |contexts, tx| match decode(contexts) {
            Ok(batch) => handler(state.clone(), batch, tx),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        });
        self.handlers.extend(Handler::entries(names, call, takes_batches));
        self
    }

    /// The most events in one call of a batch handler. The default is 256.
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.policy.batch_size = batch_size;
        self
    }

    /// Gives each delivery a transaction of its own. By default, quick ones share a commit, and so
    /// wait for each other and run again if one of them fails.
    pub fn without_group_commit(mut self) -> Self {
        self.policy.group_commit = false;
        self
    }

    /// As [`Subscriber::on_dead_letter`](super::Subscriber::on_dead_letter).
    pub fn on_dead_letter<F>(self, hook: F) -> AnySubscriber<S>
    where
        F: AsyncFnOnce(T, Failure, Context, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxHandler<'t, S, T, Failure, HandlerResult> + Clone + Send + Sync + 'static,
    {
        let state = self.state.clone();
        AnySubscriber::<S>::from(self).with_hook::<T, F>(state, hook)
    }

    pub(crate) fn policy(&mut self) -> &mut Policy {
        &mut self.policy
    }

    subscriber_settings!();
}

impl<T, S: Send + 'static> From<TxSubscriber<T, S>> for AnySubscriber<S> {
    fn from(subscriber: TxSubscriber<T, S>) -> Self {
        Self::new(subscriber.policy, subscriber.handlers, Handlers::Transactional)
    }
}

opaque_debug!(TxSubscriber<T, S> where S: Send + 'static);
