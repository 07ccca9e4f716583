//! Bounds what all the sources of one worker claim and hold together.
//!
//! If hundreds of subscribers each made a full claim at once, they would overload the server, and
//! most of the claimed work would go stale before it ran. So large claims queue for permits from
//! one pool, one permit for each item, and return them as the items are settled. Small claims
//! bypass the queue, so a quiet subscriber does not wait for the backlogs of others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::budget::{Budget, SMALL_CLAIM_ITEMS};

/// The most items of large claims that may be loading, or waiting for a slot or for their
/// settlement.
const POOL_ITEMS: usize = 2560;
/// The more claims are queued, the fewer items each takes, down to this minimum. The subscribers
/// then move through the same events together. Those events' deliveries are stored side by side, so
/// the pages that are written stay in the server's cache.
const LEAST_SHARE_ITEMS: usize = 320;
/// A large claim that has waited this long for the pool is made as a small one.
const POOL_WAIT: Duration = Duration::from_secs(10);

/// This many bytes are available first come, first served. The same amount again is split evenly
/// among the sources, so that none is starved.
const SHARED_BYTES: usize = 32 * 1024 * 1024;
/// What an item takes in memory beside its payload.
const ITEM_BYTES: usize = 1024;

pub(super) struct Capacity {
    pool: Arc<Semaphore>,
    held_bytes: AtomicUsize,
    sources: AtomicUsize,
    /// Each claim that waits for the pool holds a clone, so the reference count gives the queue's
    /// length.
    queued: Arc<()>,
}

impl Default for Capacity {
    fn default() -> Self {
        Self {
            pool: Arc::new(Semaphore::new(POOL_ITEMS)),
            held_bytes: AtomicUsize::new(0),
            sources: AtomicUsize::new(0),
            queued: Arc::default(),
        }
    }
}

impl Capacity {
    fn room_beside(&self, own_bytes: usize) -> usize {
        let spare = SHARED_BYTES.saturating_sub(self.held_bytes.load(Ordering::Acquire));
        let even_share = SHARED_BYTES / self.sources.load(Ordering::Acquire).max(1);
        spare.max(even_share.saturating_sub(own_bytes))
    }
}

/// Bytes that count as held, until this is dropped.
struct Reservation {
    capacity: Arc<Capacity>,
    bytes: usize,
}

impl Reservation {
    fn new(capacity: Arc<Capacity>, bytes: usize) -> Self {
        capacity.held_bytes.fetch_add(bytes, Ordering::AcqRel);
        Self { capacity, bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.capacity.held_bytes.fetch_sub(self.bytes, Ordering::AcqRel);
    }
}

/// The right to make one claim.
pub(super) struct Grant {
    pub budget: Budget,
    /// Present for a large claim.
    permit: Option<OwnedSemaphorePermit>,
    _bytes: Reservation,
}

/// One source's part of the capacity.
pub(super) struct Quota {
    items: Option<OwnedSemaphorePermit>,
    bytes: Reservation,
}

impl Quota {
    pub fn new(capacity: &Arc<Capacity>) -> Self {
        capacity.sources.fetch_add(1, Ordering::AcqRel);
        Self { items: None, bytes: Reservation::new(capacity.clone(), 0) }
    }

    /// Whether enough bytes are free to make a claim worthwhile.
    pub fn has_room(&self, budget: Budget) -> bool {
        let Reservation { capacity, bytes } = &self.bytes;
        *bytes == 0 || capacity.room_beside(*bytes) >= budget.bytes.min(*bytes) / 2
    }

    /// Waits for permission to claim, which may be for less than was `asked`. Only a source that
    /// `is_behind` queues for the pool, since most others will find little.
    pub fn grant(&self, asked: Budget, is_behind: bool) -> impl Future<Output = Grant> + use<> {
        let capacity = self.bytes.capacity.clone();
        let own_bytes = self.bytes.bytes;
        async move {
            let share = POOL_ITEMS / Arc::strong_count(&capacity.queued);
            let asked = asked.at_most(share.max(LEAST_SHARE_ITEMS));
            let patience = if is_behind { POOL_WAIT } else { Duration::ZERO };
            let permit = take_from_pool(&capacity, asked.items, patience).await;
            let mut budget =
                if permit.is_some() { asked } else { asked.at_most(SMALL_CLAIM_ITEMS) };
            budget.bytes = budget.bytes.min(capacity.room_beside(own_bytes));
            Grant { budget, permit, _bytes: Reservation::new(capacity, budget.bytes) }
        }
    }

