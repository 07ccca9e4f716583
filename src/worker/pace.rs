//! How much to claim, from the measured speed of the work.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Budget, SourceSettings};
use crate::common::task::DATABASE_WAIT;

/// A slot holds about this much work in advance, and a run lasts about this long.
const HORIZON: Duration = Duration::from_millis(250);
/// The runs of one slice wait for each other, so it lasts about this long.
const SLICE_TIME: Duration = Duration::from_millis(100);

const MAX_CLAIM_ITEMS: usize = 1024;
/// Below this, the size of a claim is not what makes it slow.
const SMALL_CLAIM_ITEMS: usize = 64;
const MAX_RUN_ITEMS: usize = 256;
const MAX_CLAIM_BYTES: usize = 8 * 1024 * 1024;
/// A run whose handler hangs keeps its bytes, so it may have only a few.
const MAX_RUN_BYTES: usize = 512 * 1024;
/// The items that wait for a slot or for their settlement. Those in slots are bounded by the slots.
const MAX_WAITING_ITEMS: usize = 2 * MAX_CLAIM_ITEMS;
/// All that a source holds, from the claim until it is settled.
const MAX_HELD_BYTES: usize = 4 * MAX_CLAIM_BYTES;

/// What a source holds at the moment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub busy_slots: usize,
    pub items_in_slots: usize,
    pub queued_items: usize,
    pub held_items: usize,
    pub held_bytes: usize,
}

pub(super) struct Pace {
    concurrency: usize,
    slice: RangeInclusive<usize>,
    prefetch: bool,
    /// By the handlers' own time. It sizes slices and runs, which spread the cost of a commit: by
    /// the slots' time, a slow commit would keep them too small to do that.
    handlers: Speed,
    /// By the slots' time. It says how much will start soon.
    slots: Speed,
    /// By the claims' own time.
    most_items: usize,
}

/// Recent items, and the seconds that they took. Both fade with each sample.
#[derive(Clone, Copy, Default)]
struct Speed {
    items: f64,
    seconds: f64,
}

impl Speed {
    fn record(&mut self, items: usize, elapsed: Duration) {
        self.items = self.items * 0.75 + items as f64;
        self.seconds = self.seconds * 0.75 + elapsed.as_secs_f64();
    }

    /// Unmeasured work counts as slow.
    fn items_in(self, span: Duration) -> usize {
        ((span.as_secs_f64() * self.items / self.seconds.max(1e-9)) as usize).min(MAX_CLAIM_ITEMS)
    }
}

impl Pace {
    pub fn new(settings: &SourceSettings) -> Self {
        let SourceSettings { concurrency, prefetch, .. } = settings;
        let slice = settings.slice.clone();
        Self {
            concurrency: *concurrency,
            slice,
            prefetch: *prefetch,
            handlers: Speed::default(),
            slots: Speed::default(),
            most_items: MAX_CLAIM_ITEMS,
        }
    }

    pub fn record(&mut self, items: usize, in_handlers: Duration, in_slot: Duration) {
        if items > 0 {
            self.handlers.record(items, in_handlers);
            self.slots.record(items, in_slot);
        }
    }

    /// A claim that outlasts its lease or its timeout brings nothing, and nor would the next one.
    pub fn record_claim(&mut self, took: Duration, lease: Duration) {
        let was_slow = took > lease.min(DATABASE_WAIT) / 2;
        let most = if was_slow { self.most_items / 4 } else { self.most_items * 5 / 4 };
        self.most_items = most.clamp(SMALL_CLAIM_ITEMS, MAX_CLAIM_ITEMS);
    }

    /// Claims ahead no more, because claimed work had to wait far longer than planned.
    pub fn forget(&mut self) {
        self.slots = Speed::default();
    }

    pub fn slice_items(&self) -> usize {
        self.handlers.items_in(SLICE_TIME).clamp(*self.slice.start(), *self.slice.end())
    }

