//! Decides how many deliveries share the next call or commit, in order to isolate a failing one.
//!
//! A delivery is charged only when it fails alone, so a batch that fails is bisected. If the first
//! few deliveries that are tried alone (the *samples*) all fail, the cause is probably an outage,
//! and the rest back off.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use crate::common::clock::Timestamp;
use crate::common::task::lock;

/// This many single-event failures of a batch handler in a row look like an outage.
const SAMPLES: u32 = 3;
/// The threshold once the handler has succeeded. It is higher, since bad events are then the
/// likelier cause.
const SAMPLES_AFTER_SUCCESS: u32 = 5 * SAMPLES;
const LEAST_BACKOFF: Duration = Duration::from_secs(1);
const MOST_BACKOFF: Duration = Duration::from_secs(30);

/// Chooses the batch sizes within one slice.
pub(super) struct Bisection {
    most: usize,
    size: usize,
    /// The sizes of the next batches, which narrow down a failure and go before `size`.
    planned: VecDeque<usize>,
    samples_left: u32,
}

impl Bisection {
    pub fn new(most: usize) -> Self {
        Self { most, size: most, planned: VecDeque::new(), samples_left: SAMPLES }
    }

    pub fn size(&self) -> usize {
        self.planned.front().copied().unwrap_or(self.size)
    }

    /// Whether a failure is still being narrowed down. The slice must then go on, so that the
    /// culprit is charged.
    pub fn is_under_way(&self) -> bool {
        !self.planned.is_empty()
    }

    pub fn succeeded(&mut self) {
        self.samples_left = SAMPLES;
        self.planned.pop_front();
        self.size = self.most.min(2 * self.size);
    }

    /// Halves the size after a batch of `failed` deliveries has failed and the culprit is unknown.
    pub fn halve(&mut self, failed: usize) {
        self.size = failed.div_ceil(2);
        self.planned = [self.size; 2].into();
    }

    /// Plans one batch of the `before` deliveries that precede a known culprit, and then the
    /// culprit alone.
    pub fn isolate(&mut self, before: usize) {
        self.planned = [before, 1].into_iter().filter(|size| *size > 0).collect();
    }

    /// Caps the size at `most` for the rest of the slice.
    pub fn limit(&mut self, most: usize) {
        *self = Self::new(most.clamp(1, self.most));
    }

    pub fn end(&mut self) {
        self.planned.clear();
    }

    /// Records that a batch handler has failed on a single event. Returns whether this slice has
    /// now taken all its samples.
    pub fn failed_alone(&mut self) -> bool {
        self.end();
        self.size = 1;
        self.samples_left = self.samples_left.checked_sub(1).unwrap_or(SAMPLES - 1);
        // Plan the remaining samples, so that they run even in an overdue slice. Otherwise the next
        // slice would begin the bisection again.
        self.planned.extend((1..SAMPLES).contains(&self.samples_left).then_some(1));
        self.samples_left == 0
    }
}

/// How many of the `runs` to skip before the next sample. Bad events are often adjacent, so the
/// samples are spread out.
pub(super) fn stride(runs: usize) -> usize {
    runs * 2 / 5
}

/// For each event type, the single-event failures of its batch handler since the handler last
/// succeeded.
#[derive(Default)]
pub(super) struct Streaks(Mutex<HashMap<String, Streak>>);

#[derive(Default)]
struct Streak {
    since: Option<Timestamp>,
    failures: u32,
    follows_success: bool,
}

impl Streaks {
    /// Whether to try one event first, since a batch would only be halved in vain.
    pub fn is_failing(&self, event_type: &str) -> bool {
        lock(&self.0).get(event_type).is_some_and(|streak| streak.failures >= SAMPLES)
    }

    pub fn end(&self, event_type: &str) {
        lock(&self.0)
            .insert(event_type.into(), Streak { follows_success: true, ..Streak::default() });
    }

    /// Adds a failure. If the streak looks like an outage, returns when the backoff ends. The
    /// backoff is as long as the streak has lasted, within bounds.
    pub fn extend(&self, event_type: &str, now: Timestamp) -> Option<Timestamp> {
        let mut all = lock(&self.0);
        let streak = all.entry(event_type.into()).or_default();
        streak.failures = streak.failures.saturating_add(1);
        let lasted = now.since(*streak.since.get_or_insert(now));
        let is_outage = !streak.follows_success || streak.failures >= SAMPLES_AFTER_SUCCESS;
        is_outage.then(|| now + lasted.clamp(LEAST_BACKOFF, MOST_BACKOFF))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_narrow_down_a_failure_and_then_grow_again() {
        let mut bisection = Bisection::new(8);
        let successes = |bisection: &mut Bisection| {
            [(); 4].map(|()| {
                let size = bisection.size();
                bisection.succeeded();
                size
            })
        };
        bisection.isolate(5);
        assert_eq!(successes(&mut bisection), [5, 1, 8, 8]);
        bisection.halve(5);
        assert_eq!(successes(&mut bisection), [3, 3, 8, 8]);
        assert!(!bisection.failed_alone());
        assert_eq!(successes(&mut bisection), [1, 2, 4, 8]);
        assert_eq!([(); 4].map(|()| bisection.failed_alone()), [false, false, true, false]);
    }
}
