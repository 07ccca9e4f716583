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

pub use self::plain::Subscriber;
pub(crate) use self::policy::{Policy, subscriber_settings};
pub use self::transactional::{TxBatchHandler, TxHandler, TxSubscriber};
use super::{Context, Tx};
use crate::common::event::names_of;
use crate::common::payload;
use crate::store::Rates;
use crate::worker::Timing;
use crate::{Error, Event, HandlerError, HandlerResult, Rate, Result, limits};

/// The most deliveries in one commit, unless a batch is larger.
const MAX_GROUP: usize = 128;

pub(super) type PlainFn = dyn Fn(Vec<Context>) -> BoxFuture<'static, HandlerResult> + Send + Sync;
pub(super) type TransactionalFn<S> =
    dyn for<'t> Fn(Vec<Context>, &'t mut Tx<S>) -> BoxFuture<'t, HandlerResult> + Send + Sync;

pub(super) struct Handler<F: ?Sized> {
    pub call: Arc<F>,
    pub takes_batches: bool,
}

/// By event type.
pub(super) type HandlerTable<F> = HashMap<&'static str, Handler<F>>;
/// The same in the order of their registration, and with any repeats.
type HandlerList<F> = Vec<(&'static str, Handler<F>)>;

impl<F: ?Sized> Handler<F> {
    /// One entry for each name of `E`.
    fn entries<E: Event>(call: Arc<F>, takes_batches: bool) -> HandlerList<F> {
        names_of::<E>().map(|name| (name, Self { call: call.clone(), takes_batches })).collect()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.call, &other.call)
    }
}

/// A subscriber of any kind, as [`subscribe`](super::WorkerBuilder::subscribe) takes it.
pub struct AnySubscriber<S: Send + 'static = ClientSession> {
    pub(super) policy: Policy,
    /// In the order of their registration, and with any repeats.
    pub(super) types: Vec<String>,
    pub(super) handlers: Handlers<S>,
    /// How many of the types have a batch handler.
    batched: usize,
}

pub(super) enum Handlers<S: Send + 'static> {
    Plain(HandlerTable<PlainFn>),
    Transactional(HandlerTable<TransactionalFn<S>>),
}

/// A payload that does not decode is retried like any failure, since a deploy may fix it.
fn decode<E: Event>(contexts: Vec<Context>) -> HandlerResult<Vec<(E, Context)>> {
    let decoded = contexts.into_iter().map(|cx| Ok((payload::decode(&cx.event.payload)?, cx)));
    decoded.collect::<Result<_, String>>().map_err(|problem| {
        HandlerError::retry(format!("the payload is no `{}`: {problem}", E::NAME)).code("decode")
    })
}

impl<S: Send + 'static> AnySubscriber<S> {
    fn new<F: ?Sized>(
        policy: Policy,
        handlers: HandlerList<F>,
        kind: fn(HandlerTable<F>) -> Handlers<S>,
    ) -> Self {
        let types = handlers.iter().map(|(name, _)| name.to_string()).collect();
        let batched = handlers.iter().filter(|(_, handler)| handler.takes_batches).count();
        Self { policy, types, batched, handlers: kind(handlers.into_iter().collect()) }
    }

    /// How many deliveries one slot takes at once. A batch handler may take as long for one event
    /// as for many, so its speed says nothing about that.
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
        let types = &self.types;
        let timeout = self.timeout(timing);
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
