//! What goes to the `metrics` crate's recorder. Without that feature, nothing does.
//!
//! A metric is looked up on each use. An exporter forgets one that has been idle, and what is then
//! recorded through an old handle is lost.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::sync::Arc;
use std::time::Duration;

/// The metrics of one subscriber, mail queue or collection of records.
pub(crate) struct Instruments {
    kind: &'static str,
    name: Arc<str>,
}

impl Instruments {
    pub fn new(kind: &'static str, name: &str) -> Self {
        Self { kind, name: name.into() }
    }

    pub fn count_handled(&self, outcome: &'static str, count: u64) {
        #[cfg(feature = "metrics")]
        metrics::counter!(
            "relaybus_handled_total",
            "kind" => self.kind, "name" => self.name.clone(), "outcome" => outcome,
        )
        .increment(count);
    }

    /// How long work had been due when it started.
    pub fn record_lag(&self, lag: Duration) {
        self.record("relaybus_lag_seconds", lag);
    }

    pub fn record_duration(&self, duration: Duration) {
        self.record("relaybus_duration_seconds", duration);
    }

    fn record(&self, histogram: &'static str, value: Duration) {
        #[cfg(feature = "metrics")]
        metrics::histogram!(histogram, "kind" => self.kind, "name" => self.name.clone())
            .record(value);
    }
}

pub(crate) fn count_published(event_type: &str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_published_total", "event_type" => event_type.to_owned())
        .increment(1);
}

/// An error that a worker lives through.
pub(crate) fn count_error(step: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_errors_total", "step" => step).increment(1);
}
