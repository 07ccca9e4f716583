//! What an attempt's ending does to its job.

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use super::source::{Hold, MailSource};
use super::writes::Recording;
use super::{Throttle, Verdict};
use crate::clock::Timestamp;
use crate::mail::address::without_addresses;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::Guard;
use crate::mail::transport::{Receipt, SendError, SendErrorKind};
use crate::mail::{Job, JobState, Progress, RecipientState, Scope, codes};
use crate::task::{lock, quietly};
use crate::worker::{Control, Lease, Meter, Slot, Source};
use crate::{Failure, failure};

/// A mail fails once it has waited this long for an operator or a later release.
const OPERATOR_PATIENCE: Duration = Duration::from_secs(7 * 24 * 3600);

/// A transport's answer.
pub(super) type Sent = Result<Receipt, SendError>;

pub(super) struct Ending {
    pub result: Result<Sent, Fault>,
    /// Every recipient, in the order of the job's progress, if the mail got as far as being built.
    pub everyone: Vec<String>,
    pub entries: Vec<Entry>,
    pub recording: Option<Recording>,
}

/// Why a mail is not through, and what follows from that.
pub(super) struct Fault {
    fate: Fate,
    pub code: &'static str,
    message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    /// Back in the queue as it was. Nothing was sent, and nothing is recorded.
    GiveBack,
    /// Again after the backoff, and no sooner than the given wait.
    Retry(Option<Duration>),
    /// Again after the wait, at no cost.
    Defer(Duration),
    /// Again after the operator delay, at no cost.
    AwaitOperator,
    /// The same, but before the mail expires, since another worker may be able to send it now.
    AwaitPeer,
    Fail,
    Unknown,
}

impl Fault {
    pub fn new(fate: Fate, code: &'static str, message: impl fmt::Display) -> Self {
        Self { fate, code, message: without_addresses(&failure::clip(message)) }
    }

    pub fn fatal(code: &'static str, message: impl fmt::Display) -> Self {
        Self::new(Fate::Fail, code, message)
    }

    pub fn interrupted() -> Self {
        Self::new(Fate::GiveBack, "", "")
    }
}

