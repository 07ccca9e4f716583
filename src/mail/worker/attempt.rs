//! One attempt at a mail, up to the provider's answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::build::{BuiltAddresses, build};
use super::needs::Need;
use super::probes::Probes;
use super::settings::{MailWorker, Throttle};
use super::unsent::{NextStep, Unsent};
use super::writes::{BatchedWrites, JobLease, Recording};
use crate::common::telemetry::spans::{self, ProcessSpan};
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::JobGuard;
use crate::mail::transport::{Prepared, Receipt, SendContext, SendError, Transport};
use crate::mail::{Job, JobState, Progress, RecipientState, codes};
use crate::worker::{Circuit, HandlerStopped, Lease, RateSlot, Slot, SourceSettings};

/// The longest that a new worker's other mails wait for the transport to answer its first mail.
const FIRST_CONTACT_WAIT: Duration = Duration::from_secs(2);

/// How long a mail waits after a temporary error of a strict audit.
const AUDIT_WAIT: Duration = Duration::from_secs(5);

type TransportAnswer = Result<Receipt, SendError>;

/// The transport's answer, or why the attempt ended without one.
pub(super) type AttemptResult = Result<(TransportAnswer, BuiltAddresses), Unsent>;

/// A new worker sends its first mail alone, so that a wrong password costs one failed login and not
/// one for each slot.
#[derive(Default)]
pub(super) struct FirstContact {
    /// Held by the first mail, until a transport has answered it.
    lock: Mutex<()>,
    is_made: AtomicBool,
}

/// What an attempt has added to its mail's audit trail.
#[derive(Default)]
pub(super) struct AttemptTrail {
    /// The entries that have not been written yet.
    pub entries: Vec<Entry>,
    pub recording: Option<Recording>,
    /// Whether the attempt reached its checkpoint, so that the trail may have a `submitted` entry.
    pub was_submitted: bool,
}

/// An attempt in progress.
pub(super) struct MailAttempt<'a, S: Send + 'static> {
    pub worker: &'a MailWorker<S>,
    pub settings: &'a SourceSettings,
    pub writes: &'a BatchedWrites<S>,
    pub probes: &'a Probes,
    pub first_contact: &'a FirstContact,
    pub lease: &'a Arc<Lease<JobLease>>,
    pub job: &'a Job,
    pub slot: &'a Slot,
    pub trail: AttemptTrail,
}

