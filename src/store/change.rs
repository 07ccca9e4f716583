//! Every way in which a delivery changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use uuid::Uuid;

use super::{DeliveryState, LeaseMark, PutOff, Replayed, Route, Target};
use crate::Failure;
use crate::common::clock::Timestamp;

/// An effect on those targets that pass a guard.
#[derive(Clone, Debug)]
pub(crate) struct Change {
    pub targets: Vec<Target>,
    pub guard: Guard,
    pub effect: Effect,
}

impl Change {
    /// Merges single changes that have the same guard and effect into one change with several
    /// targets.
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
    /// Pending and due, and its suspect flag still has the value that the claim read.
    Due {
        suspect: bool,
    },
    /// Due, and still [fresh](super::Row::is_fresh).
    Fresh,
    /// Running under this token. A lease that has expired counts until somebody recovers it.
    Holder(Uuid),
    /// Running under this token, and not expired.
    LiveHolder(Uuid),
    /// Running under this token, and expired.
    ExpiredHolder(Uuid),
    In(DeliveryState),
    /// Pending, and marked as replayed.
    PendingReplay,
    /// A dead letter that awaits its hook, whose next call is due at exactly this time.
    HookDueAt(Timestamp),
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
    Finish(Finish),
    /// Pending again, and no longer suspect. A failure spends an attempt.
    Reschedule {
        due_at: Timestamp,
        failure: Option<Failure>,
        put_off: PutOff,
    },
    /// Moves the next call of a dead letter's hook.
    RescheduleHook {
        due_at: Timestamp,
        put_off: PutOff,
    },
    /// Pending again and suspect, after its lease expired. A failure counts as a crash.
    Recover {
        crash: Option<Failure>,
    },
    /// Marks a follower as a suspect, after the lease of its head expired. `again` means that the
    /// head was already a suspect, and raises the follower's crash count to at least one.
    Suspect {
        again: bool,
    },
    /// Pending, with its attempts reset. It is due now, unless `keeps_delay` preserves its due
    /// time.
    Requeue {
        keyed: bool,
        keeps_delay: bool,
    },
    /// Due now. It keeps its attempts.
    RunNow,
    /// Like a requeue, but for a completed row, which it marks as replayed.
    Rerun {
        keyed: bool,
        replayed: Replayed,
    },
    /// Changes the name that claims find the row by: to `pattern`, or to `event_type` if there is
    /// no pattern.
    Refile {
        event_type: String,
        pattern: Option<String>,
    },
    Park,
    Unpark,
    /// Moves the row into its tenant's lane.
    MoveToTenantLane,
    /// Overwrites the stored failures, in order to change their texts. `answer` replaces the
    /// failure in the row's put-off mark.
    ReplaceFailures {
        failures: Vec<Failure>,
        answer: Option<Failure>,
    },
    /// Changes nothing that matters, but conflicts with any other writer.
    Touch,
}

impl Effect {
    /// The failures that it stores.
    pub fn failures_mut(&mut self) -> Vec<&mut Failure> {
        use FinalState::{Bury, Crash, Fail};
        match self {
            Self::Finish(Finish(Fail { failure, .. } | Crash { failure, .. } | Bury(failure))) => {
                vec![failure]
            }
            Self::Reschedule { failure, put_off, .. } => {
                failure.iter_mut().chain(&mut put_off.answer).collect()
            }
            Self::RescheduleHook { put_off, .. } => put_off.answer.iter_mut().collect(),
            Self::Recover { crash } => crash.iter_mut().collect(),
            Self::ReplaceFailures { failures, answer } => {
                failures.iter_mut().chain(answer).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// How a delivery ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum FinalState {
    /// Completed, with one more attempt.
    Complete,
    /// Dead or held, with one more attempt.
    Fail {
        end: DeadEnd,
        failure: Failure,
    },
    /// Dead or held, with one more crash.
    Crash {
        end: DeadEnd,
        failure: Failure,
    },
    /// Dead or held, now that its hook has committed.
    HookDone(DeadEnd),
    /// Dead, by an operator's hand.
    Bury(Failure),
    Cancel,
}

/// What a dead letter does with its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadEnd {
    ReleasesKey,
    HoldsKey,
    /// It holds its key at least until its hook has committed. That hook is due now.
    AwaitsHook,
}

impl FinalState {
    pub fn state(&self) -> DeliveryState {
        match (self, self.dead_end()) {
            (Self::Complete, _) => DeliveryState::Completed,
            (Self::Cancel, _) => DeliveryState::Cancelled,
            (_, Some(DeadEnd::HoldsKey | DeadEnd::AwaitsHook)) => DeliveryState::Held,
            (_, Some(DeadEnd::ReleasesKey) | None) => DeliveryState::Dead,
        }
    }

    pub fn awaits_hook(&self) -> bool {
        self.dead_end() == Some(DeadEnd::AwaitsHook)
    }

    fn dead_end(&self) -> Option<DeadEnd> {
        match self {
            Self::Fail { end, .. } | Self::Crash { end, .. } | Self::HookDone(end) => Some(*end),
            Self::Complete | Self::Bury(_) | Self::Cancel => None,
        }
    }
}

/// A final state whose key has been recorded for unparking. Only [`FreedKeys::finish`] creates one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Finish(FinalState);

impl Finish {
    pub fn final_state(&self) -> &FinalState {
        &self.0
    }
}

/// The keys whose head a write finishes. The next delivery of such a key may be parked, and no
/// claim would ever see it unless it is unparked.
///
/// No write can finish a delivery without a `FreedKeys`. After the write, pass it to
/// `Lanes::unpark`. If it is dropped instead, as on any error path, it requests a sweep.
#[derive(Default)]
#[must_use = "the next deliveries of these keys may be parked; pass this to `Lanes::unpark`"]
pub(crate) struct FreedKeys {
    routes: BTreeSet<Route>,
    wants_sweep: Arc<AtomicBool>,
}

impl FreedKeys {
    pub fn new(wants_sweep: Arc<AtomicBool>) -> Self {
        Self { routes: BTreeSet::new(), wants_sweep }
    }

    pub fn finish(&mut self, target: &Target, final_state: FinalState) -> Effect {
        self.add(&target.route);
        Effect::Finish(Finish(final_state))
    }

    pub fn add(&mut self, route: &Route) {
        if route.is_keyed() && !self.routes.contains(route) {
            self.routes.insert(route.clone());
        }
    }

    /// Forgets a key whose next delivery is leased by the same write. Leasing takes that delivery
    /// out of any lane, so it needs no unparking.
    pub fn remove(&mut self, route: &Route) {
        self.routes.remove(route);
    }

    pub fn routes(&self) -> Vec<&Route> {
        self.routes.iter().collect()
    }

    /// Declares that none of the keys has a parked head, so that no sweep is requested.
    pub fn all_clear(mut self) {
        self.routes.clear();
    }
}

impl Drop for FreedKeys {
    fn drop(&mut self) {
        if !self.routes.is_empty() {
            self.wants_sweep.store(true, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finished_key_that_is_not_cleared_asks_for_a_sweep() {
        for (key, is_cleared, expected) in
            [(Some("a"), false, true), (Some("a"), true, false), (None, false, false)]
        {
            let wants_sweep = Arc::<AtomicBool>::default();
            let mut freed = FreedKeys::new(wants_sweep.clone());
            freed.finish(
                &Target { id: "e/s".into(), route: Route::of(key, "e") },
                FinalState::Cancel,
            );
            if is_cleared {
                freed.all_clear()
            } else {
                drop(freed)
            }
            assert_eq!(wants_sweep.load(Ordering::Acquire), expected);
        }
    }
}