    /// What to claim now, if anything.
    pub fn budget(&self, load: Load) -> Option<Budget> {
        let within_horizon = |speed: Speed| if self.prefetch { speed.items_in(HORIZON) } else { 0 };
        let ahead = (within_horizon(self.slots) * self.concurrency).min(self.most_items);
        let idle = self.concurrency.saturating_sub(load.busy_slots);
        let items = (idle * self.slice_items() + ahead)
            .saturating_sub(load.queued_items)
            .min(
                MAX_WAITING_ITEMS
                    .saturating_sub(load.held_items.saturating_sub(load.items_in_slots)),
            )
            .min(self.most_items);
        // Small top-ups would cost as many round trips as full claims.
        let worthwhile = items >= (ahead / 2).max(1);
        let fits = load.held_bytes + MAX_CLAIM_BYTES <= MAX_HELD_BYTES;
        (worthwhile && fits).then_some(Budget {
            items,
            items_per_run: within_horizon(self.handlers)
                .max(*self.slice.start())
                .min(MAX_RUN_ITEMS),
            bytes: MAX_CLAIM_BYTES,
            bytes_per_run: MAX_RUN_BYTES,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pace(per_item: Option<Duration>) -> Pace {
        let mut speed = Speed::default();
        if let Some(time) = per_item {
            speed.record(1, time);
        }
        let handlers = speed;
        let slots = speed;
        let most_items = MAX_CLAIM_ITEMS;
        Pace { concurrency: 8, slice: 1..=64, prefetch: true, handlers, slots, most_items }
    }

    #[test]
    fn quick_handlers_share_a_commit_however_slow_that_is() {
        let mut pace = pace(None);
        pace.record(1, Duration::from_millis(1), Duration::from_millis(400));
        let budget = pace.budget(Load { busy_slots: 7, ..Load::default() }).unwrap();
        assert_eq!((pace.slice_items(), budget.items), (64, 64));
    }

    #[test]
    fn slow_or_unmeasured_work_is_claimed_for_idle_slots_only() {
        for pace in [pace(None), pace(Some(Duration::from_secs(1)))] {
            let budget = pace.budget(Load { busy_slots: 5, ..Load::default() }).unwrap();
            assert_eq!((budget.items, budget.items_per_run, pace.slice_items()), (3, 1, 1));
            assert_eq!(pace.budget(Load { busy_slots: 8, ..Load::default() }), None);
        }
    }

    #[test]
    fn claims_shrink_while_they_use_up_their_lease_or_timeout_and_then_grow_again() {
        let short = DATABASE_WAIT / 10;
        let long = DATABASE_WAIT * 10;
        for (lease, allowed) in [(short, short), (long, DATABASE_WAIT)] {
            let mut pace = pace(Some(Duration::ZERO));
            let sizes = [0.4, 0.9, 1.3, 1.3, 0.1, 0.1].map(|share| {
                pace.record_claim(allowed.mul_f64(share), lease);
                pace.budget(Load::default()).unwrap().items
            });
            assert_eq!(sizes, [1024, 256, 64, 64, 80, 100], "{lease:?}");
        }
    }

    #[test]
    fn long_runs_that_hang_leave_the_other_slots_working() {
        let hung = 7 * MAX_RUN_ITEMS;
        let load = Load {
            busy_slots: 7,
            items_in_slots: hung,
            held_items: hung,
            held_bytes: 7 * MAX_RUN_BYTES,
            queued_items: 0,
        };
        assert!(pace(Some(Duration::ZERO)).budget(load).is_some());
    }

    #[test]
    fn fast_work_is_claimed_by_the_hundreds_within_the_bounds() {
        let pace = pace(Some(Duration::ZERO));
        assert_eq!(pace.budget(Load::default()).unwrap().items, MAX_CLAIM_ITEMS);
        assert_eq!(pace.budget(Load { held_items: MAX_WAITING_ITEMS, ..Load::default() }), None);
        assert_eq!(pace.budget(Load { held_bytes: MAX_HELD_BYTES - 1, ..Load::default() }), None);
    }
}
