//! Spans and metrics. `docs/telemetry.md` lists them.

mod instruments;
pub(crate) mod spans;

pub(crate) use self::instruments::{
    Instruments, Levels, ages, count_error, count_published, has_recorder, start_counters,
};
