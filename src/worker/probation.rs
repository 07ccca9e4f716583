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
}

/// Gives one loop its permits.
#[derive(Clone)]
pub(crate) struct Probation {
    of_loop: Arc<Semaphore>,
    /// A strong suspect also holds this permit, which all loops of the worker share.
    of_worker: Arc<Semaphore>,
}

impl Probation {
    /// Creates the probation for another loop of the same worker.
    pub(super) fn beside(&self) -> Self {
        Self { of_worker: self.of_worker.clone(), ..Self::default() }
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

impl Default for Probation {
    fn default() -> Self {
        Self { of_loop: Arc::new(Semaphore::new(1)), of_worker: Arc::new(Semaphore::new(1)) }
    }
}
