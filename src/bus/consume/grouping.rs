//! What a transactional subscriber's groups learn from each other: how large to be, and when to
//! take turns.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout};

use crate::common::task::lock;
use crate::worker::PATIENCE;

/// A transaction costs about as much as this many calls of a quick handler.
const COMMIT_COST: f64 = 8.0;
/// Failures are remembered for about this many deliveries.
const MEMORY: f64 = 4096.0;
/// A subscriber starts as if it had had this many successes.
const CREDIT: f64 = 512.0;

/// How long groups run one at a time after a conflict. Then they try side by side again.
const TURN_TAKING: Duration = Duration::from_secs(2);

pub(super) struct Grouping {
    outcomes: Mutex<Outcomes>,
    conflicted_at: Mutex<Option<Instant>>,
    turn: tokio::sync::Mutex<()>,
}

struct Outcomes {
    all: f64,
    failed: f64,
}

impl Grouping {
    pub fn new() -> Self {
        Self {
            outcomes: Mutex::new(Outcomes { all: CREDIT, failed: 0.0 }),
            conflicted_at: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// The group size with the least expected cost. Larger groups need fewer commits, but a failure
    /// rolls back half a group on average.
    pub fn best_size(&self) -> usize {
        let outcomes = lock(&self.outcomes);
        ((2.0 * COMMIT_COST * outcomes.all / outcomes.failed).sqrt() as usize).max(1)
    }

    /// The size of the first group if `deliveries` should be split into several, or else `None`.
    /// The groups are about equal in size, since a small remainder would cost a whole commit.
    pub fn first_of_several(&self, deliveries: usize) -> Option<usize> {
        let groups = (deliveries as f64 / self.best_size() as f64).round() as usize;
        (groups > 1).then(|| deliveries.div_ceil(groups))
    }

    pub fn record(&self, completed: usize, failed: usize) {
        let mut outcomes = lock(&self.outcomes);
        let all = outcomes.all + (completed + failed) as f64;
        let fade = (MEMORY / all).min(1.0);
        *outcomes = Outcomes { all: all * fade, failed: (outcomes.failed + failed as f64) * fade };
    }

    /// Records that a group had a write conflict while groups ran concurrently.
    pub fn note_conflict(&self) {
        *lock(&self.conflicted_at) = Some(Instant::now());
    }

    /// After a recent conflict, waits for the lock that makes groups run one at a time. Returns
    /// `None` if there was no conflict, or if the wait times out.
    pub async fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        lock(&self.conflicted_at).filter(|at| at.elapsed() < TURN_TAKING)?;
        timeout(PATIENCE, self.turn.lock()).await.ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_shrink_with_the_share_of_failures_and_grow_back() {
        let grouping = Grouping::new();
        let sizes = [(100, 0), (99, 1), (90, 10), (100, 0)].map(|(completed, failed)| {
            (0..500).for_each(|_| grouping.record(completed, failed));
            grouping.best_size().min(128)
        });
        assert_eq!(sizes, [128, 40, 12, 128]);
    }

    #[test]
    fn deliveries_are_split_evenly() {
        let grouping = Grouping::new();
        assert_eq!(grouping.first_of_several(1024), None);
        (0..500).for_each(|_| grouping.record(99, 1));
        let sizes = [0, 50, 64, 128].map(|deliveries| grouping.first_of_several(deliveries));
        assert_eq!(sizes, [None, None, Some(32), Some(43)]);
    }

    #[tokio::test(start_paused = true)]
    async fn groups_take_turns_for_a_while_after_a_conflict() {
        let grouping = Grouping::new();
        assert!(grouping.turn().await.is_none());
        grouping.note_conflict();
        tokio::time::advance(TURN_TAKING.mul_f32(0.9)).await;
        assert!(grouping.turn().await.is_some());
        tokio::time::advance(TURN_TAKING.mul_f32(0.2)).await;
        assert!(grouping.turn().await.is_none());
    }
}
