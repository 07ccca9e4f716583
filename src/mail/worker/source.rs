//! Claiming and renewing mail jobs.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::MailWorker;
use super::lane_cache::{LaneCache, Lanes};
use super::needs::Needs;
use super::probes::{OpenLanes, Probe};
use super::rate::{Allowance, SendRate};
use super::refunds::Refunds;
use super::suspects::{admit_shares, suspicion_of_job, suspicion_of_lane};
use super::turns::FairScheduler;
use super::writes::{Entries, Updates};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::job::new_revision;
use crate::mail::store::{Claim, Gates, Guard, Lane, Update};
use crate::mail::transport::{Failover, probe_backoff};
use crate::mail::{Job, JobId, KeepData, Progress};
use crate::worker::{
    Admission, Batcher, Circuit, Claimed, Control, Downstream, Lease, Leased, LeasedWork, Meter,
    Permit, RateSlot, Slot, Source, SourceSettings, Suspicion, in_turn,
};
use crate::{CancellationToken, Result};

pub(super) struct MailSource<S: Send + 'static> {
    pub worker: MailWorker<S>,
    /// The worker's transports, each behind its breaker.
    pub transport: Failover,
    pub needs: Needs,
    pub refunds: Refunds,
    pub send_rate: SendRate,
    /// One permit, for the job that is claimed as a probe.
    pub probe: Arc<Semaphore>,
    /// Held by the first mail, until a transport has answered it.
    pub first_contact: tokio::sync::Mutex<()>,
    pub has_made_contact: AtomicBool,
    settings: SourceSettings,
    lane_cache: LaneCache,
    turns: Mutex<FairScheduler>,
    pub updates: Batcher<Updates<S>>,
    pub entries: Batcher<Entries<S>>,
}

/// A job's lease, and its progress as last written.
#[derive(Clone)]
pub(super) struct JobLease {
    pub id: JobId,
    pub token: String,
    pub progress: Progress,
}

impl JobLease {
    /// An update whose revision is made of the token and `step`. That is unique for the job,
    /// because each step happens only once in a lease. The jobs of one claim get equal revisions,
    /// which lets a store merge their updates into one write.
    pub fn update(&self, step: &str, guard: Guard, progress: Progress) -> Update {
        let mut update = Update::new(self.id.clone(), guard, progress);
        update.progress.revision = format!("{}-{step}", self.token);
        update
    }
}

pub(super) struct ClaimedJob {
    pub job: Job,
    pub start: Option<RateSlot>,
    /// Kept until a probe has been settled.
    _probe: Option<Probe>,
    /// The queue's stored setting at the time of the claim.
    pub keep_data: KeepData,
    /// Kept until a suspect has been settled.
    _permit: Option<Permit>,
}

impl LeasedWork for ClaimedJob {
    type LeaseId = JobLease;
}

impl<S: Send + 'static> MailSource<S> {
    pub fn new(worker: MailWorker<S>) -> Self {
        let outbox = &worker.outbox;
        let name = format!("mail queue {}", outbox.0.queue);
        let settings = SourceSettings {
            downstream: Downstream::new(&name, outbox.0.clone()),
            name,
            meter: Meter::new("mail", &outbox.0.queue),
            concurrency: worker.concurrency,
            slice: 1..=1,
            prefetch: true,
            shares_slots: false,
            timing: worker.timing,
            clock: outbox.0.clone(),
            wake: Arc::default(),
        };
        Self {
            transport: worker.transport.with_backoff(probe_backoff(worker.operator_delay)),
            needs: Needs::default(),
            refunds: Refunds::default(),
            send_rate: SendRate::default(),
            probe: Arc::new(Semaphore::new(1)),
            first_contact: tokio::sync::Mutex::default(),
            has_made_contact: AtomicBool::new(false),
            settings,
            lane_cache: LaneCache::default(),
            turns: Mutex::default(),
            updates: Batcher::new(Updates(outbox.clone(), worker.concurrency)),
            entries: Batcher::new(Entries(outbox.clone())),
            worker,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.settings.clock.now()
    }

    pub fn has_lanes_by_need(&self) -> bool {
        self.worker.outbox.0.store.has_lanes()
    }

    pub async fn watch(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        let outbox = &self.worker.outbox.0;
        outbox.store.watch(&outbox.queue, &|| self.settings.wake.notify_one(), stop).await
    }

    async fn read_lanes(&self) -> Result<Lanes> {
        let outbox = &self.worker.outbox.0;
        outbox.store.lanes(&outbox.queue).await.inspect(|lanes| self.lane_cache.replace(lanes))
    }

    /// Books a time slot under the rate limit for each leased job, and gives back the jobs that get
    /// none.
    async fn book_starts(
        &self,
        allowance: Option<Allowance>,
        admission: &Admission,
        jobs: &mut Vec<Job>,
        token: &str,
    ) -> Result<Vec<RateSlot>> {
        let Some(allowance) = allowance.filter(|_| !jobs.is_empty()) else { return Ok(Vec::new()) };
        let starts = self.book(allowance, jobs.len(), admission).await?;
        let left = Vec::from_iter(jobs[starts.len()..].iter().map(|job| lease_of(job, token)));
        if !left.is_empty() {
            self.give_back(&left).await?;
            jobs.truncate(starts.len());
        }
        Ok(starts)
    }
}

