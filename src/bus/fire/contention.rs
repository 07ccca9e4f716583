//! What a loop does about the keys that other workers have taken.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::Retry;
use crate::store::Route;

/// The pauses while all that is due is in other workers' hands.
const BACKOFF: Retry = Retry::exponential(Duration::from_millis(5), Duration::from_millis(200));

#[derive(Default)]
pub(super) struct Contention {
    /// The keys of the other workers, if the latest lease lost any to those. The next read leaves them out.
    pub left_out: BTreeSet<Route>,
    /// Whether any key has been lost since the last pause.
    has_lost: bool,
    /// When the loop began to wait for other workers, and how often it has paused since.
    waiting: Option<(Instant, u32)>,
}

impl Contention {
    pub fn note_lease(&mut self, has_lost: bool, of_others: BTreeSet<Route>) {
        self.has_lost |= has_lost;
        self.left_out = if has_lost { of_others } else { BTreeSet::new() };
    }

    pub fn note_progress(&mut self) {
        self.waiting = None;
    }

    /// For a loop that has nothing else to do. If it has lost keys, this gives the time at which to look at those
    /// again, unless it has been waiting for longer than its `patience`.
    pub fn pause(&mut self, patience: Duration) -> Option<Instant> {
        self.left_out.clear();
        if !std::mem::take(&mut self.has_lost) {
            self.waiting = None;
            return None;
        }
        let (since, pauses) = self.waiting.get_or_insert((Instant::now(), 0));
        *pauses = pauses.saturating_add(1);
        let pause = BACKOFF.delay(*pauses);
        (since.elapsed().saturating_sub(2 * pause) <= patience).then(|| Instant::now() + pause)
    }
}
