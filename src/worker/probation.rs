//! Finding the work that kills its process, without blaming or slowing the rest.
//!
//! An expired lease does not tell which of the items in the process killed it, if any did. So all
//! that it covered become *suspects*, uncharged. They run again a small batch at a time, and mostly
//! pass. If that lease expires too, its items count a crash, and from then on each runs alone.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most suspects that run together.
pub(crate) const MAX_SUSPECTS: usize = 64;

/// The right to run suspects. It lasts until every clone is dropped.
pub(crate) type Permit = Arc<OwnedSemaphorePermit>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// It may run beside others of its kind.
    Slight,
    /// It has been through a crash as a suspect, and runs alone.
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

/// One permit, for all the parts of a worker.
#[derive(Clone)]
pub(crate) struct Probation(Arc<Semaphore>);

impl Probation {
    pub(super) fn is_free(&self) -> bool {
        self.0.available_permits() > 0
    }

    pub(super) fn try_permit(&self) -> Option<Permit> {
        self.0.clone().try_acquire_owned().ok().map(Arc::new)
    }
}

impl Default for Probation {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}
