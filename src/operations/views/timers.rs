//! The views of what has yet to become an event: timers, schedules and the intake.

use serde::Serialize;

use super::common::{ObstacleView, UtcTime, each};
use crate::{Intake, Missed, ScheduleRecord, SetAside, Timer};

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct TimerView {
    pub name: String,
    pub key: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub due_at: UtcTime,
    pub set_at: UtcTime,
    pub set_by: Option<String>,
}

impl From<Timer> for TimerView {
    fn from(Timer { name, key, event_type, due_at, set_at, set_by }: Timer) -> Self {
        Self { name, key, event_type, due_at: UtcTime(due_at), set_at: UtcTime(set_at), set_by }
    }
}

/// What became of a timer that an operator fired or cancelled.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub(crate) enum TimerChange {
    Fired,
    Cancelled,
    TooLate,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct ScheduleView {
    pub name: String,
    pub cron: Option<String>,
    pub zone: Option<String>,
    pub every_seconds: Option<f64>,
    #[cfg_attr(test, ts(type = "string"))]
    pub missed: Missed,
    #[serde(rename = "type")]
    pub event_type: String,
    pub key: String,
    pub paused: bool,
    pub last_tick: Option<UtcTime>,
    pub next_tick: Option<UtcTime>,
    pub declared: bool,
}

impl From<ScheduleRecord> for ScheduleView {
    fn from(it: ScheduleRecord) -> Self {
        Self {
            name: it.name,
            cron: it.cron,
            zone: it.zone,
            every_seconds: it.every.map(|interval| interval.as_secs_f64()),
            missed: it.missed,
            event_type: it.event_type,
            key: it.key,
            paused: it.next_tick.is_none(),
            last_tick: it.last_tick.map(UtcTime),
            next_tick: it.next_tick.map(UtcTime),
            declared: it.is_declared,
        }
    }
}

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct IntakeView {
    pub waiting: u64,
    pub held: u64,
    pub oldest_seconds: Option<f64>,
    pub set_aside: u64,
    pub examples: Vec<SetAsideView>,
    pub obstacles: Vec<ObstacleView>,
}

impl From<Intake> for IntakeView {
    fn from(it: Intake) -> Self {
        Self {
            waiting: it.waiting,
            held: it.held,
            oldest_seconds: it.oldest.map(|age| age.as_secs_f64()),
            set_aside: it.set_aside,
            examples: each(it.examples),
            obstacles: each(it.obstacles),
        }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct SetAsideView {
    pub id: String,
    pub reason: String,
    pub key: Option<String>,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub inserted_at: Option<UtcTime>,
    pub holds_key: bool,
}

impl From<SetAside> for SetAsideView {
    fn from(
        SetAside { id, reason, key, event_type, inserted_at, holds_key, .. }: SetAside,
    ) -> Self {
        Self { id, reason, key, event_type, inserted_at: inserted_at.map(UtcTime), holds_key }
    }
}
