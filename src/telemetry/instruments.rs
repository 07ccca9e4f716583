//! What goes to the `metrics` crate's recorder. Without that feature, nothing does.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::time::Duration;

/// The metrics of one subscriber, mail queue or collection of records.
pub(crate) struct Instruments {
    kind: &'static str,
    name: String,
    /// Lag and duration. They are looked up on first use, by when a recorder will be in place.
    #[cfg(feature = "metrics")]
    histograms: std::sync::OnceLock<[metrics::Histogram; 2]>,
}

impl Instruments {
    pub fn new(kind: &'static str, name: &str) -> Self {
        Self {
            kind,
            name: name.into(),
            #[cfg(feature = "metrics")]
            histograms: std::sync::OnceLock::new(),
        }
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
        #[cfg(feature = "metrics")]
        self.histograms()[0].record(lag);
    }

    pub fn record_duration(&self, duration: Duration) {
        #[cfg(feature = "metrics")]
        self.histograms()[1].record(duration);
    }

    #[cfg(feature = "metrics")]
    fn histograms(&self) -> &[metrics::Histogram; 2] {
        self.histograms.get_or_init(|| {
            ["relaybus_lag_seconds", "relaybus_duration_seconds"].map(|metric| {
                metrics::histogram!(metric, "kind" => self.kind, "name" => self.name.clone())
            })
        })
    }
}

pub(crate) fn count_published(event_type: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_published_total", "event_type" => event_type).increment(1);
}

/// An error that a worker lives through.
pub(crate) fn count_error(step: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_errors_total", "step" => step).increment(1);
}
