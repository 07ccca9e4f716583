//! An outbox on BullMQ.
//!
//! BullMQ's own crate is used only to connect. Its scripts cannot guard a write of a job's progress
//! by the job's lock, or move the job between lists in that same step, and they lose jobs when
//! BullMQ 5 uses the queue too. So this module's own script, `queue.lua`, works on BullMQ's keys
//! directly.

mod audit;
mod connection;
mod jobs;
mod lists;
mod location;
mod server;
mod stored;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use futures::FutureExt;
use redis::Cmd;
use serde_json::json;
use tokio::sync::OnceCell;

use self::connection::{Connection, FULL, bullmq_error};
use self::location::Location;
use self::stored::{STUB, millis};
use super::{Claim, Count, Gates, Jobs, Lane, MailHeartbeat, OutboxStore, QueuePolicy, Update};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::server_clock::ServerClock;
use crate::common::task::lock;
use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, MailPause, Outage, Priority, Progress, Scope, codes};
use crate::worker::RESTART_TIME;
use crate::{CancellationToken, Clock, Error, Failure, ObstacleKind, Result};

/// How long one wait for BullMQ's marker lasts.
const WATCH_SECONDS: u32 = 5;

/// The hashes that hold a queue's settings and its workers' heartbeats.
const SETTINGS: &str = "relaybus:settings";
const HEARTBEATS: &str = "relaybus:heartbeats";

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
    prefix: Option<String>,
    clock: Arc<dyn TimeSource>,
    connection: Arc<OnceCell<Connection>>,
    /// Whether it connects to a server that may lose mail, to look at what is there.
    is_for_operator: bool,
}

impl BullMqOutbox {
    /// A store at a `redis://` or `rediss://` URL. It connects with its outbox, and refuses a server that
    /// could lose mail in a crash.
    ///
    /// | In the URL's query | Meaning |
    /// |---|---|
    /// | `ca=FILE` | Trusts the CAs in this PEM file, beside the system's |
    /// | `prefix=NAME` | The same as [`prefix`](Self::prefix) |
    /// | `accept_data_loss=true` | Works on a server that does not write to its disk at once |
    pub fn new(url: &str) -> Self {
        let connection = Arc::new(OnceCell::new());
        let cell = connection.clone();
        let clock = ServerClock::new(move || {
            let cell = cell.clone();
            async move { connected(&cell)?.time().await }.boxed()
        });
        Self {
            url: url.trim().into(),
            prefix: None,
            clock: Arc::new(clock),
            connection,
            is_for_operator: false,
        }
    }

    /// What BullMQ's keys begin with. The default is `bull`, as in BullMQ.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Follows `clock` in place of the server's, for tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        let clock: Arc<dyn Clock> = Arc::new(clock);
        Self { clock: Arc::new(clock), ..self }
    }

    fn connection(&self) -> Result<&Connection> {
        connected(&self.connection)
    }

    /// The connection for enqueueing and for a worker's calls. It first checks again that the
    /// server will not lose mail, because the server's settings may have changed.
    async fn safe_connection(&self) -> Result<&Connection> {
        let connection = self.connection()?;
        connection.check_keeps_mail().await?;
        Ok(connection)
    }

    /// Each worker's id, with its heartbeat as JSON.
    async fn stored_heartbeats(&self) -> Result<HashMap<String, String>> {
        let connection = self.connection()?;
        connection.command(&Cmd::hgetall(connection.key(HEARTBEATS))).await
    }
}

#[cfg(feature = "cli")]
impl BullMqOutbox {
    /// Connects to any server, so that its mail can be looked at, repaired and erased.
    pub(crate) fn for_operator(self) -> Self {
        Self { is_for_operator: true, ..self }
    }

    pub(crate) fn has_prefix_in_url(&self) -> bool {
        location::option(&self.url, "prefix").is_some()
    }

    /// A message for the operator if no producer or worker has ever used the queue.
    pub(crate) async fn absence(&self) -> Result<Option<String>> {
        let connection = self.connection()?;
        let keys = ["meta", "id", SETTINGS].map(|name| connection.key(name));
        let found: u32 = connection.command(&Cmd::exists(&keys)).await?;
        let (queue, prefix) =
            (&connection.queue, location::prefix_of(&self.url, self.prefix.as_deref())?);
        Ok((found == 0)
            .then(|| format!("Redis has no queue `{queue}` under the prefix `{prefix}`")))
    }
}

fn connected(cell: &OnceCell<Connection>) -> Result<&Connection> {
    cell.get().ok_or_else(|| Error::invalid("BullMQ store", "give it to `Outbox::builder` first"))
}

fn no_transactions(what: &'static str, remedy: &str) -> Error {
    Error::invalid(what, format!("BullMQ cannot join a transaction; {remedy}"))
}

#[async_trait]
impl OutboxStore for BullMqOutbox {
    type Session = ();

