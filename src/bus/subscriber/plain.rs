//! Subscribers whose handlers run outside any transaction.

use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::{
    AnySubscriber, Handler, HandlerList, Handlers, PlainFn, Policy, decode, names,
    subscriber_settings,
};
use crate::{Context, Event, Failure, HandlerResult, Tx, TxHandler};

/// A subscriber whose handlers get each event at least once.
///
/// Every handler call gets a clone of the subscriber's state, `T`.
///
/// ```no_run
/// # #[derive(serde::Serialize, serde::Deserialize)] struct Placed { order: String }
/// # impl relaybus::Event for Placed { const NAME: &str = "order.placed"; }
/// let printer = relaybus::Subscriber::new("printer", ()).on(async |(), event: Placed, cx| {
///     println!("{}, on attempt {}", event.order, cx.attempt());
///     Ok(())
/// });
/// ```
#[must_use]
pub struct Subscriber<T> {
    state: T,
    policy: Policy,
    handlers: HandlerList<PlainFn>,
}

impl<T: Clone + Send + Sync + 'static> Subscriber<T> {
    /// A subscriber with no handlers yet. Its deliveries are stored under `id`, so keep that fixed.
    pub fn new(id: impl Into<String>, state: T) -> Self {
        Self { state, policy: Policy::new(id.into(), 16), handlers: Vec::new() }
    }

    /// Handles the events of type `E`.
    pub fn on<E, F, Fut>(self, handler: F) -> Self
    where
        E: Event,
        F: FnOnce(T, E, Context) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.add_single(names::<E>(), handler)
    }

    /// Handles the events of a type that is named at run time, of a prefix such as `order.*`, or of `*`. A
    /// pattern also gets the types that come into being later. An event goes to one handler: that of its name,
    /// or else that of the longest pattern. The payload may be a `serde_json::Value`, or whatever else fits.
    pub fn on_matching<P, F, Fut>(self, pattern: &str, handler: F) -> Self
    where
        P: DeserializeOwned,
        F: FnOnce(T, P, Context) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.add_single(vec![pattern.trim().into()], handler)
    }

    fn add_single<P: DeserializeOwned, F, Fut>(self, names: Vec<String>, handler: F) -> Self
    where
        F: FnOnce(T, P, Context) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.add(names, false, move |state, mut batch: Vec<(P, Context)>| {
            let (event, cx) = batch.remove(0);
            handler(state, event, cx)
        })
    }

    /// Handles the events of type `E` in batches, in which those of one key are in order.
    ///
    /// A batch is what is due, up to the [batch size](Self::batch_size): nothing waits for one to
    /// fill. One that fails is halved until an event fails by itself, and only that one is charged.
    /// [`defer`](crate::HandlerError::defer) puts off the whole batch.
    pub fn on_batch<E, F, Fut>(self, handler: F) -> Self
    where
        E: Event,
        F: FnOnce(T, Vec<(E, Context)>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.add(names::<E>(), true, handler)
    }

    /// Like [`on_batch`](Self::on_batch), for a [pattern](Self::on_matching). A batch may then hold
    /// several types.
    pub fn on_batch_matching<P, F, Fut>(self, pattern: &str, handler: F) -> Self
    where
        P: DeserializeOwned,
        F: FnOnce(T, Vec<(P, Context)>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.add(vec![pattern.trim().into()], true, handler)
    }

    fn add<E: DeserializeOwned, F, Fut>(
        mut self,
        names: Vec<String>,
        takes_batches: bool,
        handler: F,
    ) -> Self
    where
        F: FnOnce(T, Vec<(E, Context)>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let state = self.state.clone();
        let call: Arc<PlainFn> = Arc::new(move |contexts| match decode(contexts) {
            Ok(batch) => Box::pin(handler.clone()(state.clone(), batch)),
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

    /// Calls `hook` for each dead letter, in a transaction, so that what it writes, publishes or enqueues
    /// through `tx` commits exactly once. Call it after the handlers. Other settings may come before or after it.
    ///
    /// A hook that fails is called again, and the dead letter holds its key until it has committed. It is
    /// not called for what an operator has requeued, cancelled or buried by then.
    pub fn on_dead_letter<S: Send + 'static, F>(self, hook: F) -> AnySubscriber<S>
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

impl<T, S: Send + 'static> From<Subscriber<T>> for AnySubscriber<S> {
    fn from(subscriber: Subscriber<T>) -> Self {
        Self::new(subscriber.policy, subscriber.handlers, Handlers::Plain)
    }
}

opaque_debug!(Subscriber<T>);
