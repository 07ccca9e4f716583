//! How many deliveries share the next call or commit, while some of them fail.
//!
//! Only a delivery that fails by itself is charged, so a failure of several starts a search for it. If
//! the first few that are tried by themselves all fail, the fault is not theirs, and the rest back off.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use crate::common::clock::Timestamp;
use crate::common::task::lock;

/// So many lone failures of a batch handler in a row look like an outage.
const SAMPLES: u32 = 3;
/// Once the handler has succeeded it takes more, since bad events are then the likelier cause.
const SAMPLES_AFTER_SUCCESS: u32 = 5 * SAMPLES;
const LEAST_BACKOFF: Duration = Duration::from_secs(1);
const MOST_BACKOFF: Duration = Duration::from_secs(30);

/// The sizes within one slice.
pub(super) struct Bisection {
    most: usize,
    size: usize,
    /// The sizes that come first, because they narrow down a failure.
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

    /// Whether it must go on for a failure to be charged.
    pub fn is_under_way(&self) -> bool {
        !self.planned.is_empty()
    }

    pub fn succeeded(&mut self) {
        self.samples_left = SAMPLES;
        self.planned.pop_front();
        self.size = self.most.min(2 * self.size);
    }

    /// So many failed together, and nothing tells over which.
    pub fn halve(&mut self, failed: usize) {
        self.size = failed.div_ceil(2);
        self.planned = [self.size; 2].into();
    }

    /// The culprit is known, and runs by itself after the so many that came `before` it.
    pub fn isolate(&mut self, before: usize) {
        self.planned = [before, 1].into_iter().filter(|size| *size > 0).collect();
    }

    /// Shares nothing larger for the rest of the slice.
    pub fn limit(&mut self, most: usize) {
        *self = Self::new(most.clamp(1, self.most));
    }

    pub fn end(&mut self) {
        self.planned.clear();
    }

    /// A batch handler has failed over one event. Says whether this slice has taken its samples.
    pub fn failed_alone(&mut self) -> bool {
        self.end();
        self.size = 1;
        self.samples_left = self.samples_left.checked_sub(1).unwrap_or(SAMPLES - 1);
        // The last samples are taken however slow they are, or the next slice would begin the search anew.
        self.planned.extend((1..SAMPLES).contains(&self.samples_left).then_some(1));
        self.samples_left == 0
    }
}

/// Of so many runs, how many to skip for the next sample. Bad events often lie together.
pub(super) fn stride(runs: usize) -> usize {
    runs * 2 / 5
}

/// For each event type, the lone failures of its batch handler since that last succeeded.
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

    /// Adds a failure. If the streak looks like an outage, says until when to back off: for as long again
    /// as it has lasted.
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
