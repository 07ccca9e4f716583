//! How long finished work is kept.

use std::time::Duration;

use crate::clock::Timestamp;
use crate::store::{DeliveryState, Row};
use crate::{Result, limits};

/// How long finished deliveries are kept, and with them their events.
///
/// The default is 7 days, and 30 days for dead letters. Held ones are never purged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    pub(super) finished: Duration,
    dead: Duration,
    pub(super) batch_size: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self::new(Self::FINISHED, Self::DEAD)
    }
}

impl Retention {
    pub(crate) const FINISHED: Duration = Duration::from_hours(7 * 24);
    pub(crate) const DEAD: Duration = Duration::from_hours(30 * 24);

    /// Keeps completed and cancelled deliveries for `finished`, and dead letters for `dead`, which
    /// must not be shorter.
    pub fn new(finished: Duration, dead: Duration) -> Self {
        Self { finished, dead, batch_size: 500 }
    }

    /// About how many deliveries one transaction deletes. The default is 500.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        limits::check_range("purge batch size", self.batch_size, 1..=5000)?;
        limits::check_range("retention", self.finished, Duration::ZERO..=limits::DELAY)?;
        limits::check_range("retention of dead letters", self.dead, self.finished..=limits::DELAY)
    }

    /// The time from which the usual retention would let the row go, if it is finished.
    pub(super) fn quiet_since(&self, row: &Row) -> Option<Timestamp> {
        let longer = if row.state == DeliveryState::Dead {
            self.dead - self.finished
        } else {
            Duration::ZERO
        };
        Some(row.finished_at.filter(|_| row.state.is_finished())? + longer)
    }
}
