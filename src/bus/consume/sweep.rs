//! Finds heads that were left parked, by a crash between two steps or a step that failed.
//!
//! The sweep cycles through the parked keys, one page on each recovery. When such a head is likely,
//! it makes one full pass quickly: when a worker starts, and when [the lanes](crate::bus::lanes)
//! ask for it.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::consumer::Consumer;
use super::poll::{Poll, Poller};
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::Route;

/// The most parked keys that one query reads.
const PAGE_ROWS: usize = 512;

pub(super) struct Sweep(Mutex<SweepCursor>);

struct SweepCursor {
    /// The last key that the sweep looked at.
    after: Option<Route>,
    /// How many more times the sweep must reach the last key before it slows down.
    hurried_ends: u8,
}

impl Sweep {
    pub fn new() -> Self {
        Self(Mutex::new(SweepCursor { after: None, hurried_ends: 1 }))
    }

    /// Continues the sweep. Returns `true` if it unparked a head, or if a drain must wait for more
    /// of the sweep.
    pub async fn go_on<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        poller: &Arc<Poller<S>>,
        conn: &mut Conn<'_, S>,
        is_draining: bool,
    ) -> Result<bool> {
        let lanes = &consumer.lanes;
        if lanes.take_sweep_request() {
            // Finish this pass and make a whole further one, since the head may be behind the
            // cursor.
            lock(&self.0).hurried_ends = 2;
        }
        if !is_draining && !poller.may_find(Poll::Parked, consumer.id()).await {
            *lock(&self.0) = SweepCursor { after: None, hurried_ends: 0 };
            return Ok(false);
        }
        let started = Instant::now();
        let mut unparked = 0;
        loop {
            let after = lock(&self.0).after.clone();
            let (store, id) = (consumer.bus.store(), consumer.id());
            let mut keys = store.parked_routes(conn, id, after.as_ref(), PAGE_ROWS).await?;
            unparked += lanes.unpark_heads(conn, &Vec::from_iter(&keys)).await?;

            let mut cursor = lock(&self.0);
            cursor.after = keys.pop();
            if cursor.after.is_none() {
                cursor.hurried_ends = cursor.hurried_ends.saturating_sub(1);
            }
            let is_hurried = cursor.hurried_ends > 0;
            let starts_over = after.is_some() && cursor.after.is_none();
            let has_time = started.elapsed() < consumer.settings.timing.recovery_interval() / 20;
            if !(starts_over || is_hurried && has_time) {
                if unparked > 0 {
                    tracing::debug!("a sweep brought parked heads back");
                }
                return Ok(unparked > 0 || is_hurried && is_draining);
            }
        }
    }
}
