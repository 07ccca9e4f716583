//! Events and deliveries, as a store holds them.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{PutOff, PutOffCause};
use crate::common::clock::Timestamp;
use crate::common::lineage::{self, Ancestor, Lineage};
use crate::mongo::{optional_uuid, stored_uuid};
use crate::worker::Suspicion;
use crate::{Failure, Headers, TraceContext};

/// Where a delivery stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DeliveryState {
    /// Waiting for its time, its turn or a worker.
    Pending,
    /// Leased by a worker.
    Running,
    /// Failed for good, and holding back its key until an operator requeues or buries it.
    Held,
    /// Handled.
    Completed,
    /// Cancelled before it was handled.
    Cancelled,
    /// Failed for good, or buried. Its key has gone on.
    Dead,
}

impl DeliveryState {
    pub(crate) const ALL: [Self; 6] =
        [Self::Pending, Self::Running, Self::Held, Self::Completed, Self::Cancelled, Self::Dead];

    /// The state's name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Held => "held",
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Dead => "dead",
        }
    }

    /// Whether the delivery has let go of its key, and may be purged in time.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Completed | Self::Cancelled | Self::Dead)
    }
}

impl fmt::Display for DeliveryState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// What deliveries are ordered and sharded by: the key, or the event's id if it has none, marked
/// so that the two never collide.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Route(String);

impl Route {
    pub fn of(key: Option<&str>, event_id: &str) -> Self {
        key.map_or_else(|| Self(format!("e:{event_id}")), Self::of_key)
    }

    pub fn of_key(key: &str) -> Self {
        Self(format!("k:{key}"))
    }

    pub fn key(&self) -> Option<&str> {
        self.0.strip_prefix("k:")
    }

    /// The id of the event or document, if the route has no key.
    pub fn id(&self) -> Option<&str> {
        self.0.strip_prefix("e:")
    }

    pub fn is_keyed(&self) -> bool {
        self.key().is_some()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// A subscriber's one delivery on this route, if it is that of an event without a key.
    pub fn unkeyed_target(&self, subscriber: &str) -> Option<Target> {
        Some(Target::new(self.id()?, subscriber, self.clone()))
    }
}

/// Names one delivery in a write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub id: String,
    pub route: Route,
}

impl Target {
    fn new(event_id: &str, subscriber: &str, route: Route) -> Self {
        Self { id: format!("{event_id}/{subscriber}"), route }
    }
}

/// A delivery that may have come due. If it has a key, the head of that key may have come due too.
#[derive(Clone, Debug)]
pub(crate) struct Hint {
    pub target: Target,
    /// An upper bound on the sequence of the key's head.
    pub sequence: i64,
    /// The delivery itself, if it is fresh. A claim then need not read it.
    pub fresh: Option<Box<Row>>,
}

impl Hint {
    pub fn of(row: &Row) -> Self {
        Self { target: row.target.clone(), sequence: row.sequence, fresh: None }
    }

    /// For a delivery that has just been stored.
    pub fn of_new(row: Row) -> Self {
        let hint = Self::of(&row);
        Self { fresh: row.is_fresh.then(|| row.into()), ..hint }
    }

    /// For a delivery that has finished, so that the next one of its key may be due.
    pub fn after(target: Target) -> Self {
        Self { target, sequence: i64::MAX, fresh: None }
    }
}

/// The subscriber in a delivery's id. A subscriber's own id holds no slash.
pub(crate) fn subscriber_of(delivery_id: &str) -> Option<&str> {
    delivery_id.rsplit_once('/').map(|(_, subscriber)| subscriber)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StoredEvent {
    pub id: String,
    pub event_type: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    /// Its place among the events of its key, from 1. Zero without a key.
    pub sequence: i64,
    pub at: Timestamp,
    pub delayed_until: Option<Timestamp>,
    /// The name of the timer that became this event.
    pub timer: Option<String>,
    /// Whether it is a schedule's tick. A tick cannot be cancelled, although it has a
    /// `delayed_until`.
    pub is_tick: bool,
    pub cancelled: bool,
    pub erased: Option<ErasedPart>,
    /// Purge leaves the event alone until a retention period has passed since this time.
    pub quiet_since: Timestamp,
    pub headers: Headers,
    pub trace: Option<TraceContext>,
    pub correlation_id: String,
    pub causation_id: Option<String>,
    /// Everyone who has a delivery of it.
    pub subscribers: Vec<String>,
    /// JSON text.
    pub payload: String,
    /// The encrypted payload and headers, until they are [opened](super::Sealer::open_event).
    pub sealed: Option<Vec<u8>>,
    pub lineage: Lineage,
    /// What is wrong with the stored document, if it is corrupt. Some of the other fields are then
    /// placeholders.
    pub unreadable: Option<String>,
}

/// What has been erased of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ErasedPart {
    Fields,
    /// Its payload and its headers. The event is not delivered to any handler after that.
    Whole,
}

