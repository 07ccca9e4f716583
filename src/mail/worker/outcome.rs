//! What the end of an attempt does to its job.

use std::sync::Mutex;
use std::time::Duration;

use super::answer::AnswerReader;
use super::attempt::{AttemptResult, AttemptTrail};
use super::needs::Need;
use super::probes::Probes;
use super::refunds::Refunds;
use super::settings::{MailWorker, Throttle};
use super::unsent::{NextStep, Unsent};
use super::writes::{BatchedWrites, JobLease, Recording};
use crate::common::clock::Timestamp;
use crate::common::outcome::Outcome;
use crate::common::task::lock;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{JobGuard, Lane};
use crate::mail::transport::{Fault, SendError, SendErrorKind};
use crate::mail::{Job, JobState, KeepData, Progress, Scope, codes};
use crate::worker::{Lease, Slot, SourceSettings};
use crate::{Failure, limits};

/// A mail fails once a hook has kept deferring it for this long.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(7 * 24 * 3600);

/// Stores the outcome of one attempt.
pub(super) struct MailSettlement<'a, S: Send + 'static> {
    pub worker: &'a MailWorker<S>,
    pub settings: &'a SourceSettings,
    pub writes: &'a BatchedWrites<S>,
    pub probes: &'a Probes,
    pub refunds: &'a Refunds,
    pub job: &'a Job,
    pub keep_data: KeepData,
}

impl<S: Send + 'static> MailSettlement<'_, S> {
    /// Ends the lease and frees the slot. Returns the writes of audit entries that have begun.
    pub async fn settle(
        &self,
        lease: &Lease<JobLease>,
        result: AttemptResult,
        AttemptTrail { mut entries, recording, was_submitted }: AttemptTrail,
        slot: Slot,
    ) -> Vec<Recording> {
        let Self { worker, settings, writes, probes, refunds, job, keep_data } = *self;
        let control = &slot.control.clone();
        let name = &settings.name;
        let job_lease = lease.pin().await;
        let now = worker.now();
        let refusal = result.as_ref().ok().and_then(|(sent, _)| sent.as_ref().err());
        if let Some(refusal) = refusal
            && let Err(error) = self.throttle(refusal).await
        {
            control.report_error(name, "throttle", &error);
        }
        let (progress, unsent) = self.apply(&result, &job_lease.progress);
        let is_given_back = unsent.as_ref().is_some_and(|unsent| unsent.next == NextStep::GiveBack);
        if !is_given_back {
            probes.note_needs(job, unsent.as_ref(), now);
        }
        if let Ok((Ok(_), envelope)) = &result {
            let gates = Need::gates(&envelope.sender, job.tenant.as_deref());
            gates.chain([Need::evidence()]).for_each(|need| probes.note_met(&need.tag));
        }
        let is_refundable = refusal.is_some_and(|error| error.fault == Fault::Undecided)
            && unsent.as_ref().is_some_and(|unsent| matches!(unsent.next, NextStep::Retry(_)));
        let failure = unsent.as_ref().map(|it| Failure::new(it.code, &it.message, now));
        let progress = self.conclude(progress, unsent, now);

        let mut update =
            job_lease.update("end", JobGuard::Token(job_lease.token.clone()), progress.clone());
        update.drop_data = keep_data.drops(progress.state);
        if progress.need != job.progress.need {
            update.lane = Some(Lane { need: progress.need.clone(), ..Lane::of(job) });
        }
        // The guard is the token alone, and not a live lease. If this worker was too slow, another
        // worker's recovery has marked the mail `delivery_unknown`. Recovery keeps the token, so
        // this write still applies, and no operator has to guess.
        // `contract::mail::a_late_receipt_settles_the_doubt` tests this.
        let patience = 10 * settings.timing.lease;
        // The outcome is queued before the slot is freed, so the slot's next checkpoint is written after
        // it or with it. Otherwise a crash could leave more mails in doubt than there are slots.
        let first = Mutex::new(Some(writes.write(update.clone())));
        drop(slot);
        let write = || lock(&first).take().unwrap_or_else(|| writes.write(update.clone()));
        let is_stored = control.persist(name, patience, write).await == Some(true);
        if !is_given_back {
            let outcome = outcome_of(job, &progress, failure);
            control.count(&settings.meter, |report| report.count(&outcome, is_stored, 1));
            log_outcome(job, &progress, is_stored);
        }
        // A mail that keeps waiting for an unchanged reason gets no new audit entries, however
        // often it is probed.
        let has_changed =
            progress.state != JobState::Queued || progress.failures != job.progress.failures;
        // If the mail was submitted, always add its outcome. Otherwise the trail of a mail that
        // went back to the queue would end with `submitted`.
        if is_stored && (has_changed || was_submitted) {
            entries.push(entry_for(job, &progress, now));
        } else if !was_submitted {
            entries.clear();
        }
        if is_stored && is_refundable {
            refunds.note_charge(job, &update, now);
        } else if matches!(result, Ok((Ok(_), _))) {
            refunds.clear();
        }
        // Every settlement looks for an outage, because the settlement that detects it may finish
        // before those that charged their mails.
        if worker.transport.is_failing(worker.now()) {
            entries.extend(refunds.refund(writes, settings, control).await);
        }
        recording.into_iter().chain([writes.record(entries)]).collect()
    }