fn lease_of(job: &Job, token: &str) -> JobLease {
    JobLease { id: job.id.clone(), token: token.into(), progress: job.progress.clone() }
}

/// The lanes that are due and not paused, and the next time at which there may be more.
fn due_lanes(lanes: Lanes, gates: &Gates, now: SystemTime) -> (Vec<Lane>, Option<SystemTime>) {
    let open = lanes.into_iter().filter(|(lane, _)| !gates.is_paused(lane));
    let (due, later): (Vec<_>, Vec<_>) = open.partition(|(_, due_at)| *due_at <= now);
    let times = later
        .iter()
        .map(|(_, time)| time)
        .chain(gates.pauses.iter().flat_map(|pause| &pause.until));
    (due.into_iter().map(|(lane, _)| lane).collect(), times.min().copied())
}

/// The lanes that gave a claim fewer jobs than it asked for, unless its limit on bytes may be the reason.
fn emptied_lanes<'c>(claim: &'c Claim, jobs: &[Job]) -> Vec<&'c Lane> {
    let asked: usize = claim.lanes.iter().map(|(_, asked)| asked).sum();
    let bytes: usize = jobs.iter().filter_map(|job| job.data.as_ref()).map(String::len).sum();
    // Claims from a backlog get all that they ask for, so their jobs need not be counted by lane.
    if jobs.len() >= asked || bytes > claim.bytes / 2 {
        return Vec::new();
    }
    let served = Vec::from_iter(jobs.iter().map(Lane::of));
    let served_by = |lane: &Lane| served.iter().filter(|other| *other == lane).count();
    let emptied = claim.lanes.iter().filter(|(lane, asked)| served_by(lane) < *asked);
    emptied.map(|(lane, _)| lane).collect()
}

/// Sorts jobs by priority. Within a priority the tenants alternate round-robin, in the order of the
/// claim's lanes.
fn in_order(mut jobs: Vec<Job>, lanes: &[(Lane, usize)]) -> Vec<Job> {
    jobs.sort_by_cached_key(|job| lanes.iter().position(|(lane, _)| lane.tenant == job.tenant));
    let mut jobs = in_turn(jobs, |job| job.tenant.as_deref().unwrap_or_default());
    jobs.sort_by_key(|job| job.priority);
    jobs
}

