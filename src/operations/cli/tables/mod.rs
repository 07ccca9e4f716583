//! Results as text for people. The text is made from the results' JSON, so it shows nothing that
//! `--json` lacks.

mod events;
mod intake;
pub(super) mod layout;
pub(super) mod mail;
mod stats;
mod timers;

use serde_json::Value;

pub(super) use self::events::{dead_letters, deliveries, event, events, why};
pub(super) use self::intake::set_aside;
use self::layout::{field, items, table};
pub(super) use self::stats::{mail_queues, stats};
pub(super) use self::timers::{schedule, schedules, timer_outcome, timers};

pub(super) fn pause(it: &Value) -> String {
    if it["paused"] == true { "Paused. What is already claimed still runs." } else { "Resumed." }
        .into()
}

pub(super) fn checks(it: &Value) -> String {
    table(
        items(&it["checks"]),
        &[("status", &field("status")), ("check", &field("check")), ("finding", &field("finding"))],
    )
}
