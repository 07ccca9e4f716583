//! Keeps a caller from committing half of a publish in a session of its own.
//!
//! A publish takes several commands. If its future is dropped between two of them, as by a timeout,
//! the caller could commit an event that has no deliveries. `drop` cannot send anything to the
//! server, and an abort in the driver would let the caller's later writes commit one by one. So the
//! caller's session is swapped for a *stand-in*: a session in a transaction that the server does
//! not know. Every operation on the stand-in fails with a transient error, as does the commit. The
//! caller can then use the stand-in for its next transaction. `mongo::transactions` tests this.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::common::task::{lock, spawn};

/// The driver's `shutdown` waits until every session is dropped, so none is kept for long.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// A cache of unused stand-ins for later calls. The list is `Some` while a task is scheduled to
/// clear it.
pub(in crate::bus) struct StandIns<S>(Arc<Mutex<Option<Vec<S>>>>);

impl<S> Default for StandIns<S> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<S: Send + 'static> StandIns<S> {
    pub(super) fn take(&self) -> Option<S> {
        lock(&self.0).as_mut()?.pop()
    }

    pub(super) fn put_back(&self, session: S) {
        let mut stock = lock(&self.0);
        if stock.is_none() {
            let stock = self.0.clone();
            spawn(async move {
                tokio::time::sleep(KEPT_FOR).await;
                lock(&stock).take();
            });
        }
        stock.get_or_insert_default().push(session);
    }
}
