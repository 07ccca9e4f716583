//! What an endpoint's answer means for a delivery.
//!
//! A status seldom tells whose fault a failure is. A wrong secret and a malformed event both get 400, and an
//! outage and one customer's broken shard both get 503. So the [`Evidence`] of what else gets through decides.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::common::clock::Timestamp;
use crate::common::handler::{OutageWait, RetryRequest};
use crate::common::http::{HttpAnswer, NoAnswer};
use crate::common::retry::patience;
use crate::common::task::lock;
use crate::worker::{Blame, Evidence, UnclearFailure};
use crate::{Context, HandlerError, HandlerResult};

/// How long a failure waits to see what becomes of the requests beside it.
const REVIEW_TIME: Duration = Duration::from_secs(1);
/// The longest wait between two uncharged tries of an event.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// While an endpoint answers, untried events probe it this often. A long row of bad events then passes soon.
const QUICK_PROBE: Duration = Duration::from_millis(100);
/// A probe by an event that had failed already shows nothing new, so the next follows this soon.
const NEXT_PROBE: Duration = Duration::from_secs(1);

/// What kind of failure a request has met.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reply {
    /// The request has not reached the endpoint.
    Unreachable,
    /// No answer came, or a gateway said that the endpoint is away.
    Away,
    Throttled,
    /// The endpoint broke over the request.
    Broken,
    /// The endpoint does not let the request in, as with a wrong token or path.
    Denied,
    /// The endpoint refuses the request, over the event or over how it was sent.
    Refused,
    Gone,
    /// The endpoint understood the request, and refuses its content.
    Invalid,
    TooLarge,
}

impl Reply {
    fn of(status: u16) -> Self {
        match status {
            400 | 415 => Self::Refused,
            410 => Self::Gone,
            413 => Self::TooLarge,
            422 => Self::Invalid,
            429 => Self::Throttled,
            // Those from 520 are Cloudflare's, for a server behind it that is away.
            408 | 502..=504 | 520..=530 => Self::Away,
            500.. => Self::Broken,
            _ => Self::Denied,
        }
    }

    /// Whether an event that is itself at fault has no use for another try.
    fn is_final(self) -> bool {
        matches!(self, Self::Refused | Self::Gone | Self::Invalid | Self::TooLarge)
    }

    fn code(self) -> &'static str {
        match self {
            Self::Unreachable => "relay.unreachable",
            Self::Away => "relay.unavailable",
            Self::Throttled => "relay.throttled",
            Self::Broken | Self::Denied => "relay.failed",
            Self::Refused | Self::Gone | Self::Invalid | Self::TooLarge => "relay.refused",
        }
    }
}

/// Why an endpoint has not taken an event.
struct Failed {
    reply: Reply,
    /// When the endpoint has asked for the next try.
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
                let reply = if was_sent { Reply::Away } else { Reply::Unreachable };
                return Some(Self { reply, asked: None, summary: cause.clone(), text: cause });
            }
        };
        let said = match answer.status {
            300..400 => "redirects are not followed, so name the final URL".into(),
            _ => String::from_utf8_lossy(&answer.body),
        };
        let summary = format!("the endpoint answered {}", answer.status);
        Some(Self {
            reply: Reply::of(answer.status),
            // Limiters that round down ask for no wait at all.
            asked: answer.retry_after().filter(|wait| *wait >= Duration::from_secs(1)),
            text: match said.trim() {
                "" => summary.clone(),
                said => format!("{summary}: {said:.500}"),
            },
            summary,
        })
    }
}

