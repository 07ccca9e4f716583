//! A record worker's settings.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use mongodb::bson::{Document, doc};
use mongodb::{Client, ClientSession};
use uuid::Uuid;

use super::filter::RecordFilter;
use super::run::{Hooks, RecordHandler};
use super::store::Records;
use super::transact::TransactionalRecordFn;
use super::{Record, RecordContext, RecordQueue};
use crate::mongo::integer;
use crate::worker::{Timing, worker_settings};
use crate::{BoxError, Clock, Error, Failure, HandlerResult, RelayBus, Result, Retry, Tx, limits};

/// Works the records of a [`RecordQueue`]. [`build`](Self::build) turns it into a [`Worker`](crate::Worker).
#[must_use = "a worker does nothing until it is run"]
pub struct RecordWorker<R: Record> {
    pub(super) queue: RecordQueue<R>,
    pub(super) handler: RecordHandler<R>,
    pub(super) filter: RecordFilter,
    pub(super) worker_id: String,
    pub(super) concurrency: usize,
    pub(super) timing: Timing,
    timeout: Option<Duration>,
    pub(super) retry: Retry,
    pub(super) reclaim: bool,
    pub(super) release_on_return: bool,
    pub(super) change_stream: bool,
    pub(super) hooks: Hooks,
    pub(super) renewal_client: Option<Client>,
}

/// A transactional record handler. Like [`TxFn`](crate::TxFn), every async function and closure with
/// the right signature and a future that is `Send` implements it.
pub trait RecordFn<'t, T, R>:
    FnOnce(T, R, RecordContext, &'t mut Tx<ClientSession>) -> Self::Fut
{
    /// What calling it returns.
    type Fut: Future<Output = HandlerResult> + Send;
}

impl<'t, T, R, F, Fut> RecordFn<'t, T, R> for F
where
    F: FnOnce(T, R, RecordContext, &'t mut Tx) -> Fut,
    Fut: Future<Output = HandlerResult> + Send,
{
    type Fut = Fut;
}

impl<R: Record> RecordQueue<R> {
    /// Begins a worker whose handler gets each record at least once, with a clone of `state`.
    pub fn worker<T, F, Fut>(self, state: T, handler: F) -> RecordWorker<R>
    where
        T: Clone + Send + Sync + 'static,
        F: FnOnce(T, R, RecordContext) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        self.with(RecordHandler::Plain(Box::new(move |record, cx| {
            handler.clone()(state.clone(), record, cx).boxed()
        })))
    }

    /// Begins a worker whose handler's writes and events commit with the record's completion,
    /// exactly once. The bus and the collection must share one client.
    pub fn tx_worker<T, F>(self, bus: &RelayBus, state: T, handler: F) -> RecordWorker<R>
    where
        T: Clone + Send + Sync + 'static,
        F: AsyncFnOnce(T, R, RecordContext, &mut Tx) -> HandlerResult,
        F: for<'t> RecordFn<'t, T, R> + Clone + Send + Sync + 'static,
    {
        self.with(RecordHandler::Transactional(bus.clone(), boxed(state, handler)))
    }

    fn with(self, handler: RecordHandler<R>) -> RecordWorker<R> {
        let sort = doc! { &self.fields.available_at: 1, "_id": 1 };
        RecordWorker {
            queue: self,
            handler,
            filter: RecordFilter { sort, ..RecordFilter::default() },
            worker_id: Uuid::new_v4().to_string(),
            concurrency: 1,
            timing: Timing::default(),
            timeout: None,
            retry: Retry::exponential(Duration::from_secs(5), Duration::from_secs(300)).attempts(3),
            reclaim: true,
            release_on_return: false,
            change_stream: true,
            hooks: Hooks::default(),
            renewal_client: None,
        }
    }
}

fn boxed<T: Clone + Send + Sync + 'static, R: Record, F>(
    state: T,
    handler: F,
) -> TransactionalRecordFn<R>
where
    F: for<'t> RecordFn<'t, T, R> + Clone + Send + Sync + 'static,
{
    Box::new(move |record, cx, tx| {
        let handler = handler.clone();
        let state = state.clone();
        Box::pin(async move { handler(state, record, cx, tx).await })
    })
}

impl<R: Record> RecordWorker<R> {
    /// Claims only the records that match.
    pub fn filter(mut self, filter: Document) -> Self {
        self.filter.fixed = filter;
        self
    }

