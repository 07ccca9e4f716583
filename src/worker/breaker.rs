//! A circuit breaker: it keeps work away from something that is down, and finds out when it is
//! back.
//!
//! ```text
//!            fail                  the wait ends              admit
//! Closed ──────────▶ Waiting ─────────────────────▶ ProbeDue ───────▶ Probing
//!    ▲                  ▲                              ▲   abandon       │
//!    │                  │                              └─────────────────┤
//!    │                  └────────── fail, with a longer wait ────────────┤
//!    └───────────────────────────── succeed ─────────────────────────────┘
//! ```
//!
//! The breaker reads no clock and takes no lock. Its owner decides what counts as a failure.

use std::time::Duration;

use crate::Retry;
use crate::common::clock::Timestamp;

/// `C` is what the owner knows about a failure.
pub(crate) struct Breaker<C> {
    backoff: Retry,
    open: Option<Open<C>>,
}

struct Open<C> {
    since: Timestamp,
    cause: C,
    failures: u32,
    probe_at: Timestamp,
    is_probing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Circuit {
    Closed,
    /// Open, with a probe due at this time.
    Waiting(Timestamp),
    ProbeDue,
    Probing,
}

/// Whether a piece of work was let through normally or as a probe. The caller hands this back with
/// the work's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Normal,
    Probe,
}

impl<C> Breaker<C> {
    /// A closed breaker. `backoff` gives the waits between its probes.
    pub fn new(backoff: Retry) -> Self {
        Self { backoff, open: None }
    }

    pub fn circuit(&self, now: Timestamp) -> Circuit {
        match &self.open {
            None => Circuit::Closed,
            Some(open) if open.is_probing => Circuit::Probing,
            Some(open) if now < open.probe_at => Circuit::Waiting(open.probe_at),
            Some(_) => Circuit::ProbeDue,
        }
    }

    /// When the breaker opened, and the latest cause.
    pub fn outage(&self) -> Option<(Timestamp, &C)> {
        self.open.as_ref().map(|open| (open.since, &open.cause))
    }

    /// Lets work through, or refuses it. A probe must be reported or abandoned before the next.
    pub fn admit(&mut self, now: Timestamp) -> Option<Pass> {
        match &mut self.open {
            None => Some(Pass::Normal),
            Some(open) if open.is_probing || now < open.probe_at => None,
            Some(open) => {
                open.is_probing = true;
                Some(Pass::Probe)
            }
        }
    }

    /// Only a successful probe closes the breaker. Other work began before the failure, so its
    /// success does not show a recovery.
    pub fn succeed(&mut self, pass: Pass) {
        if pass == Pass::Probe {
            self.open = None;
        }
    }

    /// Opens the breaker for at least `least_wait`. Work that fails together counts as one failure.
    pub fn fail(&mut self, pass: Pass, now: Timestamp, cause: C, least_wait: Duration) {
        let (since, failures) = match &mut self.open {
            None => (now, 1),
            Some(open) if pass == Pass::Probe => (open.since, open.failures.saturating_add(1)),
            Some(open) => {
                open.probe_at = open.probe_at.max(now + least_wait);
                return;
            }
        };
        let probe_at = now + self.backoff.delay(failures).max(least_wait);
        self.open = Some(Open { since, cause, failures, probe_at, is_probing: false });
    }

    /// Brings the next probe forward to `latest`, if it was planned for later.
    pub fn probe_by(&mut self, latest: Timestamp) {
        if let Some(open) = &mut self.open {
            open.probe_at = open.probe_at.min(latest);
        }
    }

    /// Returns a pass whose work neither succeeded nor failed. If it was a probe, another may
    /// start.
    pub fn abandon(&mut self, pass: Pass) {
        if let (Some(open), Pass::Probe) = (&mut self.open, pass) {
            open.is_probing = false;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn at(seconds: i64) -> Timestamp {
        Timestamp(seconds * 1000)
    }

    fn opened() -> Breaker<&'static str> {
        let mut breaker = Breaker::new(Retry::exponential(SECOND, 4 * SECOND).jitter(0.0));
        assert_eq!(breaker.admit(at(0)), Some(Pass::Normal));
        breaker.fail(Pass::Normal, at(0), "first", Duration::ZERO);
        breaker
    }

    #[test]
    fn probes_go_one_at_a_time_with_growing_waits_until_one_succeeds() {
        let mut breaker = opened();
        for due in [1, 3, 7, 11] {
            assert_eq!(breaker.circuit(at(due - 1)), Circuit::Waiting(at(due)));
            assert_eq!(breaker.admit(at(due - 1)), None);
            assert_eq!(breaker.admit(at(due)), Some(Pass::Probe));
            assert_eq!(breaker.admit(at(99)), None);
            breaker.fail(Pass::Probe, at(due), "latest", Duration::ZERO);
        }
        assert_eq!(breaker.outage(), Some((at(0), &"latest")));
        assert_eq!(breaker.admit(at(15)), Some(Pass::Probe));
        breaker.succeed(Pass::Probe);
        assert_eq!(breaker.circuit(at(15)), Circuit::Closed);

        breaker.fail(Pass::Normal, at(20), "anew", Duration::ZERO);
        assert_eq!(breaker.circuit(at(20)), Circuit::Waiting(at(21)));
    }

    #[test]
    fn work_that_began_before_it_opened_decides_nothing() {
        let mut breaker = opened();
        breaker.fail(Pass::Normal, at(0), "second", Duration::ZERO);
        breaker.succeed(Pass::Normal);
        assert_eq!(breaker.admit(at(1)), Some(Pass::Probe));
        breaker.fail(Pass::Normal, at(1), "late", Duration::ZERO);
        breaker.abandon(Pass::Normal);
        assert_eq!(breaker.circuit(at(99)), Circuit::Probing);
        assert_eq!(breaker.outage(), Some((at(0), &"first")));
    }

    #[test]
    fn an_abandoned_probe_is_due_again_and_an_asked_wait_is_kept() {
        let mut breaker = opened();
        assert_eq!(breaker.admit(at(1)), Some(Pass::Probe));
        breaker.abandon(Pass::Probe);
        assert_eq!(breaker.circuit(at(1)), Circuit::ProbeDue);
        breaker.fail(Pass::Normal, at(1), "slow down", 60 * SECOND);
        assert_eq!(breaker.circuit(at(1)), Circuit::Waiting(at(61)));
    }
}
