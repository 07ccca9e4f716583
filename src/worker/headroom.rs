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
use tokio::time::Instant;

use crate::Retry;
use crate::common::task::{DATABASE_WAIT, lock, spawn};

/// So many leave room in the driver's default pool of 10, also beside three change streams.
const ALWAYS_ALLOWED: usize = 6;
/// From here on the number grows by an eighth with each look, and below it by one.
const FAST_GROWTH_FROM: usize = 16;
/// What has been seen of the pool holds this long after the handlers last made full use of it.
const MEMORY: Duration = Duration::from_secs(1);
/// The pauses before a look. The first lets the handlers that have just started take connections.
const PAUSES: Retry = Retry::exponential(Duration::from_millis(4), Duration::from_millis(250));

/// A handler may begin its long query late, and then the number has grown past the pool. So for a
/// while after a lease has run out under many handlers, each look waits to see what they do.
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
}

/// The right to run one more handler, until it is dropped.
pub(super) struct Room(Arc<Headroom>);

impl Headroom {
    pub fn new(pool: Arc<dyn ConnectionPool>) -> Arc<Self> {
        let state = HeadroomState {
            running: 0,
            allowed: ALWAYS_ALLOWED,
            full_at: Instant::now(),
            is_looking: false,
            failed_looks: 0,
            lease_lost_at: None,
        };
        Arc::new(Self { pool, state: Mutex::new(state), has_room: watch::Sender::new(()) })
    }

    /// Changes whenever a source that was refused should ask again.
    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.has_room.subscribe()
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<Room> {
        let mut state = lock(&self.state);
        state.forget_unused();
        if state.running < state.allowed {
            state.running += 1;
            return Some(Room(self.clone()));
        }
        if !state.is_looking {
            state.is_looking = true;
            spawn(self.clone().look(state.pause_before_look()));
        }
        None
    }

    async fn look(self: Arc<Self>, pause: Duration) {
        tokio::time::sleep(pause).await;
        let has_two = tokio::time::timeout(DATABASE_WAIT, self.has_two_free()).await == Ok(true);
        let mut state = lock(&self.state);
        state.is_looking = false;
        if has_two {
            state.allowed += if state.allowed < FAST_GROWTH_FROM { 1 } else { state.allowed / 8 };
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
            self.allowed = self.running.clamp(ALWAYS_ALLOWED, self.allowed);
        }
        if self.running + 1 >= self.allowed {
            self.full_at = Instant::now();
        }
    }

    fn pause_before_look(&self) -> Duration {
        match self.lease_lost_at {
            Some(at) if at.elapsed() < CAUTION => CAUTIOUS_PAUSE,
            _ => PAUSES.delay(self.failed_looks.saturating_add(1)),
        }
    }
}

impl Room {
    pub fn note_lost_lease(&self) {
        let mut state = lock(&self.0.state);
        if state.running > ALWAYS_ALLOWED {
            state.allowed = ALWAYS_ALLOWED;
            state.lease_lost_at = Some(Instant::now());
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.forget_unused();
        state.running -= 1;
        self.0.has_room.send_replace(());
    }
}
