//! What waits in the intake, and what has been set aside there.

use super::layout::{TextTable, obstacles, or_dash, section};
use crate::operations::duration::HumanDuration;
use crate::operations::views::{IntakeView, SetAsideView};

/// Describes the intake. The text is empty if the intake is empty.
pub fn intake(it: &IntakeView) -> String {
    let waiting = it.oldest_seconds.map(HumanDuration::of_seconds).map(|age| {
        let outlook = match it.held {
            0 if it.obstacles.is_empty() => "Any running worker adopts them.".into(),
            0 => String::new(),
            held => {
                format!("Of those, {held} wait behind a document of their key that is set aside.")
            }
        };
        format!("\nWaiting in the intake: {}, the oldest for {age}. {outlook}\n", it.waiting)
    });
    let title = format!(
        "SET ASIDE in the intake: {}. Repair each and run `relaybus intake retry`, or run `relaybus intake discard`.",
        it.set_aside
    );
    waiting.unwrap_or_default()
        + &obstacles(&it.obstacles, None)
        + &section(&title, &it.examples, set_aside)
}

pub fn set_aside(rows: &[SetAsideView]) -> String {
    TextTable::of(rows)
        .column("_id", |it| &it.id)
        .column("key", |it| or_dash(&it.key))
        .column("holds it", |it| if it.holds_key { "yes" } else { "no" })
        .column("type", |it| or_dash(&it.event_type))
        .column("inserted", |it| or_dash(&it.inserted_at))
        .column("reason", |it| &it.reason)
        .text()
}