    /// Keeps the pool permits of a grant whose claim has ended.
    pub fn keep(&mut self, grant: Grant) {
        if let Some(permit) = grant.permit {
            match &mut self.items {
                Some(items) => items.merge(permit),
                None => self.items = Some(permit),
            }
        }
    }

    /// Records what the source holds now, and releases the rest of its quota.
    pub fn hold(&mut self, items: usize, bytes: usize) {
        self.keep_at_most(items);
        self.bytes = Reservation::new(self.bytes.capacity.clone(), bytes + items * ITEM_BYTES);
    }

    pub fn keep_at_most(&mut self, items: usize) {
        if let Some(permit) = &mut self.items {
            drop(permit.split(permit.num_permits().saturating_sub(items)));
        }
    }
}

impl Drop for Quota {
    fn drop(&mut self) {
        self.bytes.capacity.sources.fetch_sub(1, Ordering::AcqRel);
    }
}

async fn take_from_pool(
    capacity: &Capacity,
    items: usize,
    patience: Duration,
) -> Option<OwnedSemaphorePermit> {
    let items = u32::try_from(items).ok().filter(|_| items > SMALL_CLAIM_ITEMS)?;
    let pool = capacity.pool.clone();
    if patience.is_zero() {
        return pool.try_acquire_many_owned(items).ok();
    }
    let _queued = capacity.queued.clone();
    tokio::time::timeout(patience, pool.acquire_many_owned(items)).await.ok()?.ok()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    async fn claim(quota: &mut Quota, asked: Budget) -> Budget {
        let grant = quota.grant(asked, true).await;
        let budget = grant.budget;
        quota.keep(grant);
        quota.hold(budget.items, budget.bytes);
        budget
    }

    #[tokio::test(start_paused = true)]
    async fn large_claims_queue_for_the_pool_and_others_pass_them() {
        let capacity = Arc::default();
        let large = Budget::example(POOL_ITEMS / 2, 0);
        let [mut first, mut second, mut third] = [(); 3].map(|()| Quota::new(&capacity));
        assert_eq!(claim(&mut first, large).await, large);
        assert_eq!(claim(&mut second, large).await, large);

        let mut queued = Box::pin(third.grant(large, true));
        assert!((&mut queued).now_or_never().is_none());
        let quiet = third.grant(large, false).now_or_never().unwrap();
        assert_eq!(quiet.budget.items, SMALL_CLAIM_ITEMS);

        first.hold(0, 0);
        let granted = queued.await;
        assert_eq!(granted.budget, large);
        assert_eq!(claim(&mut third, large).await.items, SMALL_CLAIM_ITEMS, "after its wait");
    }

    #[tokio::test]
    async fn the_longer_the_queue_the_less_each_takes() {
        let quota = Quota::new(&Arc::default());
        let all = Budget::example(POOL_ITEMS, 0);
        let first = quota.grant(all, true).await;
        let mut queued = Vec::from_iter((0..10).map(|_| Box::pin(quota.grant(all, true))));
        assert!(queued.iter_mut().all(|grant| grant.now_or_never().is_none()));
        drop(first);
        let mut sizes = Vec::new();
        for grant in queued {
            sizes.push(grant.await.budget.items);
        }
        assert_eq!(sizes, [2560, 1280, 853, 640, 512, 426, 365, 320, 320, 320]);
    }

    #[tokio::test]
    async fn sources_hold_twice_the_shared_bytes_at_most_and_each_gets_some() {
        let capacity = Arc::default();
        let asked = Budget::example(1, SHARED_BYTES / 4);
        let mut quotas = Vec::from_iter((0..100).map(|_| Quota::new(&capacity)));
        for quota in &mut quotas {
            assert!(quota.has_room(asked));
            while quota.has_room(asked) {
                let bytes = quota.grant(asked, true).await.budget.bytes;
                assert!(bytes > 0);
                quota.hold(0, quota.bytes.bytes + bytes);
            }
        }
        assert!(capacity.held_bytes.load(Ordering::Acquire) <= 2 * SHARED_BYTES);
        drop(quotas);
        assert_eq!(capacity.room_beside(0), SHARED_BYTES);
    }
}
