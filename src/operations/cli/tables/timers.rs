//! Timers and schedules.

use std::time::Duration;

use super::layout::{TextTable, as_in_json, or_dash};
use crate::operations::duration::HumanDuration;
use crate::operations::views::{ScheduleView, TimerView};

pub fn timers<'a>(rows: impl IntoIterator<Item = &'a TimerView>) -> String {
    TextTable::of(rows)
        .column("timer", |it| &it.name)
        .column("key", |it| &it.key)
        .column("type", |it| &it.event_type)
        .column("due", |it| it.due_at)
        .column("waits for", |it| or_dash(&it.set_by))
        .text()
}

pub fn schedules<'a>(rows: impl IntoIterator<Item = &'a ScheduleView>) -> String {
    TextTable::of(rows)
        .column("schedule", |it| &it.name)
        .column("ticks", ticks)
        .column("key", |it| &it.key)
        .column("type", |it| &it.event_type)
        .column("missed", |it| as_in_json(&it.missed))
        .column("last tick", |it| or_dash(&it.last_tick))
        .column("next tick", |it| it.next_tick.map_or("paused".into(), |tick| tick.to_string()))
        .text()
}

fn ticks(it: &ScheduleView) -> String {
    match it.every_seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
        Some(interval) => format!("every {}", HumanDuration(interval)),
        None => format!("{} ({})", or_dash(&it.cron), or_dash(&it.zone)),
    }
}
