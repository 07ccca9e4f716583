//! What the loop needs from a source of work.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::Notify;

use super::{Admission, Control, Downstream, Headroom, Leased, Meter, Slot};
use crate::common::clock::{TimeSource, Timestamp};
use crate::{Error, Result, limits};

/// A claim that has taken all the due work is followed by another after this long at the latest.
pub(super) const FOLLOW_UP: Duration = Duration::from_millis(50);

/// Lends runs to the loop.
#[async_trait]
pub(crate) trait Source: Send + Sync + 'static {
    /// Identifies a lease in the store.
    type LeaseId: Clone + Send + Sync + 'static;
    type Run: Send + Sync + 'static;

    fn settings(&self) -> &SourceSettings;

    /// Present if its handlers may use the connections that its leases depend on.
    fn headroom(&self) -> Option<&Arc<Headroom>> {
        None
    }

    /// Leases the due work that is admitted. It must give back any lease that it does not return.
    async fn claim(&self, admission: Admission, control: &Arc<Control>) -> Result<Claimed<Self>>;

    /// Extends the leases that have not expired. Returns for each lease whether it is still held,
    /// or `None` if it could not be written.
    async fn renew(
        &self,
        lease_ids: &[Self::LeaseId],
        until: Timestamp,
    ) -> Result<Vec<Option<bool>>>;

    /// Runs and settles a slice of runs. It may free its slot before it settles.
    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, slot: Slot);

    /// Ends leases at no cost to their work.
    async fn give_back(&self, lease_ids: &[Self::LeaseId]) -> Result<()>;

    /// Repairs one page of what crashes left behind, independently of claims. Returns whether it
    /// did anything.
    async fn recover(&self, control: &Control) -> Result<bool>;
}

/// How the loop treats a source.
pub(crate) struct SourceSettings {
    /// Names the source in logs.
    pub name: String,
    pub meter: Arc<Meter>,
    pub downstream: Arc<Downstream>,
    pub concurrency: usize,
    /// How many items one slot takes at once, from several runs. The measured speed picks a size in
    /// this range. At a size of 1, a slot takes one run.
    pub slice: RangeInclusive<usize>,
    /// Whether to claim ahead of free slots.
    pub prefetch: bool,
    /// Whether to keep each tenant from taking all the slots.
    pub shares_slots: bool,
    pub timing: Timing,
    pub clock: Arc<dyn TimeSource>,
    /// A hint that there may be work. Polling is the fallback.
    pub wake: Arc<Notify>,
}

/// The periods that every source has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    pub lease: Duration,
    pub poll: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self { lease: Duration::from_secs(30), poll: Duration::from_secs(1) }
    }
}

impl Timing {
    pub fn check(&self) -> Result<()> {
        limits::check_range("lease", self.lease, Duration::from_millis(100)..=limits::WAIT)?;
        limits::check_range("poll interval", self.poll, Duration::from_millis(10)..=limits::WAIT)
    }

    /// The longest that a transactional handler may run. Its lease cannot be renewed meanwhile.
    pub fn transaction_timeout(&self) -> Duration {
        self.lease * 2 / 3
    }

    pub fn check_transaction_timeout(&self, timeout: Duration) -> Result<()> {
        if timeout <= self.transaction_timeout() {
            return Ok(());
        }
        let problem = format!(
            "{timeout:?} is more than two thirds of the lease, {:?}, which cannot be renewed during \
             a transaction; lower the timeout or raise the lease",
            self.lease
        );
        Err(Error::invalid("timeout", problem))
    }

    /// The time between two looks for expired leases.
    pub fn recovery_interval(&self) -> Duration {
        (self.lease / 4).min(Duration::from_secs(5))
    }
}

/// The settings that all workers have, for a type with the fields `timing` and `change_stream`.
macro_rules! worker_settings {
    () => {
        /// How long the work of a worker that died stays untouched. Leases are renewed by
        /// themselves. The default is 30 seconds.
        pub fn lease(mut self, lease: std::time::Duration) -> Self {
            self.timing.lease = lease;
            self
        }

        /// How often the worker looks for work that nothing woke it for. The default is a second.
        pub fn poll_interval(mut self, interval: std::time::Duration) -> Self {
            self.timing.poll = interval;
            self
        }

        /// Opens no change stream. Work from other processes then waits for the next poll.
        pub fn without_change_stream(self) -> Self {
            Self { change_stream: false, ..self }
        }
    };
}
pub(crate) use worker_settings;

/// What a claim brought.
pub(crate) struct Claimed<S: Source + ?Sized> {
    pub runs: Vec<Leased<S>>,
    /// Whether it left due work behind.
    pub backlog: bool,
    /// When to look again, if that is sooner than the next poll.
    pub again_in: Option<Duration>,
    /// Whether due work waits for a rate limit.
    pub is_limited: bool,
}

impl<S: Source + ?Sized> Claimed<S> {
    pub fn nothing() -> Self {
        Self { runs: Vec::new(), backlog: false, again_in: None, is_limited: false }
    }

    /// For a source that cannot be sure whether due work is left. With `seem_all`, the runs are
    /// probably all that was due, and the next claim waits a moment. Otherwise live traffic would
    /// cost an empty claim after each item.
    pub fn of(runs: Vec<Leased<S>>, seem_all: bool) -> Self {
        Self {
            runs,
            backlog: !seem_all,
            again_in: seem_all.then_some(FOLLOW_UP),
            is_limited: false,
        }
    }

    /// An empty claim, because a rate limit allows nothing for the next `wait`.
    pub fn limited(wait: Duration) -> Self {
        Self { again_in: Some(wait), is_limited: true, ..Self::nothing() }
    }
}
