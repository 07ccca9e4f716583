//! Finds heads that were left parked, by a crash between two steps or a step that failed.
//!
//! It goes round the parked keys, a page on each recovery. Where such a head is likely, it hurries
//! through one lap: when a worker starts, when it finds a crash, and when it fails to unpark.

use std::sync::Mutex;

use tokio::time::Instant;

use super::Feed;
use crate::Result;
use crate::session::Conn;
use crate::store::{Among, Route};
use crate::task::lock;
use crate::worker::Control;

const PAGE_ROWS: usize = 512;

pub(super) struct Sweep(Mutex<Place>);

struct Place {
    /// The last key that it looked at.
    after: Option<Route>,
    /// How often it must reach the end before it slows down.
    hurried_ends: u8,
}

impl Sweep {
    /// Hurries until it has seen every key from now on.
    pub fn hurry(&self) {
        lock(&self.0).hurried_ends = 2;
    }
}

impl Default for Sweep {
    fn default() -> Self {
        Self(Mutex::new(Place { after: None, hurried_ends: 1 }))
    }
}

impl<S: Send + 'static> Feed<S> {
    /// Says whether it brought back a head, or whether a drain has to wait for more of it.
    pub(super) async fn sweep_parked(
        &self,
        conn: &mut Conn<'_, S>,
        control: &Control,
    ) -> Result<bool> {
        let (started, mut unparked) = (Instant::now(), 0);
        loop {
            let after = lock(&self.sweep.0).after.clone();
            let page = Among::Page { after: after.as_ref(), rows: PAGE_ROWS };
            let mut routes = self.bus.store().parked_routes(conn, self.id(), page).await?;
            unparked += self.bus.unpark_heads_of_parked(conn, self.id(), &routes).await?;
            let mut place = lock(&self.sweep.0);
            place.after = routes.pop();
            place.hurried_ends = place.hurried_ends.saturating_sub(place.after.is_none().into());
            let is_hurried = place.hurried_ends > 0;
            let turns_round = after.is_some() && place.after.is_none();
            let has_time = started.elapsed() < self.settings.timing.recovery_interval() / 20;
            if !(turns_round || is_hurried && has_time) {
                return Ok(unparked > 0 || is_hurried && control.draining);
            }
        }
    }
}
