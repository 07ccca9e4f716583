//! What the end of an attempt does to its job.

use std::sync::Mutex;
use std::time::Duration;

use super::Throttle;
use super::answer::{AnswerReader, BuiltAddresses};
use super::needs::Need;
use super::source::{ClaimedJob, JobLease, MailSource};
use super::unsent::{NextStep, Unsent};
use super::writes::Recording;
use crate::common::clock::Timestamp;
use crate::common::outcome::Outcome;
use crate::common::task::lock;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{Guard, Lane};
use crate::mail::transport::{
    Fault, QUICK_PROBE, Receipt, SendError, SendErrorKind, probe_backoff,
};
use crate::mail::{Job, JobState, Progress, Scope, codes};
use crate::worker::{Lease, Slot, Source};
use crate::{Failure, Retry, limits};

/// A mail fails once a hook has kept deferring it for this long.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(7 * 24 * 3600);

/// A transport's answer.
pub(super) type TransportAnswer = Result<Receipt, SendError>;

pub(super) struct AttemptEnd {
    pub result: Result<(TransportAnswer, BuiltAddresses), Unsent>,
    /// Whether the attempt reached its checkpoint, so that the audit trail may have a `submitted`
    /// entry.
    pub was_submitted: bool,
    pub entries: Vec<Entry>,
    pub recording: Option<Recording>,
}

