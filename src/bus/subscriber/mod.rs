//! Subscribers: handlers for some event types, and the policy that they run under.
//!
//! Every handler is kept as a function over a batch. One for single events gets batches of one.

mod plain;
mod policy;
mod transactional;

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use mongodb::ClientSession;
use serde::de::DeserializeOwned;

pub use self::plain::Subscriber;
pub(crate) use self::policy::{Policy, subscriber_settings};
pub use self::transactional::{TxBatchHandler, TxHandler, TxSubscriber};
use super::{Context, Tx};
use crate::common::event::names_of;
use crate::common::{pattern, payload};
use crate::store::Rates;
use crate::worker::Timing;
use crate::{Error, Event, Failure, HandlerError, HandlerResult, Rate, Result, limits};

/// The most deliveries in one commit, unless a batch is larger.
const MAX_GROUP: usize = 128;

pub(super) type PlainFn = dyn Fn(Vec<Context>) -> BoxFuture<'static, HandlerResult> + Send + Sync;
pub(super) type TransactionalFn<S> =
    dyn for<'t> Fn(Vec<Context>, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult> + Send + Sync;

pub(super) type DeadLetterFn<S> =
    dyn for<'t> Fn(Failure, Context, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult> + Send + Sync;

pub(super) struct Handler<F: ?Sized> {
    pub call: Arc<F>,
    pub takes_batches: bool,
}

/// Handlers by the type name or pattern that each was registered for.
pub(super) struct HandlerTable<F: ?Sized>(HashMap<String, Handler<F>>);
/// Handlers with their names or patterns, in the order of their registration, including duplicates.
type HandlerList<F> = Vec<(String, Handler<F>)>;

impl<F: ?Sized> HandlerTable<F> {
    /// The handler for this name, or else that of the narrowest pattern.
    pub fn find(&self, event_type: &str) -> Option<&Handler<F>> {
        let by_pattern = || pattern::narrowest(self.0.keys().map(String::as_str), event_type);
        self.0.get(event_type).or_else(|| self.0.get(by_pattern()?))
    }
}

impl<F: ?Sized> Handler<F> {
    /// One entry for each name.
    fn entries(names: Vec<String>, call: Arc<F>, takes_batches: bool) -> HandlerList<F> {
        names.into_iter().map(|name| (name, Self { call: call.clone(), takes_batches })).collect()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.call, &other.call)
    }
}

/// A subscriber of any kind, as [`subscribe`](super::WorkerBuilder::subscribe) takes it.
///
/// It has all the settings of the other kinds, so they may also follow
/// [`on_dead_letter`](Subscriber::on_dead_letter).
#[must_use]
pub struct AnySubscriber<S: Send + 'static = ClientSession> {
    pub(super) policy: Policy,
    /// The names and patterns of the handlers, in the order of their registration, including
    /// duplicates.
    pub(super) types: Vec<String>,
    pub(super) handlers: Handlers<S>,
    pub(super) dead_letter_hook: Option<Arc<DeadLetterFn<S>>>,
    /// How many of the types have a batch handler.
    batched: usize,
}

pub(super) enum Handlers<S: Send + 'static> {
    Plain(HandlerTable<PlainFn>),
    Transactional(HandlerTable<TransactionalFn<S>>),
}

/// A payload that does not decode is retried like any failure, since a deploy may fix it.
fn decode<P: DeserializeOwned>(contexts: Vec<Context>) -> HandlerResult<Vec<(P, Context)>> {
    let decode = |cx: Context| match payload::decode_for_handler(&cx.event.payload) {
        Ok(payload) => Ok((payload, cx)),
        Err(problem) => {
            let problem = format!("the payload is no `{}`: {problem}", cx.event_type());
            Err(HandlerError::retry(problem).code("decode"))
        }
    };
    contexts.into_iter().map(decode).collect()
}

fn names<E: Event>() -> Vec<String> {
    names_of::<E>().map(Into::into).collect()
}

