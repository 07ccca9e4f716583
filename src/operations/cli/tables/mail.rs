//! A mail in a few words.

use serde_json::Value;

use super::layout::{items, text};

/// The mail's subject or template, and its first recipient. It is `None` if the job's data is
/// sealed or has been dropped.
pub(in crate::operations::cli) fn mail_gist(job: &Value) -> Option<String> {
    let what = [&job["subject"], &job["template"]].into_iter().find(|it| !it.is_null())?;
    let recipients = items(&job["recipients"]);
    let more = if recipients.len() > 1 {
        format!(" and {} more", recipients.len() - 1)
    } else {
        String::new()
    };
    Some(format!("\"{:.60}\" to {}{more}", text(what), text(&recipients.first()?["address"])))
}

/// The job's state. For an accepted mail it adds whether recipients were rejected, or whether only
/// an operator declared it accepted.
pub(in crate::operations::cli) fn mail_state(job: &Value) -> String {
    let recipients = items(&job["recipients"]);
    match recipients.iter().filter(|it| it["state"] == "rejected").count() {
        _ if job["state"] != "accepted" => text(&job["state"]),
        0 if job["provider"].is_null() => "accepted, by an operator's word".into(),
        0 => "accepted".into(),
        rejected => format!("accepted, but {rejected} of {} REJECTED", recipients.len()),
    }
}
