//! Events and deliveries as documents. Reading skips unknown fields, which a later release may add.

use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson, Document, doc};
use serde::Deserialize;

use super::payload;

use crate::common::clock::Timestamp;
use crate::common::lineage::Lineage;
use crate::mongo::{FailureDocument, binary, decode_readable, failure_document, int};
use crate::store::{
    DeliveryLane, DeliveryState, ErasedPart, LeaseMark, PutOff, PutOffCause, Replayed, Route, Row,
    StoredEvent, Target,
};
use crate::{Failure, Headers, TraceContext};

/// `L` is an `Option` where the list of subscribers has been left out.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct EventDocument<L = Vec<String>> {
    #[serde(rename = "_id")]
    id: String,
    #[serde(rename = "type")]
    event_type: String,
    key: Option<String>,
    tenant: Option<String>,
    #[serde(default)]
    sequence: i64,
    at: Timestamp,
    delayed_until: Option<Timestamp>,
    timer: Option<String>,
    #[serde(default)]
    tick: bool,
    cancelled_at: Option<Timestamp>,
    erased: Option<ErasedPart>,
    quiet_since: Timestamp,
    #[serde(default)]
    headers: Vec<Header>,
    traceparent: Option<String>,
    tracestate: Option<String>,
    correlation_id: String,
    causation_id: Option<String>,
    subscribers: L,
    #[serde(default)]
    payload: Bson,
    payload_json: Option<String>,
    sealed: Option<Binary>,
    #[serde(default)]
    lineage: Lineage,
}

/// A header is stored as a name and a value, since its name may not be a valid field name.
#[derive(Deserialize)]
pub(super) struct Header {
    name: String,
    value: String,
}

pub(super) fn read_headers(headers: Vec<Header>) -> Headers {
    headers.into_iter().map(|header| (header.name, header.value)).collect()
}

pub(super) fn headers(headers: &Headers) -> Vec<Document> {
    headers.iter().map(|(name, value)| doc! { "name": name, "value": value }).collect()
}

impl<L: Into<Option<Vec<String>>>> From<EventDocument<L>> for StoredEvent {
    fn from(event: EventDocument<L>) -> Self {
        Self {
            id: event.id,
            event_type: event.event_type,
            key: event.key,
            tenant: event.tenant,
            sequence: event.sequence,
            at: event.at,
            delayed_until: event.delayed_until,
            timer: event.timer,
            is_tick: event.tick,
            cancelled: event.cancelled_at.is_some(),
            erased: event.erased,
            quiet_since: event.quiet_since,
            headers: read_headers(event.headers),
            trace: event.traceparent.map(|parent| TraceContext { parent, state: event.tracestate }),
            correlation_id: event.correlation_id,
            causation_id: event.causation_id,
            subscribers: event.subscribers.into().unwrap_or_default(),
            payload: event.payload_json.unwrap_or_else(|| payload::to_json(&event.payload)),
            sealed: event.sealed.map(|it| it.bytes),
            lineage: event.lineage,
            unreadable: None,
        }
    }
}

/// What can be read of a mangled event, so that only its own deliveries fail.
pub(super) fn salvage_event(document: Document) -> Option<StoredEvent> {
    let stand_ins = doc! {
        "_id": "",
        "type": "",
        "at": Timestamp(0),
        "quietSince": Timestamp::NEVER,
        "correlationId": "",
        "subscribers": [],
    };
    let (event, problem) = decode_readable::<EventDocument>(document, &stand_ins).ok()?;
    Some(StoredEvent { unreadable: Some(format!("in its event, {problem}")), ..event.into() })
}

pub(super) fn new_event(event: &StoredEvent, sealed: Option<Vec<u8>>) -> Document {
    let mut document = doc! {
        "_id": &event.id,
        "type": &event.event_type,
        "at": event.at,
        "quietSince": event.quiet_since,
        "correlationId": &event.correlation_id,
        "subscribers": &event.subscribers,
    };
    let trace = event.trace.as_ref();
    let optional = [
        ("key", event.key.as_ref().map(Bson::from)),
        ("sequence", event.key.as_ref().map(|_| event.sequence.into())),
        ("tenant", event.tenant.as_ref().map(Bson::from)),
        ("delayedUntil", event.delayed_until.map(Bson::from)),
        ("timer", event.timer.as_ref().map(Bson::from)),
        ("tick", event.is_tick.then_some(true.into())),
        ("lineage", (!event.lineage.is_empty()).then(|| Bson::from_iter(&event.lineage))),
        ("traceparent", trace.map(|trace| trace.traceparent().into())),
        ("tracestate", trace.and_then(TraceContext::tracestate).map(Bson::from)),
        ("causationId", event.causation_id.as_ref().map(Bson::from)),
    ];
    for (field, value) in optional {
        value.map(|value| document.insert(field, value));
    }
    document.extend(contents(event, sealed));
    document
}