    /// Like [`filter`](Self::filter), but calls `make` for a new filter before each claim, recovery and
    /// reading of the gauges. If both
    /// are set, a record must match both.
    pub fn filter_with<F, Fut>(mut self, make: F) -> Self
    where
        F: FnOnce() -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Document, BoxError>> + Send + 'static,
    {
        self.filter.make = Some(Arc::new(move || make.clone()().boxed()));
        self
    }

    /// Which due records are claimed first. The default is by due time, then by `_id`.
    pub fn sort(mut self, sort: Document) -> Self {
        self.filter.sort = sort;
        self
    }

    /// What leases name as their owner. The default is random.
    pub fn worker_id(self, id: impl Into<String>) -> Self {
        Self { worker_id: id.into(), ..self }
    }

    /// What leases name as their owner.
    pub fn id(&self) -> &str {
        &self.worker_id
    }

    /// How many handlers run at once. The default is 1.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How failures are retried. The default is 3 attempts, with waits that double from 5 seconds
    /// up to 5 minutes.
    pub fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// How long a handler may run. It is then dropped, which costs an attempt. The default is an
    /// hour. A transactional handler's default and limit are two thirds of the lease.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    worker_settings!();

    /// For work that must not be repeated: a record whose worker died or was cut off stays active,
    /// for you to reconcile. The worker then claims only what it starts at once. Failures are still
    /// retried, unless the policy is [`Retry::never`].
    pub fn without_reclaim(self) -> Self {
        Self { reclaim: false, ..self }
    }

    /// For a handler that moves its record out of the active state by itself. When it returns
    /// `Ok`, only the lease is removed. A record that it left active stays so.
    pub fn release_on_return(self) -> Self {
        Self { release_on_return: true, ..self }
    }

    /// See [`MongoEventStore::renewal_client`](crate::MongoEventStore::renewal_client).
    pub fn renewal_client(self, client: Client) -> Self {
        Self { renewal_client: Some(client), ..self }
    }

    /// Follows `clock` instead of the server's. For tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { queue: self.queue.clock(clock), ..self }
    }

    /// Called when a claimed record's turn comes, before its handler.
    pub fn on_claim(mut self, hook: impl Fn(&RecordContext) + Send + Sync + 'static) -> Self {
        self.hooks.claim = Some(Box::new(hook));
        self
    }

    /// Called once a record's completion is stored.
    pub fn on_complete(mut self, hook: impl Fn(&RecordContext) + Send + Sync + 'static) -> Self {
        self.hooks.complete = Some(Box::new(hook));
        self
    }

    /// Called once a failure is stored that another attempt will follow.
    pub fn on_retry(
        mut self,
        hook: impl Fn(&RecordContext, &Failure) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.retry = Some(Box::new(hook));
        self
    }

    /// Called once a claimed record's last failure is stored.
    pub fn on_fail(
        mut self,
        hook: impl Fn(&RecordContext, &Failure) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.fail = Some(Box::new(hook));
        self
    }

    pub(super) fn records(&self) -> Records {
        let records = self.queue.records(self.renewal_client.as_ref());
        Records { handlers_own_state: self.release_on_return, ..records }
    }

    pub(super) fn handler_timeout(&self) -> Duration {
        self.timeout.unwrap_or(match self.handler {
            RecordHandler::Plain(_) => Duration::from_secs(3600),
            RecordHandler::Transactional(..) => self.timing.transaction_timeout(),
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        self.queue.check()?;
        self.timing.check()?;
        self.retry.check()?;
        limits::check_range("concurrency", self.concurrency, 1..=limits::CONCURRENCY)?;
        limits::check_id("worker id", &self.worker_id, limits::ID_BYTES)?;
        limits::check_wait("timeout", self.handler_timeout())?;
        if !self.filter.sort.values().all(|direction| matches!(integer(direction), Some(1 | -1))) {
            return Err(Error::invalid("sort", "give each field the direction 1 or -1"));
        }
        match self.handler {
            RecordHandler::Plain(_) => Ok(()),
            RecordHandler::Transactional(..) => {
                self.timing.check_transaction_timeout(self.handler_timeout())
            }
        }
    }
}

opaque_debug!(RecordWorker<R> where R: Record);
