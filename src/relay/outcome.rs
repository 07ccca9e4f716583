//! What an endpoint's answer means for a delivery.
//!
//! A status seldom tells whose fault a failure is. A wrong secret and a malformed event both get
//! 400, and an outage and one customer's broken shard both get 503. So the relay decides by the
//! [`Evidence`] of which other requests succeed.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::common::clock::Timestamp;
use crate::common::handler::{OutageWait, RetryRequest};
use crate::common::http::{HttpAnswer, NoAnswer};
use crate::common::retry::uncounted_backoff;
use crate::common::task::lock;
use crate::worker::{Blame, Evidence, UnclearFailure};
use crate::{Context, HandlerError, HandlerResult};

/// How long the relay waits after a failure for the results of other requests, before it decides
/// whose fault the failure is. This wait is called the review.
const REVIEW_TIME: Duration = Duration::from_secs(1);
/// The longest backoff between two tries of an event that spend no attempt.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The interval between probes while the endpoint answers, but with errors. Each probe is an event
/// that has not been tried yet, so the relay soon gets past a long series of bad events.
const QUICK_PROBE: Duration = Duration::from_millis(100);
/// The wait before the next probe, if the last probe was an event that had already failed. Such a
/// probe shows nothing new about the endpoint.
const NEXT_PROBE: Duration = Duration::from_secs(1);

/// The kinds of failure that a request can meet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum RequestFailure {
    /// The request has not reached the endpoint.
    Unreachable,
    /// No answer came in time, or a gateway reported that the endpoint is unavailable.
    Unavailable,
    Throttled,
    /// The endpoint answered with a server error.
    ServerError,
    /// The endpoint does not let the request in, as with a wrong token or path.
    Denied,
    /// The endpoint refuses the request, either because of the event or because of how it was sent.
    Refused,
    Gone,
    /// The endpoint understood the request, and refuses its content.
    Invalid,
    TooLarge,
}

impl RequestFailure {
    fn of(status: u16) -> Self {
        match status {
            400 | 415 => Self::Refused,
            410 => Self::Gone,
            413 => Self::TooLarge,
            422 => Self::Invalid,
            429 => Self::Throttled,
            // 520 to 530 are Cloudflare's statuses for an origin server that is unavailable.
            408 | 502..=504 | 520..=530 => Self::Unavailable,
            500.. => Self::ServerError,
            _ => Self::Denied,
        }
    }

    /// Whether a retry is pointless, provided that the event itself is at fault.
    fn is_final(self) -> bool {
        matches!(self, Self::Refused | Self::Gone | Self::Invalid | Self::TooLarge)
    }

    fn code(self) -> &'static str {
        match self {
            Self::Unreachable => "relay.unreachable",
            Self::Unavailable => "relay.unavailable",
            Self::Throttled => "relay.throttled",
            Self::ServerError | Self::Denied => "relay.failed",
            Self::Refused | Self::Gone | Self::Invalid | Self::TooLarge => "relay.refused",
        }
    }
}

/// Why an endpoint has not taken an event.
struct Failed {
    kind: RequestFailure,
    /// The wait that the endpoint has asked for with `Retry-After`.
    asked: Option<Duration>,
    /// The cause without the answer's body, which may quote the event.
    summary: String,
    text: String,
}

impl Failed {
    fn of(answer: Result<HttpAnswer, NoAnswer>) -> Option<Self> {
        let answer = match answer {
            Ok(answer) if answer.is_success() => return None,
            Ok(answer) => answer,
            Err(NoAnswer { was_sent, cause }) => {
                let kind = if was_sent {
                    RequestFailure::Unavailable
                } else {
                    RequestFailure::Unreachable
                };
                return Some(Self { kind, asked: None, summary: cause.clone(), text: cause });
            }
        };
        let said = match answer.status {
            300..400 => "redirects are not followed, so name the final URL".into(),
            _ => String::from_utf8_lossy(&answer.body),
        };
        let summary = format!("the endpoint answered {}", answer.status);
        Some(Self {
            kind: RequestFailure::of(answer.status),
            // A rate limiter that rounds down can ask for a wait of zero, which is ignored.
            asked: answer.retry_after().filter(|wait| *wait >= Duration::from_secs(1)),
            text: match said.trim() {
                "" => summary.clone(),
                said => format!("{summary}: {said:.500}"),
            },
            summary,
        })
    }
}

