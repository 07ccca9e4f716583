//! The views of events and their deliveries.

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::common::{FailureView, UtcTime, each};
use crate::{DeadLetters, Delivery, DeliveryState, EventRecord, Headers};

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeliveryView {
    pub subscriber: String,
    pub event_id: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub sequence: Option<u64>,
    #[cfg_attr(test, ts(type = "string"))]
    pub state: DeliveryState,
    pub attempts: u32,
    pub crashes: u32,
    pub replayed: bool,
    pub published_at: UtcTime,
    pub due_at: UtcTime,
    pub finished_at: Option<UtcTime>,
    pub failures: Vec<FailureView>,
    /// A hash of the other fields, so it changes whenever what is shown does.
    pub revision: String,
}

impl From<Delivery> for DeliveryView {
    fn from(it: Delivery) -> Self {
        let view = Self {
            subscriber: it.subscriber,
            event_id: it.event_id,
            event_type: it.event_type,
            key: it.key,
            tenant: it.tenant,
            sequence: it.sequence,
            state: it.state,
            attempts: it.attempts,
            crashes: it.crashes,
            replayed: it.replayed,
            published_at: UtcTime(it.published_at),
            due_at: UtcTime(it.due_at),
            finished_at: it.finished_at.map(UtcTime),
            failures: each(it.failures),
            revision: String::new(),
        };
        let hash = Sha256::digest(serde_json::to_vec(&view).unwrap_or_default());
        Self { revision: hex::encode(&hash[..16]), ..view }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct DeadLetterGroups {
    pub groups: Vec<DeadLettersView>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct DeadLettersView {
    pub subscriber: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub count: u64,
    pub partial: bool,
    pub event_id: String,
    pub key: Option<String>,
    pub failure: Option<FailureView>,
}

impl From<DeadLetters> for DeadLettersView {
    fn from(DeadLetters { count, partial, latest }: DeadLetters) -> Self {
        let failure = latest.failure().cloned().map(Into::into);
        let Delivery { subscriber, event_type, event_id, key, .. } = latest;
        Self { subscriber, event_type, count, partial, event_id, key, failure }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct ListedEvent {
    pub id: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub sequence: Option<u64>,
    pub published_at: UtcTime,
    pub delayed_until: Option<UtcTime>,
    pub cancelled: bool,
    pub correlation_id: String,
    pub erased: bool,
    pub sealed: bool,
    pub subjects: Vec<String>,
    pub causation_id: Option<String>,
    pub traceparent: Option<String>,
    pub deliveries: Vec<DeliveryView>,
    /// It is absent if the event is sealed, or was read as part of a list.
    #[serde(flatten)]
    #[cfg_attr(test, ts(skip))]
    pub contents: Option<EventContents>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct EventContents {
    pub headers: Headers,
    #[cfg_attr(test, ts(type = "unknown"))]
    pub payload: serde_json::Value,
    /// The payload as it was published, since most readers of JSON round large integers.
    pub payload_json: String,
}

impl From<EventRecord> for ListedEvent {
    fn from(it: EventRecord) -> Self {
        Self {
            id: it.id,
            event_type: it.event_type,
            key: it.key,
            tenant: it.tenant,
            sequence: it.sequence,
            published_at: UtcTime(it.published_at),
            delayed_until: it.delayed_until.map(UtcTime),
            cancelled: it.cancelled,
            correlation_id: it.correlation_id,
            erased: it.erased,
            sealed: it.sealed,
            subjects: it.subjects,
            causation_id: it.causation_id,
            traceparent: it.trace.map(|trace| trace.traceparent().into()),
            deliveries: each(it.deliveries),
            contents: it.payload.map(|payload_json| EventContents {
                headers: it.headers,
                payload: serde_json::from_str(&payload_json).unwrap_or_default(),
                payload_json,
            }),
        }
    }
}
