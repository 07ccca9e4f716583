//! Connections that wait for their next mail.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::connect::SmtpConnection;
use crate::common::task::lock;

/// Servers close idle connections after a while, and some firewalls do so without a word.
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);

/// The idle connections. The pool needs no size limit: it holds at most as many as have been in use
/// at once, which the worker's concurrency bounds.
#[derive(Clone, Default)]
pub(super) struct SmtpPool(Arc<Mutex<IdleConnections>>);

#[derive(Default)]
struct IdleConnections {
    /// Each with the time to close it, the earliest first.
    idle: Vec<(Instant, SmtpConnection)>,
    has_closer: bool,
}

impl SmtpPool {
    pub fn take(&self) -> Option<SmtpConnection> {
        let mut state = lock(&self.0);
        state.close_expired();
        state.idle.pop().map(|(_, connection)| connection)
    }

    pub fn put(&self, connection: SmtpConnection) {
        let mut state = lock(&self.0);
        state.idle.push((Instant::now() + MAX_IDLE_TIME, connection));
        if !state.has_closer {
            state.has_closer = true;
            tokio::spawn(close_when_idle(Arc::downgrade(&self.0)));
        }
    }
}

impl IdleConnections {
    fn close_expired(&mut self) {
        let now = Instant::now();
        self.idle.retain(|(expiry, _)| *expiry > now);
    }
}

/// Ends idle sessions with QUIT, before the server has to time them out.
async fn close_when_idle(pool: Weak<Mutex<IdleConnections>>) {
    let next_expiry = || {
        let pool = pool.upgrade()?;
        let mut state = lock(&pool);
        state.close_expired();
        state.has_closer = !state.idle.is_empty();
        state.idle.first().map(|(expiry, _)| *expiry)
    };
    while let Some(expiry) = next_expiry() {
        tokio::time::sleep_until(expiry).await;
    }
}
