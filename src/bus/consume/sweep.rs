//! Finds heads that were left parked, by a crash between two steps or a step that failed.
//!
//! It goes round the parked keys, a page on each recovery. Where such a head is likely, it hurries
//! through one lap: when a worker starts, and when [the lanes](crate::bus::lanes) ask for it.

use std::sync::Mutex;

use tokio::time::Instant;

use super::consumer::Consumer;
use super::shared::Poll;
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{Among, Route};

const PAGE_ROWS: usize = 512;

pub(super) struct Sweep(Mutex<Position>);

struct Position {
    /// The last key that it looked at.
    after: Option<Route>,
    /// How often it must reach the end before it slows down.
    hurried_ends: u8,
    /// Whether the whole lane was, at the last look.
    was_empty: bool,
}

impl Sweep {
    pub fn new() -> Self {
        Self(Mutex::new(Position { after: None, hurried_ends: 1, was_empty: false }))
    }

    /// Says whether it brought back a head, or whether a drain has to wait for more of it.
    pub async fn go_on<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        is_draining: bool,
    ) -> Result<bool> {
        let lanes = &consumer.lanes;
        if lanes.take_sweep_request() {
            // The rest of this lap and a whole further one, since the head may lie behind it.
            lock(&self.0).hurried_ends = 2;
        }
        let is_idle = {
            let position = lock(&self.0);
            position.hurried_ends == 0 && position.was_empty
        };
        if is_idle
            && !is_draining
            && consumer.shared.finds_nothing(Poll::Parked, consumer.id()).await
        {
            return Ok(false);
        }
        let started = Instant::now();
        let mut unparked = 0;
        loop {
            let after = lock(&self.0).after.clone();
            let page = Among::Page { after: after.as_ref(), rows: PAGE_ROWS };
            let mut keys = lanes.parked_keys(conn, page).await?;
            unparked += lanes.unpark_heads_of(conn, &Vec::from_iter(&keys)).await?;

            let mut position = lock(&self.0);
            position.was_empty = after.is_none() && keys.is_empty();
            position.after = keys.pop();
            if position.after.is_none() {
                position.hurried_ends = position.hurried_ends.saturating_sub(1);
            }
            let is_hurried = position.hurried_ends > 0;
            let starts_over = after.is_some() && position.after.is_none();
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
