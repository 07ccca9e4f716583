//! An outbox in memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tokio::sync::watch;

use super::{Claim, Count, Gates, Guard, Lane, OutboxStore, Update};
use crate::clock::Timestamp;
use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, Scope};
use crate::store::memory::{MemorySession, SystemClock, Table};
use crate::task::lock;
use crate::{CancellationToken, Clock, Error, Result};

/// Keeps mail jobs in memory, for tests. It shares transactions with the memory event store, and
/// clones share their contents.
#[derive(Clone)]
pub struct MemoryOutbox {
    jobs: Arc<Table<Job>>,
    gates: Arc<Mutex<BTreeMap<String, Gates>>>,
    added: watch::Sender<()>,
    clock: Arc<dyn Clock>,
}

impl MemoryOutbox {
    /// An empty outbox that follows the system's clock.
    pub fn new() -> Self {
        let (jobs, gates, added) = Default::default();
        Self { jobs, gates, added, clock: Arc::new(SystemClock) }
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
        let (session, added) = (session.unwrap_or(&mut alone), self.added.clone());
        let mut stored = self.jobs.view(session);
        let insert = |job: &Job| match stored.get(job.id.as_str()).cloned() {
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
        let (mut claimed, mut fits) = (Vec::new(), claim.fits());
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
                    (job.progress.token, job.progress.lease_until) =
                        (Some(claim.token.clone()), Some(claim.until));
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
                (job.progress.lease_until, job.progress.revision) = (Some(until), revision.clone());
                Some(job)
            });
            Ok(renewed?.is_some_and(|job| job.progress.revision == revision))
        };
        leases.iter().map(renew).collect()
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>> {
        let apply = |Update { id, guard, progress, drop_data }: &Update| {
            let updated = self.edit(id, guard, |job| {
                Some(Job {
                    progress: progress.clone(),
                    data: job.data.filter(|_| !drop_data),
                    ..job
                })
            });
            Ok(updated?.is_some_and(|job| job.progress.revision == progress.revision))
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
        let place = |job: &Job| job.progress.finished_at.map(|time| (time, job.id.clone()));
        let mut jobs = self
            .select(queue, |job| job.state() == state && (after.is_none() || place(job) < after));
        jobs.sort_by_key(|job| std::cmp::Reverse(place(job)));
        Ok(jobs.into_iter().take(limit).collect())
    }

    async fn of_events(&self, queue: &str, events: &[String], limit: usize) -> Result<Vec<Job>> {
        let jobs =
            self.select(queue, |job| job.event_id.as_ref().is_some_and(|id| events.contains(id)));
        Ok(jobs.into_iter().take(limit).collect())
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
        let old = self.select(queue, |job| {
            job.state() == state && job.progress.finished_at.is_some_and(|at| at <= cutoff)
        });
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
        let pauses = &mut gates.entry(queue.into()).or_default().pauses;
        let before =
            pauses.extract_if(.., |(paused, _)| paused == scope).map(|(_, until)| until).max();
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
}

opaque_debug!(MemoryOutbox);
