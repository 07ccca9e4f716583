//! How an attempt ended, for deliveries, mail and records alike.

use crate::Failure;
use crate::common::clock::Timestamp;

/// What becomes of work after one attempt. Each source stores it in its own way, and counts it with
/// `Report::count`.
#[derive(Clone)]
pub(crate) enum Outcome {
    Done,
    /// The attempt failed and is charged. The next one is due at `due_at`.
    Retry {
        due_at: Timestamp,
        failure: Failure,
    },
    /// The work waits until `due_at`, and no attempt is charged. With `is_outage`, a service that
    /// the work depends on is down.
    Defer {
        due_at: Timestamp,
        reason: Failure,
        is_outage: bool,
    },
    /// The attempt failed, and no other follows.
    Dead(Failure),
    /// The attempt was cut short through no fault of the work, which is given back as it was.
    Interrupted,
}

impl Outcome {
    /// When the work is due again, if it has been put off.
    pub fn due_at(&self) -> Option<Timestamp> {
        match self {
            Self::Retry { due_at, .. } | Self::Defer { due_at, .. } => Some(*due_at),
            Self::Done | Self::Dead(_) | Self::Interrupted => None,
        }
    }
}
