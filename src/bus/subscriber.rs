//! Subscribers: handlers for some event types, and the policy that they run under.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::{Context, Tx};
use crate::event::names_of;
use crate::worker::Timing;
use crate::{Error, Event, HandlerError, HandlerResult, Result, Retry, limits, payload};

pub(super) type PlainFn = dyn Fn(Context) -> BoxFuture<'static, HandlerResult> + Send + Sync;
pub(super) type TransactionalFn<S> =
    dyn for<'t> Fn(Context, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult> + Send + Sync;

/// A subscriber whose handlers get each event at least once.
///
/// Every handler call gets a clone of the subscriber's state, `T`.
#[must_use]
pub struct Subscriber<T> {
    state: T,
    policy: Policy,
    handlers: Vec<(&'static str, Arc<PlainFn>)>,
}

/// A subscriber whose handlers take effect exactly once: what they write through the transaction,
/// and what they publish, commits together with the delivery's completion.
///
/// A handler may be *called* more than once, so keep out of it whatever a rollback does not undo.
#[must_use]
pub struct TxSubscriber<T, S: Send + 'static = ClientSession> {
    state: T,
    policy: Policy,
    handlers: Vec<(&'static str, Arc<TransactionalFn<S>>)>,
}

/// A subscriber of any kind, as [`subscribe`](super::WorkerBuilder::subscribe) takes it.
pub struct AnySubscriber<S: Send + 'static = ClientSession> {
    pub(super) policy: Policy,
    /// In the order of their registration, and with any repeats.
    pub(super) types: Vec<String>,
    pub(super) handlers: Handlers<S>,
}

pub(super) enum Handlers<S: Send + 'static> {
    Plain(HashMap<&'static str, Arc<PlainFn>>),
    Transactional(HashMap<&'static str, Arc<TransactionalFn<S>>>),
}

pub(crate) struct Policy {
    pub id: Arc<str>,
    pub concurrency: usize,
    pub timeout: Option<Duration>,
    pub retry: Retry,
    pub hold_key_when_dead: bool,
    pub group_commit: bool,
}

impl Policy {
    fn new(id: String, concurrency: usize, group_commit: bool) -> Self {
        let retry = Retry::default();
        Self {
            id: id.into(),
            concurrency,
            timeout: None,
            retry,
            hold_key_when_dead: false,
            group_commit,
        }
    }
}

/// The settings that all subscribers have, for a type whose `policy` method lends them.
macro_rules! subscriber_settings {
    () => {
        /// How many handlers run at once in this worker. The default is 16 for a plain subscriber,
        /// and 4 for a transactional one.
        pub fn concurrency(mut self, concurrency: usize) -> Self {
            self.policy().concurrency = concurrency;
            self
        }

        /// How long a handler may run. It is then dropped, which costs an attempt.
        ///
        /// The default is a minute for a plain subscriber. A transactional one's lease cannot be
        /// renewed while it runs, so its default and its limit are two thirds of the lease.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.policy().timeout = Some(timeout);
            self
        }

        /// How failures are retried.
        pub fn retry(mut self, retry: $crate::Retry) -> Self {
            self.policy().retry = retry;
            self
        }

        /// Makes a dead letter hold back its key until an operator requeues or buries it. By
        /// default the key goes on.
        pub fn hold_key_when_dead(mut self) -> Self {
            self.policy().hold_key_when_dead = true;
            self
        }
    };
}
#[cfg(feature = "mail")]
pub(crate) use subscriber_settings;

impl<T: Clone + Send + Sync + 'static> Subscriber<T> {
    /// A subscriber with no handlers yet. Its deliveries are stored under `id`, so keep that fixed.
    pub fn new(id: impl Into<String>, state: T) -> Self {
        Self { state, policy: Policy::new(id.into(), 16, false), handlers: Vec::new() }
    }

    /// Handles the events of type `E`.
    pub fn on<E, F, Fut>(mut self, handler: F) -> Self
    where
        E: Event,
        F: FnOnce(T, E, Context) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let state = self.state.clone();
        let call: Arc<PlainFn> = Arc::new(move |cx| {
            let (handler, state) = (handler.clone(), state.clone());
            Box::pin(async move { handler(state, decode(&cx)?, cx).await })
        });
        self.handlers.extend(names_of::<E>().map(|name| (name, call.clone())));
        self
    }

    fn policy(&mut self) -> &mut Policy {
        &mut self.policy
    }

    subscriber_settings!();
}

/// Names the future of a transactional handler, so that it can be required to be `Send`.
/// Every fitting async function and closure has it.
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

impl<T: Clone + Send + Sync + 'static, S: Send + 'static> TxSubscriber<T, S> {
    /// A subscriber with no handlers yet. Its deliveries are stored under `id`, so keep that fixed.
    pub fn new(id: impl Into<String>, state: T) -> Self {
        Self { state, policy: Policy::new(id.into(), 4, true), handlers: Vec::new() }
    }

