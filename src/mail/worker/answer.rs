//! What a transport's answer means for each recipient, and for the mail.

use std::time::Duration;

use super::build::BuiltAddresses;
use super::needs::Need;
use super::settings::{MailWorker, Verdict};
use super::unsent::{NextStep, Unsent};
use crate::common::failure;
use crate::common::task::catch_panic;
use crate::mail::transport::{Fault, Receipt, SendError, SendErrorKind, Transport};
use crate::mail::{Job, Progress, RecipientState, Repeat};
use crate::worker::Circuit;

pub(super) struct AnswerReader<'a, S: Send + 'static> {
    pub worker: &'a MailWorker<S>,
    pub job: &'a Job,
    pub envelope: &'a BuiltAddresses,
}

impl<S: Send + 'static> AnswerReader<'_, S> {
    /// Marks who got the mail, and returns what is left to do about the others.
    pub fn apply_receipt(&self, progress: &mut Progress, receipt: &Receipt) -> Option<Unsent> {
        progress.provider = Some(self.storable(&receipt.provider));
        progress.provider_id = receipt.provider_id.as_deref().map(|id| self.storable(id));
        // If this was a repeat under an idempotency key, the receipt stands for the answer that was
        // lost, and so applies to the recipients in doubt.
        progress.move_recipients(&[RecipientState::Unknown], RecipientState::Pending);
        progress.repeat = None;
        let mut refused = Vec::new();
        let mut has_reached_somebody = false;
        for (state, email) in progress.recipients.iter_mut().zip(&self.envelope.everyone) {
            match reason_for(&receipt.refused, email) {
                _ if *state != RecipientState::Pending => {}
                Some(error) => refused.push((state, error)),
                None => {
                    *state = RecipientState::Accepted;
                    has_reached_somebody = true;
                }
            }
        }
        let mut left = Vec::new();
        for (state, error) in refused {
            let unsent = if has_reached_somebody && error.kind == SendErrorKind::TooManyRecipients {
                Unsent::new(NextStep::Continue, error.kind.code(), error)
            } else {
                self.judge(error)
            };
            *state = recipient_after(&unsent.next);
            left.push(unsent);
        }
        // The job has only one next step. Doubt about any recipient takes precedence, then an
        // immediate retry, then a later one, and a final failure comes last.
        left.into_iter().max_by_key(|unsent| match unsent.next {
            NextStep::Unknown => 3,
            NextStep::Continue => 2,
            NextStep::Fail => 0,
            _ => 1,
        })
    }

    /// Applies a transport's error to the pending recipients, and returns what to do next. A
    /// recipient who was in doubt stays in doubt, because the refusal of a repeat does not tell
    /// whether the first hand-over went out.
    pub fn apply_refusal(&self, progress: &mut Progress, error: &SendError) -> Unsent {
        let unsent = self.judge(error);
        let mut doubt = None;
        for (state, email) in progress.recipients.iter_mut().zip(&self.envelope.everyone) {
            if *state == RecipientState::Pending {
                let own = reason_for(&error.refused, email).map(|own| {
                    // An unclear refusal of one recipient is final only if the mail as a whole
                    // fails for good.
                    let is_open = own.is_unclear && unsent.next != NextStep::Fail;
                    let fault = if is_open { Fault::Undecided } else { own.fault };
                    self.judge(&SendError { fault, ..own.clone() })
                });
                *state = recipient_after(&own.as_ref().unwrap_or(&unsent).next);
                doubt = doubt.or(own.filter(|own| own.next == NextStep::Unknown));
            }
        }
        if let Some(repeat) = self.repeat_after(error) {
            progress.repeat = Some(repeat);
            let wait = self
                .uncounted_backoff(Duration::from_secs(300))
                .max(error.retry_after.unwrap_or_default());
            let next = self.set_aside(error).unwrap_or(NextStep::Wait(wait));
            return Unsent { next, ..unsent };
        }
        doubt.unwrap_or(unsent)
    }

    /// The account and the deadline for repeating a mail in doubt, if a repeat is safe. A mail that
    /// was already in doubt keeps its first account and deadline.
    fn repeat_after(&self, error: &SendError) -> Option<Repeat> {
        let offer = error.repeatable.as_ref()?;
        // If some recipients were refused, the repeat would leave them out, and so be a different
        // request under the same idempotency key.
        let is_whole = error.kind == SendErrorKind::Unknown && error.refused.is_empty();
        let until = (self.envelope.built_at + offer.within).into();
        let first = self.job.progress.repeat.clone();
        let repeat = first.unwrap_or(Repeat { account: offer.account.clone(), until });
        let is_safe = is_whole
            && repeat.account == offer.account
            && self.worker.transport.deduplicates(&repeat.account);
        is_safe.then_some(repeat)
    }

