//! How a claim spends its budget: on how many keys, and how deep into each.

use crate::store::Row;
use crate::worker::{Budget, MAX_SUSPECTS};

/// A scan reads at least this many rows, so that a few blocked ones hide nothing.
const MIN_SCAN: usize = 64;
/// How far a key may be served ahead of others that have waited longer.
const MAX_DEPTH: usize = 16;

/// What one claim has taught the next.
pub(super) struct Sizer {
    /// How many deliveries of each key to hope for.
    depth: usize,
    /// How many rows the last scan met that it had to read past.
    pub passed_over: usize,
}

#[derive(Debug, PartialEq)]
pub(super) struct Size {
    pub runs: usize,
    pub scan: usize,
}

impl Sizer {
    pub fn new() -> Self {
        Self { depth: 1, passed_over: 0 }
    }

    pub fn size(&self, budget: Budget) -> Size {
        let depth = self.depth.min(budget.items_per_run);
        let runs = (budget.items / depth).max(budget.items.min(MIN_SCAN));
        Size { runs, scan: runs.max(MIN_SCAN) + self.passed_over }
    }

    /// Only a head needs a lease, so a backlog is cheaper to take from a few keys at length than from
    /// many keys one row each. While runs fill the length that they were allowed, the depth doubles.
    pub fn learn_depth(&mut self, runs: &[Vec<Row>], allowed: usize, has_backlog: bool) {
        let rows: usize = runs.iter().map(Vec::len).sum();
        let keyed: usize = runs.iter().filter(|run| run[0].route().is_keyed()).map(Vec::len).sum();
        let depth = if !has_backlog {
            1
        } else if 4 * keyed > 3 * allowed * runs.len() {
            2 * allowed
        } else {
            rows / runs.len().max(1)
        };
        self.depth = depth.clamp(1, MAX_DEPTH);
    }
}

/// How long the runs under these heads may be: each key's share of the budget.
pub(super) fn run_length(heads: &[&Row], budget: Budget) -> usize {
    let keys = heads.iter().filter(|row| row.route().is_keyed()).count();
    let for_keys = budget.items.saturating_sub(heads.len() - keys);
    let suspects = heads.iter().filter(|row| row.suspect).count();
    let most = MAX_SUSPECTS.checked_div(suspects).unwrap_or(usize::MAX).min(budget.items_per_run);
    for_keys.checked_div(keys).unwrap_or(1).clamp(1, most)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: Budget = Budget { items: 1024, items_per_run: 256, bytes: 0, bytes_per_run: 0 };

    #[test]
    fn full_runs_in_a_backlog_make_the_next_claim_deeper_and_narrower() {
        let run = |length| Vec::from_iter((1..=length).map(|n| Row::example(&format!("a{n}"))));
        let mut sizer = Sizer::new();
        let claims = [(1, 1, true), (4, 4, true), (3, 8, true), (99, 99, true), (4, 4, false)];
        let runs = claims.map(|(length, allowed, has_backlog)| {
            sizer.learn_depth(&[run(length)], allowed, has_backlog);
            sizer.size(BUDGET).runs
        });
        assert_eq!(runs, [512, 128, 341, 64, 1024]);
        sizer.passed_over = 10;
        assert_eq!(sizer.size(Budget { items: 3, ..BUDGET }), Size { runs: 3, scan: 74 });
    }

    #[test]
    fn keys_share_what_unkeyed_rows_leave_and_suspects_stay_few() {
        let [a, b, unkeyed] = ["a1", "b1", "1"].map(Row::example);
        assert_eq!(run_length(&[&a, &b, &unkeyed], Budget { items: 21, ..BUDGET }), 10);
        assert_eq!(run_length(&[&a], BUDGET), 256);
        assert_eq!(run_length(&[&a, &Row { suspect: true, ..b }], BUDGET), MAX_SUSPECTS);
    }
}
