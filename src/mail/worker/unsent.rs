//! Why an attempt did not send a mail, and what happens to the job next.

use std::fmt;
use std::time::Duration;

use super::needs::Need;
use crate::common::failure;
use crate::mail::address::without_addresses;

/// Why an attempt did not get a mail to all of its recipients.
#[derive(Clone)]
pub(super) struct Unsent {
    pub next: NextStep,
    pub code: &'static str,
    pub message: String,
}

#[derive(Clone, PartialEq)]
pub(super) enum NextStep {
    /// Back in the queue as it was. Nothing was sent, and nothing is recorded.
    GiveBack,
    /// Retry after the backoff, and no sooner than the given wait. This costs an attempt.
    Retry(Option<Duration>),
    /// Retry after the wait that a hook asks for. This costs no attempt, but the mail fails once the
    /// hook has deferred it for a week.
    Defer(Duration),
    /// Retry after the wait. This costs no attempt, and can go on until the mail expires.
    Wait(Duration),
    /// Retry as soon as a worker can meet the need. This costs no attempt, and can go on until the
    /// mail expires.
    Await(Need),
    /// Send at once to the recipients that exceeded the provider's limit for one mail. This costs
    /// no attempt.
    Continue,
    Fail,
    Unknown,
}

impl Unsent {
    pub fn new(next: NextStep, code: &'static str, message: impl fmt::Display) -> Self {
        Self { next, code, message: without_addresses(&failure::clip(message)) }
    }

    pub fn fatal(code: &'static str, message: impl fmt::Display) -> Self {
        Self::new(NextStep::Fail, code, message)
    }

    /// The worker lacks something. `what` names the missing thing, and must be equal for all jobs
    /// that lack it, so that they share one need.
    pub fn lacking(what: &str, code: &'static str, message: impl fmt::Display) -> Self {
        Self::new(NextStep::Await(Need::of_worker(what)), code, message)
    }

    pub fn interrupted() -> Self {
        Self::new(NextStep::GiveBack, "", "")
    }
}
