//! An outbox in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use tokio::sync::watch;

use super::{Claim, Count, Gates, Guard, Heartbeat, Jobs, Lane, OutboxStore, QueuePolicy, Update};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, Progress, Scope};
use crate::store::memory::{MemorySession, SystemClock, Table};
use crate::{CancellationToken, Clock, Error, Result};

/// Keeps mail jobs in memory, for tests. It shares transactions with the memory event store, and
/// clones share their contents.
#[derive(Clone)]
pub struct MemoryOutbox {
    jobs: Arc<Table<Job>>,
    gates: Arc<Mutex<BTreeMap<String, Gates>>>,
    /// What retired jobs have left.
    stubs: Arc<Mutex<BTreeMap<JobId, Job>>>,
    policies: Arc<Mutex<BTreeMap<String, QueuePolicy>>>,
    /// By queue and worker.
    heartbeats: Arc<Mutex<BTreeMap<(String, String), Heartbeat>>>,
    added: watch::Sender<()>,
    clock: Arc<dyn Clock>,
}

impl MemoryOutbox {
    /// An empty outbox that follows the system's clock.
    pub fn new() -> Self {
        Self {
            jobs: Arc::default(),
            gates: Arc::default(),
            stubs: Arc::default(),
            policies: Arc::default(),
            heartbeats: Arc::default(),
            added: watch::Sender::default(),
            clock: Arc::new(SystemClock),
        }
    }

    /// Follows `clock` instead.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    /// Every committed job, in the order of their enqueueing times.
    pub fn jobs(&self) -> Vec<Job> {
        let mut jobs: Vec<_> = self.jobs.view(&mut MemorySession::new()).all().cloned().collect();
        jobs.sort_by_key(|job| job.enqueued_at);
        jobs
    }

    fn select(&self, queue: &str, keep: impl Fn(&Job) -> bool) -> Vec<Job> {
        self.jobs
            .view(&mut MemorySession::new())
            .all()
            .filter(|job| job.queue == queue && keep(job))
            .cloned()
            .collect()
    }

    /// Changes or deletes one job if its guard holds, and returns it as it is afterwards.
    fn edit(
        &self,
        id: &JobId,
        guard: &Guard,
        edit: impl FnOnce(Job) -> Option<Job>,
    ) -> Result<Option<Job>> {
        let mut alone = MemorySession::new();
        let mut jobs = self.jobs.view(&mut alone);
        if let Some(job) = jobs.get(id.as_str()).filter(|job| guard.holds(&job.progress)).cloned() {
            jobs.put(id.as_str(), edit(job))?;
        }
        Ok(jobs.get(id.as_str()).cloned())
    }
}