    /// Handles the events of type `E`.
    pub fn on<E, F>(self, handler: F) -> Self
    where
        E: Event,
        F: AsyncFnOnce(T, E, Context, &mut Tx<S>) -> HandlerResult,
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.on_named_future(handler)
    }

    fn on_named_future<E: Event, F>(self, handler: F) -> Self
    where
        F: for<'t> TxHandler<'t, S, T, E, HandlerResult> + Clone + Send + Sync + 'static,
    {
        self.on_boxed(move |state, event, cx, tx| {
            let handler = handler.clone();
            Box::pin(async move { handler(state, event, cx, tx).await })
        })
    }

    pub(crate) fn on_boxed<E: Event, F>(mut self, handler: F) -> Self
    where
        F: for<'t> Fn(T, E, Context, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult>,
        F: Send + Sync + 'static,
    {
        let state = self.state.clone();
        let call: Arc<TransactionalFn<S>> = Arc::new(move |cx, tx| match decode(&cx) {
            Ok(event) => handler(state.clone(), event, cx, tx),
            Err(error) => Box::pin(std::future::ready(Err(error))),
        });
        self.handlers.extend(names_of::<E>().map(|name| (name, call.clone())));
        self
    }

    /// Gives each delivery a transaction of its own. By default, quick ones share a commit, and so
    /// wait for each other and run again if one of them fails.
    pub fn without_group_commit(mut self) -> Self {
        self.policy.group_commit = false;
        self
    }

    pub(crate) fn policy(&mut self) -> &mut Policy {
        &mut self.policy
    }

    subscriber_settings!();
}

/// A payload that does not decode is retried like any failure, since a deploy may mend it.
fn decode<E: Event>(cx: &Context) -> HandlerResult<E> {
    payload::decode(&cx.event.payload).map_err(|problem| {
        HandlerError::retry(format!("the payload is no `{}`: {problem}", E::NAME)).kind("decode")
    })
}

impl<S: Send + 'static> AnySubscriber<S> {
    fn new<H>(
        policy: Policy,
        handlers: Vec<(&'static str, H)>,
        kind: fn(HashMap<&'static str, H>) -> Handlers<S>,
    ) -> Self {
        let types = handlers.iter().map(|(name, _)| name.to_string()).collect();
        Self { policy, types, handlers: kind(handlers.into_iter().collect()) }
    }

    /// How long a handler may run.
    pub(super) fn timeout(&self, timing: Timing) -> Duration {
        self.policy.timeout.unwrap_or(match self.handlers {
            Handlers::Plain(_) => Duration::from_secs(60),
            Handlers::Transactional(_) => timing.transaction_timeout(),
        })
    }

    pub(super) fn check(&self, timing: Timing) -> Result<()> {
        let id = &self.policy.id;
        limits::check_name("subscriber id", id)?;
        self.check_settings(timing).map_err(|error| match error {
            Error::Invalid { what, problem } => {
                Error::invalid(what, format!("{problem} (subscriber `{id}`)"))
            }
            other => other,
        })
    }

    fn check_settings(&self, timing: Timing) -> Result<()> {
        let (types, timeout) = (&self.types, self.timeout(timing));
        limits::check_range(
            "number of event types",
            types.len(),
            1..=limits::TYPES_PER_SUBSCRIBER,
        )?;
        for (position, name) in types.iter().enumerate() {
            limits::check_name("event type", name)?;
            if types[..position].contains(name) {
                return Err(Error::invalid(
                    "event type",
                    format!("`{name}` has two handlers; keep one"),
                ));
            }
        }
        limits::check_range("concurrency", self.policy.concurrency, 1..=limits::CONCURRENCY)?;
        limits::check_wait("timeout", timeout)?;
        if matches!(self.handlers, Handlers::Transactional(_)) {
            timing.check_transaction_timeout(timeout)?;
        }
        self.policy.retry.check()
    }
}

impl<T, S: Send + 'static> From<Subscriber<T>> for AnySubscriber<S> {
    fn from(subscriber: Subscriber<T>) -> Self {
        Self::new(subscriber.policy, subscriber.handlers, Handlers::Plain)
    }
}

impl<T, S: Send + 'static> From<TxSubscriber<T, S>> for AnySubscriber<S> {
    fn from(subscriber: TxSubscriber<T, S>) -> Self {
        Self::new(subscriber.policy, subscriber.handlers, Handlers::Transactional)
    }
}

opaque_debug!(Subscriber<T>);
opaque_debug!(TxSubscriber<T, S> where S: Send + 'static);
opaque_debug!(AnySubscriber<S> where S: Send + 'static);
