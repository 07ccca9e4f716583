//! Every way in which a delivery changes.

use uuid::Uuid;

use super::{DeliveryState, LeaseMark, Replayed, Target};
use crate::Failure;
use crate::clock::Timestamp;

/// An effect on those targets that pass a guard.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub targets: Vec<Target>,
    pub guard: Guard,
    pub effect: Effect,
}

impl Change {
    /// Gathers single changes into as few as there are different ones.
    pub fn group(singles: impl IntoIterator<Item = (Target, Guard, Effect)>) -> Vec<Self> {
        let mut changes = Vec::<Self>::new();
        for (target, guard, effect) in singles {
            match changes.iter_mut().find(|change| change.guard == guard && change.effect == effect)
            {
                Some(change) => change.targets.push(target),
                None => changes.push(Self { targets: vec![target], guard, effect }),
            }
        }
        changes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    /// Pending and due, and suspect or not as it was when it was read.
    Due {
        suspect: bool,
    },
    /// Running under this token. A lease that has expired counts until somebody recovers it.
    Holder(Uuid),
    /// Running under this token, and not expired.
    LiveHolder(Uuid),
    /// Running under this token, and expired.
    ExpiredHolder(Uuid),
    In(DeliveryState),
    /// Pending, by a replay's hand.
    PendingReplay,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Lease(LeaseMark),
    /// Moves a lease's end, and names another session if one is given.
    Extend {
        until: Timestamp,
        session: Option<Uuid>,
    },
    /// Pending again, as if it had never been leased.
    Release,
    /// Completed, with one more attempt.
    Complete,
    /// Pending again, and no longer suspect. A failure spends an attempt.
    Reschedule {
        due_at: Timestamp,
        failure: Option<Failure>,
    },
    /// Dead or held, with one more attempt.
    Fail {
        hold: bool,
        failure: Failure,
    },
    /// Pending again and suspect, after its lease expired. A failure counts as a crash.
    Recover {
        crash: Option<Failure>,
    },
    /// Dead or held, with one more crash.
    Crash {
        hold: bool,
        failure: Failure,
    },
    /// Suspect, after the expiry of the lease before it. If that was a suspect's, it has a crash.
    Suspect {
        again: bool,
    },
    /// Dead, by an operator's hand.
    Bury(Failure),
    Cancel,
    /// Pending, with fresh attempts. It is due now, unless it keeps a delay that has not ended.
    Requeue {
        keyed: bool,
        keeps_delay: bool,
    },
    /// Due now. It keeps its attempts.
    RunNow,
    /// The same as a requeue, for a completed row.
    Rerun {
        keyed: bool,
        replayed: Replayed,
    },
    Park,
    Unpark,
    /// Changes nothing that matters, but conflicts with any other writer.
    Touch,
}