/// Decides whether a failure is the fault of the whole endpoint, of one tenant or of one event.
#[derive(Default)]
pub(super) struct FailureClassifier {
    history: Mutex<EndpointHistory>,
    /// When the latest request that has succeeded was sent.
    succeeded: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct EndpointHistory {
    evidence: Evidence,
    /// Like `evidence`, but its only failures are answers of 410 Gone. Only those may pause the
    /// relay until an operator resumes it.
    evidence_of_gone: Evidence,
    /// When a review found an outage. It is cleared when a request that was sent after that time
    /// succeeds.
    outage_since: Option<Instant>,
    /// Whether these findings have led to a pause of the relay. If so, they are discarded before
    /// the next request.
    has_paused: bool,
}

impl FailureClassifier {
    /// Awaits the `request` for an event, which takes at most `request_time`, and says what follows.
    pub async fn deliver(
        &self,
        cx: &Context,
        request_time: Duration,
        request: impl Future<Output = Result<HttpAnswer, NoAnswer>>,
    ) -> HandlerResult {
        lock(&self.history).forget_after_pause();
        let sent = Instant::now();
        let Some(failed) = Failed::of(request.await) else {
            lock(&self.history).succeed(sent);
            self.succeeded.send_modify(|latest| *latest = Some(sent).max(*latest));
            return Ok(());
        };
        let next = self.next_step(cx, &failed, REVIEW_TIME.min(request_time / 2)).await;
        if matches!(next, RetryRequest::Unavailable(OutageWait::Paused(_))) {
            lock(&self.history).has_paused = true;
        }
        let code = match (failed.kind, next) {
            (RequestFailure::Unavailable, RetryRequest::Retry | RetryRequest::RetryAfter(_)) => {
                "relay.failed"
            }
            (kind, _) => kind.code(),
        };
        Err(HandlerError::new(next, code, failed.text).summarised(&failed.summary))
    }

    async fn next_step(
        &self,
        cx: &Context,
        failed: &Failed,
        review_time: Duration,
    ) -> RetryRequest {
        use RetryRequest::{Defer, GiveUp, PauseTenant, Retry, RetryAfter, Unavailable};
        let probing = |own, probe_within| Unavailable(OutageWait::Probing { own, probe_within });
        let pause = |span| Unavailable(OutageWait::Paused(span));
        let Failed { kind, asked, .. } = *failed;
        match (kind, asked) {
            (RequestFailure::Unreachable, _) => return probing(Duration::ZERO, LONGEST_WAIT),
            (RequestFailure::TooLarge, _) => return GiveUp,
            (RequestFailure::Throttled, Some(_)) if cx.tenant().is_none() => return pause(asked),
            _ => {}
        }

        let failure = UnclearFailure::new(cx.event_id(), kind).in_group(cx.tenant());
        let is_repeat = lock(&self.history).evidence.is_known(failure);
        let blame = self.blame(failure, kind, review_time).await;
        let history = lock(&self.history);
        let is_gone = history.evidence_of_gone.review(now()) == Blame::Downstream;
        // A few tenants may each have hit a rate limit of their own, and the other tenants must not
        // wait for those. So `Retry-After` pauses the whole relay only if the event has no tenant,
        // or if many tenants have failed.
        let binds_all = cx.tenant().is_none() || history.evidence.have_many_groups_failed();
        let wait = asked.unwrap_or_else(|| uncounted_backoff(cx.waited, LONGEST_WAIT));
        let probe_within = match kind {
            RequestFailure::Unavailable | RequestFailure::Throttled if is_repeat => NEXT_PROBE,
            RequestFailure::Unavailable | RequestFailure::Throttled => LONGEST_WAIT,
            _ => QUICK_PROBE,
        };
        match (blame, kind) {
            (Blame::Downstream, RequestFailure::Gone) if is_gone => pause(None),
            (Blame::Downstream, _) if asked.is_none() => probing(wait, probe_within),
            (Blame::Downstream, _) if binds_all => pause(asked),
            (Blame::Downstream | Blame::Group, _) | (_, RequestFailure::Throttled) => {
                PauseTenant(wait)
            }
            (Blame::Item, _) if kind.is_final() => GiveUp,
            (Blame::Undecided, RequestFailure::Invalid) => GiveUp,
            (Blame::Item, _) => asked.map_or(Retry, RetryAfter),
            (Blame::Undecided, RequestFailure::ServerError) if !cx.is_last_attempt() => {
                asked.map_or(Retry, RetryAfter)
            }
            // Nothing has succeeded since this event last failed, so the endpoint may be down.
            (Blame::Undecided, _) if is_repeat => probing(wait, probe_within),
            (Blame::Undecided, _) => Defer(wait),
        }
    }