impl<S: Send + 'static> MailSource<S> {
    pub(super) async fn settle(
        &self,
        lease: &Lease<Hold>,
        job: &Job,
        ending: Ending,
        slot: Slot,
    ) -> Vec<Recording> {
        let (Ending { result, everyone, mut entries, recording }, control) =
            (ending, &slot.control.clone());
        let (hold, now, name) = (lease.pin().await, self.now(), &self.settings().name);
        if let Ok(Err(SendError { kind: SendErrorKind::RateLimited, retry_after, .. })) = &result {
            let span = retry_after.unwrap_or_else(|| self.worker.retry.jitter(0.0).delay(1));
            let span = span.min(crate::limits::WAIT);
            self.throttle(job, span)
                .await
                .unwrap_or_else(|error| control.report_error(name, "throttle", &error));
        }
        let mut progress = hold.progress.clone();
        let fault = match result {
            Ok(Ok(receipt)) => self.apply_receipt(&mut progress, receipt, &everyone, job),
            Ok(Err(error)) => Some(self.apply_refusal(&mut progress, &error, &everyone, job)),
            Err(fault) => Some(fault),
        };
        let fate = fault.as_ref().map(|fault| fault.fate);
        let progress = self.conclude(progress, fault, job, now);

        let mut update = hold.update("end", Guard::Token(hold.token.clone()), progress.clone());
        update.drop_data = self.worker.outbox.0.retention.drops_data(progress.state);
        // The token outlasts a lease, so even a late outcome settles the doubt.
        let patience = 10 * self.settings().timing.lease;
        // The slot's next checkpoint is written after this or with it, never before. That bounds
        // what a crash leaves in doubt.
        let first = Mutex::new(Some(self.write(update.clone())));
        drop(slot);
        let write = || lock(&first).take().unwrap_or_else(|| self.write(update.clone()));
        let is_stored = control.persist(name, patience, write).await == Some(true);
        if fate != Some(Fate::GiveBack) {
            tell(job, &progress, is_stored, control, &self.settings().meter);
        }
        // A `submitted` entry must not stay the last word on a mail that went back to the queue.
        if is_stored && (fate != Some(Fate::GiveBack) || !everyone.is_empty()) {
            let attempt = job.progress.attempts.saturating_add(1);
            let entry = Entry::new(job, Stage::reaching(progress.state), attempt, now.into());
            let failure = progress
                .failures
                .last()
                .filter(|_| progress.failures != job.progress.failures)
                .cloned();
            entries.push(Entry { failure, provider_id: progress.provider_id, ..entry });
        }
        recording.into_iter().chain([self.record(entries)]).collect()
    }

    /// Marks who got the mail, and returns what is left to do about the others.
    fn apply_receipt(
        &self,
        progress: &mut Progress,
        receipt: Receipt,
        everyone: &[String],
        job: &Job,
    ) -> Option<Fault> {
        let bounded =
            |text: &str| format!("{:.200}", without_these(everyone, &failure::clip(text)));
        progress.provider = Some(bounded(&receipt.provider));
        progress.provider_id = receipt.provider_id.as_deref().map(bounded);
        let mut left = Vec::new();
        for (state, email) in progress.recipients.iter_mut().zip(everyone) {
            match receipt.refused.iter().find(|(refused, _)| refused == email) {
                _ if *state != RecipientState::Pending => {}
                None => *state = RecipientState::Accepted,
                Some((_, error)) => {
                    let fault = self.judge(error, job);
                    *state = recipient_after(fault.fate);
                    left.push(fault);
                }
            }
        }
        // Doubt about anyone comes first, and then whoever can still be tried.
        left.into_iter().max_by_key(|fault| (fault.fate == Fate::Unknown, fault.fate != Fate::Fail))
    }

    fn apply_refusal(
        &self,
        progress: &mut Progress,
        error: &SendError,
        everyone: &[String],
        job: &Job,
    ) -> Fault {
        let (fault, mut doubt) = (self.judge(error, job), None);
        for (state, email) in progress.recipients.iter_mut().zip(everyone) {
            if *state == RecipientState::Pending {
                let own = error.refused.iter().find(|(refused, _)| refused == email);
                let own = own.map(|(_, own)| self.judge(own, job));
                *state = recipient_after(own.as_ref().unwrap_or(&fault).fate);
                doubt = doubt.or(own.filter(|own| own.fate == Fate::Unknown));
            }
        }
        doubt.unwrap_or(fault)
    }

    fn judge(&self, error: &SendError, job: &Job) -> Fault {
        let hook = self.worker.classify.as_ref().filter(|_| error.kind != SendErrorKind::Unknown);
        let verdict = hook.and_then(|hook| quietly(|| hook(error, job))?);
        let fate = match (verdict, error.kind) {
            (Some(Verdict::DeliveryUnknown), _) | (_, SendErrorKind::Unknown) => Fate::Unknown,
            (Some(Verdict::Fail), _)
            | (None, SendErrorKind::Rejected | SendErrorKind::Unsupported) => Fate::Fail,
            (
                None,
                SendErrorKind::Auth
                | SendErrorKind::Configuration
                | SendErrorKind::Unreachable
                | SendErrorKind::Sender,
            ) => Fate::AwaitOperator,
            _ => Fate::Retry(error.retry_after),
        };
        Fault::new(fate, error.kind.code(), error)
    }

    fn conclude(
        &self,
        before: Progress,
        fault: Option<Fault>,
        job: &Job,
        now: Timestamp,
    ) -> Progress {
        let attempts = before.attempts.saturating_add(1);
        let mut progress = Progress { suspect: false, crashes: 0, ..before };
        let Some(Fault { fate, code, message }) = fault else {
            return Progress { attempts, ..progress }.finished(JobState::Accepted, now.into());
        };
        let retry =
            job.max_attempts.map_or(self.worker.retry, |max| self.worker.retry.attempts(max));
        let (wait, is_charged) = match fate {
            Fate::GiveBack => {
                return Progress {
                    suspect: job.progress.suspect,
                    crashes: job.progress.crashes,
                    ..progress.waiting()
                };
            }
            Fate::Defer(wait) => (Some(wait), false),
            Fate::AwaitOperator => (Some(self.worker.operator_delay), false),
            Fate::AwaitPeer => {
                let left = job
                    .expires_at
                    .map_or(Duration::MAX, |expiry| Timestamp::from(expiry).since(now));
                (
                    Some(self.worker.operator_delay.min((left / 8).max(Duration::from_secs(1)))),
                    false,
                )
            }
            Fate::Retry(least) => {
                (Some(retry.delay_beyond(attempts, least.unwrap_or_default())), true)
            }
            Fate::Fail | Fate::Unknown => (None, true),
        };
        if is_charged {
            progress.attempts = attempts;
        }
        if !matches!(fate, Fate::Defer(_)) {
            progress.record(Failure::new(code, &message, now));
        }
        let due_at = wait.map(|wait| now + wait.max(Duration::from_millis(1)));
        let last_word = match due_at {
            None => None,
            Some(_) if is_charged && retry.is_last(attempts) => {
                Some((codes::ATTEMPTS_EXHAUSTED, "the last attempt failed"))
            }
            Some(due_at) if job.is_expired_at(due_at) => {
                Some((codes::EXPIRED, "it would expire before its next attempt"))
            }
            Some(_) if !is_charged && now.since(progress.queued_at.into()) >= OPERATOR_PATIENCE => {
                Some((code, "it has waited a week"))
            }
            Some(due_at) => return Progress { due_at: due_at.into(), ..progress.waiting() },
        };
        if let Some((code, why)) = last_word {
            progress.record(Failure::new(code, format_args!("{why}: {message}"), now));
        }
        if fate == Fate::Unknown {
            // After a receipt, the recipients in doubt have been marked one by one.
            if !progress.recipients.contains(&RecipientState::Unknown) {
                progress.move_recipients(&[RecipientState::Pending], RecipientState::Unknown);
            }
            return progress.finished(JobState::DeliveryUnknown, now.into());
        }
        let has = |state| progress.recipients.contains(&state);
        let reached_all_it_can = has(RecipientState::Accepted) && !has(RecipientState::Pending);
        progress.finished(
            if reached_all_it_can { JobState::Accepted } else { JobState::Failed },
            now.into(),
        )
    }

    async fn throttle(&self, job: &Job, span: Duration) -> crate::Result<()> {
        let scope = match (self.worker.throttle, &job.tenant) {
            (Throttle::Queue, _) => Scope::Queue,
            (Throttle::Tenant, Some(tenant)) => Scope::Tenant(tenant.clone()),
            _ => return Ok(()),
        };
        self.worker.outbox.pause_for(scope, span).await
    }
}

