//! What goes to the `metrics` crate's recorder. Without that feature, nothing does.
//!
//! A metric is looked up on each use. An exporter forgets one that has been idle, and what is then
//! recorded through an old handle is lost.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::sync::Arc;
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

/// What a store holds of one subscriber, mail queue or intake. Whatever is absent has no gauge.
#[derive(Clone, Default)]
pub(crate) struct Levels {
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

/// The ages of these waits, for [`Levels::waits`].
pub(crate) fn ages(waits: &[Obstacle], now: SystemTime) -> Vec<(ObstacleKind, Duration)> {
    waits
        .iter()
        .map(|wait| (wait.kind, now.duration_since(wait.since).unwrap_or_default()))
        .collect()
}

impl Levels {
    pub fn export(&self) {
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

    /// Sets the waits to zero that the `later` levels of the same name no longer have.
    pub fn withdraw_ended_waits(&self, later: &Self) {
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

    /// A gauge cannot be taken back. At zero it does not change the maximum over all processes.
    pub fn withdraw(self) {
        let (held_keys, unknown_mail) =
            (self.held_keys.and(Some(0)), self.unknown_mail.and(Some(0)));
        let (kind, name) = (self.kind, self.name.clone());
        let nothing = Self { kind, name, held_keys, unknown_mail, ..Self::default() };
        self.withdraw_ended_waits(&nothing);
        nothing.export();
    }
}

/// Whether metrics go anywhere. The crate does not tell, but its stand-in for no recorder has no size.
pub(crate) fn has_recorder() -> bool {
    #[cfg(feature = "metrics")]
    return metrics::with_recorder(|recorder| size_of_val(recorder) > 0);
    #[cfg(not(feature = "metrics"))]
    false
}

/// Makes the counters exist, since an alert on an increase misses one that begins at 1.
pub(crate) fn start_counters<'t>(event_types: impl Iterator<Item = &'t str>) {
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
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_published_total", "event_type" => event_type.to_owned())
        .increment(1);
}

/// An error that a worker lives through.
pub(crate) fn count_error(step: &'static str) {
    debug_assert!(STEPS.contains(&step), "`{step}` is missing from `STEPS`");
    #[cfg(feature = "metrics")]
    metrics::counter!("relaybus_errors_total", "step" => step).increment(1);
}