impl<'a, S: Send + 'static> MailAttempt<'a, S> {
    /// Makes the attempt, and measures it. `start` is its booked time under a rate limit.
    pub async fn run(mut self, start: Option<RateSlot>) -> (AttemptResult, AttemptTrail) {
        let instruments = &self.settings.meter.instruments;
        // A wait that cost no attempt moves `due_at` forward, but should still count as lag. So
        // until an attempt has been spent, lag is measured from `queued_at`.
        let Progress { attempts, queued_at, due_at, .. } = self.job.progress;
        let waits_since = if attempts == 0 { queued_at } else { due_at };
        instruments.record_lag(self.worker.now().since(waits_since.into()));
        let span = span_of(self.job);
        let started = Instant::now();
        let result = self.send(start).instrument(span.clone()).await;
        instruments.record_duration(started.elapsed());
        match &result {
            Ok((Ok(_), _)) => {}
            Ok((Err(error), _)) => spans::fail(&span, error.kind.code()),
            Err(unsent) => spans::fail(&span, unsent.code),
        }
        (result, self.trail)
    }

    async fn send(&mut self, start: Option<RateSlot>) -> AttemptResult {
        let worker = self.worker;
        let first_contact = self.await_start(start).await?;
        tracing::debug!(job = %self.job.id, "began a mail");
        self.check_deadlines()?;
        self.check_account()?;
        let building = build(worker, self.job, self.send_context());
        let (message, envelope) = self.before_checkpoint(worker.build_timeout, building).await??;
        self.probes.check_needs(self.job, &envelope.sender, worker.now())?;
        self.note(Stage::Rendered);

        let preparing = worker.transport.prepare(&message);
        let prepared = self.before_checkpoint(worker.transport_timeout, preparing).await;
        self.first_contact.is_made.store(true, Ordering::Release);
        drop(first_contact);
        let prepared = match prepared {
            Ok(Ok(prepared)) => prepared,
            Ok(Err(error)) => return Ok((Err(error), envelope)),
            Err(unsent)
                if unsent.code == codes::TIMEOUT && worker.transport.is_failing(worker.now()) =>
            {
                return Err(Unsent { next: NextStep::Await(Need::evidence()), ..unsent });
            }
            Err(unsent) => return Err(unsent),
        };
        self.checkpoint(&prepared.left_out(), &envelope.everyone).await?;
        Ok((self.hand_over(prepared).await?, envelope))
    }

    /// Waits until the attempt may begin, or fails if the job should be given back instead.
    ///
    /// The worker's [first mail](FirstContact) gets the returned guard, which holds back the others.
    async fn await_start(
        &self,
        start: Option<RateSlot>,
    ) -> Result<Option<MutexGuard<'a, ()>>, Unsent> {
        let (worker, FirstContact { lock, is_made }) = (self.worker, self.first_contact);
        let waiting = async {
            let is_first = || !is_made.load(Ordering::Acquire);
            let mut first_contact = None;
            if is_first() {
                let locked = tokio::time::timeout(FIRST_CONTACT_WAIT, lock.lock()).await;
                first_contact = locked.ok().filter(|_| is_first());
                if start.is_some_and(|start| start.has_lapsed(worker.now())) {
                    return None;
                }
            }
            // The job may have been claimed before the transport went down.
            match worker.transport.circuit(worker.now()) {
                Circuit::Waiting(_) | Circuit::Probing => None,
                Circuit::Closed | Circuit::ProbeDue => Some(first_contact),
            }
        };
        let stop = &self.slot.control.stop;
        let started = stop.run_until_cancelled(waiting).await.flatten();
        started
            .filter(|_| !stop.is_cancelled() && self.lease.is_usable())
            .ok_or_else(Unsent::interrupted)
    }

    /// Stores the state `sending` under a live lease. Unless that is confirmed, the attempt must not go on.
    async fn checkpoint(&mut self, left_out: &[String], everyone: &[String]) -> Result<(), Unsent> {
        self.check_deadlines()?;
        self.note(Stage::Submitted);
        self.trail.was_submitted = true;
        if self.worker.outbox.0.audit_is_strict
            && let Err(error) = self.writes.record(std::mem::take(&mut self.trail.entries)).await
        {
            let next = if error.is_retryable() {
                NextStep::Wait(AUDIT_WAIT)
            } else {
                NextStep::Retry(None)
            };
            return Err(Unsent::new(next, codes::AUDIT_FAILED, error));
        }
        let mut job_lease = self.lease.pin().await;
        let mut progress = job_lease.progress.clone();
        progress.state = JobState::Sending;
        progress.lease_until = Some(self.lease.until().into());
        if !left_out.is_empty() {
            // The recipients in `left_out` cannot get the mail. Mark the others, so that only they
            // are in doubt if the hand-over gets no answer.
            for (state, email) in progress.recipients.iter_mut().zip(everyone) {
                if *state == RecipientState::Pending && !left_out.contains(email) {
                    *state = RecipientState::Unknown;
                }
            }
        }
        // The guard requires a live lease. Otherwise a frozen worker could wake after another
        // worker has recovered the job, and both would send the mail.
        // `contract::mail::a_worker_that_lost_its_lease_before_the_checkpoint_hangs_up` tests this.
        let guard = JobGuard::LiveLease(job_lease.token.clone(), self.worker.now().into());
        match self.writes.write(job_lease.update("checkpoint", guard, progress.clone())).await {
            Ok(true) => job_lease.progress = progress,
            Ok(false) => {
                tracing::debug!("a mail lost its lease before its checkpoint");
                return Err(Unsent::interrupted());
            }
            Err(error) => {
                self.slot.control.report_error(&self.settings.name, "checkpoint", &error);
                return Err(Unsent::interrupted());
            }
        }
        // If the write's answer took longer than the lease, another worker's recovery may have declared
        // the mail unknown, and an operator may be sending it again. Going on would send it twice.
        if self.lease.is_usable() { Ok(()) } else { Err(Unsent::interrupted()) }
    }

    async fn hand_over(
        &mut self,
        prepared: Box<dyn Prepared + '_>,
    ) -> Result<TransportAnswer, Unsent> {
        // Start writing the audit entries, so that the trail shows this mail even if the process
        // dies. Do not wait for the write: an audit that is not strict must not delay mail.
        self.trail.recording = Some(self.writes.record(std::mem::take(&mut self.trail.entries)));
        let timeout = self.worker.transport_timeout;
        let cancellation = self.slot.cancellation();
        // The hand-over goes on even if the lease ends, because a late answer still tells whether
        // the mail went out.
        let answer =
            self.slot.guard::<_, JobLease>(&[], timeout, &cancellation, prepared.hand_over());
        answer.await.map_err(|stopped| match stopped {
            HandlerStopped::Failed(error) => {
                Unsent::new(NextStep::Unknown, codes::DELIVERY_UNKNOWN, error)
            }
            HandlerStopped::Interrupted => Unsent::new(
                NextStep::Unknown,
                codes::ABORTED,
                "its worker stopped while handing it over",
            ),
        })
    }

    fn send_context(&self) -> SendContext {
        let lease = Arc::downgrade(self.lease);
        let clock = self.settings.clock.clone();
        SendContext {
            is_leased: Arc::new(move || lease.upgrade().is_some_and(|lease| lease.is_usable())),
            now: Arc::new(move || clock.now()),
            last_failure: self.job.failure().cloned(),
            is_set_aside: Need::evidence().is_of(self.job),
            repeat_at: self.job.progress.repeat.as_ref().map(|repeat| repeat.account.clone()),
            is_throttled_by_tenant: self.worker.throttle == Throttle::Tenant
                && self.job.tenant.is_some(),
        }
    }

    async fn before_checkpoint<T>(
        &self,
        timeout: Duration,
        step: impl Future<Output = T>,
    ) -> Result<T, Unsent> {
        let cancellation = self.slot.cancellation();
        self.slot.guard(&[&**self.lease], timeout, &cancellation, step).await.map_err(|stopped| {
            let is_timeout = stopped.is_timeout();
            match stopped {
                HandlerStopped::Failed(error) if is_timeout => {
                    Unsent::new(NextStep::Retry(None), codes::TIMEOUT, error)
                }
                HandlerStopped::Failed(error) => Unsent::fatal(codes::THROWN, error),
                HandlerStopped::Interrupted => Unsent::interrupted(),
            }
        })
    }

    fn check_deadlines(&self) -> Result<(), Unsent> {
        let now = self.worker.now();
        let progress = &self.job.progress;
        // A mail in doubt may be repeated only until `repeat.until`. If the store has not kept
        // `repeat` at all, the mail is also left to an operator.
        let may_repeat = progress.repeat.as_ref().is_some_and(|repeat| now < repeat.until.into());
        if progress.is_in_doubt() && !may_repeat {
            let problem = "no clear answer came while the provider kept its idempotency key";
            return Err(Unsent::new(NextStep::Unknown, codes::DELIVERY_UNKNOWN, problem));
        }
        if self.job.is_expired_at(now) {
            return Err(Unsent::fatal(codes::EXPIRED, "it was not sent before its expiry"));
        }
        Ok(())
    }

    /// A mail in doubt may be repeated only through the provider account that has seen its
    /// idempotency key. This fails if none of the worker's transports uses that account.
    fn check_account(&self) -> Result<(), Unsent> {
        match &self.job.progress.repeat {
            Some(repeat) if !self.worker.transport.deduplicates(&repeat.account) => {
                let problem =
                    "it may have gone out through an account that the worker does not use";
                Err(Unsent::lacking(
                    &format!("account {}", repeat.account),
                    codes::TRANSPORT_MISSING,
                    problem,
                ))
            }
            _ => Ok(()),
        }
    }

    fn note(&mut self, stage: Stage) {
        if self.worker.outbox.0.audit.is_some() {
            let attempt = self.job.progress.attempts.saturating_add(1);
            self.trail.entries.push(Entry::new(self.job, stage, attempt, self.worker.now().into()));
        }
    }
}

fn span_of(job: &Job) -> Span {
    let id = Some(job.id.as_str());
    let attempt = job.progress.attempts.saturating_add(1);
    let span =
        ProcessSpan { destination: &job.queue, subscriber: None, id, count: 1, attempt }.span();
    spans::link(&span, job.trace.as_ref());
    span
}