impl StoredEvent {
    pub fn is_erased(&self) -> bool {
        self.erased == Some(ErasedPart::Whole)
    }

    pub fn bytes(&self) -> usize {
        self.sealed.as_ref().map_or(self.payload.len() + header_bytes(&self.headers), Vec::len)
    }

    pub fn target(&self, subscriber: &str) -> Target {
        Target::new(&self.id, subscriber, Route::of(self.key.as_deref(), &self.id))
    }

    pub fn targets(&self) -> impl Iterator<Item = Target> {
        self.subscribers.iter().map(|subscriber| self.target(subscriber))
    }

    /// A delivery that is due `now`, unless the event is delayed beyond that.
    pub fn new_row(&self, subscriber: &str, now: Timestamp) -> Row {
        Row {
            target: self.target(subscriber),
            event_id: self.id.clone(),
            subscriber: subscriber.into(),
            event_type: self.event_type.clone(),
            pattern: None,
            tenant: self.tenant.clone(),
            sequence: self.sequence,
            bytes: self.bytes(),
            created_at: self.at,
            delayed: self.delayed_until.is_some() && !self.is_tick,
            is_fresh: false,
            state: DeliveryState::Pending,
            lane: DeliveryLane::Ready,
            due_at: self.delayed_until.map_or(now, |until| until.max(now)),
            attempts: 0,
            crashes: 0,
            suspect: false,
            lease: None,
            failures: Vec::new(),
            put_off: None,
            finished_at: None,
            replayed: None,
            unreadable: None,
        }
    }
}

impl Ancestor for StoredEvent {
    fn id(&self) -> &str {
        &self.id
    }

    fn passed_on(&self) -> Lineage {
        let own = lineage::own_labels(self.key.as_deref(), self.tenant.as_deref());
        self.lineage.iter().cloned().chain(own).collect()
    }
}

pub(crate) fn header_bytes(headers: &Headers) -> usize {
    headers.iter().map(|(name, value)| name.len() + value.len()).sum()
}

/// A delivery.
#[derive(Clone, Debug)]
pub(crate) struct Row {
    pub target: Target,
    pub event_id: String,
    pub subscriber: String,
    pub event_type: String,
    /// The pattern through which the subscriber gets the event, if it does not subscribe to the
    /// type by name.
    pub pattern: Option<String>,
    pub tenant: Option<String>,
    pub sequence: i64,
    /// The size of its event, so that a claim can limit its bytes before it loads any event.
    pub bytes: usize,
    pub created_at: Timestamp,
    /// Published with a delay or by a timer, and so open to cancelling.
    pub delayed: bool,
    /// It is the first delivery that its key ever had, or has no key, and it is pending as it was published.
    /// So nothing stands before it, and nothing behind it can have started.
    pub is_fresh: bool,
    pub state: DeliveryState,
    /// Meaningful only while the row is pending.
    pub lane: DeliveryLane,
    pub due_at: Timestamp,
    pub attempts: u32,
    pub crashes: u32,
    /// An expired lease covered it, and it has not been through its handler since.
    pub suspect: bool,
    /// The lease is in force only while the row is running. It is kept after its holder has
    /// settled, as proof of who settled the row.
    pub lease: Option<LeaseMark>,
    pub failures: Vec<Failure>,
    pub put_off: Option<Box<PutOff>>,
    pub finished_at: Option<Timestamp>,
    pub replayed: Option<Replayed>,
    /// What is wrong with the stored document, if it is corrupt. Some of the other fields are then
    /// placeholders.
    pub unreadable: Option<String>,
}

/// Where a claim finds a pending delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DeliveryLane {
    /// Among all of its subscriber's, in the order in which they come due.
    #[default]
    Ready,
    /// Among its tenant's deliveries. Only a row that is due is put there, so a tenant with nothing
    /// due adds no cost to a scan.
    Tenant,
    /// No claim finds it until it becomes the head of its key and is unparked.
    Parked,
}

