//! What waits in the intake, and what has been set aside there.

use serde_json::Value;

use super::layout::{field, obstacles, page, section, table};
use crate::operations::duration::HumanDuration;

/// Describes the intake. The text is empty if the intake is empty.
pub(super) fn intake(it: &Value) -> String {
    let waiting = it["oldestSeconds"].as_f64().map(|seconds| {
        let age = HumanDuration::of_seconds(seconds);
        let outlook = match it["held"].as_u64() {
            Some(held @ 1..) => {
                format!("Of those, {held} wait behind a document of their key that is set aside.")
            }
            _ if it["obstacles"][0].is_null() => "Any running worker adopts them.".into(),
            _ => String::new(),
        };
        format!("\nWaiting in the intake: {}, the oldest for {age}. {outlook}\n", it["waiting"])
    });
    let title = format!(
        "SET ASIDE in the intake: {}. Repair each and run `relaybus intake retry`, or run `relaybus intake discard`.",
        it["setAside"]
    );
    waiting.unwrap_or_default()
        + &obstacles(it, &Value::Null)
        + &section(&title, &it["examples"], rows)
}

pub(in crate::operations::cli) fn set_aside(it: &Value) -> String {
    page(it, rows)
}

fn rows(rows: &[Value]) -> String {
    let holds_key = |it: &Value| if it["holdsKey"] == true { "yes" } else { "no" }.into();
    table(
        rows,
        &[
            ("_id", &field("id")),
            ("key", &field("key")),
            ("holds it", &holds_key),
            ("type", &field("type")),
            ("inserted", &field("insertedAt")),
            ("reason", &field("reason")),
        ],
    )
}
