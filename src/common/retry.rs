//! The one retry policy: for handlers, mail, transactions and outages.

use std::time::Duration;

use crate::{Result, limits};

/// How often failed work is tried, and how long it waits in between.
///
/// The default is 20 attempts, with waits that double from a second up to an hour.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Retry {
    first: Duration,
    cap: Duration,
    factor: f64,
    jitter: f64,
    attempts: u32,
}

impl Default for Retry {
    fn default() -> Self {
        Self::exponential(Duration::from_secs(1), Duration::from_secs(3600))
    }
}

impl Retry {
    /// Waits `first` after the first failure, and twice as long after each further one, up to `cap`.
    pub const fn exponential(first: Duration, cap: Duration) -> Self {
        Self { first, cap, factor: 2.0, jitter: 0.2, attempts: 20 }
    }

    /// Waits `delay` after every failure.
    pub const fn fixed(delay: Duration) -> Self {
        Self::exponential(delay, delay)
    }

    /// Gives up after the first failure.
    pub const fn never() -> Self {
        Self::fixed(Duration::ZERO).attempts(1)
    }

    /// The attempts in all, the first included. The default is 20.
    pub const fn attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// What each wait is multiplied by to give the next, from 1 to 100. The default is 2.
    pub const fn factor(self, factor: f64) -> Self {
        Self { factor, ..self }
    }

    /// The share of each wait that may be cut off at random, from 0 to 1, so that work which
    /// failed together does not return together. The default is 0.2.
    pub const fn jitter(self, jitter: f64) -> Self {
        Self { jitter, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        limits::check_range("retry attempts", self.attempts, 1..=1_000_000)?;
        limits::check_range("retry factor", self.factor, 1.0..=100.0)?;
        limits::check_range("retry jitter", self.jitter, 0.0..=1.0)?;
        limits::check_range("retry cap", self.cap, Duration::ZERO..=limits::DELAY)?;
        limits::check_range("first retry delay", self.first, Duration::ZERO..=self.cap)
    }

    /// Whether no attempt follows this one. Attempts count from 1.
    pub(crate) fn is_last(&self, attempt: u32) -> bool {
        attempt >= self.attempts
    }

    /// The wait after the given attempt failed.
    pub(crate) fn delay(&self, attempt: u32) -> Duration {
        // Kept finite, as zero times infinity is not a number.
        let growth = self.factor.powf(f64::from(attempt.saturating_sub(1))).min(f64::MAX);
        let full = (self.first.as_secs_f64() * growth).min(self.cap.as_secs_f64());
        let seconds = full * (1.0 - self.jitter * fastrand::f64());
        Duration::try_from_secs_f64(seconds).map_or(self.cap, |delay| delay.min(self.cap))
    }

    /// Like [`delay`](Self::delay), but at least as long as the wait that a provider `asked` for,
    /// which is capped at a day. Up to 10% of jitter is added to the provider's wait, so that the
    /// work does not all return at once.
    #[cfg(feature = "mail")]
    pub(crate) fn delay_beyond(&self, attempt: u32, asked: Duration) -> Duration {
        let asked = asked.min(limits::WAIT);
        self.delay(attempt).max(asked + (asked / 10).mul_f64(fastrand::f64()))
    }
}

/// The backoff for work whose tries are not counted: half the time that the work has already
/// `waited`, from one second up to `at_most`.
pub(crate) fn uncounted_backoff(waited: Duration, at_most: Duration) -> Duration {
    (waited / 2).max(Duration::from_secs(1)).min(at_most)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn waits_double_up_to_the_cap() {
        let retry = Retry::exponential(SECOND, 5 * SECOND).jitter(0.0);
        assert_eq!([1, 2, 3, 4].map(|attempt| retry.delay(attempt).as_secs()), [1, 2, 4, 5]);
    }

    #[test]
    fn late_attempts_stay_within_the_cap_and_are_spread() {
        let retry = Retry::exponential(SECOND, 100 * SECOND).attempts(2000);
        for attempt in [64, 310, 1999, u32::MAX] {
            let delays: Vec<_> = (0..50).map(|_| retry.delay(attempt)).collect();
            assert!(delays.iter().all(|delay| (80 * SECOND..=100 * SECOND).contains(delay)));
            assert!(delays.iter().any(|delay| *delay != delays[0]));
        }
        assert_eq!(Retry::exponential(Duration::ZERO, SECOND).delay(1999), Duration::ZERO);
    }

    #[cfg(feature = "mail")]
    #[test]
    fn a_providers_wait_is_honoured_up_to_a_day() {
        for (asked, least) in [(60 * SECOND, 60 * SECOND), (Duration::MAX, limits::WAIT)] {
            let wait = Retry::fixed(SECOND).delay_beyond(1, asked);
            assert!((least..=least + least / 10).contains(&wait), "{wait:?}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        let retry = Retry::default();
        let inverted = Retry::exponential(2 * SECOND, SECOND);
        for bad in [retry.attempts(0), retry.jitter(f64::NAN), retry.factor(0.5), inverted] {
            assert!(bad.check().is_err(), "{bad:?}");
        }
    }
}