/// How a replay wants a delivery handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Replayed {
    /// Its handler publishes nothing, and enqueues no mail.
    Muted,
    Live,
}

impl Row {
    /// The failure code of a delivery whose document, or whose event's, is mangled.
    pub const UNREADABLE: &str = "unreadable";

    pub fn route(&self) -> &Route {
        &self.target.route
    }

    /// The type name or pattern under which claims, pauses and removals look the row up.
    pub fn subscribed_as(&self) -> &str {
        self.pattern.as_deref().unwrap_or(&self.event_type)
    }

    /// The tenant for fair scheduling. Rows without a tenant are grouped under the empty name.
    pub fn tenant_name(&self) -> &str {
        self.tenant.as_deref().unwrap_or_default()
    }

    /// Whether a claim can lease it without reading any other row of its key.
    pub fn stands_alone(&self) -> bool {
        self.is_fresh || !self.route().is_keyed()
    }

    pub fn is_in(&self, lane: DeliveryLane) -> bool {
        self.state == DeliveryState::Pending && self.lane == lane
    }

    /// The lease that it is running under.
    pub fn running(&self) -> Option<&LeaseMark> {
        self.lease.as_ref().filter(|_| self.state == DeliveryState::Running)
    }

    pub fn put_off_for(&self, cause: PutOffCause) -> Option<&PutOff> {
        self.put_off.as_deref().filter(|it| it.cause == cause)
    }

    /// When it was due before any worker put it off.
    pub fn first_due_at(&self) -> Timestamp {
        self.put_off.as_ref().map_or(self.due_at, |it| it.since)
    }

    /// The time from which its lag is measured. A delivery that was put off without spending an
    /// attempt, by a deferral or an outage, keeps lagging from its first due time.
    pub fn lags_since(&self) -> Timestamp {
        let uncharged = [PutOffCause::Deferred, PutOffCause::Outage];
        uncharged.into_iter().find_map(|it| self.put_off_for(it)).map_or(self.due_at, |it| it.since)
    }

    pub fn suspicion(&self) -> Suspicion {
        Suspicion::of(self.suspect, self.crashes)
    }

    pub fn is_live(&self, now: Timestamp) -> bool {
        self.running().is_some_and(|lease| lease.until > now)
    }

    pub fn is_held_by(&self, token: Uuid) -> bool {
        self.running().is_some_and(|lease| lease.token == token)
    }
}

#[cfg(test)]
impl Row {
    /// A due row of ten bytes. `a2` is the second of the key `a`, and `7` has no key.
    pub fn example(label: &str) -> Self {
        let (key, sequence) = label.split_at(label.find(char::is_numeric).unwrap());
        let event = StoredEvent {
            id: label.into(),
            event_type: "note".into(),
            key: (!key.is_empty()).then(|| key.into()),
            sequence: sequence.parse().unwrap(),
            payload: "0123456789".into(),
            ..StoredEvent::default()
        };
        event.new_row("s", Timestamp(0))
    }

    pub fn leased(self, token: u128, span: usize) -> Self {
        let token = Uuid::from_u128(token);
        let since = Timestamp(0);
        let until = Timestamp::NEVER;
        let lease = LeaseMark { token, since, until, worker: token, span, session: None };
        Self { state: DeliveryState::Running, lease: Some(lease), ..self }
    }
}

/// A lease as stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct LeaseMark {
    /// Random, and shared by all the leases of one claim.
    #[serde(deserialize_with = "stored_uuid")]
    pub token: Uuid,
    pub since: Timestamp,
    pub until: Timestamp,
    #[serde(deserialize_with = "stored_uuid")]
    pub worker: Uuid,
    /// How many rows of the key it may cover, this one included.
    pub span: usize,
    /// The session whose transactions write the covered rows.
    #[serde(default, deserialize_with = "optional_uuid")]
    pub session: Option<Uuid>,
}

/// The sequence and the time of a key's latest event.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct KeyCounter {
    #[serde(rename = "_id")]
    pub key: String,
    pub sequence: i64,
    /// It never decreases, so a key's events are in the same order by time as by sequence. The
    /// events from any given time on are therefore a suffix of the key's sequence.
    pub at: Timestamp,
}