/// `text` without the words that hold one of `addresses`. A provider's id may have an `@` of its own.
fn without_these(addresses: &[String], text: &str) -> String {
    let addresses = Vec::from_iter(addresses.iter().map(|address| address.to_lowercase()));
    let words = text.split_whitespace().map(|word| {
        let lowercase = word.to_lowercase();
        let is_address = addresses.iter().any(|address| lowercase.contains(address));
        if is_address { "<address>" } else { word }
    });
    Vec::from_iter(words).join(" ")
}

fn recipient_after(fate: Fate) -> RecipientState {
    match fate {
        Fate::Fail => RecipientState::Rejected,
        Fate::Unknown => RecipientState::Unknown,
        _ => RecipientState::Pending,
    }
}

/// Tells the report and the log.
fn tell(job: &Job, progress: &Progress, is_stored: bool, control: &Control, meter: &Meter) {
    let (id, attempt, code) =
        (&job.id, progress.attempts, progress.failures.last().map(|failure| &failure.code));
    control.count(meter, |report| {
        *match progress.state {
            _ if !is_stored => &mut report.lost,
            JobState::Accepted => &mut report.completed,
            JobState::Queued if attempt == job.progress.attempts => &mut report.deferred,
            JobState::Queued => &mut report.retried,
            _ => &mut report.dead,
        } += 1;
    });
    match progress.state {
        state if !is_stored => {
            tracing::warn!(job = %id, %state, "a mail's outcome could not be stored")
        }
        JobState::Accepted => tracing::info!(job = %id, attempt, "a mail was accepted"),
        JobState::Queued => tracing::warn!(job = %id, attempt, code, "a mail will be tried again"),
        state => tracing::error!(job = %id, attempt, code, %state, "a mail needs an operator"),
    }
}
