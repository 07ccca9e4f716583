//! An outbox on BullMQ.
//!
//! BullMQ's own crate connects, adds jobs and pauses the queue. Its scripts cannot fence a write of a job's
//! progress by the job's lock, or move a job in the same step, so `queue.lua` does those on BullMQ's keys.

mod audit;
mod connection;
mod jobs;
mod lists;
mod server;
mod settings;
mod stored;

use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use futures::FutureExt;
use serde_json::json;
use tokio::sync::OnceCell;

use self::connection::{Connection, bullmq_error};
use self::lists::Old;
use self::stored::millis;
use super::{Claim, Count, Gates, Heartbeat, Jobs, Lane, OutboxStore, QueuePolicy, Update};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::server_clock::ServerClock;
use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, Priority, Scope};
use crate::{CancellationToken, Clock, Error, Result};

/// How long one wait for BullMQ's marker lasts.
const WATCH_SECONDS: u32 = 5;

/// Keeps an outbox's jobs in a BullMQ queue, on Redis or Valkey. It serves the queue of the first outbox
/// that connects it, and so do its clones.
///
/// It is also an [audit sink](crate::mail::OutboxBuilder::audit), which writes to each job's log.
///
/// ```no_run
/// # async fn example() -> relaybus::Result<()> {
/// use relaybus::mail::{Outbox, store::BullMqOutbox};
///
/// let store = BullMqOutbox::new("redis://localhost").prefix("shop");
/// let outbox = Outbox::builder(store.clone()).queue("mail").audit(store).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct BullMqOutbox {
    url: String,
    prefix: String,
    clock: Arc<dyn TimeSource>,
    connection: Arc<OnceCell<Connection>>,
    volatility_warning: Arc<Once>,
}

impl BullMqOutbox {
    /// A store at a `redis://` or `rediss://` URL. It connects with its outbox.
    pub fn new(url: &str) -> Self {
        let connection = Arc::new(OnceCell::new());
        let cell = connection.clone();
        let clock = ServerClock::new(move || {
            let cell = cell.clone();
            async move { connected(&cell)?.time().await }.boxed()
        });
        Self {
            url: url.trim().into(),
            prefix: "bull".into(),
            clock: Arc::new(clock),
            connection,
            volatility_warning: Arc::new(Once::new()),
        }
    }

    /// What BullMQ's keys begin with. The default is `bull`, as in BullMQ.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Follows `clock` in place of the server's, for tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        let clock: Arc<dyn Clock> = Arc::new(clock);
        Self { clock: Arc::new(clock), ..self }
    }

    fn connection(&self) -> Result<&Connection> {
        connected(&self.connection)
    }

    /// The connection for what only a worker does, which a server that may evict keys is unfit for.
    async fn worker_connection(&self) -> Result<&Connection> {
        let connection = self.connection()?;
        let durability = connection.durability().await?;
        durability.check_keeps_keys()?;
        if durability.is_volatile() {
            self.volatility_warning.call_once(|| {
                tracing::warn!(
                    "Redis cannot confirm that a write is on its disk, so a crash of it can lose mail \
                     or send it twice; use version 7.2 or later with `appendonly yes` and \
                     `appendfsync always`, and let this user run `INFO`"
                );
            });
        }
        Ok(connection)
    }
}

fn connected(cell: &OnceCell<Connection>) -> Result<&Connection> {
    cell.get().ok_or_else(|| Error::invalid("BullMQ store", "give it to `Outbox::builder` first"))
}

#[async_trait]
impl OutboxStore for BullMqOutbox {
    type Session = ();

    async fn connect_to(&self, queue: &str) -> Result<()> {
        let open = || Connection::open(&self.url, &self.prefix, queue);
        let served = self.connection.get_or_try_init(open).await?.queue.name();
        if served != queue {
            let problem = format!("it serves the queue `{served}`; make another for `{queue}`");
            return Err(Error::invalid("BullMQ store", problem));
        }
        self.sync_clock().await
    }

    fn now(&self) -> SystemTime {
        self.clock.now().into()
    }

    async fn sync_clock(&self) -> Result<()> {
        self.clock.synced().await.map(drop)
    }

    fn invalidate_clock(&self) {
        self.clock.invalidate();
    }

    async fn insert(&self, session: Option<&mut ()>, jobs: &[Job]) -> Result<Vec<Option<Job>>> {
        if session.is_some() {
            let problem = "BullMQ cannot join a transaction; use `send`, or publish an event and \
                 call `send_for` in its handler";
            return Err(Error::invalid("enqueue", problem));
        }
        self.connection()?.insert(jobs).await
    }

    async fn get(&self, id: &JobId) -> Result<Option<Job>> {
        let found = self.connection()?.read(&[id.as_str()]).await?.pop().flatten();
        Ok(found.filter(|it| it.stub_of.is_none()).map(|it| it.job))
    }

