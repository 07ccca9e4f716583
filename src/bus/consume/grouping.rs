//! What a transactional subscriber's groups learn from each other: how large to be, and when to take turns.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::MutexGuard;
use tokio::time::{Instant, timeout};

use crate::common::task::lock;

/// A transaction costs about as much as so many quick handlers.
const COMMIT_COST: f64 = 8.0;
/// Failures are remembered for about this many deliveries.
const MEMORY: f64 = 4096.0;
/// A subscriber starts with the credit of so many successes.
const CREDIT: f64 = 512.0;

/// How long groups take turns after a conflict. It doubles while conflicts come back.
const LEAST_TURN_TAKING: Duration = Duration::from_millis(250);
const MOST_TURN_TAKING: Duration = Duration::from_secs(8);
/// Nobody waits longer for a turn, whose holder may hang.
const TURN_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Grouping {
    outcomes: Mutex<Outcomes>,
    /// When the groups began to take turns, and for how long.
    turn_taking: Mutex<Option<(Instant, Duration)>>,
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
            turn_taking: Mutex::default(),
            turn: tokio::sync::Mutex::default(),
        }
    }

    /// A failure undoes half a group on average. This size balances that against the commits.
    pub fn best_size(&self) -> usize {
        let outcomes = lock(&self.outcomes);
        ((2.0 * COMMIT_COST * outcomes.all / outcomes.failed).sqrt() as usize).max(1)
    }

    /// The size of the first group, if so many deliveries should share several. They are all about as
    /// large, since a small remainder would cost a whole commit.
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

    /// A group has conflicted while it had no turn.
    pub fn note_conflict(&self) {
        let mut turn_taking = lock(&self.turn_taking);
        let span = match *turn_taking {
            Some((since, span)) if since.elapsed() < span => return,
            Some((since, span)) if since.elapsed() < 2 * span => MOST_TURN_TAKING.min(2 * span),
            _ => LEAST_TURN_TAKING,
        };
        *turn_taking = Some((Instant::now(), span));
    }

    /// Waits for the others if groups have conflicted of late.
    pub async fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        lock(&self.turn_taking).filter(|(since, span)| since.elapsed() < *span)?;
        timeout(TURN_WAIT, self.turn.lock()).await.ok()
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
    async fn groups_take_turns_for_longer_while_conflicts_come_back() {
        let grouping = Grouping::new();
        assert!(grouping.turn().await.is_none());
        for span in [1, 2, 4].map(|factor| factor * LEAST_TURN_TAKING) {
            grouping.note_conflict();
            tokio::time::advance(span.mul_f32(0.9)).await;
            assert!(grouping.turn().await.is_some());
            tokio::time::advance(span.mul_f32(0.2)).await;
            assert!(grouping.turn().await.is_none());
        }
    }
}
