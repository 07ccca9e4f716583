//! What one source has done, for metrics and heartbeats.

use std::sync::{Arc, Mutex};

use super::Report;
use crate::common::task::lock;
use crate::common::telemetry::{self, Instruments};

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
