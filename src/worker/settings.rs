//! The settings of a source, which the loop and the source both read.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;

use super::{Downstream, Meter};
use crate::common::clock::TimeSource;
use crate::{Error, Result, limits};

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
