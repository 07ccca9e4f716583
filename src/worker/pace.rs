//! How much to claim, from the measured speed of the work.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::budget::{HORIZON, SMALL_CLAIM_ITEMS};
use super::shares::{ItemCapacity, Vacancy};
use super::{Budget, LongRuns};
use crate::common::task::DATABASE_WAIT;

/// Rate-limited work must be able to begin within `HORIZON` divided by this.
const PROMPT_PART: usize = 20;

const MAX_CLAIM_ITEMS: usize = 1024;
const MAX_RUN_ITEMS: usize = 256;
const CLAIM_BYTES: RangeInclusive<usize> = 64 * 1024..=8 * 1024 * 1024;
/// The byte budget of the first claim, when the network's speed is still unknown.
const FIRST_CLAIM_BYTES: usize = 512 * 1024;
/// A claim's payloads should arrive within this time.
const LOAD_TIME: Duration = Duration::from_secs(1);
/// A long run lasts as long as this many claims take, which makes the cost of claiming negligible.
const LONG_RUN_CLAIMS: u32 = 64;
const MAX_LONG_RUN: Duration = Duration::from_secs(10);
/// A run whose handler hangs keeps its payloads in memory, so the size of one run is limited.
const MAX_RUN_BYTES: usize = 512 * 1024;
/// The most items that may wait for a slot or for their settlement. Running items are bounded by
/// the number of slots instead.
const MAX_WAITING_ITEMS: usize = 2 * MAX_CLAIM_ITEMS;

/// What a source holds at the moment.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub busy_slots: usize,
    pub items_in_slots: usize,
    pub queued_runs: usize,
    pub queued_items: usize,
    pub held_items: usize,
    pub held_bytes: usize,
}

pub(super) struct Pace {
    concurrency: usize,
    slice: RangeInclusive<usize>,
    prefetch: bool,
    lease: Duration,
    /// The speed measured by the time spent in handlers alone. It sizes slices and runs, which
    /// amortize the cost of a commit. If commits counted too, a slow commit would keep the slices
    /// too small to amortize it.
    handlers: Speed,
    /// The speed measured by the whole time that a slot is held. It predicts how much work will
    /// start soon.
    slots: Speed,
    /// This field and the next two adapt to how long claims take.
    most_items: usize,
    most_bytes: usize,
    long_run: Duration,
    /// The durations of the latest claims that brought work, latest first.
    claim_times: [Option<Duration>; 4],
}

