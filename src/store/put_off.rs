//! Deliveries that a worker has put off: since when they wait, and why.

use serde::Deserialize;
use uuid::Uuid;

use crate::common::clock::Timestamp;

use crate::Failure;
use crate::mongo::{optional_failure, optional_uuid};

/// The mark of a delivery that has been tried and is not done. It goes when the delivery ends or is requeued.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(crate) struct PutOff {
    /// When the delivery was first due, or when it became a dead letter that awaits its hook.
    pub since: Timestamp,
    pub cause: PutOffCause,
    /// What the handler or the hook last answered, unless that is among the delivery's charged failures.
    #[serde(default, deserialize_with = "optional_failure")]
    pub answer: Option<Failure>,
    /// The session of a call of the hook that has begun and not ended.
    #[serde(default, deserialize_with = "optional_uuid")]
    pub session: Option<Uuid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum PutOffCause {
    /// It has failed, and was charged an attempt.
    Retry,
    /// Its handler has asked to come back later.
    Deferred,
    /// Its handler has said that the downstream is away.
    Outage,
    /// It is a dead letter, and holds its key until its hook has committed.
    Hook,
}

impl PutOff {
    pub fn new(cause: PutOffCause, since: Timestamp) -> Self {
        Self { since, cause, answer: None, session: None }
    }
}

/// A search among one subscriber's deliveries that are put off for one cause.
pub(crate) struct PutOffQuery<'a> {
    pub subscriber: &'a str,
    pub cause: PutOffCause,
    /// Deliveries that have been waiting since before this time are left out.
    pub since: Timestamp,
    /// If present, only those that are due by this time and filed under these types.
    pub due: Option<(Timestamp, &'a [String])>,
    pub limit: usize,
}