    fn judge(&self, error: &SendError) -> Unsent {
        let is_answer = error.kind != SendErrorKind::Unknown && error.fault != Fault::Skipped;
        let hook = self.worker.classify.as_ref().filter(|_| is_answer);
        let next = match hook.and_then(|hook| catch_panic(|| hook(error, self.job))?) {
            Some(Verdict::DeliveryUnknown) => NextStep::Unknown,
            Some(Verdict::Fail) => NextStep::Fail,
            Some(Verdict::Retry) => NextStep::Retry(error.retry_after),
            None => self.usual_next_step(error),
        };
        Unsent::new(next, error.kind.code(), error)
    }

    fn usual_next_step(&self, error: &SendError) -> NextStep {
        use SendErrorKind::*;
        let asked = error.retry_after.unwrap_or_default();
        let is_all_down = self.worker.transport.is_down();
        // A skipped mail is not given back while a probe is due. It could not serve as that probe,
        // and yet the next claim would pick it as the probe again at once.
        let is_probe_due = self.worker.transport.circuit(self.worker.now()) == Circuit::ProbeDue;
        if let Some(next) = self.set_aside(error).filter(|_| error.kind != Unknown) {
            return next;
        }
        match (error.kind, error.fault) {
            (Unknown, _) => NextStep::Unknown,
            (Rejected, Fault::Undecided) => NextStep::Retry(error.retry_after),
            (Rejected | Unsupported, _) => NextStep::Fail,
            (Sender, _) => NextStep::Await(Need::sender(&self.envelope.sender)),
            (_, Fault::Skipped) if is_all_down && !is_probe_due => NextStep::GiveBack,
            // Add no backoff to the provider's own wait, since the breaker already holds mail back.
            // A newly started worker can then try the job at once.
            (_, Fault::Transport) if is_all_down => NextStep::Wait(asked),
            (_, Fault::Skipped | Fault::Transport) => NextStep::Await(Need::transport()),
            (RateLimited, _) => {
                NextStep::Wait(asked.max(self.uncounted_backoff(Duration::from_secs(30))))
            }
            (Unreachable | Auth | Configuration, _) => NextStep::Wait(self.worker.operator_delay),
            (Temporary | TooManyRecipients, _) => NextStep::Retry(error.retry_after),
        }
    }

    /// If the failure may be an outage, returns a step that costs no attempt: to wait until another
    /// mail shows whether anything gets through, or for as long as the provider has asked.
    fn set_aside(&self, error: &SendError) -> Option<NextStep> {
        let is_last =
            self.worker.retry_for(self.job).is_last(self.job.progress.attempts.saturating_add(1));
        let need = match (error.fault, error.kind) {
            // No mail is given up for a fault that may be the provider's.
            (Fault::Undecided, SendErrorKind::Temporary | SendErrorKind::Rejected) if is_last => {
                Need::evidence()
            }
            (Fault::Group, _) => Need::evidence_about(self.job.tenant.as_deref()),
            (Fault::Unexplained, _) | (Fault::Undecided, SendErrorKind::Configuration) => {
                Need::evidence()
            }
            _ => return None,
        };
        let asked = error.retry_after.filter(|wait| !wait.is_zero());
        Some(asked.map_or(NextStep::Await(need), NextStep::Wait))
    }

    /// A backoff for retries that count no attempts: half of the time for which the mail has been
    /// failing, between one second and `at_most`.
    fn uncounted_backoff(&self, at_most: Duration) -> Duration {
        let failing_for = self.job.failure().map(|first| self.worker.now().since(first.at.into()));
        (failing_for.unwrap_or_default() / 2).clamp(Duration::from_secs(1), at_most)
    }

    /// Makes a provider's text fit to be stored in clear: it is clipped, and each word that
    /// contains one of the mail's addresses is masked. Other words with an `@` stay, since a
    /// provider's id often has one.
    fn storable(&self, text: &str) -> String {
        let addresses = self.envelope.everyone.iter().chain([&self.envelope.sender]);
        let addresses = Vec::from_iter(addresses.map(|address| address.to_lowercase()));
        let text = failure::clip(text);
        let words = text.split_whitespace().map(|word| {
            let lowercase = word.to_lowercase();
            let is_address = addresses.iter().any(|address| lowercase.contains(address));
            if is_address { "<address>" } else { word }
        });
        format!("{:.200}", Vec::from_iter(words).join(" "))
    }
}

fn reason_for<'e>(refused: &'e [(String, SendError)], email: &str) -> Option<&'e SendError> {
    refused.iter().find(|(recipient, _)| recipient == email).map(|(_, error)| error)
}

fn recipient_after(next: &NextStep) -> RecipientState {
    match next {
        NextStep::Fail => RecipientState::Rejected,
        NextStep::Unknown => RecipientState::Unknown,
        _ => RecipientState::Pending,
    }
}
