//! Timers and schedules as documents.

use std::time::Duration;

use mongodb::bson::{Binary, Bson, Document, doc};
use serde::{Deserialize, Deserializer};

use super::documents::{Header, bytes, headers, read_headers};
use crate::TraceContext;
use crate::common::clock::Timestamp;
use crate::common::lineage::Lineage;
use crate::mongo::int;
use crate::store::{EventTemplate, Recurrence, StoredSchedule, StoredTimer};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TemplateDocument {
    #[serde(rename = "type")]
    event_type: String,
    former_names: Vec<String>,
    key: String,
    #[serde(default)]
    headers: Vec<Header>,
    tenant: Option<String>,
    traceparent: Option<String>,
    tracestate: Option<String>,
    correlation_id: Option<String>,
    causation_id: Option<String>,
    #[serde(default)]
    payload_json: String,
    sealed: Option<Binary>,
    #[serde(default)]
    lineage: Lineage,
}

impl<'de> Deserialize<'de> for EventTemplate {
    fn deserialize<D: Deserializer<'de>>(field: D) -> Result<Self, D::Error> {
        let event = TemplateDocument::deserialize(field)?;
        Ok(Self {
            event_type: event.event_type,
            former_names: event.former_names,
            key: event.key,
            headers: read_headers(event.headers),
            tenant: event.tenant,
            trace: event.traceparent.map(|parent| TraceContext { parent, state: event.tracestate }),
            correlation_id: event.correlation_id,
            causation_id: event.causation_id,
            payload: event.payload_json,
            sealed: event.sealed.map(|it| it.bytes),
            lineage: event.lineage,
        })
    }
}

fn template(event: &EventTemplate, sealed: Option<Vec<u8>>) -> Document {
    let mut document = doc! {
        "type": &event.event_type,
        "formerNames": &event.former_names,
        "key": &event.key,
        "tenant": &event.tenant,
        "traceparent": event.trace.as_ref().map(TraceContext::traceparent),
        "tracestate": event.trace.as_ref().and_then(TraceContext::tracestate),
        "correlationId": &event.correlation_id,
        "causationId": &event.causation_id,
    };
    document.extend(match sealed {
        Some(sealed) => doc! { "sealed": bytes(sealed) },
        None => doc! { "headers": headers(&event.headers), "payloadJson": &event.payload },
    });
    if !event.lineage.is_empty() {
        document.insert("lineage", Bson::from_iter(&event.lineage));
    }
    document
}

#[derive(Deserialize)]
pub(super) struct TimerWithEvent {
    #[serde(flatten)]
    pub timer: StoredTimer,
    pub event: EventTemplate,
}

/// A timer's fields, except `_id` and `key`, which come from the upsert's filter.
pub(super) fn timer(
    timer: &StoredTimer,
    event: &EventTemplate,
    sealed: Option<Vec<u8>>,
) -> Document {
    doc! {
        "name": &timer.id.name,
        "dueAt": timer.due_at,
        "setAt": timer.set_at,
        "setBy": &timer.set_by,
        "type": &timer.event_type,
        "bytes": int(timer.bytes),
        "parked": timer.is_parked.then_some(true),
        "event": template(event, sealed),
    }
}

#[derive(Deserialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum RecurrenceDocument {
    Cron { cron: String, zone: String },
    Every { every_millis: u64 },
}

impl<'de> Deserialize<'de> for Recurrence {
    fn deserialize<D: Deserializer<'de>>(field: D) -> Result<Self, D::Error> {
        Ok(match RecurrenceDocument::deserialize(field)? {
            RecurrenceDocument::Cron { cron, zone } => Self::Cron { expression: cron, zone },
            RecurrenceDocument::Every { every_millis } => {
                Self::Every(Duration::from_millis(every_millis))
            }
        })
    }
}

/// A schedule's fields, except `_id`.
pub(super) fn schedule(schedule: &StoredSchedule, sealed: Option<Vec<u8>>) -> Document {
    let recurrence = match &schedule.terms.recurrence {
        Recurrence::Cron { expression, zone } => doc! { "cron": expression, "zone": zone },
        Recurrence::Every(interval) => doc! { "everyMillis": (Timestamp(0) + *interval).0 },
    };
    doc! {
        "recurrence": recurrence,
        "missed": schedule.terms.missed.as_str(),
        "event": template(&schedule.terms.event, sealed),
        "nextAt": schedule.next_at,
        "lastAt": schedule.last_at,
        "declarations": &schedule.declarations,
        "declaredAt": schedule.declared_at,
        "movedAt": schedule.moved_at,
        "parked": schedule.is_parked.then_some(true),
    }
}