    async fn connect(&self, queue: &str) -> Result<()> {
        let open = || async {
            Connection::open(Location::parse(&self.url, self.prefix.as_deref())?, queue).await
        };
        let served = &self.connection.get_or_try_init(open).await?.queue;
        if served != queue {
            let problem = format!("it serves the queue `{served}`; make another for `{queue}`");
            return Err(Error::invalid("BullMQ store", problem));
        }
        if !self.is_for_operator {
            self.safe_connection().await?;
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
            return Err(no_transactions(
                "enqueue",
                "use `send`, or publish an event and call `send_for` in its handler",
            ));
        }
        self.safe_connection().await?.insert(jobs, self.now()).await
    }

    async fn get(&self, ids: &[JobId]) -> Result<Vec<Job>> {
        let found = self.connection()?.read(&Vec::from_iter(ids.iter().map(JobId::as_str))).await?;
        Ok(found.into_iter().flatten().filter(|it| it.stub_of.is_none()).map(|it| it.job).collect())
    }

    /// The name leaves out the server, because each process may reach it by a different address.
    fn location(&self, queue: &str) -> String {
        let prefix = location::prefix_of(&self.url, self.prefix.as_deref()).unwrap_or_default();
        format!("bullmq:{prefix}:{queue}")
    }

    async fn lanes(&self, _: &str) -> Result<Vec<(Lane, SystemTime)>> {
        let arguments = json!({ "now": millis(self.now()) });
        let soonest: Option<i64> = self.connection()?.run("soonest", arguments).await?;
        let lane = |due_at| (Lane::new(None, Priority::Normal), Timestamp(due_at).into());
        Ok(Vec::from_iter(soonest.map(lane)))
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        self.safe_connection().await?.claim(claim).await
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
        let connection = self.safe_connection().await?;
        let ids: Vec<String> =
            connection.run("expired", json!({ "now": millis(now), "limit": limit })).await?;
        if ids.is_empty() {
            // There is time for one step in the search for jobs that are in none of BullMQ's lists.
            let jobs: u64 = connection.run("relist", json!({ "now": millis(now) })).await?;
            if jobs > 0 {
                tracing::warn!(
                    queue = connection.queue,
                    jobs,
                    "queued mail again that was in none of BullMQ's lists; pause and resume the queue \
                     with the version of BullMQ that its producers have"
                );
            }
        }
        let mut jobs = connection.read_without_data(&ids).await?;
        // Another worker may have taken one back between the two reads.
        jobs.retain(|job| job.progress.lease_until.is_some_and(|until| until <= now));
        Ok(jobs)
    }

    async fn get_in(&self, (): &mut (), _: &JobId) -> Result<Option<Job>> {
        Err(no_transactions("withdrawal", "use `cancel`"))
    }

    async fn update_in(&self, (): &mut (), _: &Update) -> Result<bool> {
        Err(no_transactions("withdrawal", "use `cancel`"))
    }

    async fn find(
        &self,
        _: &str,
        filter: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        if filter.state.is_finished() {
            let jobs = self.connection()?.finished(filter.state.as_str(), after, limit).await?;
            return lists::check_searchable(filter, &jobs).map(|()| jobs);
        }
        self.connection()?.unfinished(filter, after.map(|(_, id)| id), limit).await
    }

    async fn of_events(&self, _: &str, _: &[String], _: usize) -> Result<Vec<Job>> {
        Err(Error::invalid("search", "BullMQ cannot find mail by its event; list it by its state"))
    }

    async fn count(&self, _: &str, which: Count, limit: u64) -> Result<u64> {
        let connection = self.connection()?;
        let now = match which {
            Count::In(state) if state.is_finished() => {
                let range = lists::range(state.as_str(), None, 0);
                return Ok(limit.min(connection.run("count_finished", range).await?));
            }
            Count::Due(time) | Count::Delayed(time) => time,
            Count::Leased | Count::In(_) => self.now(),
        };
        let [due, delayed, leased, sending]: [u64; 4] =
            connection.run("count_open", json!({ "now": millis(now) })).await?;
        Ok(limit.min(match which {
            Count::Due(_) => due,
            Count::Delayed(_) => delayed,
            Count::Leased => leased,
            Count::In(JobState::Sending) => sending,
            Count::In(_) => due + delayed + leased - sending,
        }))
    }

    async fn purge(
        &self,
        _: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.connection()?.delete_old(state.as_str(), |_| false, cutoff, limit, self.now()).await
    }

    async fn retire(
        &self,
        _: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        let has_key = |job: &Job| !job.keyless;
        self.connection()?.delete_old(state.as_str(), has_key, cutoff, limit, self.now()).await
    }

    async fn purge_stubs(&self, _: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        self.connection()?.delete_old(STUB, |_| false, cutoff, limit, self.now()).await
    }

    fn has_lanes(&self) -> bool {
        false
    }

    async fn longest_put_off(&self, _: &str) -> Result<Vec<Job>> {
        let connection = self.connection()?;
        let reasons = Progress::PUT_OFF_BY.map(ObstacleKind::as_str);
        let ids: Vec<Option<String>> =
            connection.run("longest_put_off", json!({ "reasons": reasons })).await?;
        connection.read_without_data(&Vec::from_iter(ids.into_iter().flatten())).await
    }