    /// The job's recipients after an attempt, and what is left to do.
    fn apply(&self, result: &AttemptResult, held: &Progress) -> (Progress, Option<Unsent>) {
        let Self { worker, job, .. } = *self;
        let reader = |envelope| AnswerReader { worker, job, envelope };
        // Start from the recipients' states before the checkpoint. Those that the checkpoint marked
        // as in doubt keep that mark only if no answer came.
        let mut progress = Progress { recipients: job.progress.recipients.clone(), ..held.clone() };
        let unsent = match result {
            Ok((Ok(receipt), envelope)) => reader(envelope).apply_receipt(&mut progress, receipt),
            Ok((Err(error), envelope)) => {
                Some(reader(envelope).apply_refusal(&mut progress, error))
            }
            Err(unsent) if unsent.next == NextStep::Unknown => {
                return (held.clone(), Some(unsent.clone()));
            }
            Err(unsent) => Some(unsent.clone()),
        };
        (progress, unsent)
    }

    fn conclude(&self, before: Progress, unsent: Option<Unsent>, now: Timestamp) -> Progress {
        let job = self.job;
        let attempt = before.attempts.saturating_add(1);
        let mut progress = Progress { suspect: false, crashes: 0, need: None, ..before };
        let Some(Unsent { next, code, message }) = unsent else {
            return Progress { attempts: attempt, ..progress }
                .finished(JobState::Accepted, now.into());
        };
        let failure = Failure::new(code, &message, now);
        let give_up = |mut progress: Progress, code, why: &str| {
            progress.record(Failure::new(code, format_args!("{why}: {message}"), now));
            progress.given_up(now.into())
        };
        if matches!(next, NextStep::Retry(_) | NextStep::Fail | NextStep::Unknown) {
            progress.attempts = attempt;
            progress.record(failure.clone());
        }
        let wait = match next {
            NextStep::GiveBack => return job.progress.clone().waiting(),
            NextStep::Fail => return progress.given_up(now.into()),
            NextStep::Unknown => return progress.unanswered(now.into()),
            NextStep::Retry(least) => {
                let retry = self.worker.retry_for(job);
                if retry.is_last(attempt) {
                    return give_up(progress, codes::ATTEMPTS_EXHAUSTED, "the last attempt failed");
                }
                let wait = retry
                    .delay_beyond(attempt, least.unwrap_or_default())
                    .max(Duration::from_millis(1));
                if job.is_expired_at(now + wait) {
                    return give_up(
                        progress,
                        codes::EXPIRED,
                        "it would expire before its next attempt",
                    );
                }
                wait
            }
            NextStep::Defer(wait) => {
                let since = record_wait(&mut progress, failure);
                if now.since(since) >= LONGEST_DEFERRAL {
                    return give_up(progress, code, "it has waited a week");
                }
                wait.max(Duration::from_millis(1))
            }
            NextStep::Continue => Duration::ZERO,
            NextStep::Wait(wait) => {
                record_wait(&mut progress, failure);
                wait
            }
            NextStep::Await(need) => {
                record_wait(&mut progress, failure);
                let wait = self.probes.wait_for(&need, job, now);
                progress.need = Some(need.tag);
                wait
            }
        };
        let ends = [job.expires_at, progress.repeat.as_ref().map(|repeat| repeat.until)];
        let due_at =
            ends.into_iter().flatten().map(Timestamp::from).fold(now + wait, Timestamp::min);
        Progress { due_at: due_at.into(), ..progress.waiting() }
    }