fn unchanged(job: &Job) -> Guard {
    Guard::Revision(job.progress.revision.clone())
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

    fn now(&self) -> SystemTime {
        Timestamp::from(self.clock.now()).into()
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
        let session = session.unwrap_or(&mut alone);
        let added = self.added.clone();
        let mut stored = self.jobs.view(session);
        let stub = |id: &JobId| lock(&self.stubs).get(id).cloned();
        let insert =
            |job: &Job| match stored.get(job.id.as_str()).cloned().or_else(|| stub(&job.id)) {
                None => stored.put(job.id.as_str(), Some(job.clone())).map(|()| None),
                existing => Ok(existing),
            };
        let existing = jobs.iter().map(insert).collect();
        drop(stored);
        session.on_commit(move || added.send_replace(()));
        existing
    }

    async fn get(&self, id: &JobId) -> Result<Option<Job>> {
        Ok(self.jobs.view(&mut MemorySession::new()).get(id.as_str()).cloned())
    }

    async fn lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>> {
        let waiting = self.select(queue, |job| job.progress.is_waiting());
        let mut lanes: Vec<_> =
            waiting.iter().map(|job| (Lane::of(job), job.progress.due_at)).collect();
        lanes.sort();
        lanes.dedup_by(|later, first| later.0 == first.0);
        Ok(lanes)
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        let mut claimed = Vec::new();
        let mut fits = claim.fits();
        for (lane, count) in &claim.lanes {
            let mut due = self.select(&claim.queue, |job| {
                job.progress.is_waiting()
                    && job.progress.due_at <= claim.now
                    && Lane::of(job) == *lane
            });
            due.sort_by_key(|job| job.progress.due_at);
            for job in due
                .iter()
                .take(*count)
                .take_while(|job| fits(job.data.as_ref().map_or(0, String::len)))
            {
                let leased = self.edit(&job.id, &unchanged(job), |mut job| {
                    job.progress.revision.clone_from(&claim.token);
                    job.progress.token = Some(claim.token.clone());
                    job.progress.lease_until = Some(claim.until);
                    Some(job)
                })?;
                claimed.extend(leased.filter(|job| job.progress.revision == claim.token));
            }
        }
        Ok(claimed)
    }

    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>> {
        let revision = new_revision();
        let renew = |(id, token): &(JobId, String)| {
            let renewed = self.edit(id, &Guard::LiveLease(token.clone(), now), |mut job| {
                job.progress.lease_until = Some(until);
                job.progress.revision = revision.clone();
                Some(job)
            });
            Ok(renewed?.is_some_and(|job| job.progress.revision == revision))
        };
        leases.iter().map(renew).collect()
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>> {
        let apply = |update: &Update| {
            let job = self.edit(&update.id, &update.guard, |job| Some(updated(job, update)))?;
            Ok(job.is_some_and(|job| job.progress.revision == update.progress.revision))
        };
        updates.iter().map(apply).collect()
    }

    async fn expired(&self, queue: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>> {
        let expired =
            self.select(queue, |job| job.progress.lease_until.is_some_and(|until| until <= now));
        Ok(expired.into_iter().take(limit).collect())
    }

    async fn finished(
        &self,
        queue: &str,
        state: JobState,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        self.find(queue, &state.into(), after, limit).await
    }

    async fn of_events(&self, queue: &str, events: &[String], limit: usize) -> Result<Vec<Job>> {
        let jobs =
            self.select(queue, |job| job.event_id.as_ref().is_some_and(|id| events.contains(id)));
        Ok(jobs.into_iter().take(limit).collect())
    }

    async fn queues(&self) -> Result<Vec<String>> {
        Ok(Vec::from_iter(BTreeSet::from_iter(self.jobs().into_iter().map(|job| job.queue))))
    }

    async fn of_correlation(&self, id: &str, limit: usize) -> Result<Option<Vec<Job>>> {
        let jobs = self.jobs().into_iter().filter(|job| job.correlation_id == id);
        Ok(Some(jobs.take(limit).collect()))
    }

    async fn count(&self, queue: &str, which: Count, limit: u64) -> Result<u64> {
        let jobs = self.select(queue, |job| which.includes(&job.progress));
        Ok(limit.min(jobs.len() as u64))
    }

    async fn purge(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        let old = self.select(queue, |job| job.state() == state && has_finished_by(job, cutoff));
        let delete =
            |job: &Job| Ok(u64::from(self.edit(&job.id, &unchanged(job), |_| None)?.is_none()));
        old.iter().take(limit).map(delete).sum()
    }

    async fn gates(&self, queue: &str, now: SystemTime) -> Result<Gates> {
        let mut gates = lock(&self.gates).get(queue).cloned().unwrap_or_default();
        gates.pauses.retain(|(_, until)| *until > now);
        Ok(gates)
    }

    async fn set_pause(&self, queue: &str, scope: &Scope, until: Option<SystemTime>) -> Result<()> {
        let mut gates = lock(&self.gates);
        let Gates { pauses, paused_since, .. } = gates.entry(queue.into()).or_default();
        let before =
            pauses.extract_if(.., |(paused, _)| paused == scope).map(|(_, until)| until).max();
        if before.is_none_or(|end| end <= self.now()) {
            paused_since.insert(scope.clone(), self.now());
        }
        pauses.extend(
            until.map(|until| (scope.clone(), before.map_or(until, |before| before.max(until)))),
        );
        Ok(())
    }

    async fn book(&self, queue: &str, now: SystemTime, span: Duration) -> Result<SystemTime> {
        let mut gates = lock(&self.gates);
        let booked_until = &mut gates.entry(queue.into()).or_default().booked_until;
        let start = booked_until.map_or(now, |end| end.max(now));
        *booked_until = start.checked_add(span);
        Ok(start)
    }

    async fn watch(
        &self,
        _: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        let mut added = self.added.subscribe();
        wake();
        while let Some(Ok(())) = stop.run_until_cancelled(added.changed()).await {
            wake();
        }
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
        let mut jobs = self.select(queue, |job| {
            filter.includes(job) && after.as_ref().is_none_or(|after| place(job) < *after)
        });
        jobs.sort_by_key(|job| std::cmp::Reverse(place(job)));
        Ok(jobs.into_iter().take(limit).collect())
    }

    async fn get_in(&self, session: &mut MemorySession, id: &JobId) -> Result<Option<Job>> {
        if !session.in_transaction() {
            return Err(Error::NoTransaction);
        }
        let job = self.jobs.view(session).get(id.as_str()).cloned();
        Ok(job.or_else(|| lock(&self.stubs).get(id).cloned()))
    }

    async fn update_in(&self, session: &mut MemorySession, update: &Update) -> Result<bool> {
        let mut jobs = self.jobs.view(session);
        let id = update.id.as_str();
        let Some(job) = jobs.get(id).filter(|job| update.guard.holds(&job.progress)).cloned()
        else {
            return Ok(false);
        };
        jobs.put(id, Some(updated(job, update)))?;
        Ok(true)
    }

    async fn retire(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        let old = self.select(queue, |job| job.state() == state && has_finished_by(job, cutoff));
        let leave_stub = |job: Job| {
            if !job.keyless {
                lock(&self.stubs).insert(job.id.clone(), job.stub());
            }
            None
        };
        let retire =
            |job: &Job| Ok(u64::from(self.edit(&job.id, &unchanged(job), leave_stub)?.is_none()));
        old.iter().take(limit).map(retire).sum()
    }

    async fn purge_stubs(&self, queue: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        let mut stubs = lock(&self.stubs);
        let old =
            stubs.extract_if(.., |_, stub| stub.queue == queue && has_finished_by(stub, cutoff));
        Ok(old.take(limit).count() as u64)
    }

    fn has_lanes_by_need(&self) -> bool {
        true
    }

    async fn longest_put_off(&self, queue: &str) -> Result<Vec<Job>> {
        let longest = |reason| {
            let jobs = self.select(queue, |job| job.progress.put_off_by() == Some(reason));
            jobs.into_iter().min_by_key(|job| job.progress.queued_at)
        };
        Ok(Progress::PUT_OFF_BY.into_iter().filter_map(longest).collect())
    }

    async fn policy(&self, queue: &str) -> Result<Option<QueuePolicy>> {
        Ok(Some(lock(&self.policies).get(queue).cloned().unwrap_or_default()))
    }

    async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool> {
        let mut policies = lock(&self.policies);
        let stored = policies.entry(queue.into()).or_default();
        let is_next = policy.revision == stored.revision + 1;
        if is_next {
            stored.clone_from(policy);
        }
        Ok(is_next)
    }

    async fn beat(&self, queue: &str, heartbeat: &Heartbeat) -> Result<()> {
        lock(&self.heartbeats).insert((queue.into(), heartbeat.worker.clone()), heartbeat.clone());
        Ok(())
    }

    async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<Heartbeat>> {
        let all = lock(&self.heartbeats);
        let live = all.iter().filter(|((of, _), heartbeat)| of == queue && heartbeat.until > time);
        Ok(live.map(|(_, heartbeat)| heartbeat.clone()).collect())
    }

    async fn purge_heartbeats(&self, queue: &str, cutoff: SystemTime) -> Result<()> {
        lock(&self.heartbeats).retain(|(of, _), heartbeat| of != queue || heartbeat.until > cutoff);
        Ok(())
    }
}

opaque_debug!(MemoryOutbox);