#[async_trait]
impl<S: Send + 'static> Source for MailSource<S> {
    type Run = ClaimedJob;

    fn settings(&self) -> &SourceSettings {
        &self.settings
    }

    async fn claim(
        &self,
        admission: Admission,
        control: &Arc<Control>,
    ) -> Result<Claimed<ClaimedJob>> {
        let budget = admission.budget;
        let outbox = &self.worker.outbox.0;
        let now = self.settings.clock.synced().await?;
        let nothing_until = |time: Option<Timestamp>| Claimed {
            again_in: time.map(|time| time.since(now)),
            ..Claimed::nothing()
        };
        let transport = self.transport.circuit(now);
        match transport {
            Circuit::Waiting(until) => return Ok(nothing_until(Some(until))),
            Circuit::Probing => return Ok(Claimed::nothing()),
            Circuit::Closed | Circuit::ProbeDue => {}
        }
        let copy = self.lane_cache.due(now.into());
        // If the cached lanes yield no job, ask the loop to claim again soon, since a newly read
        // list may have more lanes.
        let ask_again = copy.is_some().then_some(|| Claimed {
            backlog: true,
            again_in: Some(self.lane_cache.expire(control.draining)),
            ..Claimed::nothing()
        });
        let lanes = match copy {
            Some(lanes) => lanes,
            None => self.read_lanes().await?,
        };
        if lanes.is_empty() {
            return Ok(ask_again.map_or_else(Claimed::nothing, |ask| ask()));
        }
        let gates = outbox.store.gates(&outbox.queue, now.into()).await?;
        let (mut due, next_change) = due_lanes(lanes, &gates, now.into());
        due.retain(|lane| admission.takes_suspects() || suspicion_of_lane(lane) == Suspicion::None);
        let OpenLanes { lanes, mut probe, again_at } = self.open_lanes(due, transport, now);
        if lanes.is_empty() {
            let next = next_change.map(Timestamp::from).into_iter().chain(again_at).min();
            return Ok(ask_again.map_or_else(|| nothing_until(next), |ask| ask()));
        }
        let (limit, keep_data) = tokio::join!(self.rate_limit(now), outbox.keep_data(None));
        let allowance = limit?.map(|limit| self.allowance(limit, &gates, &admission));
        let keep_data = keep_data?;
        let count = match &allowance {
            // No slot is free in time for a rate-limited start. No timer is needed, because the
            // loop wakes when an attempt ends.
            Some(_) if admission.vacancies.prompt_items() == 0 => return Ok(Claimed::nothing()),
            Some(Allowance { mails: 0, again_at, .. }) => {
                return Ok(Claimed::limited(again_at.since(now)));
            }
            Some(Allowance { mails, .. }) => budget.items.min(*mails),
            None => budget.items,
        };
        let open_lanes = lanes.len();
        let shares = match probe {
            Some(_) => lock(&self.turns).probe(lanes),
            None => lock(&self.turns).share(lanes, count),
        };
        let (lanes, permit) = admit_shares(&admission, &shares);
        let until = now + self.settings.timing.lease;
        let claim = Claim {
            queue: outbox.queue.clone(),
            lanes,
            bytes: budget.bytes,
            now: now.into(),
            token: new_revision(),
            until: until.into(),
        };
        let jobs = outbox.store.claim(&claim).await?;
        let emptied = emptied_lanes(&claim, &jobs);
        let seem_all = emptied.len() == open_lanes && ask_again.is_none();
        self.lane_cache.remove(&emptied);
        lock(&self.turns).note_claimed(&jobs);
        let mut jobs = in_order(jobs, &claim.lanes);
        let admitted = async {
            let late_permit = self.admit_unsorted(&admission, &mut jobs, &claim.token).await?;
            let starts = self.book_starts(allowance, &admission, &mut jobs, &claim.token).await?;
            Ok((permit.or(late_permit), starts))
        };
        let (permit, starts) = match admitted.await {
            Ok(admitted) => admitted,
            Err(error) => {
                let lease_ids = Vec::from_iter(jobs.iter().map(|job| lease_of(job, &claim.token)));
                // If this fails too, the leases expire.
                let _ = self.give_back(&lease_ids).await;
                return Err(error);
            }
        };
        let starts = starts.into_iter().map(Some).chain(std::iter::repeat(None));
        let runs = jobs.into_iter().zip(starts).map(|(job, start)| Leased {
            lease: Lease::new(lease_of(&job, &claim.token), until, &self.settings),
            bytes: job.data.as_ref().map_or(0, String::len),
            items: 1,
            alone: suspicion_of_job(&job.progress) == Suspicion::Strong,
            // The claim has already ordered the jobs by priority and tenant. If the loop also took
            // tenants in turn, low-priority mail of a later claim could overtake.
            tenant: None,
            start,
            run: ClaimedJob {
                _permit: permit.clone().filter(|_| job.progress.suspect),
                start,
                _probe: probe.take(),
                keep_data,
                job,
            },
        });
        Ok(Claimed::of(runs.collect(), seem_all))
    }

    async fn renew(&self, lease_ids: &[JobLease], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let leases: Vec<_> = lease_ids
            .iter()
            .map(|job_lease| (job_lease.id.clone(), job_lease.token.clone()))
            .collect();
        let held =
            self.worker.outbox.0.store.renew(&leases, self.now().into(), until.into()).await?;
        Ok(held.into_iter().map(Some).collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<ClaimedJob>>, mut slot: Slot) {
        // A slice holds exactly one job, because `SourceSettings::slice` is `1..=1`.
        let Some(Leased { lease, run, .. }) = slice.first() else { return };
        let ending = self.attempt(lease, run, &slot).await;
        slot.ran(1);
        let control = slot.control.clone();
        let recordings = self.settle(lease, run, ending, slot).await;
        for recording in recordings {
            if let Err(error) = recording.await {
                control.report_error(&self.settings.name, "audit", &error);
            }
        }
    }

    async fn give_back(&self, lease_ids: &[JobLease]) -> Result<()> {
        let release = |job_lease: &JobLease| {
            Update::new(
                job_lease.id.clone(),
                Guard::Token(job_lease.token.clone()),
                job_lease.progress.clone().waiting(),
            )
        };
        let updates = Vec::from_iter(lease_ids.iter().map(release));
        self.worker.outbox.0.store.update(&updates).await?;
        Ok(())
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        self.take_back_expired(control).await
    }
}