    async fn get_all(&self, ids: &[JobId]) -> Result<Vec<Job>> {
        let found = self.connection()?.read(&Vec::from_iter(ids.iter().map(JobId::as_str))).await?;
        Ok(found.into_iter().flatten().filter(|it| it.stub_of.is_none()).map(|it| it.job).collect())
    }

    fn can_search(&self) -> bool {
        false
    }

    async fn lanes(&self, _: &str) -> Result<Vec<(Lane, SystemTime)>> {
        let arguments = json!({ "now": millis(self.now()) });
        let soonest: Option<i64> = self.connection()?.run("soonest", arguments).await?;
        let lane = |due_at| (Lane::new(None, Priority::Normal), Timestamp(due_at).into());
        Ok(Vec::from_iter(soonest.map(lane)))
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        self.worker_connection().await?.claim(claim).await
    }

    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>> {
        let arguments = json!({
            "leases": leases,
            "now": millis(now),
            "leaseEnd": millis(until),
            "revision": new_revision(),
        });
        self.connection()?.run("renew", arguments).await
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>> {
        self.connection()?.update(updates, self.now()).await
    }

    async fn expired(&self, _: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>> {
        let connection = self.worker_connection().await?;
        let ids: Vec<String> =
            connection.run("expired", json!({ "now": millis(now), "limit": limit })).await?;
        let mut jobs = connection.read_without_data(&ids).await?;
        // Another worker may have taken one back between the two reads.
        jobs.retain(|job| job.progress.lease_until.is_some_and(|until| until <= now));
        Ok(jobs)
    }

    async fn finished(
        &self,
        _: &str,
        state: JobState,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        self.connection()?.finished(state.as_str(), after, limit).await
    }

    async fn find(
        &self,
        queue: &str,
        filter: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        if filter.state.is_finished() {
            return self.finished(queue, filter.state, after, limit).await;
        }
        self.connection()?.unfinished(filter, after.map(|(_, id)| id), limit).await
    }

    async fn of_events(&self, _: &str, _: &[String], _: usize) -> Result<Vec<Job>> {
        Err(Error::invalid("search", "BullMQ cannot find mail by its event; list it by its state"))
    }

    async fn count(&self, _: &str, which: Count, limit: u64) -> Result<u64> {
        Ok(self.connection()?.count(which, self.now()).await?.min(limit))
    }

    async fn purge(
        &self,
        _: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.connection()?.delete_old(Old::Jobs(state), cutoff, limit, self.now()).await
    }

    async fn retire(
        &self,
        _: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.connection()?.delete_old(Old::JobsLeavingStubs(state), cutoff, limit, self.now()).await
    }

    async fn purge_stubs(&self, _: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        self.connection()?.delete_old(Old::Stubs, cutoff, limit, self.now()).await
    }

    fn has_lanes_by_tenant(&self) -> bool {
        false
    }

    async fn gates(&self, _: &str, now: SystemTime) -> Result<Gates> {
        self.connection()?.gates(now).await
    }

    async fn set_pause(&self, _: &str, _: &Scope, until: Option<SystemTime>) -> Result<()> {
        self.connection()?.set_pause(until).await
    }

    async fn book(&self, _: &str, now: SystemTime, span: Duration) -> Result<SystemTime> {
        self.connection()?.book(now, span).await
    }

    async fn watch(
        &self,
        _: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        let queue = &self.connection()?.queue;
        let watching = async {
            let mut connection =
                queue.connection().dedicated_any_connection().await.map_err(bullmq_error)?;
            let mut wait = redis::cmd("BZPOPMIN");
            wait.arg(queue.keys().marker()).arg(WATCH_SECONDS);
            loop {
                let marker = wait.query_async::<redis::Value>(&mut connection).await;
                if marker.map_err(connection::redis_error)? != redis::Value::Nil {
                    wake();
                }
            }
        };
        stop.run_until_cancelled(watching).await.unwrap_or(Ok(()))
    }

    async fn policy(&self, _: &str) -> Result<Option<QueuePolicy>> {
        self.connection()?.policy().await.map(Some)
    }

    async fn replace_policy(&self, _: &str, policy: &QueuePolicy) -> Result<bool> {
        self.connection()?.replace_policy(policy).await
    }

    async fn beat(&self, _: &str, heartbeat: &Heartbeat) -> Result<()> {
        self.connection()?.beat(heartbeat).await
    }

    async fn heartbeats(&self, _: &str, time: SystemTime) -> Result<Vec<Heartbeat>> {
        let mut heartbeats = self.connection()?.heartbeats().await?;
        heartbeats.retain(|heartbeat| heartbeat.until > time);
        Ok(heartbeats)
    }

    async fn purge_heartbeats(&self, _: &str, cutoff: SystemTime) -> Result<()> {
        self.connection()?.purge_heartbeats(cutoff).await
    }
}

opaque_debug!(BullMqOutbox);
