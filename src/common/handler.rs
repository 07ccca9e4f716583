//! What a handler answers.

use std::any::Any;
use std::error::Error as StdError;
use std::time::Duration;
use std::{fmt, io};

use crate::common::clock::Timestamp;
use crate::common::error::chain;
use crate::common::failure;
use crate::common::outcome::Outcome;
use crate::{BoxError, Error, Failure, Retry, limits};

/// The failure code of a handler that ended its transaction by itself.
pub(crate) const ENDED_BY_HANDLER: &str = "transaction_ended";

/// What a handler returns.
pub type HandlerResult<T = ()> = Result<T, HandlerError>;

/// Why a handler did not finish, and what should happen next.
///
/// `?` turns an error into one that is retried with the subscriber's backoff. The exception is an [`Error`] of
/// this crate that no retry can cure, such as an invalid address, which is fatal.
pub struct HandlerError {
    pub(crate) next: RetryRequest,
    pub(crate) code: &'static str,
    source: BoxError,
    /// A description of the cause that contains no event data, and so is safe to log.
    summary: Option<Box<str>>,
}

/// What a handler asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryRequest {
    Retry,
    RetryAfter(Duration),
    Defer(Duration),
    PauseTenant(Duration),
    Unavailable(OutageWait),
    GiveUp,
}

/// How work waits during an outage of a downstream service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OutageWait {
    /// The work that failed is due again after `own`. The circuit breaker lets a probe through
    /// after `probe_within` at the latest.
    Probing { own: Duration, probe_within: Duration },
    /// Every process pauses the subscriber for this long. With `None`, the pause lasts until an
    /// operator resumes the subscriber.
    #[cfg_attr(not(feature = "relay"), allow(dead_code))]
    Paused(Option<Duration>),
}

/// An attempt that has just ended.
pub(crate) struct EndedAttempt<'a> {
    /// The name of the worker's part that made the attempt, for the log.
    pub part: &'a str,
    pub event_type: Option<&'a str>,
    pub number: u32,
    pub now: Timestamp,
}

impl HandlerError {
    /// Fails this attempt. The next one follows the retry policy.
    pub fn retry(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(RetryRequest::Retry, "error", error)
    }

    /// Fails this attempt. The next one comes after `delay`, if any is left.
    pub fn retry_after(delay: Duration, error: impl Into<BoxError> + 'static) -> Self {
        Self::new(RetryRequest::RetryAfter(delay.min(limits::DELAY)), "error", error)
    }

    /// Fails for good, whatever attempts are left.
    pub fn fatal(error: impl Into<BoxError> + 'static) -> Self {
        Self::new(RetryRequest::GiveUp, "fatal", error)
    }

    /// Comes back after `delay` without spending an attempt or recording a failure. The delivery counts
    /// as lag meanwhile, so use a [timer](crate::Tx::set_timer) for a wait that is planned.
    pub fn defer(delay: Duration) -> Self {
        let next = RetryRequest::Defer(delay.min(limits::DELAY));
        Self::new(next, "deferred", "the handler has asked to come back later")
    }

    /// Comes back after `delay` as [`defer`](Self::defer) does, and holds back all of the subscriber's
    /// deliveries for the event's [tenant](crate::Event::tenant) until then, in every process. This is the
    /// answer to one tenant's "429 Too Many Requests". Without a tenant it only defers.
    pub fn pause_tenant(delay: Duration) -> Self {
        let next = RetryRequest::PauseTenant(delay.min(limits::DELAY));
        Self::new(next, "deferred", "the handler has paused the tenant")
    }

    /// Reports that a service which the handler depends on is down, so that no other work could
    /// succeed either.
    ///
    /// It spends no attempt. The worker holds back all of the subscriber's deliveries, or the
    /// queue's records, and lets one through as a probe now and then: after a second at first,
    /// backing off to every 30 seconds. It resumes as soon as a probe gets any other result. For a
    /// fault that hits only some of the work, use [`defer`](Self::defer).
    pub fn unavailable(error: impl Into<BoxError> + 'static) -> Self {
        let wait = OutageWait::Probing { own: Duration::ZERO, probe_within: limits::WAIT };
        Self::new(RetryRequest::Unavailable(wait), "unavailable", error)
    }

    /// Attaches a description of the cause that is safe to log.
    #[cfg(feature = "relay")]
    pub(crate) fn summarised(self, summary: &str) -> Self {
        Self { summary: Some(failure::clip(summary).into()), ..self }
    }

