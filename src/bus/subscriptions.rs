//! A process's cache of the subscriptions, and why a publisher that uses it misses no subscriber.
//!
//! A cached copy is used for at most the store's `staleness`, counted from *before* it was read.
//! Every call that changes a subscription waits that long *after* its write. So once such a call
//! has returned, no copy without the change is still in use.

use std::sync::Arc;
use std::time::Duration;

use super::RelayBus;
use crate::Result;
use crate::common::clock::Stopwatch;
use crate::common::task::{lock, spawn, take_turn};
use crate::store::Subscription;

impl<S: Send + 'static> RelayBus<S> {
    /// The subscriptions, with every change that returned before this call began.
    pub(super) async fn subscriptions(&self) -> Result<Arc<[Subscription]>> {
        let cache = &self.0.subscriptions;
        let called = Stopwatch::start();
        let fresh_copy = || {
            let max_age = self.store().staleness() + called.elapsed();
            let copy = lock(&cache.copy).clone();
            copy.filter(|(read, _)| read.elapsed() < max_age).map(|(_, copy)| copy)
        };
        if let Some(copy) = fresh_copy() {
            return Ok(copy);
        }
        let _alone = take_turn(&cache.reading).await?;
        if let Some(copy) = fresh_copy() {
            return Ok(copy);
        }
        self.read_subscriptions().await
    }

    /// The cached subscriptions, or `None` if the cache is stale. A copy that has passed half of
    /// its lifetime is refreshed in the background, so that publishers seldom wait for a second
    /// connection while their transactions hold one.
    pub(super) fn cached_subscriptions(&self) -> Option<Arc<[Subscription]>> {
        let cache = &self.0.subscriptions;
        let (read, copy) = lock(&cache.copy).clone()?;
        let age = read.elapsed();
        let staleness = self.store().staleness();
        if age >= staleness {
            return None;
        }
        if age >= staleness / 2
            && let Ok(turn) = cache.reading.clone().try_lock_owned()
        {
            let bus = self.clone();
            spawn(async move {
                // If this fails, the next caller reads for itself and gets the error.
                let _ = bus.read_subscriptions().await;
                drop(turn);
            });
        }
        Some(copy)
    }

    /// The latest copy, however old. A running worker reads one every few seconds.
    pub(super) fn last_subscriptions(&self) -> Arc<[Subscription]> {
        lock(&self.0.subscriptions.copy).clone().map(|(_, copy)| copy).unwrap_or_default()
    }

    async fn read_subscriptions(&self) -> Result<Arc<[Subscription]>> {
        let began = Stopwatch::start();
        let copy: Arc<[_]> = self.retry((), |bus, ()| bus.store().subscriptions()).await?.into();
        *lock(&self.0.subscriptions.copy) = Some((began, copy.clone()));
        Ok(copy)
    }

    /// One subscription. It is empty if there is none.
    pub(super) async fn subscription(&self, subscriber: &str) -> Result<Subscription> {
        let subscriptions = self.subscriptions().await?;
        Ok(subscriptions.iter().find(|it| it.id == subscriber).cloned().unwrap_or_default())
    }

    /// A publish that takes at least this long checks the subscriptions again after its write.
    pub(super) fn slow_publish(&self) -> Duration {
        2 * self.store().staleness()
    }

    /// Waits until every process's cached subscriptions from before this call have expired.
    pub(super) async fn wait_for_cache_expiry(&self) {
        // A little longer, since clocks run at slightly different speeds.
        tokio::time::sleep(self.store().staleness().mul_f32(1.02)).await;
    }
}
