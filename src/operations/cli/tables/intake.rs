//! What waits in the intake.

use serde_json::Value;

use super::layout::{field, section, table};
use crate::operations::duration::HumanDuration;

/// It is empty if the intake is.
pub(super) fn intake(it: &Value) -> String {
    let waiting = it["oldestSeconds"].as_f64().map(|seconds| {
        let age = HumanDuration::of_seconds(seconds);
        format!(
            "\nWaiting in the intake: {}, the oldest for {age}. Any running worker adopts them.\n",
            it["waiting"]
        )
    });
    let title = format!(
        "SET ASIDE in the intake: {}. Repair each document and unset its `setAside`, or delete it.",
        it["setAside"]
    );
    let examples =
        |rows: &[Value]| table(rows, &[("_id", &field("id")), ("reason", &field("reason"))]);
    waiting.unwrap_or_default() + &section(&title, &it["examples"], examples)
}