    /// A description of the cause that is safe to log. The text of a user's error may quote a
    /// payload, so it is never used. Without an attached summary, this is the kind of an I/O error
    /// in the chain, such as "connection refused", or else the failure code.
    pub(crate) fn summary(&self) -> String {
        let io_kind = || chain(&*self.source).find_map(|it| it.downcast_ref()).map(io::Error::kind);
        let summary = self.summary.as_deref().map(String::from);
        summary.or_else(|| Some(io_kind()?.to_string())).unwrap_or_else(|| self.code.into())
    }

    /// Whether it costs an attempt.
    pub(crate) fn is_charged(&self) -> bool {
        !self.is_deferral() && !self.is_outage()
    }

    /// Whether no other work could succeed either.
    pub(crate) fn is_outage(&self) -> bool {
        matches!(self.next, RetryRequest::Unavailable(_))
    }

    /// Whether the handler only asked to run later, which does not count as a failure.
    pub(crate) fn is_deferral(&self) -> bool {
        matches!(self.next, RetryRequest::Defer(_) | RetryRequest::PauseTenant(_))
    }

    /// Sets the code of this failure, for operators to group by. The code is logged, whereas the
    /// error's text never is.
    #[must_use]
    pub fn code(self, code: &'static str) -> Self {
        Self { code: &code[..code.floor_char_boundary(limits::NAME_BYTES)], ..self }
    }

    /// What becomes of the work after this attempt. It logs a failure, but never the error's text,
    /// which may quote the payload.
    pub(crate) fn verdict(&self, retry: &Retry, at: EndedAttempt<'_>) -> Outcome {
        let EndedAttempt { part, event_type, number: attempt, now } = at;
        let code = self.code;
        // The new due time must lie in the future. That is how the guard of a claim detects that
        // the work was rescheduled after the claim's scan read it.
        let due_in = |wait: Duration| now + wait.max(Duration::from_millis(1));
        let failure = Failure::new(code, self, now);
        let is_outage = self.is_outage();
        let defer =
            |wait| Outcome::Defer { due_at: due_in(wait), reason: failure.clone(), is_outage };
        let wait = match self.next {
            RetryRequest::Defer(wait)
            | RetryRequest::PauseTenant(wait)
            | RetryRequest::Unavailable(OutageWait::Probing { own: wait, .. }) => {
                return defer(wait);
            }
            // The stored pause holds the work back, and not its due time, so that an operator can
            // end the wait by resuming. The one second gives other processes time to learn of the
            // pause.
            RetryRequest::Unavailable(OutageWait::Paused(_)) => {
                return defer(Duration::from_secs(1));
            }
            RetryRequest::Retry if !retry.is_last(attempt) => retry.delay(attempt),
            RetryRequest::RetryAfter(wait) if !retry.is_last(attempt) => wait,
            _ => {
                tracing::error!(part, event_type, attempt, code, "a handler failed for good");
                return Outcome::Dead(failure);
            }
        };
        let delay_seconds = wait.as_secs_f64();
        tracing::warn!(part, event_type, attempt, code, delay_seconds, "a handler failed");
        Outcome::Retry { due_at: due_in(wait), failure }
    }

    pub(crate) fn new<E: Into<BoxError> + 'static>(
        next: RetryRequest,
        code: &'static str,
        error: E,
    ) -> Self {
        // Boxing an `anyhow::Error` the usual way hides the driver's error, and its labels.
        let mut slot = Some(error);
        let anyhow = (&mut slot as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>();
        let source = match anyhow.and_then(Option::take) {
            Some(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
            None => slot.map_or_else(|| code.into(), Into::into),
        };
        Self { next, code, source, summary: None }
    }
}

impl<E: Into<BoxError> + 'static> From<E> for HandlerError {
    fn from(error: E) -> Self {
        let retried = Self::retry(error);
        let is_permanent =
            chain(&*retried.source).any(|it| it.downcast_ref().is_some_and(Error::is_permanent));
        if is_permanent { Self::fatal(retried.source) } else { retried }
    }
}

impl AsRef<dyn StdError + Send + Sync> for HandlerError {
    fn as_ref(&self) -> &(dyn StdError + Send + Sync + 'static) {
        &*self.source
    }
}

impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&failure::describe(&*self.source))
    }
}

impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:?}): {self}", self.code, self.next)
    }
}