impl<S: Send + 'static> AnySubscriber<S> {
    fn new<F: ?Sized>(
        policy: Policy,
        handlers: HandlerList<F>,
        kind: fn(HandlerTable<F>) -> Handlers<S>,
    ) -> Self {
        let types = handlers.iter().map(|(name, _)| name.to_string()).collect();
        let batched = handlers.iter().filter(|(_, handler)| handler.takes_batches).count();
        Self {
            policy,
            types,
            batched,
            dead_letter_hook: None,
            handlers: kind(HandlerTable(handlers.into_iter().collect())),
        }
    }

    fn with_hook<T: Clone + Send + Sync + 'static, F>(self, state: T, hook: F) -> Self
    where
        F: for<'t> TxHandler<'t, S, T, Failure, HandlerResult> + Clone + Send + Sync + 'static,
    {
        let call: Arc<DeadLetterFn<S>> = Arc::new(move |failure, cx, tx| {
            let (hook, state) = (hook.clone(), state.clone());
            Box::pin(async move { hook(state, failure, cx, tx).await })
        });
        Self { dead_letter_hook: Some(call), ..self }
    }

    fn policy(&mut self) -> &mut Policy {
        &mut self.policy
    }

    subscriber_settings!();

    /// As [`Subscriber::batch_size`].
    pub fn batch_size(mut self, batch_size: usize) -> Self {
        self.policy.batch_size = batch_size;
        self
    }

    /// As [`TxSubscriber::without_group_commit`]. It changes nothing for a plain subscriber.
    pub fn without_group_commit(mut self) -> Self {
        self.policy.group_commit = matches!(self.handlers, Handlers::Plain(_));
        self
    }

    /// The least and the most deliveries that one slot takes at once. If all handlers take batches,
    /// the size is fixed: a batch handler may take as long for one event as for many, so its
    /// measured speed is no guide to the size.
    pub(super) fn slice_items(&self) -> RangeInclusive<usize> {
        let Policy { batch_size, group_commit, .. } = self.policy;
        match self.handlers {
            _ if self.batched == self.types.len() => batch_size..=batch_size,
            _ if self.batched > 0 => 1..=batch_size,
            Handlers::Transactional(_) if group_commit => 1..=MAX_GROUP,
            _ => 1..=1,
        }
    }

    /// How long a handler may run.
    pub(super) fn handler_timeout(&self, timing: Timing) -> Duration {
        self.policy.timeout.unwrap_or(match self.handlers {
            Handlers::Plain(_) => Policy::PLAIN_TIMEOUT,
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
        if let Some(Error::Invalid { what, problem }) = &self.policy.refusal {
            return Err(Error::invalid(what, problem));
        }
        let types = &self.types;
        let timeout = self.handler_timeout(timing);
        limits::check_range(
            "number of event types",
            types.len(),
            1..=limits::TYPES_PER_SUBSCRIBER,
        )?;
        for (position, name) in types.iter().enumerate() {
            pattern::check(name)?;
            if types[..position].contains(name) {
                return Err(Error::invalid(
                    "event type",
                    format!("`{name}` has two handlers; keep one"),
                ));
            }
        }
        limits::check_range("concurrency", self.policy.concurrency, 1..=limits::CONCURRENCY)?;
        limits::check_range("batch size", self.policy.batch_size, 1..=limits::HANDLER_BATCH)?;
        if self.batched > 0 && !self.policy.group_commit {
            let problem = "a batch shares one commit; drop `without_group_commit`, or use `on`";
            return Err(Error::invalid("batch handler", problem));
        }
        limits::check_wait("timeout", timeout)?;
        if matches!(self.handlers, Handlers::Transactional(_)) {
            timing.check_transaction_timeout(timeout)?;
        }
        let Rates { all, each_tenant } = self.policy.rates;
        all.into_iter().chain(each_tenant).try_for_each(Rate::check)?;
        self.policy.retry.check()
    }
}

opaque_debug!(AnySubscriber<S> where S: Send + 'static);
