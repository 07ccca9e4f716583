//! Reports metrics to the recorder of the `metrics` crate. Without the `metrics` feature, it does
//! nothing.
//!
//! A metric is looked up on each use. An exporter forgets one that has been idle, and what is then
//! recorded through an old handle is lost.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use crate::{Obstacle, ObstacleKind};

/// The steps at which a worker can meet an error.
const STEPS: [&str; 25] = [
    "audit",
    "begin",
    "checkpoint",
    "check_running",
    "claim",
    "commit",
    "dead_letter_hook",
    "declare",
    "fire",
    "gauges",
    "give_back",
    "heartbeat",
    "kill_sessions",
    "park",
    "probation",
    "purge",
    "purge_mail",
    "recover",
    "refund",
    "register",
    "renew",
    "settle",
    "throttle",
    "unpark",
    "watch",
];

/// Registers each metric's help text. It is called repeatedly, because a recorder that is installed
/// later misses the earlier calls.
fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{describe_counter, describe_gauge, describe_histogram};

        describe_counter!("relaybus_handled_total", "Attempts that have ended, by their outcome.");
        describe_counter!(
            "relaybus_published_total",
            "Events written, whether or not their transaction then committed."
        );
        describe_counter!(
            "relaybus_missed_ticks_total",
            "Ticks of schedules that were dropped, since no worker was running at their time."
        );
        describe_counter!("relaybus_errors_total", "Errors that a worker lived through, by step.");
        describe_histogram!("relaybus_lag_seconds", "How long work had been due when it started.");
        describe_histogram!(
            "relaybus_duration_seconds",
            "How long a handler's call, or an attempt at a mail, took."
        );
        describe_gauge!("relaybus_backlog", "Work that is due and has not started.");
        describe_gauge!("relaybus_oldest_due_seconds", "How long the oldest work has been due.");
        describe_gauge!(
            "relaybus_waiting_seconds",
            "How long the oldest work has been put off, by cause."
        );
        describe_gauge!(
            "relaybus_dead_letters",
            "Dead letters, failed mail, or documents of the intake that were set aside."
        );
        describe_gauge!("relaybus_held_keys", "Dead letters that hold their key.");
        describe_gauge!("relaybus_unknown_mail", "Mail that may or may not have gone out.");
        describe_gauge!("relaybus_workers", "Live workers.");
    }
}

/// The gauge values of one subscriber, mail queue or intake. A field that is `None` has no gauge,
/// except for `oldest_due`, which is then zero.
#[derive(Clone, Default)]
pub(crate) struct GaugeValues {
    pub kind: &'static str,
    pub name: String,
    pub backlog: u64,
    pub oldest_due: Option<Duration>,
    pub dead_letters: u64,
    pub workers: u64,
    pub held_keys: Option<u64>,
    pub unknown_mail: Option<u64>,
    /// For each cause, how long its oldest work has been put off.
    pub waits: Vec<(ObstacleKind, Duration)>,
}

/// The ages of these waits, for [`GaugeValues::waits`].
pub(crate) fn ages(waits: &[Obstacle], now: SystemTime) -> Vec<(ObstacleKind, Duration)> {
    waits
        .iter()
        .map(|wait| (wait.kind, now.duration_since(wait.since).unwrap_or_default()))
        .collect()
}

/// The gauges that one reporter has set. Dropping it resets them to zero.
#[derive(Default)]
pub(crate) struct Exported(Vec<GaugeValues>);

impl Exported {
    pub fn replace(&mut self, gauge_values: Vec<GaugeValues>) {
        describe();
        for old in std::mem::replace(&mut self.0, gauge_values) {
            match self.0.iter().find(|new| (new.kind, &new.name) == (old.kind, &old.name)) {
                Some(new) => old.withdraw_ended_waits(new),
                None => old.withdraw(),
            }
        }
        self.0.iter().for_each(GaugeValues::export);
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        self.0.drain(..).for_each(GaugeValues::withdraw);
    }
}