/// A moving average: recent items, and the seconds that they took. Both decay with each sample.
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
    pub fn new(
        concurrency: usize,
        slice: RangeInclusive<usize>,
        prefetch: bool,
        lease: Duration,
    ) -> Self {
        Self {
            concurrency,
            slice,
            prefetch,
            lease,
            handlers: Speed::default(),
            slots: Speed::default(),
            most_items: MAX_CLAIM_ITEMS,
            most_bytes: FIRST_CLAIM_BYTES,
            long_run: HORIZON,
            claim_times: [None; 4],
        }
    }

    pub fn record(&mut self, items: usize, in_handlers: Duration, in_slot: Duration) {
        if items > 0 {
            self.handlers.record(items, in_handlers);
            self.slots.record(items, in_slot);
        }
    }

    /// Adapts the limits to a claim that `took` this long to load `bytes`.
    pub fn record_claim(&mut self, took: Duration, bytes: usize) {
        self.resize_claims(took);
        self.claim_times.rotate_right(1);
        self.claim_times[0] = Some(took);
        let load_time = LOAD_TIME.min(self.lease / 8);
        let fitting = (bytes as f64 * load_time.as_secs_f64() / took.as_secs_f64()) as usize;
        // A small claim that was quick does not show that a larger one would be slow.
        let most =
            if took > load_time { fitting } else { self.most_bytes.max(fitting.min(4 * bytes)) };
        self.most_bytes = most.clamp(*CLAIM_BYTES.start(), *CLAIM_BYTES.end());
        self.long_run = took.saturating_mul(LONG_RUN_CLAIMS).min(MAX_LONG_RUN.min(self.lease / 3));
    }

    pub fn record_failed_claim(&mut self, took: Duration) {
        self.resize_claims(took);
        self.most_bytes = *CLAIM_BYTES.start();
    }

    /// Shrinks claims after a slow one, and otherwise grows them. A claim that outlasts its lease
    /// or its timeout brings nothing, and neither would the next one of that size.
    fn resize_claims(&mut self, took: Duration) {
        let was_slow = took > self.lease.min(DATABASE_WAIT) / 2;
        let most = if was_slow { self.most_items / 4 } else { self.most_items * 5 / 4 };
        self.most_items = most.clamp(SMALL_CLAIM_ITEMS, MAX_CLAIM_ITEMS);
    }

    /// Stops prefetching until the speed is measured again, because claimed work had to wait far
    /// longer than planned.
    pub fn forget(&mut self) {
        self.slots = Speed::default();
    }

    pub fn slice_items(&self) -> usize {
        self.handlers.items_in(HORIZON).clamp(*self.slice.start(), *self.slice.end())
    }

    /// A cautious estimate of a claim's duration: the second longest of the recent ones, so that
    /// one outlier does not count.
    pub fn claim_time(&self) -> Duration {
        let mut times = self.claim_times;
        times.sort_unstable();
        let [.., second, longest] = times;
        second.or(longest).unwrap_or_default()
    }

    fn within_horizon(&self, speed: Speed) -> usize {
        if self.prefetch { speed.items_in(HORIZON) } else { 0 }
    }

    /// How many items to prefetch beyond those that have a slot.
    fn ahead(&self) -> usize {
        (self.within_horizon(self.slots) * self.concurrency).min(self.most_items)
    }

    /// How much more work could start. `urgent` is the number of queued items that go before all
    /// others.
    pub fn vacancy(&self, load: Load, urgent: usize) -> Vacancy {
        let ahead = self.ahead();
        // Allow one rate-limited item to queue if other work is prefetched. That work would
        // otherwise keep every slot busy, and the item would never be claimed.
        let least = usize::from(load.queued_items > urgent && ahead > 0);
        Vacancy {
            slots: self.concurrency.saturating_sub(load.busy_slots),
            usual: ItemCapacity { slice: self.slice_items(), ahead, queued: load.queued_items },
            prompt: ItemCapacity {
                slice: *self.slice.start(),
                ahead: least.max(ahead / PROMPT_PART),
                queued: urgent,
            },
        }
    }

    /// What to claim now, if anything.
    pub fn budget(&self, load: Load) -> Option<Budget> {
        self.budget_with(self.ahead(), load)
    }

    /// What to claim for the free slots, if none of the queued work may take them.
    pub fn budget_for_others(&self, load: Load) -> Option<Budget> {
        self.budget_with(0, Load { queued_items: 0, ..load })
    }

    fn budget_with(&self, ahead: usize, load: Load) -> Option<Budget> {
        let idle = self.concurrency.saturating_sub(load.busy_slots);
        let waiting = load.held_items.saturating_sub(load.items_in_slots);
        let per_run = self.within_horizon(self.handlers).max(*self.slice.start());
        let items = (idle * self.slice_items() + ahead)
            .saturating_sub(load.queued_items)
            .min(MAX_WAITING_ITEMS.saturating_sub(waiting))
            .min(self.most_items);
        // Small top-ups would cost as many round trips as full claims.
        let worthwhile = items >= (ahead / 2).max(1);
        worthwhile.then_some(Budget {
            items,
            items_per_run: per_run.min(MAX_RUN_ITEMS),
            bytes: self.most_bytes,
            bytes_per_run: MAX_RUN_BYTES,
            long_runs: LongRuns {
                free_slots: idle.saturating_sub(load.queued_runs),
                items: 2 * self.most_items,
                items_per_run: self.handlers.items_in(self.long_run).min(MAX_RUN_ITEMS),
            },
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
        let lease = Duration::from_secs(30);
        Pace { handlers: speed, slots: speed, ..Pace::new(8, 1..=64, true, lease) }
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
            let mut pace = Pace { lease, ..pace(Some(Duration::ZERO)) };
            let sizes = [0.4, 0.9, 1.3, 1.3, 0.1, 0.1].map(|share| {
                pace.record_claim(allowed.mul_f64(share), 0);
                pace.budget(Load::default()).unwrap().items
            });
            assert_eq!(sizes, [1024, 256, 64, 64, 80, 100], "{lease:?}");
        }
    }

    #[test]
    fn long_runs_that_hang_leave_the_other_slots_working() {
        let hung = 7 * MAX_RUN_ITEMS;
        let load =
            Load { busy_slots: 7, items_in_slots: hung, held_items: hung, ..Load::default() };
        assert!(pace(Some(Duration::ZERO)).budget(load).is_some());
    }

    #[test]
    fn fast_work_is_claimed_by_the_hundreds_within_the_bounds() {
        let pace = pace(Some(Duration::ZERO));
        assert_eq!(pace.budget(Load::default()).unwrap().items, MAX_CLAIM_ITEMS);
        assert_eq!(pace.budget(Load { held_items: MAX_WAITING_ITEMS, ..Load::default() }), None);
    }

    #[test]
    fn a_claim_takes_the_bytes_that_the_link_carries_in_a_second() {
        for bytes_per_second in [100_000, 550_000, 4_000_000] {
            let mut pace = pace(None);
            pace.record_failed_claim(DATABASE_WAIT);
            for _ in 0..5 {
                let bytes = pace.budget(Load::default()).unwrap().bytes;
                let took = Duration::from_secs_f64(bytes as f64 / bytes_per_second as f64);
                assert!(took < 2 * LOAD_TIME);
                pace.record_claim(took, bytes);
            }
            assert!(pace.most_bytes.abs_diff(bytes_per_second) < 10, "{}", pace.most_bytes);
        }
    }

    #[test]
    fn runs_may_be_long_where_claims_are_slow() {
        let lengths = [1, 100, 1000].map(|claim_ms| {
            let mut pace = pace(Some(Duration::from_millis(250)));
            pace.record_claim(Duration::from_millis(claim_ms), 0);
            pace.budget(Load::default()).unwrap().long_runs.items_per_run
        });
        assert_eq!(lengths, [0, 25, 40]);
    }
}
