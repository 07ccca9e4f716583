//! Claiming and renewing mail jobs, and passing each to its attempt and its settlement.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;

use super::attempt::{AttemptTrail, FirstContact, MailAttempt};
use super::lane_cache::{LaneCache, Lanes};
use super::outcome::MailSettlement;
use super::probes::{OpenLanes, Probe, Probes};
use super::rate::{Allowance, SendRate};
use super::recovery::take_back_expired;
use super::refunds::Refunds;
use super::settings::MailWorker;
use super::suspects::{admit_shares, admit_unsorted, suspicion_of_job, suspicion_of_lane};
use super::turns::{FairScheduler, in_order};
use super::writes::{BatchedWrites, JobLease};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::job::new_revision;
use crate::mail::store::{Claim, Gates, JobGuard, Lane, Update};
use crate::mail::transport::probe_backoff;
use crate::mail::{Job, KeepData};
use crate::worker::{
    Admission, Circuit, Claimed, Control, Downstream, Lease, Leased, LeasedWork, Meter, Permit,
    RateSlot, Slot, Source, SourceSettings, Suspicion,
};
use crate::{CancellationToken, Result};

pub(super) struct MailSource<S: Send + 'static> {
    pub worker: Arc<MailWorker<S>>,
    pub probes: Probes,
    settings: SourceSettings,
    lane_cache: LaneCache,
    turns: Mutex<FairScheduler>,
    send_rate: SendRate<S>,
    first_contact: FirstContact,
    refunds: Refunds,
    writes: BatchedWrites<S>,
}

pub(super) struct ClaimedJob {
    job: Job,
    /// Kept until a probe has been settled.
    _probe: Option<Probe>,
    /// The queue's stored setting at the time of the claim.
    keep_data: KeepData,
    /// Kept until a suspect has been settled.
    _permit: Option<Permit>,
}

impl LeasedWork for ClaimedJob {
    type LeaseId = JobLease;
}

impl<S: Send + 'static> MailSource<S> {
    pub fn new(mut worker: MailWorker<S>) -> Self {
        worker.transport = worker.transport.with_backoff(probe_backoff(worker.operator_delay));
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
            probes: Probes::new(outbox.0.store.has_lanes(), worker.operator_delay),
            settings,
            lane_cache: LaneCache::default(),
            turns: Mutex::default(),
            send_rate: SendRate::new(outbox.clone(), worker.rate_limit),
            first_contact: FirstContact::default(),
            refunds: Refunds::default(),
            writes: BatchedWrites::new(outbox, worker.concurrency),
            worker: Arc::new(worker),
        }
    }

    pub async fn watch(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        let outbox = &self.worker.outbox.0;
        outbox.store.watch(&outbox.queue, &|| self.settings.wake.notify_one(), stop).await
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
        let starts = self.send_rate.book(allowance, jobs.len(), admission).await?;
        let left = Vec::from_iter(jobs[starts.len()..].iter().map(|job| JobLease::of(job, token)));
        if !left.is_empty() {
            self.give_back(&left).await?;
            jobs.truncate(starts.len());
        }
        Ok(starts)
    }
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
        let transport = self.worker.transport.circuit(now);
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
            None => {
                outbox.store.lanes(&outbox.queue).await.inspect(|it| self.lane_cache.replace(it))?
            }
        };
        if lanes.is_empty() {
            return Ok(ask_again.map_or_else(Claimed::nothing, |ask| ask()));
        }
        let gates = outbox.store.gates(&outbox.queue, now.into()).await?;
        let (mut due, next_change) = due_lanes(lanes, &gates, now.into());
        due.retain(|lane| admission.takes_suspects() || suspicion_of_lane(lane) == Suspicion::None);
        // A probe may have ended during those reads, and the next one must then wait its turn.
        if self.worker.transport.circuit(now) != transport {
            return Ok(Claimed { backlog: true, ..Claimed::nothing() });
        }
        let OpenLanes { lanes, mut probe, again_at } = self.probes.open_lanes(due, transport, now);
        if lanes.is_empty() {
            let next = next_change.map(Timestamp::from).into_iter().chain(again_at).min();
            return Ok(ask_again.map_or_else(|| nothing_until(next), |ask| ask()));
        }
        let (limit, keep_data) = tokio::join!(self.send_rate.limit(now), outbox.keep_data(None));
        let allowance = limit?.map(|limit| self.send_rate.allowance(limit, &gates, &admission));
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
            let late_permit = admit_unsorted(
                &self.worker.outbox,
                &self.settings,
                &admission,
                &mut jobs,
                &claim.token,
            )
            .await?;
            let starts = self.book_starts(allowance, &admission, &mut jobs, &claim.token).await?;
            Ok((permit.or(late_permit), starts))
        };
        let (permit, starts) = match admitted.await {
            Ok(admitted) => admitted,
            Err(error) => {
                let lease_ids =
                    Vec::from_iter(jobs.iter().map(|job| JobLease::of(job, &claim.token)));
                // If this fails too, the leases expire.
                let _ = self.give_back(&lease_ids).await;
                return Err(error);
            }
        };
        let starts = starts.into_iter().map(Some).chain(std::iter::repeat(None));
        let runs = jobs.into_iter().zip(starts).map(|(job, start)| Leased {
            lease: Lease::new(JobLease::of(&job, &claim.token), until, &self.settings),
            bytes: job.data.as_ref().map_or(0, String::len),
            items: 1,
            alone: suspicion_of_job(&job.progress) == Suspicion::Strong,
            // The claim has already ordered the jobs by priority and tenant. If the loop also took
            // tenants in turn, low-priority mail of a later claim could overtake.
            tenant: None,
            start,
            run: ClaimedJob {
                _permit: permit.clone().filter(|_| job.progress.suspect),
                _probe: probe.take(),
                keep_data,
                job,
            },
        });
        Ok(Claimed::of(runs.collect(), seem_all))
    }

    async fn renew(&self, lease_ids: &[JobLease], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let leases = Vec::from_iter(lease_ids.iter().map(|it| (it.id.clone(), it.token.clone())));
        let store = &self.worker.outbox.0.store;
        let held = store.renew(&leases, self.worker.now().into(), until.into()).await?;
        Ok(held.into_iter().map(Some).collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<ClaimedJob>>, mut slot: Slot) {
        // A slice holds exactly one job, because `SourceSettings::slice` is `1..=1`.
        let Some(Leased { lease, run, start, .. }) = slice.first() else { return };
        let Self { worker, settings, writes, probes, first_contact, refunds, .. } = &*self;
        let ClaimedJob { ref job, keep_data, .. } = *run;
        let attempt = MailAttempt {
            worker,
            settings,
            writes,
            probes,
            first_contact,
            lease,
            job,
            slot: &slot,
            trail: AttemptTrail::default(),
        };
        let (result, trail) = attempt.run(*start).await;
        slot.ran(1);
        let control = slot.control.clone();
        let settlement =
            MailSettlement { worker, settings, writes, probes, refunds, job, keep_data };
        for recording in settlement.settle(lease, result, trail, slot).await {
            if let Err(error) = recording.await {
                control.report_error(&settings.name, "audit", &error);
            }
        }
    }

    async fn give_back(&self, lease_ids: &[JobLease]) -> Result<()> {
        let release = |JobLease { id, token, progress }: &JobLease| {
            Update::new(id.clone(), JobGuard::Token(token.clone()), progress.clone().waiting())
        };
        let updates = Vec::from_iter(lease_ids.iter().map(release));
        self.worker.outbox.0.store.update(&updates).await?;
        Ok(())
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        take_back_expired(&self.worker.outbox, &self.settings, control).await
    }
}
