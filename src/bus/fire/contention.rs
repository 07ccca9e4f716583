//! How a firing loop backs off from the keys that other workers have leased.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::Retry;
use crate::store::Route;

/// The backoff while other workers have leased all the keys that are due.
const BACKOFF: Retry = Retry::exponential(Duration::from_millis(5), Duration::from_millis(200));

#[derive(Default)]
pub(super) struct Contention {
    /// The keys that other workers have leased, which the next read leaves out. It is empty unless
    /// this loop's latest lease lost a key to another worker.
    pub left_out: BTreeSet<Route>,
    /// Whether another worker has won any key since the last pause.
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

    /// Called when the loop has nothing else to do. If it has lost keys to other workers, this
    /// returns when to try those keys again. Returns `None` if it has lost none, or has already
    /// waited longer than `patience`.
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
