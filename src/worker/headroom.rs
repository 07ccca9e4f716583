//! Keeps handlers from taking the last connection of the pool that they share with their worker.
//!
//! Renewals and settlements queue for that pool like any query. If long queries of handlers hold all
//! of it, their leases run out, and the work is repeated without end. No connection can be reserved.
//! So beyond a few handlers, the number that run at once grows only while two connections are seen to
//! be free: one for the next handler, and one for the worker. `faults::pool` stages this.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Retry;
use crate::common::task::per_runtime::RuntimeCount;
use crate::common::task::{DATABASE_WAIT, lock, spawn};

/// So many leave room in the driver's default pool of 10, also beside three change streams.
const ALWAYS_ALLOWED: usize = 6;
static RUNNING: RuntimeCount = RuntimeCount::new();
/// With each look the number grows by this part, and at least by one.
const GROWTH_PART: usize = 8;
/// What has been seen of the pool holds this long after the handlers last made full use of it.
const MEMORY: Duration = Duration::from_secs(1);
/// The pauses before a look. The first lets the handlers that have just started take connections.
const PAUSES: Retry = Retry::exponential(Duration::from_millis(4), Duration::from_millis(250));

/// A handler may begin its long query late, and then the number has grown past the pool. So for a
/// while after a lease has run out under many handlers, each look waits to see what the latest ones do.
const CAUTION: Duration = Duration::from_mins(10);
const CAUTIOUS_PAUSE: Duration = Duration::from_secs(2);

/// A pool of connections that serves requests in their order.
#[async_trait]
pub(crate) trait ConnectionPool: Send + Sync + 'static {
    /// Waits for a connection, and gives it back at once.
    async fn borrow(&self);
    /// Waits for a connection, and holds it for a round trip.
    async fn ping(&self);
}

/// One for all the sources whose handlers share a pool.
pub(crate) struct Headroom {
    pool: Arc<dyn ConnectionPool>,
    state: Mutex<HeadroomState>,
    has_room: watch::Sender<()>,
}

struct HeadroomState {
    running: usize,
    allowed: usize,
    /// When as many ran as were allowed.
    full_at: Instant,
    is_looking: bool,
    failed_looks: u32,
    lease_lost_at: Option<Instant>,
    /// The handlers that have started since the last look began each hold a receiver.
    latest: watch::Sender<()>,
}

/// The right to run one more handler, until it is dropped.
pub(super) struct HandlerPermit {
    headroom: Arc<Headroom>,
    in_runtime: Arc<()>,
    _among_latest: watch::Receiver<()>,
}

impl Headroom {
    pub fn new(pool: Arc<dyn ConnectionPool>) -> Arc<Self> {
        let state = HeadroomState {
            running: 0,
            allowed: 1,
            full_at: Instant::now(),
            is_looking: false,
            failed_looks: 0,
            lease_lost_at: None,
            latest: watch::Sender::default(),
        };
        Arc::new(Self { pool, state: Mutex::new(state), has_room: watch::Sender::new(()) })
    }

    /// Changes whenever a source that was refused should ask again.
    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.has_room.subscribe()
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<HandlerPermit> {
        let mut state = lock(&self.state);
        state.forget_unused();
        let most = if state.running < state.allowed { usize::MAX } else { ALWAYS_ALLOWED };
        if let Some(in_runtime) = RUNNING.add(most) {
            state.running += 1;
            let _among_latest = state.latest.subscribe();
            return Some(HandlerPermit { headroom: self.clone(), in_runtime, _among_latest });
        }
        if !state.is_looking {
            state.is_looking = true;
            let pause = PAUSES.delay(state.failed_looks.saturating_add(1));
            let is_cautious = state.lease_lost_at.is_some_and(|at| at.elapsed() < CAUTION);
            let watched = is_cautious.then(|| std::mem::take(&mut state.latest));
            spawn(self.clone().look(pause, watched));
        }
        None
    }

    async fn look(self: Arc<Self>, pause: Duration, watched: Option<watch::Sender<()>>) {
        if let Some(handlers) = watched {
            let _ = timeout(CAUTIOUS_PAUSE, handlers.closed()).await;
        }
        tokio::time::sleep(pause).await;
        let has_two = timeout(DATABASE_WAIT, self.has_two_free()).await == Ok(true);
        let mut state = lock(&self.state);
        state.is_looking = false;
        if has_two {
            let allowed = state.allowed.max(state.running);
            state.allowed = allowed + (allowed / GROWTH_PART).max(1);
            tracing::debug!(allowed = state.allowed, "the pool has room for more handlers");
            state.full_at = Instant::now();
            state.failed_looks = 0;
        } else {
            state.failed_looks = state.failed_looks.saturating_add(1);
        }
        self.has_room.send_replace(());
    }

    /// Whether a second connection can be had while a first is in use.
    async fn has_two_free(&self) -> bool {
        let mut first = pin!(self.pool.ping());
        let mut second = pin!(self.pool.borrow());
        // Each runs to its end, since the driver's futures must not be dropped.
        tokio::select! {
            biased;
            () = &mut first => { second.await; false }
            () = &mut second => { first.await; true }
        }
    }
}

impl HeadroomState {
    /// Called before the number of handlers changes.
    fn forget_unused(&mut self) {
        if self.full_at.elapsed() > MEMORY {
            self.allowed = self.running.clamp(1, self.allowed);
        }
        if self.running + 1 >= self.allowed {
            self.full_at = Instant::now();
        }
    }
}

impl HandlerPermit {
    pub fn note_lost_lease(&self) {
        let mut state = lock(&self.headroom.state);
        if Arc::strong_count(&self.in_runtime) > ALWAYS_ALLOWED {
            state.allowed = 1;
            state.lease_lost_at = Some(Instant::now());
        }
    }
}

impl Drop for HandlerPermit {
    fn drop(&mut self) {
        let mut state = lock(&self.headroom.state);
        state.forget_unused();
        state.running -= 1;
        // Now, since those who are told may ask at once.
        self.in_runtime = Arc::default();
        self.headroom.has_room.send_replace(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct FreePool;

    #[async_trait]
    impl ConnectionPool for FreePool {
        async fn borrow(&self) {}

        async fn ping(&self) {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// How long after a lost lease 16 handlers run at once again, if each takes this long.
    async fn time_to_full_speed(handler: Duration) -> Duration {
        let headroom = Headroom::new(Arc::new(FreePool));
        let (mut changes, mut began) = (headroom.changes(), None);
        loop {
            let Some(permit) = headroom.take() else {
                changes.changed().await.unwrap();
                continue;
            };
            if lock(&headroom.state).running == 16 {
                if let Some(began) = began {
                    return Instant::now() - began;
                }
                permit.note_lost_lease();
                drop(permit);
                tokio::time::sleep(handler).await;
                began = Some(Instant::now());
            } else {
                spawn(async move {
                    tokio::time::sleep(handler).await;
                    drop(permit);
                });
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn after_a_lost_lease_only_slow_handlers_are_added_slowly() {
        assert!(time_to_full_speed(Duration::from_millis(20)).await < Duration::from_secs(1));
        assert!(time_to_full_speed(Duration::from_secs(60)).await >= 10 * CAUTIOUS_PAUSE);
    }
}
