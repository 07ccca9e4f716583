//! Claiming, renewing and recovering mail jobs.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::time::Instant;

use super::MailWorker;
use super::turns::Turns;
use super::writes::{Entries, Updates};
use crate::clock::Timestamp;
use crate::mail::audit::{Entry, Stage};
use crate::mail::job::new_revision;
use crate::mail::store::{Claim, Guard, Lane, Update};
use crate::mail::{Job, JobId, JobState, Progress, RecipientState, codes};
use crate::task::lock;
use crate::worker::{
    Batcher, Budget, Claimed, Control, Lease, Leased, MAX_CRASHES, Meter, Probation, Settings,
    Slot, Source,
};
use crate::{CancellationToken, Failure, Result};

const RECOVERY_PAGE: usize = 512;

pub(super) struct MailSource<S: Send + 'static> {
    pub worker: MailWorker<S>,
    settings: Settings,
    turns: Mutex<Turns>,
    pub updates: Batcher<Updates<S>>,
    pub entries: Batcher<Entries<S>>,
}

/// A job's lease, and its progress as last written.
#[derive(Clone)]
pub(super) struct Hold {
    pub id: JobId,
    pub token: String,
    pub progress: Progress,
}

impl Hold {
    /// Each step comes once in a lease, so it and the token make a revision. The jobs of one claim
    /// share that, which lets a store write them as one.
    pub fn update(&self, step: &str, guard: Guard, progress: Progress) -> Update {
        let mut update = Update::new(self.id.clone(), guard, progress);
        update.progress.revision = format!("{}-{step}", self.token);
        update
    }
}

pub(super) struct Run {
    pub job: Job,
    /// Its place in the send rate.
    pub not_before: Option<Instant>,
}

impl<S: Send + 'static> MailSource<S> {
    pub fn new(worker: MailWorker<S>) -> Self {
        let outbox = &worker.outbox;
        let settings = Settings {
            name: format!("mail queue {}", outbox.0.queue),
            meter: Meter::new("mail", &outbox.0.queue),
            concurrency: worker.concurrency,
            slice: 1..=1,
            prefetch: true,
            timing: worker.timing,
            clock: outbox.0.clone(),
            wake: Arc::default(),
        };
        Self {
            settings,
            turns: Mutex::default(),
            updates: Batcher::new(Updates(outbox.clone(), worker.concurrency)),
            entries: Batcher::new(Entries(outbox.clone())),
            worker,
        }
    }

    pub fn now(&self) -> Timestamp {
        self.settings.clock.now()
    }

    pub async fn watch(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        let outbox = &self.worker.outbox.0;
        outbox.store.watch(&outbox.queue, &|| self.settings.wake.notify_one(), stop).await
    }

    /// What becomes of a job whose lease has expired.
    fn after_expiry(&self, job: &Job, now: Timestamp) -> Progress {
        let mut progress = job.progress.clone();
        if progress.state == JobState::Sending {
            progress.attempts = progress.attempts.saturating_add(1);
            progress.move_recipients(&[RecipientState::Pending], RecipientState::Unknown);
            progress.record(Failure::new(
                codes::ABORTED,
                "its worker died or froze while handing it over",
                now,
            ));
            progress.finished(JobState::DeliveryUnknown, now.into())
        } else if progress.crashes >= MAX_CRASHES {
            let problem =
                format!("{MAX_CRASHES} workers in a row died before they could hand it over");
            progress.record(Failure::new(codes::REDELIVERY_EXHAUSTED, problem, now));
            progress.finished(JobState::Failed, now.into())
        } else {
            Progress { suspect: true, ..progress.waiting() }
        }
    }
}

fn hold_of(job: &Job, token: &str) -> Hold {
    Hold { id: job.id.clone(), token: token.into(), progress: job.progress.clone() }
}

/// The first job of each tenant, then the second of each, and so on.
fn in_turn(jobs: &mut [Job], lanes: &[(Lane, usize)]) {
    let mut seen = HashMap::<_, usize>::new();
    jobs.sort_by_cached_key(|job| {
        let lane = lanes.iter().position(|(lane, _)| lane.tenant == job.tenant);
        (*seen.entry(lane).and_modify(|count| *count += 1).or_default(), lane)
    });
}

