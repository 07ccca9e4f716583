//! One attempt at a mail, up to the provider's answer.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::MutexGuard;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::Throttle;
use super::answer::BuiltAddresses;
use super::build::Built;
use super::needs::Need;
use super::outcome::{AttemptEnd, TransportAnswer};
use super::source::{ClaimedJob, JobLease, MailSource};
use super::unsent::{NextStep, Unsent};
use super::writes::Recording;
use crate::common::telemetry::spans::{self, ProcessSpan};
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::Guard;
use crate::mail::transport::{Prepared, SendContext, Transport};
use crate::mail::{Job, JobState, Progress, RecipientState, codes};
use crate::worker::{Circuit, HandlerStopped, Lease, Slot, Source};

/// The longest that a new worker's other mails wait for the transport to answer its first mail.
const FIRST_CONTACT_WAIT: Duration = Duration::from_secs(2);

/// How long a mail waits after a temporary error of a strict audit.
const AUDIT_WAIT: Duration = Duration::from_secs(5);

/// An attempt in progress.
struct MailAttempt<'a, S: Send + 'static> {
    source: &'a MailSource<S>,
    lease: &'a Arc<Lease<JobLease>>,
    job: &'a Job,
    slot: &'a Slot,
    /// Audit entries that have not been written yet.
    entries: Vec<Entry>,
    recording: Option<Recording>,
    was_submitted: bool,
}

impl<S: Send + 'static> MailSource<S> {
    pub(super) async fn attempt(
        &self,
        lease: &Arc<Lease<JobLease>>,
        run: &ClaimedJob,
        slot: &Slot,
    ) -> AttemptEnd {
        let mut attempt = MailAttempt {
            source: self,
            lease,
            job: &run.job,
            slot,
            entries: Vec::new(),
            recording: None,
            was_submitted: false,
        };
        let job = &run.job;
        let instruments = &self.settings().meter.instruments;
        // A wait that cost no attempt moves `due_at` forward, but should still count as lag. So
        // until an attempt has been spent, lag is measured from `queued_at`.
        let Progress { attempts, queued_at, due_at, .. } = job.progress;
        instruments
            .record_lag(self.now().since(if attempts == 0 { queued_at } else { due_at }.into()));
        let span = span_of(job);
        let started = Instant::now();
        let result = attempt.run(run).instrument(span.clone()).await;
        instruments.record_duration(started.elapsed());
        match &result {
            Ok((Ok(_), _)) => {}
            Ok((Err(error), _)) => spans::fail(&span, error.kind.code()),
            Err(unsent) => spans::fail(&span, unsent.code),
        }
        let MailAttempt { entries, recording, was_submitted, .. } = attempt;
        AttemptEnd { result, was_submitted, entries, recording }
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

impl<'a, S: Send + 'static> MailAttempt<'a, S> {
    async fn run(&mut self, run: &ClaimedJob) -> Result<(TransportAnswer, BuiltAddresses), Unsent> {
        let source = self.source;
        let first_contact = self.await_start(run).await?;
        tracing::debug!(job = %self.job.id, "began a mail");
        self.check_deadlines()?;
        self.check_account()?;
        let building = source.worker.build(self.job, self.send_context());
        let Built { message, everyone } =
            self.before_checkpoint(source.worker.build_timeout, building).await??;
        let envelope =
            BuiltAddresses { sender: message.from.email.clone(), everyone, built_at: source.now() };
        self.check_needs(&envelope.sender)?;
        self.note(Stage::Rendered);

        let preparing = source.transport.prepare(&message);
        let prepared = self.before_checkpoint(source.worker.transport_timeout, preparing).await;
        source.has_made_contact.store(true, Ordering::Release);
        drop(first_contact);
        let prepared = match prepared {
            Ok(Ok(prepared)) => prepared,
            Ok(Err(error)) => return Ok((Err(error), envelope)),
            Err(unsent)
                if unsent.code == codes::TIMEOUT && source.transport.is_failing(source.now()) =>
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
    /// A new worker sends its first mail alone, so that a wrong password costs one failed login and
    /// not one for each slot. That mail gets the returned guard, which holds back the others.
    async fn await_start(&self, run: &ClaimedJob) -> Result<Option<MutexGuard<'a, ()>>, Unsent> {
        let source = self.source;
        let waiting = async {
            let is_first = || !source.has_made_contact.load(Ordering::Acquire);
            let mut first_contact = None;
            if is_first() {
                let locked =
                    tokio::time::timeout(FIRST_CONTACT_WAIT, source.first_contact.lock()).await;
                first_contact = locked.ok().filter(|_| is_first());
                if run.start.is_some_and(|start| start.has_lapsed(source.now())) {
                    return None;
                }
            }
            // The job may have been claimed before the transport went down.
            if matches!(
                source.transport.circuit(source.now()),
                Circuit::Waiting(_) | Circuit::Probing
            ) {
                return None;
            }
            Some(first_contact)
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
        self.was_submitted = true;
        if self.source.worker.outbox.0.audit_is_strict
            && let Err(error) = self.source.record(std::mem::take(&mut self.entries)).await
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
        let guard = Guard::LiveLease(job_lease.token.clone(), self.source.now().into());
        match self.source.write(job_lease.update("checkpoint", guard, progress.clone())).await {
            Ok(true) => job_lease.progress = progress,
            Ok(false) => {
                tracing::debug!("a mail lost its lease before its checkpoint");
                return Err(Unsent::interrupted());
            }
            Err(error) => {
                self.slot.control.report_error(&self.source.settings().name, "checkpoint", &error);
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
        self.recording = Some(self.source.record(std::mem::take(&mut self.entries)));
        let timeout = self.source.worker.transport_timeout;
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
        let clock = self.source.settings().clock.clone();
        SendContext {
            is_leased: Arc::new(move || lease.upgrade().is_some_and(|lease| lease.is_usable())),
            now: Arc::new(move || clock.now()),
            last_failure: self.job.failure().cloned(),
            is_set_aside: Need::evidence().is_of(self.job),
            repeat_at: self.job.progress.repeat.as_ref().map(|repeat| repeat.account.clone()),
            is_throttled_by_tenant: self.source.worker.throttle == Throttle::Tenant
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
        let now = self.source.now();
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
            Some(repeat) if !self.source.transport.deduplicates(&repeat.account) => {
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

    /// Holds back a mail that the provider is likely to refuse, unless a probe is due. That is a
    /// mail which was refused before and whose need is still unmet, or any other mail whose
    /// sender's or tenant's gate is shut (see [`super::needs`]).
    fn check_needs(&self, sender: &str) -> Result<(), Unsent> {
        let blocking_cause =
            |need: Need| self.source.needs.blocking_cause(&need, self.source.now());
        let own =
            [Need::evidence(), Need::sender(sender)].into_iter().find(|it| it.is_of(self.job));
        let cause = match own {
            Some(need) => blocking_cause(need),
            None => Need::gates(sender, self.job.tenant.as_deref()).find_map(blocking_cause),
        };
        cause.map_or(Ok(()), Err)
    }

    fn note(&mut self, stage: Stage) {
        if self.source.worker.outbox.0.audit.is_some() {
            let attempt = self.job.progress.attempts.saturating_add(1);
            self.entries.push(Entry::new(self.job, stage, attempt, self.source.now().into()));
        }
    }
}
