//! Mail as JSON. A sealed mail stays sealed.

use std::time::SystemTime;

use serde_json::{Map, Value, json};

use crate::mail::audit::Entry;
use crate::mail::{Job, JobState, Letter, MailPause, MailStats, Outage, Scope};
use crate::operations::views::{each, failure, time, waits};

pub(super) fn queue(name: &str, it: &MailStats, now: SystemTime) -> Value {
    let pause = |MailPause { scope, since, until }: &MailPause| json!({ "tenant": tenant_of(scope), "since": since.map(time), "until": until.map(time) });
    json!({
        "queue": name,
        "due": it.due,
        "delayed": it.delayed,
        "running": it.running,
        "accepted": it.accepted,
        "failed": it.failed,
        "cancelled": it.cancelled,
        "deliveryUnknown": it.delivery_unknown,
        "workers": it.workers,
        "transportDown": it.transport_down,
        "outages": each(&it.outages, outage),
        "oldestDueSeconds": it.oldest_due.map(|lag| lag.as_secs_f64()),
        "waits": waits(&it.waits, now),
        "pauses": each(&it.pauses, pause),
    })
}

pub(super) fn tenant_of(scope: &Scope) -> Option<&str> {
    match scope {
        Scope::Queue => None,
        Scope::Tenant(tenant) => Some(tenant),
    }
}

/// As much of a job's data as [`job`] reads.
pub(super) fn gist(it: &Job) -> Option<String> {
    let data = it.data.as_ref()?;
    let mut letter = serde_json::from_str::<Map<String, Value>>(data).unwrap_or_default();
    letter.retain(|name, _| !["text", "html", "context", "attachments"].contains(&name.as_str()));
    Some(Value::from(letter).to_string())
}

pub(crate) fn changed(it: &crate::Changed) -> Value {
    json!({ "changed": it.changed, "skipped": it.skipped })
}

fn outage(it: &Outage) -> Value {
    json!({ "transport": it.transport, "since": time(it.since), "failure": failure(&it.failure) })
}

pub(crate) fn audit_entry(it: &Entry) -> Value {
    json!({
        "jobId": it.job,
        "stage": it.stage,
        "attempt": it.attempt,
        "byOperator": it.by_operator,
        "at": time(it.at),
        "failure": it.failure.as_ref().map(failure),
    })
}

pub(super) fn job(it: &Job) -> Value {
    let data = it.data.as_ref().filter(|_| !it.sealed);
    let letter: Option<Letter> = data.and_then(|data| serde_json::from_str(data).ok());
    let progress = &it.progress;
    let addresses = letter.as_ref().map(Letter::recipients).unwrap_or_default();
    let recipient = |(at, state)| json!({ "address": addresses.get(at), "state": state });
    json!({
        "id": it.id,
        "queue": it.queue,
        "state": it.state(),
        "revision": progress.revision,
        // An accepted mail shows no current failure. Its earlier ones are still in `failures`.
        "failure": it.failure().filter(|_| it.state() != JobState::Accepted).map(failure),
        "attempts": progress.attempts,
        "priority": it.priority,
        "tenant": it.tenant,
        "correlationId": it.correlation_id,
        "eventId": it.event_id,
        "subscriber": it.subscriber,
        "sealed": it.sealed,
        "hasData": it.data.is_some(),
        "subject": letter.as_ref().and_then(|letter| letter.subject.as_ref()),
        "template": letter.as_ref().and_then(|letter| letter.template.as_ref()),
        "recipients": Value::from_iter(progress.recipients.iter().enumerate().map(recipient)),
        "enqueuedAt": time(it.enqueued_at),
        "dueAt": time(progress.due_at),
        "expiresAt": it.expires_at.map(time),
        "finishedAt": progress.finished_at.map(time),
        "provider": progress.provider,
        "providerId": progress.provider_id,
        "failures": each(&progress.failures, failure),
    })
}
