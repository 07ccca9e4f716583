//! The bus: publishing, subscribing, running and operating. Policy, and no queries.

mod consume;
mod context;
mod expiry;
mod fire;
mod heartbeat;
mod history;
mod lanes;
mod lineage;
mod operator;
mod publish;
mod rates;
mod registration;
mod schedule;
mod subscriber;
mod subscriptions;
mod wait;
mod wakes;
mod worker;

use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use mongodb::{ClientSession, Database};
use uuid::Uuid;

pub use self::context::Context;
#[cfg(feature = "testing")]
pub(crate) use self::fire::Firer;
pub use self::operator::{
    Damage, DeadLetters, Deliveries, Delivery, EventRecord, Events, Explanation, Intake, Operator,
    Purge, Purged, RateScope, Replay, ReplayProgress, Resealed, Retained, Retention,
    ScheduleRecord, SetAside, SetAsideFilter, Stats, StoredRetention, TenantStats, Timer,
};
pub use self::publish::{
    CancelOutcome, Draft, IntoDraft, Joined, Publish, Published, Publisher, Transaction, Tx, TxFn,
    When,
};
use self::publish::{KeyQueues, StandIns};
pub use self::schedule::Schedule;
#[cfg(feature = "cli")]
pub(crate) use self::schedule::{Calendar, check_terms, interval_of, recurrence_of};
pub use self::subscriber::{AnySubscriber, Subscriber, TxBatchHandler, TxHandler, TxSubscriber};
#[cfg(any(feature = "mail", feature = "relay"))]
pub(crate) use self::subscriber::{Policy, subscriber_settings};
use crate::common::clock::Stopwatch;
use crate::common::task::{DATABASE_WAIT, retry_idempotent};

use self::wakes::Wakes;
pub use self::worker::WorkerBuilder;
use crate::common::session::{Conn, LeaseSessions, Session};
use crate::store::{Backend, Change, Sealer, Store, Subscription};
use crate::worker::Headroom;
use crate::{EventStore, MongoEventStore, Result};

/// A transactional event bus. It is cheap to clone, and a process needs only one.
///
/// `S` is the session that a transaction's own writes go through.
///
/// ```no_run
/// # async fn run() -> anyhow::Result<()> {
/// let client = relaybus::mongodb::Client::with_uri_str("mongodb://localhost").await?;
/// let bus = relaybus::RelayBus::mongo(&client.database("shop")).await?;
/// # Ok(()) }
/// ```
pub struct RelayBus<S = ClientSession>(Arc<Shared<S>>);

struct Shared<S> {
    backend: Backend<S>,
    subscriptions: SubscriptionCache,
    wakes: Wakes,
    lease_sessions: Arc<LeaseSessions<S>>,
    stand_ins: StandIns<S>,
    key_queues: KeyQueues,
    headroom: Option<Arc<Headroom>>,
    #[cfg(feature = "mail")]
    noted_outboxes: lineage::NotedOutboxes,
    /// Held by the one worker of this process that runs the change stream. That stream wakes the
    /// process's other workers too.
    watching: tokio::sync::Mutex<()>,
    watching_intake: tokio::sync::Mutex<()>,
}

/// The latest copy of the subscriptions. [`subscriptions`] says how long it may be used.
#[derive(Default)]
struct SubscriptionCache {
    copy: Mutex<Option<(Stopwatch, Arc<[Subscription]>)>>,
    reading: Arc<tokio::sync::Mutex<()>>,
}

impl RelayBus {
    /// A bus in `db` with default settings. It creates its collections and indexes if need be.
    pub async fn mongo(db: &Database) -> Result<Self> {
        Self::new(MongoEventStore::new(db)).await
    }
}

impl<S: Send + 'static> RelayBus<S> {
    /// A bus on `store`.
    pub async fn new(store: impl EventStore<Session = S>) -> Result<Self> {
        Ok(Self::on(store.connect().await?))
    }

    /// Succeeds if the primary has just taken a majority write. This is the readiness probe of a
    /// process that only publishes; for a worker, see [`Worker::health`](crate::Worker::health).
    pub async fn ping(&self) -> Result<()> {
        self.subscriptions().await.map(drop)
    }

    pub(crate) fn on(backend: Backend<S>) -> Self {
        Self(Arc::new(Shared {
            headroom: backend.pool.clone().map(Headroom::new),
            backend,
            subscriptions: SubscriptionCache::default(),
            wakes: Wakes::default(),
            lease_sessions: Arc::default(),
            stand_ins: StandIns::default(),
            key_queues: KeyQueues::default(),
            #[cfg(feature = "mail")]
            noted_outboxes: Default::default(),
            watching: tokio::sync::Mutex::default(),
            watching_intake: tokio::sync::Mutex::default(),
        }))
    }

    pub(crate) fn backend(&self) -> &Backend<S> {
        &self.0.backend
    }

    pub(crate) fn limits(&self) -> &dyn crate::store::LimitQueries<S> {
        &*self.backend().limits
    }

    pub(crate) fn store(&self) -> &dyn Store<S> {
        &*self.0.backend.store
    }

    pub(crate) fn sealer(&self) -> &Sealer {
        &self.0.backend.sealer
    }

    /// Applies changes to deliveries now, and counts those that passed their guard.
    async fn apply(&self, conn: &mut Conn<'_, S>, changes: &[Change]) -> Result<usize> {
        self.store().apply(conn, changes, self.backend().clock.now()).await
    }

    /// Makes an idempotent call on the store, and repeats it after a failover or a dropped
    /// connection. The call runs in a task of its own, so it borrows through `context`.
    async fn retry<C: Send + Sync + 'static, T: Send + 'static>(
        &self,
        context: C,
        call: for<'a> fn(&'a Self, &'a C) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let shared = Arc::new((self.clone(), context));
        let attempt = |shared: Arc<(Self, C)>| async move { call(&shared.0, &shared.1).await };
        retry_idempotent(DATABASE_WAIT, || attempt(shared.clone())).await
    }

    /// A session for the crate's own work.
    pub(crate) async fn session(&self) -> Result<Session<S>> {
        Session::open(&self.0.backend.own).await
    }

    /// Like [`session`](Self::session), for work that may [store the session's
    /// id](Self::name_session) in a lease.
    pub(crate) async fn lease_session(&self) -> Result<Session<S>> {
        self.0.lease_sessions.open(&self.0.backend.own).await
    }

    /// The id under which a lease names this session.
    pub(crate) fn name_session(&self, session: &mut Session<S>) -> Option<Uuid> {
        self.0.lease_sessions.name(session)
    }
}

impl<S> Clone for RelayBus<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(RelayBus<S>);