/// Tells an endpoint's trouble from a tenant's and from an event's.
#[derive(Default)]
pub(super) struct Judge {
    findings: Mutex<Findings>,
    /// When the latest request that has succeeded was sent.
    succeeded: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct Findings {
    evidence: Evidence,
    /// The same for 410 alone, since only that may pause the relay for good.
    evidence_of_gone: Evidence,
    /// When a review found that nothing gets through, unless something has since.
    outage_since: Option<Instant>,
    /// Whether they have led to a pause of the relay. After that, the endpoint is judged afresh.
    has_paused: bool,
}

impl Judge {
    /// Awaits the `request` for an event, which takes at most `request_time`, and says what follows.
    pub async fn deliver(
        &self,
        cx: &Context,
        request_time: Duration,
        request: impl Future<Output = Result<HttpAnswer, NoAnswer>>,
    ) -> HandlerResult {
        lock(&self.findings).forget_after_pause();
        let sent = Instant::now();
        let Some(failed) = Failed::of(request.await) else {
            lock(&self.findings).succeed(sent);
            self.succeeded.send_modify(|latest| *latest = Some(sent).max(*latest));
            return Ok(());
        };
        let next = self.next_step(cx, &failed, REVIEW_TIME.min(request_time / 2)).await;
        if matches!(next, RetryRequest::Unavailable(OutageWait::Paused(_))) {
            lock(&self.findings).has_paused = true;
        }
        let code = match (failed.reply, next) {
            (Reply::Away, RetryRequest::Retry | RetryRequest::RetryAfter(_)) => "relay.failed",
            (reply, _) => reply.code(),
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
        let Failed { reply, asked, .. } = *failed;
        match (reply, asked) {
            (Reply::Unreachable, _) => return probing(Duration::ZERO, LONGEST_WAIT),
            (Reply::TooLarge, _) => return GiveUp,
            (Reply::Throttled, Some(_)) if cx.tenant().is_none() => return pause(asked),
            _ => {}
        }

        let failure = UnclearFailure::new(cx.event_id(), reply).in_group(cx.tenant());
        let is_repeat = lock(&self.findings).evidence.is_known(failure);
        let blame = self.blame(failure, reply, review_time).await;
        let findings = lock(&self.findings);
        let is_gone = findings.evidence_of_gone.review(now()) == Blame::Downstream;
        // A few tenants may each be at a limit of their own, and others must not wait that out.
        let binds_all = cx.tenant().is_none() || findings.evidence.have_many_groups_failed();
        let wait = asked.unwrap_or_else(|| patience(cx.waited, LONGEST_WAIT));
        let probe_within = match reply {
            Reply::Away | Reply::Throttled if is_repeat => NEXT_PROBE,
            Reply::Away | Reply::Throttled => LONGEST_WAIT,
            _ => QUICK_PROBE,
        };
        match (blame, reply) {
            (Blame::Downstream, Reply::Gone) if is_gone => pause(None),
            (Blame::Downstream, _) if asked.is_none() => probing(wait, probe_within),
            (Blame::Downstream, _) if binds_all => pause(asked),
            (Blame::Downstream | Blame::Group, _) | (_, Reply::Throttled) => PauseTenant(wait),
            (Blame::Item, _) if reply.is_final() => GiveUp,
            (Blame::Undecided, Reply::Invalid) => GiveUp,
            (Blame::Item, _) => asked.map_or(Retry, RetryAfter),
            (Blame::Undecided, Reply::Broken) if !cx.is_last_attempt() => {
                asked.map_or(Retry, RetryAfter)
            }
            // Nothing else has been tried since its last failure, so for all we know the endpoint is away.
            (Blame::Undecided, _) if is_repeat => probing(wait, probe_within),
            (Blame::Undecided, _) => Defer(wait),
        }
    }

    /// Before a failure stops other work or makes a dead letter, it waits a moment. A request that is sent
    /// after it and succeeds shows that the endpoint works, and failures beside it show that it does not.
    async fn blame(&self, failure: UnclearFailure, reply: Reply, review_time: Duration) -> Blame {
        let failed_at = Instant::now();
        if let Some(blame) = lock(&self.findings).fail(failure, reply) {
            return blame;
        }
        let mut succeeded = self.succeeded.subscribe();
        if timeout(review_time, succeeded.wait_for(|sent| *sent > Some(failed_at))).await.is_ok() {
            return Blame::Item;
        }
        lock(&self.findings).review(failure)
    }
}

impl Findings {
    fn forget_after_pause(&mut self) {
        if self.has_paused {
            *self = Self::default();
        }
    }

    /// A request from before an outage was found says nothing about that outage.
    fn succeed(&mut self, sent: Instant) {
        if self.outage_since.is_none_or(|since| sent >= since) {
            self.outage_since = None;
            self.evidence.succeed(now());
            self.evidence_of_gone.succeed(now());
        }
    }

    /// Whose fault the failure is, unless that needs a review.
    fn fail(&mut self, failure: UnclearFailure, reply: Reply) -> Option<Blame> {
        if reply == Reply::Gone {
            self.evidence_of_gone.fail(failure);
        }
        Some(self.evidence.fail(failure)).filter(|blame| match blame {
            Blame::Item => true,
            Blame::Undecided => !reply.is_final(),
            Blame::Group | Blame::Downstream => self.outage_since.is_some(),
        })
    }

    fn review(&mut self, failure: UnclearFailure) -> Blame {
        let blame = self.evidence.review(now());
        if matches!(blame, Blame::Group | Blame::Downstream) {
            self.outage_since.get_or_insert_with(Instant::now);
            // What has succeeded meanwhile was sent before this failure, and must not count against its event.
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
        let (mut findings, before) = (Findings::default(), Instant::now());
        let refusal = |event: &str| UnclearFailure::new(event, Reply::Refused);
        tokio::time::advance(REVIEW_TIME).await;
        assert_eq!(findings.fail(refusal("a"), Reply::Refused), None);
        findings.succeed(before);
        for event in ["b", "c", "d"] {
            assert_eq!(findings.fail(refusal(event), Reply::Refused), None);
        }
        assert_eq!(findings.review(refusal("a")), Blame::Downstream);
        findings.succeed(before);
        assert_eq!(findings.fail(refusal("a"), Reply::Refused), Some(Blame::Downstream));

        findings.succeed(Instant::now());
        assert_eq!(findings.fail(refusal("a"), Reply::Refused), Some(Blame::Item));
    }
}