impl GaugeValues {
    fn export(&self) {
        let gauges = [
            ("relaybus_backlog", Some(self.backlog as f64)),
            (
                "relaybus_oldest_due_seconds",
                Some(self.oldest_due.unwrap_or_default().as_secs_f64()),
            ),
            ("relaybus_dead_letters", Some(self.dead_letters as f64)),
            ("relaybus_workers", Some(self.workers as f64)),
            ("relaybus_held_keys", self.held_keys.map(|count| count as f64)),
            ("relaybus_unknown_mail", self.unknown_mail.map(|count| count as f64)),
        ];
        for (gauge, value) in gauges.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            #[cfg(feature = "metrics")]
            metrics::gauge!(gauge, "kind" => self.kind, "name" => self.name.clone()).set(value);
        }
        self.waits.iter().for_each(|(cause, age)| self.export_wait(*cause, *age));
    }

    /// Resets to zero the wait gauges whose cause is absent from `later`, the next reading of these
    /// values.
    fn withdraw_ended_waits(&self, later: &Self) {
        let has_ended = |cause| later.waits.iter().all(|(other, _)| *other != cause);
        for (cause, _) in self.waits.iter().filter(|(cause, _)| has_ended(*cause)) {
            self.export_wait(*cause, Duration::ZERO);
        }
    }

    fn export_wait(&self, cause: ObstacleKind, age: Duration) {
        #[cfg(feature = "metrics")]
        metrics::gauge!(
            "relaybus_waiting_seconds",
            "kind" => self.kind, "name" => self.name.clone(), "cause" => cause.as_str(),
        )
        .set(age.as_secs_f64());
    }

    /// Resets the gauges to zero, since a gauge cannot be removed. A zero does not affect the
    /// maximum over all processes.
    fn withdraw(self) {
        let (held_keys, unknown_mail) =
            (self.held_keys.and(Some(0)), self.unknown_mail.and(Some(0)));
        let (kind, name) = (self.kind, self.name.clone());
        let nothing = Self { kind, name, held_keys, unknown_mail, ..Self::default() };
        self.withdraw_ended_waits(&nothing);
        nothing.export();
    }
}

/// Whether a metrics recorder is installed. The `metrics` crate has no way to ask, but its no-op
/// recorder is zero-sized.
pub(crate) fn has_recorder() -> bool {
    #[cfg(feature = "metrics")]
    return metrics::with_recorder(|recorder| size_of_val(recorder) > 0);
    #[cfg(not(feature = "metrics"))]
    false
}

/// Registers the counters at zero, since an alert on an increase misses a counter that first
/// appears with the value 1.
pub(crate) fn start_counters<'t>(event_types: impl Iterator<Item = &'t str>) {
    describe();
    #[cfg(feature = "metrics")]
    {
        STEPS.iter().for_each(|step| {
            metrics::counter!("relaybus_errors_total", "step" => *step).increment(0)
        });
        for name in event_types {
            metrics::counter!("relaybus_published_total", "event_type" => name.to_owned())
                .increment(0);
        }
    }
}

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
    // A process that only publishes starts no worker, so nothing else would describe the metrics.
    static DESCRIBED: Once = Once::new();
    if has_recorder() {
        DESCRIBED.call_once(describe);
    }
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_published_total", "event_type" => event_type.to_owned())
        .increment(1);
}

pub(crate) fn count_missed_ticks(event_type: &str, ticks: u64) {
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_missed_ticks_total", "event_type" => event_type.to_owned())
        .increment(ticks);
}

/// Logs and counts an error that is not reported to any worker's error hook.
#[cfg(feature = "mail")]
pub(crate) fn report_error(part: &str, step: &'static str, error: &crate::Error) {
    tracing::warn!(part, step, %error, "a step failed, and will be tried again");
    count_error(step);
}

/// Counts an error that a worker survives.
pub(crate) fn count_error(step: &'static str) {
    debug_assert!(STEPS.contains(&step), "`{step}` is missing from `STEPS`");
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_errors_total", "step" => step).increment(1);
}
