//! Timers and schedules.

use std::time::Duration;

use serde_json::Value;

use super::layout::{field, page, table, text};
use crate::operations::duration::HumanDuration;

pub(in crate::operations::cli) fn timers(it: &Value) -> String {
    page(it, timer_rows)
}

pub(in crate::operations::cli) fn timer_outcome(it: &Value) -> String {
    match it["outcome"].as_str() {
        Some("fired") => "Fired.",
        Some("cancelled") => "Cancelled.",
        _ => {
            "It had fired, and a subscriber has started its event. It is withdrawn from the others."
        }
    }
    .into()
}

pub(in crate::operations::cli) fn schedules(it: &Value) -> String {
    page(it, schedule_rows)
}

pub(in crate::operations::cli) fn schedule(it: &Value) -> String {
    schedule_rows(std::slice::from_ref(it))
}

pub(super) fn timer_rows(rows: &[Value]) -> String {
    table(
        rows,
        &[
            ("timer", &field("name")),
            ("key", &field("key")),
            ("type", &field("type")),
            ("due", &field("dueAt")),
            ("waits for", &field("setBy")),
        ],
    )
}

pub(super) fn schedule_rows(rows: &[Value]) -> String {
    let ticks = |it: &Value| match it["everySeconds"]
        .as_f64()
        .and_then(|it| Duration::try_from_secs_f64(it).ok())
    {
        Some(interval) => format!("every {}", HumanDuration(interval)),
        None => format!("{} ({})", text(&it["cron"]), text(&it["zone"])),
    };
    let next =
        |it: &Value| if it["paused"] == true { "paused".into() } else { text(&it["nextTick"]) };
    table(
        rows,
        &[
            ("schedule", &field("name")),
            ("ticks", &ticks),
            ("key", &field("key")),
            ("type", &field("type")),
            ("missed", &field("missed")),
            ("last tick", &field("lastTick")),
            ("next tick", &next),
        ],
    )
}
