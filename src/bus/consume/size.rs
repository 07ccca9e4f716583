//! How a claim spends its budget: on how many keys, and how deep into each.

use crate::store::Row;
use crate::worker::{Budget, MAX_SUSPECTS};

/// A scan reads at least this many rows, so that a few blocked ones hide nothing.
pub(super) const MIN_SCAN: usize = 64;
/// How far a key may be served ahead of others that have waited longer.
const MAX_DEPTH: usize = 16;

/// Sizes each claim by the results of the previous one.
pub(super) struct Sizer {
    /// How many deliveries to expect for each key.
    depth: usize,
    /// How many rows the last scan had to read past.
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

    /// Only a head needs a lease, so a backlog is cheaper to take from a few keys at length than
    /// from many keys one row each. While runs fill the length that they were allowed, the depth
    /// doubles.
    pub fn learn_depth(&mut self, runs: &[Vec<Row>], allowed: usize, has_backlog: bool) {
        // Keep the depth. At a depth of 1 the next claim would lease every key, and the one after
        // it would find nothing again.
        if has_backlog && runs.is_empty() {
            return;
        }
        let rows: usize = runs.iter().map(Vec::len).sum();
        let keyed: usize = runs.iter().filter(|run| !run[0].stands_alone()).map(Vec::len).sum();
        let depth = if !has_backlog {
            1
        } else if 4 * keyed > 3 * allowed * runs.len() {
            2 * allowed
        } else {
            rows / runs.len()
        };
        self.depth = depth.clamp(1, MAX_DEPTH);
    }
}

/// The longest run that each of these heads may have: its key's share of the budget. Runs may be
/// longer if nothing else is due (`are_all`) and each head has a free slot.
pub(super) fn run_length(heads: &[&Row], are_all: bool, budget: Budget) -> usize {
    let keys = heads.iter().filter(|row| !row.stands_alone()).count();
    let share = |items: usize, most: usize| {
        items.saturating_sub(heads.len() - keys).checked_div(keys).unwrap_or(1).min(most)
    };
    let mut length = share(budget.items, budget.items_per_run);
    let long = budget.long_runs;
    if are_all && heads.len() <= long.free_slots {
        length = length.max(share(long.items, long.items_per_run));
    }
    let suspects = heads.iter().filter(|row| row.suspect).count();
    length.min(MAX_SUSPECTS.checked_div(suspects).unwrap_or(usize::MAX)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::worker::LongRuns;

    const BUDGET: Budget = Budget::example(1024, 0);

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
    fn a_claim_that_finds_every_key_running_leaves_the_next_as_deep() {
        let mut sizer = Sizer::new();
        sizer.learn_depth(&[vec![Row::example("a1"), Row::example("a2")]], 2, true);
        assert_eq!(sizer.size(BUDGET), Size { runs: 256, scan: 256 });
        sizer.learn_depth(&[], 1, true);
        assert_eq!(sizer.size(BUDGET), Size { runs: 256, scan: 256 });
    }

    #[test]
    fn keys_share_what_unkeyed_rows_leave_and_suspects_stay_few() {
        let [a, b, unkeyed] = ["a1", "b1", "1"].map(Row::example);
        assert_eq!(run_length(&[&a, &b, &unkeyed], true, Budget { items: 21, ..BUDGET }), 10);
        assert_eq!(run_length(&[&a], true, BUDGET), 256);
        assert_eq!(run_length(&[&a, &Row { suspect: true, ..b }], true, BUDGET), MAX_SUSPECTS);
    }

    #[test]
    fn runs_are_long_only_if_nothing_has_to_wait_for_them() {
        let [a, b, c] = ["a1", "b1", "c1"].map(Row::example);
        let long_runs = LongRuns { free_slots: 2, items: 100, items_per_run: 30 };
        let budget = Budget { items: 3, items_per_run: 1, long_runs, ..BUDGET };
        assert_eq!(run_length(&[&a, &b], true, budget), 30);
        assert_eq!(run_length(&[&a, &b], false, budget), 1);
        assert_eq!(run_length(&[&a, &b, &c], true, budget), 1);
    }
}
