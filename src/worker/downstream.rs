//! A circuit breaker that holds a source's work back while its handlers report that a service they
//! depend on is unavailable.
//!
//! During an outage nothing is claimed or started, except one probe after each backoff. The outage
//! ends when a probe's handler returns anything but another outage. Each worker has its own
//! breaker.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Breaker, Circuit, HandlerStopped, Pass};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::handler::{OutageWait, RetryRequest};
use crate::common::task::lock;
use crate::{HandlerResult, Retry};

const PROBE_WAITS: Retry = Retry::exponential(Duration::from_secs(1), Duration::from_secs(30));

pub(crate) struct Downstream {
    part: String,
    clock: Arc<dyn TimeSource>,
    /// The breaker's cause is the error code of the latest failure.
    breaker: Mutex<Breaker<&'static str>>,
}

/// Permission to call a handler. Dropping it without an outcome counts as neither success nor
/// failure.
pub(super) struct Call<'d> {
    downstream: &'d Downstream,
    pass: Option<Pass>,
}

impl Downstream {
    pub fn new(part: &str, clock: Arc<dyn TimeSource>) -> Arc<Self> {
        let breaker = Mutex::new(Breaker::new(PROBE_WAITS));
        Arc::new(Self { part: part.into(), clock, breaker })
    }

    pub(super) fn circuit(&self) -> Circuit {
        lock(&self.breaker).circuit(self.clock.now())
    }

    pub(super) fn admits_calls(&self) -> bool {
        matches!(self.circuit(), Circuit::Closed | Circuit::ProbeDue)
    }

    /// When the outage began, and the error code that the handler gave.
    pub fn outage(&self) -> Option<(Timestamp, &'static str)> {
        lock(&self.breaker).outage().map(|(since, code)| (since, *code))
    }

    pub(super) fn admit(&self) -> Option<Call<'_>> {
        let pass = lock(&self.breaker).admit(self.clock.now())?;
        Some(Call { downstream: self, pass: Some(pass) })
    }
}

impl Call<'_> {
    pub fn end(mut self, outcome: &Result<HandlerResult, HandlerStopped>) {
        let Downstream { part, clock, breaker } = self.downstream;
        let Some(pass) = self.pass.take() else { return };
        let mut breaker = lock(breaker);
        match outcome {
            Ok(Err(error)) if error.is_outage() => {
                if breaker.outage().is_none() {
                    let (code, cause) = (error.code, error.summary());
                    tracing::warn!(part, code, cause, "its downstream is away, so work waits");
                }
                breaker.fail(pass, clock.now(), error.code, Duration::ZERO);
                if let RetryRequest::Unavailable(OutageWait::Probing { probe_within, .. }) =
                    error.next
                {
                    breaker.probe_by(clock.now() + probe_within);
                }
            }
            Ok(_) if pass == Pass::Probe => {
                tracing::info!(part, "its downstream is back");
                breaker.succeed(pass);
            }
            // A probe that times out or panics counts as failed.
            Err(HandlerStopped::Failed(error)) if pass == Pass::Probe => {
                breaker.fail(pass, clock.now(), error.code, Duration::ZERO);
            }
            _ => breaker.abandon(pass),
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if let Some(pass) = self.pass {
            lock(&self.downstream.breaker).abandon(pass);
        }
    }
}
