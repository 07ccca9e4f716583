//! An outbox in memory.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use tokio::sync::broadcast;

use super::gates::GateRecords;
use super::{
    Claim, Count, Gates, JobGuard, Jobs, Lane, MailHeartbeat, MailStatus, OutboxStore, QueuePolicy,
    Update,
};
use crate::common::clock::TimeSource;
use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, Progress, Scope};
use crate::store::LimitRecord;
use crate::store::memory::{
    Client, HeartbeatTable, LimitTable, MemorySession, Step, SystemClock, Table,
};
use crate::{CancellationToken, Clock, Error, Result};

/// Keeps mail jobs in memory, for tests. It shares transactions with the memory event store, and
/// clones share their contents.
#[derive(Clone)]
pub struct MemoryOutbox {
    client: Client,
    pub(crate) jobs: Table<Job>,
    /// What retired jobs have left.
    stubs: Table<Job>,
    limits: Table<(String, LimitRecord)>,
    policies: Table<QueuePolicy>,
    heartbeats: HeartbeatTable<MailStatus>,
    added: broadcast::Sender<()>,
    clock: Arc<dyn TimeSource>,
}

impl MemoryOutbox {
    /// An empty outbox that follows the system's clock.
    pub fn new() -> Self {
        Self::on(Client::default(), Arc::new(SystemClock))
    }

    pub(crate) fn on(client: Client, clock: Arc<dyn Clock>) -> Self {
        let server = &client.server;
        Self {
            jobs: server
                .table(|job| job.state().is_finished() && job.progress.lease_until.is_none()),
            stubs: server.table(|_| false),
            limits: server.table(|_| false),
            policies: server.table(|_| false),
            heartbeats: server.table(|_| false),
            added: broadcast::Sender::new(1),
            clock: client.time_source(clock),
            client,
        }
    }

    /// Switches this outbox to another client of the in-memory server.
    pub(crate) fn connect_through(&mut self, client: Client, clock: Arc<dyn Clock>) {
        self.clock = client.time_source(clock);
        self.client = client;
    }

    /// Follows `clock` instead.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: self.client.time_source(Arc::new(clock)), ..self }
    }

    /// Every committed job, in the order of their enqueueing times.
    pub fn jobs(&self) -> Vec<Job> {
        self.client.server.state().read(|db| self.in_order(db, |_| true))
    }

    fn in_order(&self, db: &Step<'_>, keep: impl Fn(&Job) -> bool) -> Vec<Job> {
        let mut jobs = Vec::from_iter(db.all(self.jobs).filter(|job| keep(job)).cloned());
        jobs.sort_by(|a, b| (a.enqueued_at, &a.id).cmp(&(b.enqueued_at, &b.id)));
        jobs
    }

    /// The jobs of a queue that may be unfinished or leased.
    fn active<'d>(&self, db: &'d Step<'_>, queue: &'d str) -> impl Iterator<Item = &'d Job> {
        db.active(self.jobs).filter(move |job| job.queue == queue)
    }

    /// Changes a job if its guard holds, and says whether it did.
    fn edit(
        &self,
        db: &mut Step<'_>,
        id: &JobId,
        guard: &JobGuard,
        edit: impl FnOnce(Job) -> Job,
    ) -> Result<bool> {
        db.edit(self.jobs, id.as_str(), |job| guard.holds(&job.progress).then(|| edit(job.clone())))
    }

    /// Deletes old jobs, with a stub for each one that `leaves_stub`, and counts them.
    async fn delete_old(
        &self,
        (queue, state): (&str, JobState),
        cutoff: SystemTime,
        limit: usize,
        leaves_stub: fn(&Job) -> bool,
    ) -> Result<u64> {
        let is_old =
            |job: &Job| job.queue == queue && job.state() == state && has_finished_by(job, cutoff);
        let mut old = self.client.read_alone("old_mail", |db| self.in_order(db, is_old)).await?;
        old.truncate(limit);
        let mut alone = MemorySession::new();
        let deleted = self.client.write_each(&mut alone, "purge_mail", &old, |db, job| {
            let id = job.id.as_str();
            if !db.get(self.jobs, id).is_some_and(|now| unchanged(job).holds(&now.progress)) {
                return Ok(0);
            }
            if leaves_stub(job) {
                db.put(self.stubs, id, job.clone().stub())?;
            }
            db.delete(self.jobs, id).map(u64::from)
        });
        Ok(deleted.await?.into_iter().sum())
    }

    fn job_or_stub(&self, db: &Step<'_>, id: &JobId) -> Option<Job> {
        db.get(self.jobs, id.as_str()).or_else(|| db.get(self.stubs, id.as_str())).cloned()
    }

    fn gate_records(&self) -> GateRecords<LimitTable, MemorySession> {
        GateRecords(
            LimitTable { client: self.client.clone(), limits: self.limits },
            MemorySession::new(),
        )
    }
}

