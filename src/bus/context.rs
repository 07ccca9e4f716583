//! What a handler knows beside the payload.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::common::lineage::{Ancestor, Label, Lineage};
use crate::store::StoredEvent;
use crate::{CancellationToken, Headers, TraceContext};

/// What a handler knows about the event and the attempt.
#[derive(Clone)]
pub struct Context {
    pub(super) event: Arc<StoredEvent>,
    pub(super) subscriber: Arc<str>,
    pub(super) attempt: u32,
    pub(super) is_last_attempt: bool,
    pub(super) generation: u32,
    pub(super) is_replayed: bool,
    /// How long the delivery has been put off.
    #[cfg_attr(not(feature = "relay"), allow(dead_code))]
    pub(crate) waited: Duration,
    pub(super) cancellation: CancellationToken,
    #[cfg(feature = "mail")]
    pub(crate) registry: Arc<dyn crate::common::lineage::LineageRegistry>,
}

impl Context {
    /// The event's id. It is the same on every attempt and in every replay, so it serves as an idempotency key.
    pub fn event_id(&self) -> &str {
        &self.event.id
    }

    /// The name that the event was published under.
    pub fn event_type(&self) -> &str {
        &self.event.event_type
    }

    /// The payload as it is stored, in JSON.
    pub fn payload_json(&self) -> &str {
        &self.event.payload
    }

    /// The key that orders the event.
    pub fn key(&self) -> Option<&str> {
        self.event.key.as_deref()
    }

    /// The event's [tenant](crate::Event::tenant).
    pub fn tenant(&self) -> Option<&str> {
        self.event.tenant.as_deref()
    }

    /// The event's [subjects](crate::Event::subjects), with those that it has inherited.
    pub fn subjects(&self) -> impl Iterator<Item = &str> {
        Label::Subject.among(&self.event.lineage)
    }

    /// What the event's descendants inherit.
    pub(crate) fn passed_on(&self) -> Lineage {
        self.event.passed_on()
    }

    /// The event's place among all the events of its key, from 1.
    pub fn sequence(&self) -> Option<u64> {
        self.key().and(self.event.sequence.try_into().ok())
    }

    /// When the event was published.
    pub fn published_at(&self) -> SystemTime {
        self.event.at.into()
    }

    /// When the event was meant to come: the time of its timer or of its schedule's tick, or the end of
    /// its delay.
    pub fn planned_at(&self) -> Option<SystemTime> {
        self.event.delayed_until.map(Into::into)
    }

    /// An id that the event shares with all events that led to it or follow from it. Unless a
    /// publisher chose one, it is the id of the first event in the chain.
    pub fn correlation_id(&self) -> &str {
        &self.event.correlation_id
    }

    /// The id of the event whose handler published this one, unless the publisher chose another.
    pub fn causation_id(&self) -> Option<&str> {
        self.event.causation_id.as_deref()
    }

    /// The event's headers.
    pub fn headers(&self) -> &Headers {
        &self.event.headers
    }

    /// The publisher's trace context.
    pub fn trace(&self) -> Option<&TraceContext> {
        self.event.trace.as_ref()
    }

    /// The id of the subscriber that is handling the event.
    pub fn subscriber(&self) -> &str {
        &self.subscriber
    }

    /// The number of this attempt, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Whether a failure now makes a dead letter.
    pub fn is_last_attempt(&self) -> bool {
        self.is_last_attempt
    }

    /// How often the subscriber has been [rerun](crate::Replay::rerun). Order and exactly-once
    /// effects hold within a generation.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// Whether the event comes through a [replay](crate::Operator::replay). A handler with effects
    /// outside the database may want to skip it.
    pub fn is_replayed(&self) -> bool {
        self.is_replayed
    }

    /// Cancelled when the handler should stop: shortly before its lease or the worker's grace
    /// period ends, and when it is dropped at its timeout.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Context"))
            .field("subscriber", &self.subscriber)
            .field("event_type", &self.event_type())
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
