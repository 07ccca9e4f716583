//! Things as JSON. Times are RFC 3339 in UTC, and durations are seconds.

use std::time::SystemTime;

use mongodb::bson::DateTime;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::common::clock::Timestamp;
use crate::{
    Changed, DeadLetters, Delivery, EventRecord, Failure, Intake, Obstacle, Page, Rate, SetAside,
    Stats, TenantStats,
};

pub(crate) fn time(time: SystemTime) -> String {
    let time = DateTime::from_millis(Timestamp::from(time).min(Timestamp::NEVER).0);
    time.try_to_rfc3339_string().unwrap_or_default()
}

pub(crate) fn each<T>(items: &[T], view: impl Fn(&T) -> Value) -> Value {
    items.iter().map(view).collect()
}

pub(super) fn page<T>(page: &Page<T>, view: impl Fn(&T) -> Value) -> Value {
    json!({ "items": each(&page.items, view), "next": page.next })
}

pub(crate) fn changed(it: &Changed) -> Value {
    json!({ "changed": it.changed, "busy": it.busy, "skipped": it.skipped })
}

pub(super) fn failure(it: &Failure) -> Value {
    json!({ "code": it.code, "message": it.message, "at": time(it.at) })
}

pub(super) fn subscriber(id: &str, it: &Stats, now: SystemTime) -> Value {
    json!({
        "id": id,
        "pending": it.pending,
        "due": it.due,
        "retrying": it.retrying,
        "running": it.running,
        "held": it.held,
        "dead": it.dead,
        "completed": it.completed,
        "cancelled": it.cancelled,
        "oldestDueSeconds": it.oldest_due.map(|lag| lag.as_secs_f64()),
        "waits": waits(&it.waits, now),
        "paused": it.paused,
        "pausedTypes": it.paused_types,
        "removed": it.removed,
        "awaitsReplay": it.awaits_replay,
        "generation": it.generation,
        "workers": it.workers,
        "programs": it.programs,
        "servedAt": it.served_at.map(time),
        "completedPerSecond": it.completed_per_second,
        "failedPerSecond": it.failed_per_second,
        "eventTypes": it.event_types,
        "unknownTypes": it.unknown_types,
        "rateLimit": rate(it.rate_limit),
        "tenantRateLimit": rate(it.tenant_rate_limit),
        "tenants": each(&it.tenants, tenant),
    })
}

pub(super) fn intake(it: &Intake) -> Value {
    json!({
        "waiting": it.waiting,
        "held": it.held,
        "oldestSeconds": it.oldest.map(|age| age.as_secs_f64()),
        "setAside": it.set_aside,
        "examples": each(&it.examples, set_aside),
        "obstacles": each(&it.obstacles, obstacle),
    })
}

pub(super) fn set_aside(it: &SetAside) -> Value {
    json!({
        "id": it.id,
        "reason": it.reason,
        "key": it.key,
        "type": it.event_type,
        "insertedAt": it.inserted_at.map(time),
        "holdsKey": it.holds_key,
    })
}

fn rate(it: Option<Rate>) -> Option<String> {
    it.as_ref().map(Rate::to_string)
}

fn tenant(it: &TenantStats) -> Value {
    json!({
        "tenant": it.tenant,
        "pending": it.pending,
        "partial": it.partial,
        "paused": it.paused,
        "pausedUntil": it.paused_until.map(time),
        "rateLimit": rate(it.rate_limit),
    })
}

/// Its `revision` is a hash of the other fields, so it changes whenever what is shown does.
pub(super) fn delivery(it: &Delivery) -> Value {
    let mut view = json!({
        "subscriber": it.subscriber,
        "eventId": it.event_id,
        "type": it.event_type,
        "key": it.key,
        "tenant": it.tenant,
        "sequence": it.sequence,
        "state": it.state,
        "attempts": it.attempts,
        "crashes": it.crashes,
        "replayed": it.replayed,
        "publishedAt": time(it.published_at),
        "dueAt": time(it.due_at),
        "finishedAt": it.finished_at.map(time),
        "failures": each(&it.failures, failure),
    });
    view["revision"] = hex::encode(&Sha256::digest(view.to_string())[..16]).into();
    view
}

pub(super) fn dead_letters(it: &DeadLetters) -> Value {
    json!({
        "subscriber": it.latest.subscriber,
        "type": it.latest.event_type,
        "count": it.count,
        "partial": it.partial,
        "eventId": it.latest.event_id,
        "key": it.latest.key,
        "failure": it.latest.failure().map(failure),
    })
}

pub(super) fn event(it: &EventRecord) -> Value {
    let mut view = json!({
        "id": it.id,
        "type": it.event_type,
        "key": it.key,
        "tenant": it.tenant,
        "sequence": it.sequence,
        "publishedAt": time(it.published_at),
        "delayedUntil": it.delayed_until.map(time),
        "cancelled": it.cancelled,
        "correlationId": it.correlation_id,
        "erased": it.erased,
        "sealed": it.sealed,
        "subjects": it.subjects,
        "causationId": it.causation_id,
        "traceparent": it.trace.as_ref().map(|trace| trace.traceparent()),
        "deliveries": each(&it.deliveries, delivery),
    });
    if let Some(text) = &it.payload {
        view["headers"] = json!(it.headers);
        view["payload"] = serde_json::from_str(text).unwrap_or_default();
        // Most readers of JSON round large integers.
        view["payloadJson"] = json!(text);
    }
    view
}

pub(super) fn obstacle(it: &Obstacle) -> Value {
    json!({
        "kind": it.kind.as_str(),
        "id": it.id,
        "since": time(it.since),
        "until": it.until.map(time),
        "reason": it.kind.reason(),
        "remedy": it.kind.remedy(),
        "detail": it.detail,
        "fault": it.is_fault(),
    })
}

/// The view of something, with what holds it up.
pub(super) fn held_up(mut view: Value, obstacles: &[Obstacle]) -> Value {
    view["obstacles"] = each(obstacles, obstacle);
    view
}

/// Obstacles, each with its age.
pub(super) fn waits(all: &[Obstacle], now: SystemTime) -> Value {
    each(all, |it| {
        let mut view = obstacle(it);
        view["ageSeconds"] = now.duration_since(it.since).unwrap_or_default().as_secs_f64().into();
        view
    })
}