    async fn throttle(&self, error: &SendError) -> crate::Result<()> {
        let scope = match (self.worker.throttle, &self.job.tenant) {
            _ if error.kind != SendErrorKind::RateLimited || error.fault == Fault::Skipped => {
                return Ok(());
            }
            (Throttle::Queue, _) => Scope::Queue,
            (Throttle::Tenant, Some(tenant)) => Scope::Tenant(tenant.clone()),
            _ => return Ok(()),
        };
        let span = error.retry_after.unwrap_or_else(|| self.worker.retry.jitter(0.0).delay(1));
        self.worker.outbox.pause_for(scope, span.min(limits::WAIT)).await
    }
}

/// Records why a mail waits, and returns when that wait began. If the current failure has the same
/// code, the wait goes on and only the message is updated. So a long wait is one failure, whose
/// time leaves out any earlier time in which the mail was scheduled or paused.
fn record_wait(progress: &mut Progress, failure: Failure) -> Timestamp {
    let goes_on = progress.current_failure().is_some_and(|last| last.code == failure.code);
    if let Some(last) = progress.failures.last_mut().filter(|_| goes_on) {
        last.message = failure.message;
        return last.at.into();
    }
    let since = failure.at.into();
    progress.record(failure);
    since
}

fn entry_for(job: &Job, progress: &Progress, now: Timestamp) -> Entry {
    let attempt = job.progress.attempts.saturating_add(1);
    let failure = progress.failures.last().filter(|_| progress.failures != job.progress.failures);
    Entry {
        failure: failure.cloned(),
        provider_id: progress.provider_id.clone(),
        ..Entry::new(job, Stage::reaching(progress.state), attempt, now.into())
    }
}

/// The outcome of an attempt that has brought the job to `progress`. `failure` says why it did not
/// reach all recipients.
fn outcome_of(job: &Job, progress: &Progress, failure: Option<Failure>) -> Outcome {
    let due_at = progress.due_at.into();
    match (progress.state, failure) {
        (JobState::Accepted, _) | (_, None) => Outcome::Done,
        (JobState::Queued, Some(reason)) if progress.attempts == job.progress.attempts => {
            Outcome::Defer { due_at, reason, is_outage: false }
        }
        (JobState::Queued, Some(failure)) => Outcome::Retry { due_at, failure },
        (_, Some(failure)) => Outcome::Dead(failure),
    }
}

fn log_outcome(job: &Job, progress: &Progress, is_stored: bool) {
    let id = &job.id;
    let attempt = progress.attempts;
    let code = progress.failures.last().map(|failure| &failure.code);
    match progress.state {
        state if !is_stored => {
            tracing::warn!(job = %id, %state, "a mail's outcome could not be stored")
        }
        JobState::Accepted => tracing::info!(job = %id, attempt, "a mail was accepted"),
        JobState::Queued if progress.failures == job.progress.failures => {
            tracing::debug!(job = %id, attempt, code, "a mail still waits")
        }
        JobState::Queued => tracing::warn!(job = %id, attempt, code, "a mail will be tried again"),
        state => tracing::error!(job = %id, attempt, code, %state, "a mail needs an operator"),
    }
}