impl<S: Send + 'static> MailSource<S> {
    pub(super) async fn settle(
        &self,
        lease: &Lease<JobLease>,
        run: &ClaimedJob,
        ending: AttemptEnd,
        slot: Slot,
    ) -> Vec<Recording> {
        let AttemptEnd { result, was_submitted, mut entries, recording } = ending;
        let job = &run.job;
        let control = &slot.control.clone();
        let name = &self.settings().name;
        let job_lease = lease.pin().await;
        let now = self.now();
        let refusal = result.as_ref().ok().and_then(|(sent, _)| sent.as_ref().err());
        if let Some(refusal) = refusal
            && let Err(error) = self.throttle(job, refusal).await
        {
            control.report_error(name, "throttle", &error);
        }
        let (progress, unsent) = self.apply(&result, &job_lease.progress, job);
        let is_given_back = unsent.as_ref().is_some_and(|unsent| unsent.next == NextStep::GiveBack);
        if !is_given_back {
            self.note_needs(job, unsent.as_ref(), now);
        }
        if let Ok((Ok(_), envelope)) = &result {
            let gates = Need::gates(&envelope.sender, job.tenant.as_deref());
            gates.chain([Need::evidence()]).for_each(|need| self.needs.note_met(&need.tag));
        }
        let is_refundable = refusal.is_some_and(|error| error.fault == Fault::Undecided)
            && unsent.as_ref().is_some_and(|unsent| matches!(unsent.next, NextStep::Retry(_)));
        let failure = unsent.as_ref().map(|it| Failure::new(it.code, &it.message, now));
        let progress = self.conclude(progress, unsent, job, now);

        let mut update =
            job_lease.update("end", Guard::Token(job_lease.token.clone()), progress.clone());
        update.drop_data = run.keep_data.drops(progress.state);
        if progress.need != job.progress.need {
            update.lane = Some(Lane { need: progress.need.clone(), ..Lane::of(job) });
        }
        // The guard is the token alone, and not a live lease. If this worker was too slow, another
        // worker's recovery has marked the mail `delivery_unknown`. Recovery keeps the token, so
        // this write still applies, and no operator has to guess.
        // `contract::mail::a_late_receipt_settles_the_doubt` tests this.
        let patience = 10 * self.settings().timing.lease;
        // The outcome is queued before the slot is freed, so the slot's next checkpoint is written after
        // it or with it. Otherwise a crash could leave more mails in doubt than there are slots.
        let first = Mutex::new(Some(self.write(update.clone())));
        drop(slot);
        let write = || lock(&first).take().unwrap_or_else(|| self.write(update.clone()));
        let is_stored = control.persist(name, patience, write).await == Some(true);
        if !is_given_back {
            let outcome = outcome_of(job, &progress, failure);
            control.count(&self.settings().meter, |report| report.count(&outcome, is_stored, 1));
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
            self.refunds.note_charge(job, &update, now);
        } else if matches!(result, Ok((Ok(_), _))) {
            self.refunds.clear();
        }
        entries.extend(self.refund_if_failing(control).await);
        recording.into_iter().chain([self.record(entries)]).collect()
    }

    /// The job's recipients after an attempt, and what is left to do.
    fn apply(
        &self,
        result: &Result<(TransportAnswer, BuiltAddresses), Unsent>,
        held: &Progress,
        job: &Job,
    ) -> (Progress, Option<Unsent>) {
        // Start from the recipients' states before the checkpoint. Those that the checkpoint marked
        // as in doubt keep that mark only if no answer came.
        let mut progress = Progress { recipients: job.progress.recipients.clone(), ..held.clone() };
        let unsent = match result {
            Ok((Ok(receipt), envelope)) => {
                AnswerReader { source: self, job, envelope }.apply_receipt(&mut progress, receipt)
            }
            Ok((Err(error), envelope)) => Some(
                AnswerReader { source: self, job, envelope }.apply_refusal(&mut progress, error),
            ),
            Err(unsent) if unsent.next == NextStep::Unknown => {
                return (held.clone(), Some(unsent.clone()));
            }
            Err(unsent) => Some(unsent.clone()),
        };
        (progress, unsent)
    }

    fn note_needs(&self, job: &Job, unsent: Option<&Unsent>, now: Timestamp) {
        if unsent.is_some_and(|unsent| unsent.code == codes::EXPIRED) {
            return;
        }
        let mut unmet = Vec::new();
        if let Some(unsent @ Unsent { next: NextStep::Await(need), .. }) = unsent {
            unmet.push(need);
            // Shut the gate only when the job first gets this need. A repeated refusal says nothing
            // new about the mails that have not been tried.
            unmet.extend(need.gate.as_deref().filter(|_| !need.is_of(job)));
            // If the store has no lanes by need, the worker cannot skip the jobs that have one, so
            // each job is tried by itself. Only `Need::evidence` still gets a breaker, so that all
            // the jobs that are set aside share one probe.
            unmet.retain(|need| self.has_lanes_by_need() || need.tag == Need::evidence().tag);
            for need in &unmet {
                self.needs.note_unmet(need, unsent, self.backoff_for(need), now);
            }
        }
        if let Some(earlier) = &job.progress.need
            && !unmet.iter().any(|need| need.is_of(job))
        {
            self.needs.note_met(earlier);
        }
    }

    pub(super) fn retry_for(&self, job: &Job) -> Retry {
        job.max_attempts.map_or(self.worker.retry, |max| self.worker.retry.attempts(max))
    }

    fn backoff_for(&self, need: &Need) -> Retry {
        let longest = self.worker.operator_delay;
        if need.is_gate {
            return Retry::fixed(QUICK_PROBE);
        }
        if need.is_providers {
            return probe_backoff(longest);
        }
        Retry::exponential(Duration::from_secs(30).min(longest), longest)
    }

    fn conclude(
        &self,
        before: Progress,
        unsent: Option<Unsent>,
        job: &Job,
        now: Timestamp,
    ) -> Progress {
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
                let retry = self.retry_for(job);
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
                let wait = self.wait_for(&need, job, now);
                progress.need = Some(need.tag);
                wait
            }
        };
        let ends = [job.expires_at, progress.repeat.as_ref().map(|repeat| repeat.until)];
        let due_at =
            ends.into_iter().flatten().map(Timestamp::from).fold(now + wait, Timestamp::min);
        Progress { due_at: due_at.into(), ..progress.waiting() }
    }

    /// How long to delay a job whose need this worker cannot meet. With lanes by need there is no
    /// delay, because the worker skips the lane. Without them the job must be delayed, but not for
    /// so long that it expires before another worker has tried it.
    fn wait_for(&self, need: &Need, job: &Job, now: Timestamp) -> Duration {
        if self.has_lanes_by_need() {
            return Duration::ZERO;
        }
        let left =
            job.expires_at.map_or(Duration::MAX, |expiry| Timestamp::from(expiry).since(now));
        let longest = if need.tag == Need::evidence().tag {
            self.backoff_for(need).delay(u32::MAX)
        } else {
            self.worker.operator_delay
        };
        longest.min((left / 8).max(Duration::from_secs(1)))
    }

    async fn throttle(&self, job: &Job, error: &SendError) -> crate::Result<()> {
        let scope = match (self.worker.throttle, &job.tenant) {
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
