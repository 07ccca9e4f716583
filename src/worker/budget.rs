//! How much one claim may take.

use std::time::Duration;

/// About this much work is prefetched for each slot, and a run or a slice lasts about this long.
pub(super) const HORIZON: Duration = Duration::from_millis(250);

/// A claim of up to this many items is small.
pub(super) const SMALL_CLAIM_ITEMS: usize = 64;

/// How much one claim may take. The first item may exceed `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    pub items: usize,
    pub items_per_run: usize,
    pub bytes: usize,
    pub bytes_per_run: usize,
    pub long_runs: LongRuns,
}

/// The larger limits that apply if every due run can start at once. No other work is waiting for
/// the slots then, and a slow key does not need one claim for each of its items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LongRuns {
    pub free_slots: usize,
    pub items: usize,
    pub items_per_run: usize,
}

impl Budget {
    /// Whether the claim is small enough to bypass the queue for the worker's capacity.
    pub fn is_small(self) -> bool {
        self.items <= SMALL_CLAIM_ITEMS
    }

    pub(super) fn at_most(self, items: usize) -> Self {
        if self.items <= items {
            self
        } else {
            Self { items, long_runs: LongRuns::default(), ..self }
        }
    }

    #[cfg(test)]
    pub const fn example(items: usize, bytes: usize) -> Self {
        let long_runs = LongRuns { free_slots: 0, items: 0, items_per_run: 0 };
        Self { items, items_per_run: 256, bytes, bytes_per_run: 99, long_runs }
    }
}