/// The fields that may hold an event's contents.
pub(super) const CONTENTS: [&str; 4] = ["payload", "payloadJson", "headers", "sealed"];

fn contents(event: &StoredEvent, sealed: Option<Vec<u8>>) -> Document {
    if let Some(sealed) = sealed {
        return doc! { "sealed": bytes(sealed) };
    }
    let mut contents = match payload::to_bson(&event.payload) {
        Some(payload) => doc! { "payload": payload },
        None => doc! { "payloadJson": &event.payload },
    };
    if !event.headers.is_empty() {
        contents.insert("headers", headers(&event.headers));
    }
    contents
}

pub(super) fn bytes(bytes: Vec<u8>) -> Binary {
    Binary { subtype: BinarySubtype::Generic, bytes }
}

/// The update that leaves an event with these contents.
pub(super) fn new_contents(event: &StoredEvent, sealed: Option<Vec<u8>>) -> Document {
    let mut set = contents(event, sealed);
    let others = CONTENTS.into_iter().filter(|field| !set.contains_key(field));
    let unset = Document::from_iter(others.map(|field| (field.into(), "".into())));
    event.erased.map(|_| set.insert("erased", if event.is_erased() { "whole" } else { "fields" }));
    doc! { "$set": set, "$unset": unset }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RowDocument {
    #[serde(rename = "_id")]
    id: String,
    event: String,
    subscriber: String,
    #[serde(rename = "type")]
    subscribed_as: String,
    /// The event's real type. It is present only if `subscribed_as` is a pattern.
    event_type: Option<String>,
    tenant: Option<String>,
    route: Route,
    sequence: i64,
    bytes: usize,
    created_at: Timestamp,
    #[serde(default)]
    delayed: bool,
    #[serde(default)]
    fresh: bool,
    state: DeliveryState,
    #[serde(default)]
    lane: DeliveryLane,
    due_at: Timestamp,
    attempts: u32,
    #[serde(default)]
    crashes: u32,
    suspect: bool,
    lease: Option<LeaseMark>,
    #[serde(default)]
    failures: Vec<FailureDocument>,
    put_off: Option<Box<PutOff>>,
    finished_at: Option<Timestamp>,
    replayed: Option<Replayed>,
}

impl From<RowDocument> for Row {
    fn from(row: RowDocument) -> Self {
        Self {
            target: Target { id: row.id, route: row.route },
            event_id: row.event,
            subscriber: row.subscriber,
            pattern: row.event_type.is_some().then(|| row.subscribed_as.clone()),
            event_type: row.event_type.unwrap_or(row.subscribed_as),
            tenant: row.tenant.filter(|name| !name.is_empty()),
            sequence: row.sequence,
            bytes: row.bytes,
            created_at: row.created_at,
            delayed: row.delayed,
            is_fresh: row.fresh,
            state: row.state,
            lane: row.lane,
            due_at: row.due_at,
            attempts: row.attempts,
            crashes: row.crashes,
            suspect: row.suspect,
            lease: row.lease,
            failures: row.failures.into_iter().map(Into::into).collect(),
            put_off: row.put_off,
            finished_at: row.finished_at,
            replayed: row.replayed,
            unreadable: None,
        }
    }
}

/// Recovers what it can of a corrupt delivery, so that the row breaks no claim, recovery or
/// listing. The row names its unreadable fields among its failures. When it is claimed, it fails
/// without a call to its handler.
pub(super) fn salvage_row(document: Document) -> Option<Row> {
    // Without a valid `suspect` flag, no lease's guard would match the row. It must not look due,
    // or every claim would pick it and fail to lease it.
    let can_be_leased = document.get_bool("suspect").is_ok();
    let stand_ins = doc! {
        "_id": "",
        "event": "",
        "subscriber": "",
        "type": "",
        "route": "",
        "sequence": 0,
        "bytes": 0,
        "createdAt": Timestamp(0),
        "state": DeliveryState::Held.as_str(),
        "dueAt": Timestamp::NEVER,
        "attempts": 0,
        "suspect": false,
    };
    let (row, problem) = decode_readable::<RowDocument>(document, &stand_ins).ok()?;
    let mut row = Row::from(row);
    if !can_be_leased {
        row.due_at = Timestamp::NEVER;
    }
    if row.failures.last().is_none_or(|last| last.code != Row::UNREADABLE) {
        row.failures.push(Failure::new(Row::UNREADABLE, &problem, row.created_at));
    }
    Some(Row { unreadable: Some(problem), ..row })
}

pub(super) fn new_row(row: &Row) -> Document {
    let mut document = doc! {
        "_id": &row.target.id,
        "event": &row.event_id,
        "subscriber": &row.subscriber,
        "type": row.subscribed_as(),
        "route": row.route().as_str(),
        "sequence": row.sequence,
        "bytes": int(row.bytes),
        "createdAt": row.created_at,
        "state": DeliveryState::Pending.as_str(),
        "lane": lane(row.lane),
        "dueAt": row.due_at,
        "attempts": 0,
        "suspect": false,
    };
    let flags =
        [("open", row.route().is_keyed()), ("delayed", row.delayed), ("fresh", row.is_fresh)];
    for (flag, is_set) in flags {
        is_set.then(|| document.insert(flag, true));
    }
    row.pattern.as_ref().map(|_| document.insert("eventType", &row.event_type));
    if row.tenant.is_some() || row.lane == DeliveryLane::Tenant {
        document.insert("tenant", row.tenant_name());
    }
    row.replayed.map(|how| document.insert("replayed", replayed(how)));
    document
}

pub(super) fn lane(lane: DeliveryLane) -> &'static str {
    match lane {
        DeliveryLane::Ready => "ready",
        DeliveryLane::Tenant => "tenant",
        DeliveryLane::Parked => "parked",
    }
}

