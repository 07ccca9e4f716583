//! Why a mail is not through, and what follows from that.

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
    /// Again after the backoff, and no sooner than the given wait. It costs an attempt.
    Retry(Option<Duration>),
    /// Again after the wait that a hook asks for, at no cost, for up to a week.
    Defer(Duration),
    /// Again after the wait, at no cost, until the mail expires.
    Wait(Duration),
    /// Again as soon as a worker has what it needs, at no cost, until the mail expires.
    Await(Need),
    /// Again at once, at no cost, for the recipients that did not fit.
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

    /// The worker lacks something. `what` is the same for all the jobs that this holds up.
    pub fn lacking(what: &str, code: &'static str, message: impl fmt::Display) -> Self {
        Self::new(NextStep::Await(Need::of_worker(what)), code, message)
    }

    pub fn interrupted() -> Self {
        Self::new(NextStep::GiveBack, "", "")
    }
}
