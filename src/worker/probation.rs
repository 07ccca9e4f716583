//! Finding the work that kills its process, without blaming or slowing the rest.
//!
//! An expired lease does not tell which of the items in the process killed it, if any did. So all
//! that it covered become *suspects*, uncharged. They run again a small batch at a time, and mostly
//! pass. If that lease expires too, its items count a crash, and from then on each runs alone.
//!
//! A worker's subscribers, its mail and each of its record queues run their batches of suspects
//! concurrently, so that a slow suspect of one kind blocks no other kind. An innocent item may
//! therefore be charged a crash. But of the items that already have a crash, only one runs in the
//! worker at a time.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Work that is suspected of killing its process is given up at this many crashes.
pub(crate) const MAX_CRASHES: u32 = 3;

/// The most suspects that run together.
pub(crate) const MAX_SUSPECTS: usize = 64;

/// The right to run suspects. It lasts until every clone is dropped.
pub(crate) type Permit = Arc<(OwnedSemaphorePermit, Option<OwnedSemaphorePermit>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// A suspect without a counted crash. It may run beside other slight suspects.
    Slight,
    /// A suspect with a counted crash. No other suspect of its loop runs beside it.
    Strong,
}

impl Suspicion {
    pub fn of(is_suspect: bool, crashes: u32) -> Self {
        match (is_suspect, crashes) {
            (false, _) => Self::None,
            (true, 0) => Self::Slight,
            (true, _) => Self::Strong,
        }
    }

    /// The crash rule: what an expired lease means for work that had this many `crashes` before.
    /// The first expiry only makes the work a suspect. Each expiry of a suspect counts as a crash.
    pub fn after_expiry(self, crashes: u32) -> AfterExpiry {
        let is_crash = self != Self::None;
        let crashes = crashes.saturating_add(is_crash.into());
        AfterExpiry { is_crash, crashes, is_given_up: is_crash && crashes >= MAX_CRASHES }
    }
}

/// What becomes of work whose lease has expired. Unless it is given up, it runs again as a suspect.
pub(crate) struct AfterExpiry {
    /// Whether this expiry counts as a crash.
    pub is_crash: bool,
    /// The work's crashes, including this one.
    pub crashes: u32,
    pub is_given_up: bool,
}

/// The one permit for a strong suspect, which all loops of a worker share.
#[derive(Clone)]
pub(super) struct WorkerProbation(Arc<Semaphore>);

impl Default for WorkerProbation {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

/// Gives one loop its permits.
#[derive(Clone)]
pub(crate) struct Probation {
    of_loop: Arc<Semaphore>,
    /// A strong suspect also holds this permit, which all loops of the worker share.
    of_worker: Arc<Semaphore>,
}

impl Probation {
    pub(super) fn new(worker: &WorkerProbation) -> Self {
        Self { of_loop: Arc::new(Semaphore::new(1)), of_worker: worker.0.clone() }
    }

    pub(super) fn is_free(&self) -> bool {
        self.of_loop.available_permits() > 0 && self.of_worker.available_permits() > 0
    }

    pub(super) fn try_permit(&self, suspicion: Suspicion) -> Option<Permit> {
        let of_loop = self.of_loop.clone().try_acquire_owned().ok()?;
        let of_worker = self.of_worker.clone().try_acquire_owned().ok()?;
        Some(Arc::new((of_loop, (suspicion == Suspicion::Strong).then_some(of_worker))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fourth_expiry_gives_work_up() {
        let (mut suspicion, mut crashes) = (Suspicion::None, 0);
        let expiries = [(); 4].map(|()| {
            let after = suspicion.after_expiry(crashes);
            (suspicion, crashes) = (Suspicion::of(true, after.crashes), after.crashes);
            (after.crashes, after.is_given_up)
        });
        assert_eq!(expiries, [(0, false), (1, false), (2, false), (3, true)]);
    }
}