fn unchanged(job: &Job) -> JobGuard {
    JobGuard::Revision(job.progress.revision.clone())
}

fn updated(job: Job, update: &Update) -> Job {
    let data = job.data.filter(|_| !update.drop_data);
    Job { progress: update.progress.clone(), data, ..job }
}

fn has_finished_by(job: &Job, cutoff: SystemTime) -> bool {
    job.progress.finished_at.is_some_and(|time| time <= cutoff)
}

impl Default for MemoryOutbox {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait]
impl OutboxStore for MemoryOutbox {
    type Session = MemorySession;

    async fn connect(&self, _: &str) -> Result<()> {
        Ok(())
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

    async fn insert(
        &self,
        session: Option<&mut MemorySession>,
        jobs: &[Job],
    ) -> Result<Vec<Option<Job>>> {
        if session.as_ref().is_some_and(|session| !session.in_transaction()) {
            return Err(Error::NoTransaction);
        }
        let mut alone = MemorySession::new();
        let write = self.client.write_each(
            session.unwrap_or(&mut alone),
            "insert_mail",
            jobs,
            |db, job| {
                let existing = self.job_or_stub(db, &job.id);
                if existing.is_none() {
                    db.put(self.jobs, job.id.as_str(), job.clone())?;
                    let added = self.added.clone();
                    db.on_commit(move || drop(added.send(())));
                }
                Ok(existing)
            },
        );
        write.await
    }

    async fn get(&self, ids: &[JobId]) -> Result<Vec<Job>> {
        let read = |db: &Step<'_>| {
            ids.iter().filter_map(|id| db.get(self.jobs, id.as_str())).cloned().collect()
        };
        self.client.read_alone("get_mail", read).await
    }

