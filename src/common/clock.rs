//! Time: the clock that leases and delays follow, and a stopwatch that survives a host's sleep.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use tokio::time::Instant;

use crate::Result;

/// The time that leases, delays and retention follow.
///
/// A MongoDB store follows its server unless it is given a clock. Pass one in tests only: workers
/// whose clocks disagree take each other's leases.
pub trait Clock: Send + Sync + 'static {
    /// The current time.
    fn now(&self) -> SystemTime;
}

/// A source of time that may have to query a server.
#[async_trait]
pub(crate) trait TimeSource: Send + Sync + 'static {
    /// The current estimate, without a query. If the host's clocks disagree, it errs on the late
    /// side, so that a lease looks shorter than it is.
    fn now(&self) -> Timestamp;

    /// Like [`now`](Self::now), but errs on the early side. Use it to compute a future time that is
    /// stored when the caller cannot wait for [`synced`](Self::synced). After a forward jump of the
    /// host's clock, `now` would put that time too late, and delay the work by the size of the
    /// jump.
    fn steady(&self) -> Timestamp {
        self.now()
    }

    /// The time to write into the store, measured again first if the estimate is stale.
    async fn synced(&self) -> Result<Timestamp> {
        Ok(self.now())
    }

    /// Marks the estimate as stale, since another server may be answering by now.
    fn invalidate(&self) {}
}

impl TimeSource for Arc<dyn Clock> {
    fn now(&self) -> Timestamp {
        Clock::now(&**self).into()
    }
}

/// Milliseconds since 1970, as MongoDB keeps them. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Timestamp(pub i64);

impl Timestamp {
    /// The last second of the year 9999.
    pub const NEVER: Self = Self(253_402_300_799_000);

    /// The time from `earlier` to `self`, or zero if `earlier` is in fact later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(millis(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH.checked_add(time.since(Timestamp(0))).unwrap_or(UNIX_EPOCH)
    }
}

/// What this host's clock shows.
pub(crate) fn wall_time() -> SystemTime {
    #[cfg(feature = "testing")]
    if let Some(process) = crate::common::task::process::Process::current() {
        return process.wall_time();
    }
    SystemTime::now()
}

/// Measures elapsed time without ever underestimating it. The monotonic clock stands still while a
/// host sleeps, and the wall clock can be set back, so both are read and the longer span counts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stopwatch {
    monotonic: Instant,
    wall: SystemTime,
}

impl Stopwatch {
    pub fn start() -> Self {
        Self { monotonic: Instant::now(), wall: wall_time() }
    }

    pub fn elapsed(&self) -> Duration {
        self.monotonic.elapsed().max(wall_time().duration_since(self.wall).unwrap_or_default())
    }

    /// The elapsed time by the monotonic clock alone.
    pub fn steadily_elapsed(&self) -> Duration {
        self.monotonic.elapsed()
    }

    /// How far the wall clock has run ahead of the monotonic one.
    pub fn jump(&self) -> Duration {
        self.elapsed().saturating_sub(self.monotonic.elapsed())
    }

    /// This stopwatch as it reads after the wall clock alone moved on by `span`.
    #[cfg(test)]
    pub fn after_wall_jump(self, span: Duration) -> Self {
        Self { wall: self.wall - span, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopwatch_counts_the_time_a_host_slept() {
        let hour = Duration::from_secs(3600);
        let watch = Stopwatch::start().after_wall_jump(hour);
        assert!(watch.elapsed() >= hour);
        assert!(watch.jump() > hour / 2);
    }

    #[test]
    fn timestamps_saturate() {
        assert_eq!(Timestamp(5) + Duration::MAX, Timestamp(i64::MAX));
        assert_eq!(Timestamp(5).since(Timestamp(9)), Duration::ZERO);
        assert_eq!(SystemTime::from(Timestamp(-1)), UNIX_EPOCH);
    }
}