#[async_trait]
impl<S: Send + 'static> Source for MailSource<S> {
    type Hold = Hold;
    type Run = Run;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    async fn claim(self: Arc<Self>, budget: Budget, _: Probation) -> Result<Claimed<Self>> {
        let (store, queue) = (&self.worker.outbox.0.store, &self.worker.outbox.0.queue);
        let stamp = self.settings.clock.synced().await?;
        let (now, until) = (SystemTime::from(stamp), stamp + self.settings.timing.lease);
        let lanes = store.lanes(queue).await?;
        if lanes.is_empty() {
            return Ok(Claimed::nothing());
        }
        let gates = store.gates(queue, now).await?;
        let open = lanes.into_iter().filter(|(lane, _)| !gates.is_paused(lane));
        let (due, later): (Vec<_>, Vec<_>) = open.partition(|(_, due_at)| *due_at <= now);
        let times =
            later.iter().map(|(_, time)| time).chain(gates.pauses.iter().map(|(_, time)| time));
        let again_in = times.min().and_then(|time| time.duration_since(now).ok());
        let count = match self.allowance(&gates, now) {
            _ if due.is_empty() => return Ok(Claimed { again_in, ..Claimed::nothing() }),
            Err(wait) => {
                return Ok(Claimed { runs: Vec::new(), backlog: true, again_in: Some(wait) });
            }
            Ok(allowed) => allowed.min(budget.items),
        };
        let lanes = lock(&self.turns).share(due.into_iter().map(|(lane, _)| lane).collect(), count);
        let (token, bytes) = (new_revision(), budget.bytes);
        let claim = Claim { queue: queue.clone(), lanes, bytes, now, token, until: until.into() };
        let mut jobs = store.claim(&claim).await?;
        in_turn(&mut jobs, &claim.lanes);
        let times = match self.book(jobs.len()).await {
            Ok(times) => times,
            Err(error) => {
                let holds: Vec<_> = jobs.iter().map(|job| hold_of(job, &claim.token)).collect();
                // If this fails too, the leases expire.
                let _ = self.give_back(&holds).await;
                return Err(error);
            }
        };
        let runs = jobs.into_iter().zip(times).map(|(job, not_before)| Leased {
            lease: Lease::new(hold_of(&job, &claim.token), until, &self.settings),
            bytes: job.data.as_ref().map_or(0, String::len),
            run: Run { job, not_before },
            items: 1,
            alone: false,
        });
        Ok(Claimed { runs: runs.collect(), backlog: true, again_in: None })
    }

    async fn renew(&self, holds: &[Hold], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let leases: Vec<_> =
            holds.iter().map(|hold| (hold.id.clone(), hold.token.clone())).collect();
        let held =
            self.worker.outbox.0.store.renew(&leases, self.now().into(), until.into()).await?;
        Ok(held.into_iter().map(Some).collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, mut slot: Slot) {
        // A slice is one job, by its settings.
        let Some(Leased { lease, run, .. }) = slice.first() else { return };
        let ending = self.attempt(lease, run, &slot).await;
        slot.ran(1);
        let control = slot.control.clone();
        let recordings = self.settle(lease, &run.job, ending, slot).await;
        for recording in recordings {
            recording
                .await
                .unwrap_or_else(|error| control.report_error(&self.settings.name, "audit", &error));
        }
    }

    async fn give_back(&self, holds: &[Hold]) -> Result<()> {
        let release = |hold: &Hold| {
            Update::new(
                hold.id.clone(),
                Guard::Token(hold.token.clone()),
                hold.progress.clone().waiting(),
            )
        };
        self.worker
            .outbox
            .0
            .store
            .update(&Vec::from_iter(holds.iter().map(release)))
            .await
            .map(drop)
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        let (outbox, now) = (&self.worker.outbox, self.settings.clock.synced().await?);
        let jobs = outbox.0.store.expired(&outbox.0.queue, now.into(), RECOVERY_PAGE).await?;
        if jobs.is_empty() {
            return Ok(false);
        }
        // By revision, so that a checkpoint which lands after the read is not written over.
        let recovery = |job: &Job| {
            let guard = Guard::Revision(job.progress.revision.clone());
            let update = Update::new(job.id.clone(), guard, self.after_expiry(job, now));
            Update { drop_data: outbox.0.retention.drops_data(update.progress.state), ..update }
        };
        let updates: Vec<_> = jobs.iter().map(recovery).collect();
        let applied = outbox.0.store.update(&updates).await?;
        let mut entries = Vec::new();
        for ((job, Update { progress, .. }), _) in
            jobs.iter().zip(updates).zip(&applied).filter(|(_, applied)| **applied)
        {
            tracing::warn!(job = %job.id, state = %progress.state, "took back a mail whose lease had expired");
            if progress.state != JobState::Queued {
                control.count(&self.settings.meter, |report| report.dead += 1);
                let entry =
                    Entry::new(job, Stage::reaching(progress.state), progress.attempts, now.into());
                entries.push(Entry { failure: progress.failures.last().cloned(), ..entry });
            }
        }
        if let Err(error) = outbox.record(entries).await {
            control.report_error(&self.settings.name, "audit", &error);
        }
        Ok(applied.contains(&true))
    }
}
