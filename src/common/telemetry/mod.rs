//! Spans and metrics. `docs/telemetry.md` lists them.

mod instruments;
pub(crate) mod spans;

#[cfg(feature = "mail")]
pub(crate) use self::instruments::report_error;
pub(crate) use self::instruments::{
    Exported, GaugeValues, Instruments, ages, count_error, count_missed_ticks, count_published,
    has_recorder, start_counters,
};
