//! What the loop needs from a source of work.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{Admission, Control, Headroom, Leased, LeasedWork, Slot, SourceSettings};
use crate::Result;
use crate::common::clock::Timestamp;

/// What identifies a lease in the store of the source `S`.
pub(super) type LeaseIdOf<S> = <<S as Source>::Run as LeasedWork>::LeaseId;

/// Lends runs to the loop.
#[async_trait]
pub(crate) trait Source: Send + Sync + 'static {
    type Run: LeasedWork;

    fn settings(&self) -> &SourceSettings;

    /// Present if its handlers may use the connections that its leases depend on.
    fn headroom(&self) -> Option<&Arc<Headroom>> {
        None
    }

    /// Leases the due work that is admitted. It must give back any lease that it does not return.
    async fn claim(
        &self,
        admission: Admission,
        control: &Arc<Control>,
    ) -> Result<Claimed<Self::Run>>;

    /// Extends the leases that have not expired. Returns for each lease whether it is still held,
    /// or `None` if it could not be written.
    async fn renew(
        &self,
        lease_ids: &[LeaseIdOf<Self>],
        until: Timestamp,
    ) -> Result<Vec<Option<bool>>>;

    /// Runs and settles a slice of runs. It may free its slot before it settles.
    async fn run(self: Arc<Self>, slice: Vec<Leased<Self::Run>>, slot: Slot);

    /// Ends leases at no cost to their work.
    async fn give_back(&self, lease_ids: &[LeaseIdOf<Self>]) -> Result<()>;

    /// Repairs one page of what crashes left behind, independently of claims. Returns whether it
    /// did anything.
    async fn recover(&self, control: &Control) -> Result<bool>;
}

/// What a claim brought.
pub(crate) struct Claimed<R: LeasedWork> {
    pub runs: Vec<Leased<R>>,
    /// Whether it left due work behind.
    pub backlog: bool,
    /// When to look again, if that is sooner than the next poll.
    pub again_in: Option<Duration>,
    /// Whether due work waits for a rate limit.
    pub is_limited: bool,
    /// Whether the source only guesses that it has left no due work behind.
    pub is_unsure: bool,
}

impl<R: LeasedWork> Claimed<R> {
    pub fn nothing() -> Self {
        Self {
            runs: Vec::new(),
            backlog: false,
            again_in: None,
            is_limited: false,
            is_unsure: false,
        }
    }

    /// For a source that cannot be sure whether due work is left. With `seem_all`, the runs are
    /// probably all that was due.
    pub fn of(runs: Vec<Leased<R>>, seem_all: bool) -> Self {
        Self { runs, backlog: !seem_all, is_unsure: seem_all, ..Self::nothing() }
    }

    /// An empty claim, because a rate limit allows nothing for the next `wait`.
    pub fn limited(wait: Duration) -> Self {
        Self { again_in: Some(wait), is_limited: true, ..Self::nothing() }
    }
}
