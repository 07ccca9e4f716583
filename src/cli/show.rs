//! A job, for people and for scripts. A sealed mail stays sealed.

use std::time::SystemTime;

use mongodb::bson::DateTime;
use serde_json::{Value, json};

use crate::Failure;
use crate::clock::Timestamp;
use crate::mail::audit::Entry;
use crate::mail::{Job, JobState, Letter};

fn time(time: SystemTime) -> String {
    DateTime::from_millis(Timestamp::from(time).0)
        .try_to_rfc3339_string()
        .unwrap_or_else(|_| "far in the future".into())
}

fn failure(failure: &Failure) -> Value {
    json!({ "code": failure.kind, "message": failure.message, "at": time(failure.at) })
}

/// Failures that a success has followed are history.
fn standing_failure(job: &Job) -> Option<&Failure> {
    job.error().filter(|_| job.state() != JobState::Accepted)
}

fn letter(job: &Job) -> Option<Letter> {
    serde_json::from_str(job.data.as_ref().filter(|_| !job.sealed)?).ok()
}

pub(super) fn json(job: &Job, trail: &[Entry]) -> String {
    let (progress, letter) = (&job.progress, letter(job));
    let addresses = letter.as_ref().map(Letter::recipients).unwrap_or_default();
    let recipients = progress.recipients.iter().enumerate();
    let audit = trail.iter().map(|entry| {
        json!({
            "stage": entry.stage,
            "attempt": entry.attempt,
            "at": time(entry.at),
            "failure": entry.error.as_ref().map(failure),
        })
    });
    let shown = json!({
        "id": job.id,
        "queue": job.queue,
        "state": job.state(),
        "failure": standing_failure(job).map(failure),
        "attempts": progress.attempts,
        "priority": job.priority,
        "tenantId": job.tenant,
        "correlationId": job.correlation_id,
        "eventId": job.event_id,
        "subscriber": job.subscriber,
        "sealed": job.sealed,
        "subject": letter.as_ref().and_then(|letter| letter.subject.as_ref()),
        "template": letter.as_ref().and_then(|letter| letter.template.as_ref()),
        "recipients": Vec::from_iter(recipients.map(|(at, state)| json!({ "address": addresses.get(at), "state": state }))),
        "enqueuedAt": time(job.enqueued_at),
        "dueAt": time(progress.due_at),
        "expiresAt": job.expires_at.map(time),
        "finishedAt": progress.finished_at.map(time),
        "provider": progress.provider,
        "providerId": progress.provider_id,
        "failures": Vec::from_iter(progress.errors.iter().map(failure)),
        "audit": Vec::from_iter(audit),
    });
    format!("{shown:#}")
}

pub(super) fn text(job: &Job, trail: &[Entry]) -> String {
    let (progress, letter) = (&job.progress, letter(job));
    let addresses = letter.as_ref().map(Letter::recipients).unwrap_or_default();
    let hidden = if job.sealed { "(sealed)" } else { "(dropped)" };
    let mut rows = vec![
        ("Job", Some(job.id.to_string())),
        ("State", Some(job.state().to_string())),
        ("Failure", standing_failure(job).map(Failure::to_string)),
        ("Attempts", Some(progress.attempts.to_string())),
        ("Due", progress.is_waiting().then(|| time(progress.due_at))),
        ("Tenant", job.tenant.clone()),
        ("Subject", letter.as_ref().and_then(|letter| letter.subject.clone())),
        ("Template", letter.as_ref().and_then(|letter| letter.template.clone())),
        ("Provider id", progress.provider_id.clone()),
    ];
    for (at, state) in progress.recipients.iter().enumerate() {
        let state = format!("{state:?}").to_lowercase();
        rows.push(("Recipient", Some(format!("{} {state}", addresses.get(at).unwrap_or(&hidden)))));
    }
    for Entry { at, stage, error, .. } in trail {
        let code = error.as_ref().map_or("", |error| &error.kind);
        rows.push(("Audit", Some(format!("{:24} {} {code}", time(*at), stage.as_str()))));
    }
    let line = |(name, value): (&str, Option<String>)| {
        Some(format!("{name:12} {}", value?.replace('\n', " ").trim_end()))
    };
    Vec::from_iter(rows.into_iter().filter_map(line)).join("\n")
}