    /// Decides whose fault a failure is. If the answer could stop other work or make a dead letter,
    /// it first waits up to `review_time` for more evidence. The success of a request that was sent
    /// after the failure shows that the endpoint works, and failures of other requests show that it
    /// does not.
    async fn blame(
        &self,
        failure: UnclearFailure,
        kind: RequestFailure,
        review_time: Duration,
    ) -> Blame {
        let failed_at = Instant::now();
        if let Some(blame) = lock(&self.history).fail(failure, kind) {
            return blame;
        }
        let mut succeeded = self.succeeded.subscribe();
        if timeout(review_time, succeeded.wait_for(|sent| *sent > Some(failed_at))).await.is_ok() {
            return Blame::Item;
        }
        lock(&self.history).review(failure)
    }
}

impl EndpointHistory {
    fn forget_after_pause(&mut self) {
        if self.has_paused {
            *self = Self::default();
        }
    }

    /// Records a success, unless its request was `sent` before the current outage was found. Such a
    /// request does not show that the outage is over.
    fn succeed(&mut self, sent: Instant) {
        if self.outage_since.is_none_or(|since| sent >= since) {
            self.outage_since = None;
            self.evidence.succeed(now());
            self.evidence_of_gone.succeed(now());
        }
    }

    /// Records a failure, and returns whose fault it is, which may be `Undecided`. On `None`, the
    /// caller must wait for a later request to succeed, and call `review` if none does.
    fn fail(&mut self, failure: UnclearFailure, kind: RequestFailure) -> Option<Blame> {
        if kind == RequestFailure::Gone {
            self.evidence_of_gone.fail(failure);
        }
        Some(self.evidence.fail(failure)).filter(|blame| match blame {
            Blame::Item => true,
            Blame::Undecided => !kind.is_final(),
            Blame::Group | Blame::Downstream => self.outage_since.is_some(),
        })
    }

    fn review(&mut self, failure: UnclearFailure) -> Blame {
        let blame = self.evidence.review(now());
        if matches!(blame, Blame::Group | Blame::Downstream) {
            self.outage_since.get_or_insert_with(Instant::now);
            // Record the failure again. Any request that succeeded during the review was sent
            // before this failure, and must not count as evidence that the event is at fault.
            self.evidence.fail(failure);
        }
        blame
    }
}

fn now() -> Timestamp {
    SystemTime::now().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn slow_successes_from_before_an_outage_blame_no_event() {
        let (mut history, before) = (EndpointHistory::default(), Instant::now());
        let refusal = |event: &str| UnclearFailure::new(event, RequestFailure::Refused);
        tokio::time::advance(REVIEW_TIME).await;
        assert_eq!(history.fail(refusal("a"), RequestFailure::Refused), None);
        history.succeed(before);
        for event in ["b", "c", "d"] {
            assert_eq!(history.fail(refusal(event), RequestFailure::Refused), None);
        }
        assert_eq!(history.review(refusal("a")), Blame::Downstream);
        history.succeed(before);
        assert_eq!(history.fail(refusal("a"), RequestFailure::Refused), Some(Blame::Downstream));

        history.succeed(Instant::now());
        assert_eq!(history.fail(refusal("a"), RequestFailure::Refused), Some(Blame::Item));
    }
}
