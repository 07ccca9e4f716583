//! A lease as its holder sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

use super::{RateSlot, SourceSettings};
use crate::common::clock::{TimeSource, Timestamp};

/// A lease expires by a clock that can jump, so a waiter checks the lease at least this often.
const WATCH_INTERVAL: Duration = Duration::from_millis(200);

/// What a source lends to the loop under one lease. The loop does not look into it.
pub(crate) trait LeasedWork: Send + Sync + 'static {
    /// Identifies a lease in the store.
    type LeaseId: Clone + Send + Sync + 'static;
}

/// A run and its lease.
pub(crate) struct Leased<R: LeasedWork> {
    pub lease: Arc<Lease<R::LeaseId>>,
    pub run: R,
    pub items: usize,
    pub bytes: usize,
    /// Whether the run starts before all other queued runs, and has its slot to itself.
    pub alone: bool,
    /// Runs of different tenants take turns, and never share a slot.
    pub tenant: Option<Arc<str>>,
    /// The run's booked start, if a rate limit applies.
    pub start: Option<RateSlot>,
}

/// Exclusive access to a lease's id, and so the right to write its row. Renewal skips a pinned
/// lease, since a second writer would conflict with the holder's transaction.
pub(crate) type Pinned<H> = OwnedMutexGuard<H>;

pub(crate) struct Lease<H> {
    lease_id: Arc<Mutex<H>>,
    until: AtomicI64,
    /// The last stretch of a lease, in which nothing starts and a handler is asked to stop.
    margin: Duration,
    lost: CancellationToken,
    clock: Arc<dyn TimeSource>,
}

impl<H> Lease<H> {
    pub fn new(lease_id: H, until: Timestamp, settings: &SourceSettings) -> Arc<Self> {
        Arc::new(Self {
            lease_id: Arc::new(Mutex::new(lease_id)),
            until: AtomicI64::new(until.0),
            margin: settings.timing.lease / 10,
            lost: CancellationToken::new(),
            clock: settings.clock.clone(),
        })
    }

    /// Waits for any renewal in flight, and blocks further renewals until the result is dropped.
    pub async fn pin(&self) -> Pinned<H> {
        self.lease_id.clone().lock_owned().await
    }

    /// Like [`Self::pin`], but returns `None` if the lease is already pinned.
    pub fn try_pin(&self) -> Option<Pinned<H>> {
        self.lease_id.clone().try_lock_owned().ok()
    }

    pub fn until(&self) -> Timestamp {
        Timestamp(self.until.load(Ordering::Acquire))
    }

    pub fn remaining(&self) -> Duration {
        if self.lost.is_cancelled() {
            return Duration::ZERO;
        }
        self.until().since(self.clock.now())
    }

    /// The time in which work may still start or go on undisturbed.
    pub fn usable(&self) -> Duration {
        self.remaining().saturating_sub(self.margin)
    }

    pub fn is_usable(&self) -> bool {
        !self.usable().is_zero()
    }

    /// Records what the store answered to a renewal.
    pub fn renewed(&self, held: bool, until: Timestamp) {
        if held {
            self.until.fetch_max(until.0, Ordering::AcqRel);
        } else {
            self.lost.cancel();
        }
    }

    /// Cancels `ask` shortly before any of the leases ends, or once one is lost. Resolves after the
    /// margin in which the handler may stop by itself. Never resolves if `leases` is empty.
    pub async fn run_down(leases: &[&Self], ask: &CancellationToken) {
        let Some(first) = leases.first() else { return std::future::pending().await };
        let usable = || leases.iter().map(|lease| lease.usable()).min().filter(|it| !it.is_zero());
        while let Some(usable) = usable() {
            first.lost.run_until_cancelled(tokio::time::sleep(usable.min(WATCH_INTERVAL))).await;
        }
        ask.cancel();
        tokio::time::sleep(first.margin).await;
    }
}
