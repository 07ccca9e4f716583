//! Subscribers whose handlers run outside any transaction.

use std::sync::Arc;

use super::{
    AnySubscriber, Handler, HandlerList, Handlers, PlainFn, Policy, decode, subscriber_settings,
};
use crate::{Context, Event, HandlerResult};

/// A subscriber whose handlers get each event at least once.
///
/// Every handler call gets a clone of the subscriber's state, `T`.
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
        self.add(false, move |state, mut batch: Vec<(E, Context)>| {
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
        self.add(true, handler)
    }

    fn add<E: Event, F, Fut>(mut self, takes_batches: bool, handler: F) -> Self
    where
        F: FnOnce(T, Vec<(E, Context)>) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let state = self.state.clone();
        let call: Arc<PlainFn> = Arc::new(move |contexts| match decode(contexts) {
            Ok(batch) => Box::pin(handler.clone()(state.clone(), batch)),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        });
        self.handlers.extend(Handler::entries::<E>(call, takes_batches));
        self
    }

    /// The most events in one call of a batch handler. The default is 256.
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.policy.batch_size = batch_size;
        self
    }

    fn policy(&mut self) -> &mut Policy {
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