    async fn gates(&self, _: &str, now: SystemTime) -> Result<Gates> {
        let (is_paused, since, pause_end, booked_micros): (bool, Option<i64>, _, Option<u64>) =
            self.connection()?.run("gates", json!({ "now": millis(now) })).await?;
        let time = |millis| SystemTime::from(Timestamp(millis));
        let pause_end = is_paused.then_some(Timestamp::NEVER.0).or(pause_end);
        let pause_end = pause_end.map(time).filter(|end| *end > now);
        let pause = |end| MailPause::new(Scope::Queue, since.map(time), end);
        Ok(Gates {
            pauses: pause_end.map(pause).into_iter().collect(),
            last_start: booked_micros.map(|micros| UNIX_EPOCH + Duration::from_micros(micros)),
        })
    }

    /// A pause without an end is stored as BullMQ's own pause, so that BullMQ's tools show it and
    /// can end it.
    async fn set_pause(&self, _: &str, _: &Scope, until: Option<SystemTime>) -> Result<()> {
        let operation = match until.map(Timestamp::from) {
            Some(Timestamp::NEVER) => "pause",
            Some(_) => "extend_pause",
            None => "resume",
        };
        let arguments = json!({ "now": millis(self.now()), "pauseEnd": until.map(millis) });
        self.connection()?.run(operation, arguments).await
    }

    async fn book(
        &self,
        _: &str,
        seen: Option<SystemTime>,
        last_start: SystemTime,
    ) -> Result<bool> {
        // These are passed as text, since Lua would write so large a number with an exponent.
        let micros = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().to_string()
        };
        let (seen, last_start) = (micros(seen.unwrap_or(UNIX_EPOCH)), micros(last_start));
        let arguments = json!({ "seen": seen, "fields": ["bookedUntil", last_start] });
        self.connection()?.run("compare_and_set", arguments).await
    }

    async fn watch(
        &self,
        _: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        let queue = self.connection()?;
        let watching = async {
            let mut connection =
                queue.redis.dedicated_any_connection().await.map_err(bullmq_error)?;
            let mut wait = redis::cmd("BZPOPMIN");
            wait.arg(queue.key("marker")).arg(WATCH_SECONDS);
            loop {
                let marker = wait.query_async::<redis::Value>(&mut connection).await;
                if marker.map_err(connection::redis_error)? != redis::Value::Nil {
                    wake();
                }
            }
        };
        stop.run_until_cancelled(watching).await.unwrap_or(Ok(()))
    }

    async fn policy(&self, _: Option<&mut ()>, _: &str) -> Result<QueuePolicy> {
        let connection = self.connection()?;
        let read = Cmd::hget(connection.key(SETTINGS), "policy");
        let stored: Option<String> = connection.command(&read).await?;
        let policy = stored.as_deref().map(serde_json::from_str).transpose();
        Ok(policy.map_err(|error| Error::extension("queue's policy", error))?.unwrap_or_default())
    }

    async fn replace_policy(&self, _: &str, policy: &QueuePolicy) -> Result<bool> {
        let fields = ("policyRevision", policy.revision, "policy", json!(policy).to_string());
        let arguments = json!({ "seen": policy.revision.saturating_sub(1), "fields": fields });
        self.connection()?.run_durably("compare_and_set", arguments).await
    }

    /// A server at its `maxmemory` stops the worker just as a transport outage does, so the stored
    /// heartbeat reports it as an outage.
    async fn beat(&self, _: &str, heartbeat: &MailHeartbeat) -> Result<()> {
        let (connection, now) = (self.connection()?, self.clock.now());
        let has_room: bool = connection.run("has_room", json!({})).await?;
        let full_since = {
            let mut since = lock(&connection.full_since);
            *since = since.or(Some(now.into())).filter(|_| !has_room);
            *since
        };
        let mut heartbeat = heartbeat.clone();
        if let Some(since) = full_since {
            let failure = Failure::new(codes::STORE_FULL, FULL, now);
            heartbeat.0.status.outages.push(Outage { transport: 0, since, failure });
            heartbeat.0.status.is_blocked = true;
        }
        let is_recent = |it: MailHeartbeat| it.0.until > now - RESTART_TIME;
        let mut gone = self.stored_heartbeats().await?;
        gone.retain(|_, json| !serde_json::from_str(json).is_ok_and(is_recent));
        let arguments = json!({
            "worker": heartbeat.worker(),
            "heartbeat": json!(heartbeat).to_string(),
            "gone": Vec::from_iter(gone.keys()),
        });
        connection.run("beat", arguments).await
    }

    async fn heartbeats(&self, _: &str, time: SystemTime) -> Result<Vec<MailHeartbeat>> {
        let stored = self.stored_heartbeats().await?;
        let readable = stored.values().filter_map(|json| serde_json::from_str(json).ok());
        Ok(readable.filter(|heartbeat: &MailHeartbeat| heartbeat.until() > time).collect())
    }
}

opaque_debug!(BullMqOutbox);