    async fn lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>> {
        let read = |db: &Step<'_>| {
            let waiting = self.active(db, queue).filter(|job| job.progress.is_waiting());
            let mut lanes = Vec::from_iter(waiting.map(|job| (Lane::of(job), job.progress.due_at)));
            lanes.sort();
            lanes.dedup_by(|later, first| later.0 == first.0);
            lanes
        };
        self.client.read_alone("mail_lanes", read).await
    }

    /// It passes over the jobs that an open transaction has locked.
    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        let is_due = |job: &&Job| job.progress.is_waiting() && job.progress.due_at <= claim.now;
        let find = |db: &Step<'_>| {
            let mut due = Vec::from_iter(self.active(db, &claim.queue).filter(is_due));
            due.sort_by_key(|job| job.progress.due_at);
            let mut fits = claim.fits();
            let mut found = Vec::new();
            for (lane, count) in &claim.lanes {
                let of_lane = due.iter().filter(|job| Lane::of(job) == *lane);
                let free =
                    of_lane.filter(|job| !db.is_locked(self.jobs, job.id.as_str())).take(*count);
                let fitting = free.take_while(|job| fits(job.data.as_ref().map_or(0, String::len)));
                found.extend(fitting.map(|job| job.id.clone()));
            }
            found
        };
        let found = self.client.read_alone("due_mail", find).await?;
        let mut alone = MemorySession::new();
        let leased = self.client.write_each(&mut alone, "lease_mail", &found, |db, id| {
            let Some(mut job) = db.get(self.jobs, id.as_str()).filter(is_due).cloned() else {
                return Ok(None);
            };
            job.progress.revision.clone_from(&claim.token);
            job.progress.token = Some(claim.token.clone());
            job.progress.lease_until = Some(claim.until);
            db.put(self.jobs, id.as_str(), job.clone()).map(|()| Some(job))
        });
        Ok(leased.await?.into_iter().flatten().collect())
    }

    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>> {
        let revision = new_revision();
        let mut alone = MemorySession::new();
        let renewed =
            self.client.write_each(&mut alone, "renew_mail", leases, |db, (id, token)| {
                self.edit(db, id, &JobGuard::LiveLease(token.clone(), now), |mut job| {
                    job.progress.lease_until = Some(until);
                    job.progress.revision = revision.clone();
                    job
                })
            });
        renewed.await
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>> {
        let mut alone = MemorySession::new();
        let applied = self.client.write_each(&mut alone, "update_mail", updates, |db, update| {
            self.edit(db, &update.id, &update.guard, |job| updated(job, update))?;
            let job = db.get(self.jobs, update.id.as_str());
            Ok(job.is_some_and(|job| job.progress.revision == update.progress.revision))
        });
        applied.await
    }

    async fn expired(&self, queue: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>> {
        let has_expired = |job: &&Job| job.progress.lease_until.is_some_and(|until| until <= now);
        self.client
            .read_alone("expired_mail", |db| {
                self.active(db, queue).filter(has_expired).take(limit).cloned().collect()
            })
            .await
    }

    async fn of_events(&self, queue: &str, events: &[String], limit: usize) -> Result<Vec<Job>> {
        let answers = |job: &Job| {
            job.queue == queue && job.event_id.as_ref().is_some_and(|id| events.contains(id))
        };
        let jobs =
            self.client.read_alone("mail_of_events", |db| self.in_order(db, answers)).await?;
        Ok(jobs.into_iter().take(limit).collect())
    }

    async fn of_lineage(
        &self,
        labels: &[String],
        after: Option<&JobId>,
        limit: usize,
    ) -> Result<Option<Vec<Job>>> {
        let is_wanted = |job: &&Job| {
            Some(&job.id) > after && job.lineage.iter().flatten().any(|it| labels.contains(it))
        };
        let read =
            |db: &Step<'_>| db.all(self.jobs).filter(is_wanted).take(limit).cloned().collect();
        self.client.read_alone("mail_of_lineage", read).await.map(Some)
    }

    fn location(&self, _: &str) -> String {
        "memory".into()
    }

    async fn queues(&self) -> Result<Vec<String>> {
        let read =
            |db: &Step<'_>| BTreeSet::from_iter(db.all(self.jobs).map(|job| job.queue.clone()));
        Ok(Vec::from_iter(self.client.read_alone("mail_queues", read).await?))
    }

    async fn of_correlation(&self, id: &str, limit: usize) -> Result<Option<Vec<Job>>> {
        let jobs = self
            .client
            .read_alone("mail_of_correlation", |db| {
                self.in_order(db, |job| job.correlation_id == id)
            })
            .await?;
        Ok(Some(jobs.into_iter().take(limit).collect()))
    }

    async fn count(&self, queue: &str, which: Count, limit: u64) -> Result<u64> {
        let counts = |job: &&Job| job.queue == queue && which.includes(&job.progress);
        self.client
            .read_alone("count_mail", |db| {
                limit.min(db.all(self.jobs).filter(counts).count() as u64)
            })
            .await
    }

    async fn purge(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.delete_old((queue, state), cutoff, limit, |_| false).await
    }

    async fn gates(&self, queue: &str, now: SystemTime) -> Result<Gates> {
        self.gate_records().read(queue, now.into()).await
    }

    async fn set_pause(&self, queue: &str, scope: &Scope, until: Option<SystemTime>) -> Result<()> {
        self.gate_records().set_pause(queue, scope, until, self.clock.now()).await
    }

    async fn book(
        &self,
        queue: &str,
        seen: Option<SystemTime>,
        last_start: SystemTime,
    ) -> Result<bool> {
        self.gate_records().book(queue, seen, last_start).await
    }

    async fn watch(
        &self,
        _: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        self.client.watch(self.added.subscribe(), |_| wake(), stop).await;
        Ok(())
    }

    async fn find(
        &self,
        queue: &str,
        filter: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        let place = |job: &Job| (job.progress.finished_at.unwrap_or(UNIX_EPOCH), job.id.clone());
        let is_wanted = |job: &Job| {
            job.queue == queue
                && filter.includes(job)
                && after.as_ref().is_none_or(|after| place(job) < *after)
        };
        let mut jobs =
            self.client.read_alone("find_mail", |db| self.in_order(db, is_wanted)).await?;
        jobs.sort_by_key(|job| std::cmp::Reverse(place(job)));
        Ok(jobs.into_iter().take(limit).collect())
    }

    async fn get_in(&self, session: &mut MemorySession, id: &JobId) -> Result<Option<Job>> {
        if !session.in_transaction() {
            return Err(Error::NoTransaction);
        }
        self.client.read(session, "get_mail", |db| self.job_or_stub(db, id)).await
    }

    async fn update_in(&self, session: &mut MemorySession, update: &Update) -> Result<bool> {
        let write = |db: &mut Step<'_>| {
            self.edit(db, &update.id, &update.guard, |job| updated(job, update))
        };
        self.client.write(session, "update_mail", write).await
    }

    async fn retire(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.delete_old((queue, state), cutoff, limit, |job| !job.keyless).await
    }

    async fn purge_stubs(&self, queue: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        let write = |db: &mut Step<'_>| {
            let old = db
                .all(self.stubs)
                .filter(|stub| stub.queue == queue && has_finished_by(stub, cutoff));
            let ids = Vec::from_iter(old.take(limit).map(|stub| stub.id.clone()));
            ids.iter().map(|id| db.delete(self.stubs, id.as_str()).map(u64::from)).sum()
        };
        self.client.write_alone("purge_stubs", write).await
    }

    async fn longest_put_off(&self, queue: &str) -> Result<Vec<Job>> {
        let read = |db: &Step<'_>| {
            let longest = |reason| {
                let jobs =
                    self.active(db, queue).filter(|job| job.progress.put_off_by() == Some(reason));
                jobs.min_by_key(|job| job.progress.queued_at).cloned()
            };
            Progress::PUT_OFF_BY.into_iter().filter_map(longest).collect()
        };
        self.client.read_alone("put_off_mail", read).await
    }

    async fn policy(&self, _: Option<&mut MemorySession>, queue: &str) -> Result<QueuePolicy> {
        let read = |db: &Step<'_>| db.get(self.policies, queue).cloned().unwrap_or_default();
        self.client.read_alone("mail_policy", read).await
    }

    async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool> {
        self.client
            .write_alone("replace_mail_policy", |db| db.replace(self.policies, queue, policy))
            .await
    }

    async fn beat(&self, queue: &str, heartbeat: &MailHeartbeat) -> Result<()> {
        self.heartbeats.beat(&self.client, queue, &heartbeat.0, self.clock.now()).await
    }

    async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<MailHeartbeat>> {
        let live = self.heartbeats.live(&self.client, queue, time.into()).await?;
        Ok(live.into_iter().map(MailHeartbeat).collect())
    }
}

opaque_debug!(MemoryOutbox);
