//! Several transports in order of preference. A worker wraps a single transport in a failover too.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::monitor::{Monitored, TransportAttempt};
use super::{Fault, Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::Retry;
use crate::common::clock::Timestamp;
use crate::mail::{Message, Outage};
use crate::worker::Circuit;

/// The backoff between probes. With its cap of 30 seconds, sending resumes within a minute after
/// the provider recovers, even if the last probe before the recovery has to time out.
pub(in crate::mail) fn probe_backoff(at_most: Duration) -> Retry {
    Retry::exponential(Duration::from_secs(1).min(at_most), Duration::from_secs(30).min(at_most))
}

/// Tries the next transport when one cannot take a mail. A transport that is down is skipped,
/// except for an occasional probe.
///
/// A mail that may have gone out, or that was rejected for good, is never offered to the next
/// transport.
#[must_use]
pub struct Failover(Vec<Monitored>);

impl Failover {
    /// Begins with the preferred transport.
    pub fn new(first: impl Transport) -> Self {
        Self(Vec::new()).or(first)
    }

    /// Adds the next one to try.
    pub fn or(mut self, next: impl Transport) -> Self {
        let mut added = next.alternatives();
        if added.is_empty() {
            added.push(Arc::new(next));
        }
        self.0.extend(added.into_iter().map(|it| Monitored::new(it, probe_backoff(Duration::MAX))));
        self
    }

    /// A failover of these transports with new, closed breakers, which wait for `backoff` between
    /// probes.
    pub(in crate::mail) fn with_backoff(&self, backoff: Retry) -> Self {
        Self(self.transports().map(|transport| Monitored::new(transport, backoff)).collect())
    }

    fn transports(&self) -> impl Iterator<Item = Arc<dyn Transport>> {
        self.0.iter().map(|monitored| monitored.transport.clone())
    }

    /// The breaker state of the transport that can take a mail soonest.
    pub(in crate::mail) fn circuit(&self, now: Timestamp) -> Circuit {
        let distance = |circuit: &Circuit| match *circuit {
            Circuit::Closed => (0, now),
            Circuit::ProbeDue => (1, now),
            Circuit::Waiting(until) => (2, until),
            Circuit::Probing => (3, now),
        };
        self.0.iter().map(|it| it.circuit(now)).min_by_key(distance).unwrap_or(Circuit::Closed)
    }

    pub(in crate::mail) fn is_down(&self) -> bool {
        self.0.iter().all(|monitored| monitored.outage().is_some())
    }

    /// Whether every transport is down or keeps failing, even if the failed mails belong to only
    /// one or two tenants.
    pub(in crate::mail) fn is_failing(&self, now: Timestamp) -> bool {
        self.0.iter().all(|monitored| monitored.is_failing(now))
    }

    pub(in crate::mail) fn outages(&self) -> Vec<Outage> {
        let outage = |(transport, monitored): (u32, &Monitored)| {
            let (since, failure) = monitored.outage()?;
            Some(Outage { transport, since: since.into(), failure })
        };
        (0..).zip(&self.0).filter_map(outage).collect()
    }

    /// The first transport from `start` on that gets as far as the hand-over.
    async fn prepare_from<'a>(
        &'a self,
        start: usize,
        message: &'a Message,
        mut earlier: Option<SendError>,
    ) -> Result<Ready<'a>, SendError> {
        let repeat_at = message.send_context.repeat_at.as_deref();
        for (position, monitored) in self.0.iter().enumerate().skip(start) {
            if repeat_at.is_some_and(|account| !monitored.transport.deduplicates(account)) {
                continue;
            }
            match monitored.prepare(message).await {
                Ok((prepared, attempt)) => {
                    return Ok(Ready {
                        failover: self,
                        message,
                        position,
                        prepared,
                        attempt,
                        earlier,
                    });
                }
                Err(error) if error.is_final() => return Err(error),
                Err(error) => earlier = Some(self.most_hopeful(earlier, error, position)),
            }
        }
        Err(earlier.unwrap_or_else(|| SendError::new(SendErrorKind::Configuration, "no transport")))
    }

    /// Picks the error to report if all transports fail: the one with the best prospect of a retry.
    /// One transport's wrong password must not delay the retry of a mail that another transport
    /// could take in a moment.
    fn most_hopeful(
        &self,
        earlier: Option<SendError>,
        latest: SendError,
        position: usize,
    ) -> SendError {
        if self.0.len() > 1 && latest.fault != Fault::Skipped {
            let code = latest.kind.code();
            tracing::warn!(position, code, "a transport of a failover could not take a mail");
        }
        let severity = |error: &SendError| match (error.fault, error.kind) {
            (_, SendErrorKind::Unsupported) => 5,
            (Fault::Skipped, _) => 4,
            (Fault::Transport | Fault::Unexplained | Fault::Group, _) => 3,
            (_, SendErrorKind::Temporary) => 0,
            (_, SendErrorKind::RateLimited) => 1,
            _ => 2,
        };
        earlier.filter(|earlier| severity(earlier) < severity(&latest)).unwrap_or(latest)
    }
}

/// A mail that one of the transports has prepared.
struct Ready<'a> {
    failover: &'a Failover,
    message: &'a Message,
    position: usize,
    prepared: Box<dyn Prepared + 'a>,
    attempt: TransportAttempt<'a>,
    /// The most hopeful error of the transports before it.
    earlier: Option<SendError>,
}

#[async_trait]
impl Prepared for Ready<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        // Do not fail over if this transport left recipients out. The checkpoint has recorded that
        // they are not in doubt. Another transport might reach them, and after a crash they would
        // get the mail a second time.
        let may_move_on = self.left_out().is_empty();
        let mut ready = *self;
        loop {
            let Self { failover, message, position, prepared, mut attempt, earlier } = ready;
            let error = match attempt.hand_over(prepared).await {
                Ok(receipt) => return Ok(receipt),
                Err(error) => error,
            };
            if !may_move_on || error.kind == SendErrorKind::Unknown || error.is_final() {
                return Err(error);
            }
            let earlier = failover.most_hopeful(earlier, error, position);
            ready = failover.prepare_from(position + 1, message, Some(earlier)).await?;
            // The worker checked its lease only before the first hand-over, which may be long ago.
            if !(message.send_context.is_leased)() {
                let problem = "the lease ran out between two transports";
                return Err(SendError::new(SendErrorKind::Temporary, problem));
            }
        }
    }

    fn left_out(&self) -> Vec<String> {
        self.prepared.left_out()
    }
}

#[async_trait]
impl Transport for Failover {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Ok(Box::new(self.prepare_from(0, message, None).await?))
    }

    fn deduplicates(&self, account: &str) -> bool {
        self.transports().any(|transport| transport.deduplicates(account))
    }

    fn alternatives(&self) -> Vec<Arc<dyn Transport>> {
        self.transports().collect()
    }
}

opaque_debug!(Failover);
