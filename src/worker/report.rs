//! What a worker and each of its sources did.

use std::sync::{Arc, Mutex};

use crate::common::outcome::Outcome;
use crate::common::task::lock;
use crate::common::telemetry::{self, Instruments};

/// What a worker did from its start to its end, over all its parts. Each number counts
/// deliveries, mails and records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Finished well.
    pub completed: u64,
    /// Failed, and will be tried again.
    pub retried: u64,
    /// Put off without spending an attempt.
    pub deferred: u64,
    /// Failed for good, or may have been sent.
    pub dead: u64,
    /// Ran, but the outcome could not be stored, mostly because the lease was lost.
    pub lost: u64,
    /// Cut off or still leased when the grace period ended. Another worker will take them.
    pub abandoned: u64,
}

impl Report {
    /// Counts some `attempts` that had this outcome. An outcome that was not stored counts as lost.
    pub(crate) fn count(&mut self, outcome: &Outcome, is_stored: bool, attempts: usize) {
        let total = match outcome {
            _ if !is_stored => &mut self.lost,
            Outcome::Done => &mut self.completed,
            Outcome::Retry { .. } => &mut self.retried,
            Outcome::Defer { .. } => &mut self.deferred,
            Outcome::Dead(_) => &mut self.dead,
            Outcome::Interrupted => return,
        };
        *total += attempts as u64;
    }

    pub(super) fn add(&mut self, more: Self) {
        self.completed += more.completed;
        self.retried += more.retried;
        self.deferred += more.deferred;
        self.dead += more.dead;
        self.lost += more.lost;
        self.abandoned += more.abandoned;
    }

    fn outcomes(self) -> [(&'static str, u64); 6] {
        [
            ("completed", self.completed),
            ("retried", self.retried),
            ("deferred", self.deferred),
            ("dead", self.dead),
            ("lost", self.lost),
            ("abandoned", self.abandoned),
        ]
    }
}

/// What one source has done, for metrics and heartbeats.
pub(crate) struct Meter {
    pub instruments: Instruments,
    total: Mutex<Report>,
}

impl Meter {
    pub fn new(kind: &'static str, name: &str) -> Arc<Self> {
        Arc::new(Self { instruments: Instruments::new(kind, name), total: Mutex::default() })
    }

    pub fn total(&self) -> Report {
        *lock(&self.total)
    }

    pub(super) fn start_counters(&self) {
        telemetry::start_counters(std::iter::empty());
        for (outcome, zero) in Report::default().outcomes() {
            self.instruments.count_handled(outcome, zero);
        }
    }

    pub(super) fn add(&self, more: Report) {
        lock(&self.total).add(more);
        for (outcome, count) in more.outcomes().into_iter().filter(|(_, count)| *count > 0) {
            self.instruments.count_handled(outcome, count);
        }
    }
}
