//! Keeps handlers from taking the last connection of the pool that they share with their worker.
//!
//! Renewals and settlements queue for that pool like any query. If handlers' long queries hold
//! every connection, the leases expire and the work is repeated without end. The driver cannot
//! reserve a connection. So beyond a few handlers, concurrency grows only while a probe of the pool
//! finds two free connections: one for the next handler, and one for the worker. `faults::pool`
//! tests this.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::Retry;
use crate::common::task::per_runtime::RuntimeCount;
use crate::common::task::{DATABASE_WAIT, lock, spawn};

/// This many handlers leave a connection free in the driver's default pool of 10, even beside three
/// change streams.
const ALWAYS_ALLOWED: usize = 6;
static RUNNING: RuntimeCount = RuntimeCount::new();
/// Each successful probe raises the limit by the limit divided by this, and at least by one.
const GROWTH_PART: usize = 8;
/// How long a raised limit stays valid after the handlers last used all of it.
const MEMORY: Duration = Duration::from_secs(1);
/// The backoff before each probe. The first pause lets handlers that have just started take their
/// connections.
const PAUSES: Retry = Retry::exponential(Duration::from_millis(4), Duration::from_millis(250));

/// A handler may begin its long query late, when the limit has already grown past the pool's size.
/// So for this long after a lease was lost while many handlers ran, each probe first waits for the
/// newest handlers to end, for up to `CAUTIOUS_PAUSE`.
const CAUTION: Duration = Duration::from_mins(10);
const CAUTIOUS_PAUSE: Duration = Duration::from_secs(2);

/// A pool of connections that serves requests first come, first served.
#[async_trait]
pub(crate) trait ConnectionPool: Send + Sync + 'static {
    /// Waits for a connection, and gives it back at once.
    async fn borrow(&self);
    /// Waits for a connection, and holds it for a round trip.
    async fn ping(&self);
}

/// Limits how many handlers run at once. A bus has one for all its subscribers, and each record
/// source has its own.
pub(crate) struct Headroom {
    pool: Arc<dyn ConnectionPool>,
    state: Mutex<HeadroomState>,
    has_room: watch::Sender<()>,
}

struct HeadroomState {
    running: usize,
    allowed: usize,
    /// When the number of running handlers was last at or near the limit.
    full_at: Instant,
    is_looking: bool,
    failed_looks: u32,
    lease_lost_at: Option<Instant>,
    /// Each handler that has started since the last cautious probe began holds a receiver.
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
        // Release the runtime's count before notifying, since the woken sources may ask again at
        // once.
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

    /// How long after a lost lease 16 handlers run at once again, if each takes `handler`.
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