pub(super) fn replayed(how: Replayed) -> &'static str {
    match how {
        Replayed::Muted => "muted",
        Replayed::Live => "live",
    }
}

pub(super) fn lease(lease: &LeaseMark) -> Document {
    doc! {
        "token": binary(lease.token),
        "since": lease.since,
        "until": lease.until,
        "worker": binary(lease.worker),
        "span": int(lease.span),
        "session": lease.session.map(binary),
    }
}

/// A filter for these rows. On shards it names the route too, which is the shard key.
pub(super) fn only(targets: &[Target], is_sharded: bool) -> Document {
    let ids: Vec<_> = targets.iter().map(|target| target.id.as_str()).collect();
    let mut filter = doc! { "_id": { "$in": ids } };
    if is_sharded {
        let mut routes: Vec<_> = targets.iter().map(|target| target.route.as_str()).collect();
        routes.dedup();
        filter.insert("route", doc! { "$in": routes });
    }
    filter
}

pub(super) fn between(since: Timestamp, until: Timestamp) -> Document {
    doc! { "$gte": since, "$lt": until }
}

pub(super) fn put_off(put_off: &PutOff) -> Document {
    let mut document = doc! { "since": put_off.since, "cause": cause(put_off.cause) };
    put_off.answer.as_ref().map(|answer| document.insert("answer", failure_document(answer)));
    put_off.session.map(|session| document.insert("session", binary(session)));
    document
}

pub(super) fn cause(cause: PutOffCause) -> &'static str {
    match cause {
        PutOffCause::Retry => "retry",
        PutOffCause::Deferred => "deferred",
        PutOffCause::Outage => "outage",
        PutOffCause::Hook => "hook",
    }
}

/// One value that a query has projected or grouped.
#[derive(Deserialize)]
pub(super) struct Grouped<T> {
    pub value: T,
}

/// Like [`Grouped`], with the id of its document or group.
#[derive(Deserialize)]
pub(super) struct Projected<T> {
    #[serde(rename = "_id")]
    pub id: String,
    pub value: T,
}
