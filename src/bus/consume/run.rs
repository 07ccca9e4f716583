//! What a claim lends to the lease loop.

use std::sync::Arc;

use super::blocked_tenants::LimitTerms;
use super::leases::RunLease;
use crate::store::{Row, StoredEvent};
use crate::worker::{LeasedWork, Permit};

/// A head, and the followers under its lease.
pub(crate) struct Run {
    pub(super) items: Vec<Item>,
    /// Whether the run was found through hints instead of a scan, which means that its subscriber
    /// is keeping up.
    pub(super) was_hinted: bool,
    /// The probation permit, which is held until the run's suspects have been settled.
    pub(super) permit: Option<Permit>,
}

impl LeasedWork for Run {
    type LeaseId = RunLease;
}

/// A delivery and its event, unless somebody deleted that.
pub(super) struct Item {
    pub(super) row: Row,
    pub(super) event: Option<Arc<StoredEvent>>,
    /// The subscription's generation and limit terms at the time of the claim.
    pub(super) generation: u32,
    pub(super) terms: LimitTerms,
}

impl Item {
    pub fn has_type_of(&self, other: &Self) -> bool {
        self.row.subscribed_as() == other.row.subscribed_as()
    }
}
