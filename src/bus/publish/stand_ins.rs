//! Keeps a caller from committing half of a publish in a session of its own.
//!
//! A publish is several commands. If its future is dropped between two, as by a timeout, the caller
//! could commit an event that has no deliveries. Nothing can be sent to the server from a `drop`, and
//! an abort in the driver would let the caller's later writes commit one by one. So the caller's
//! session is swapped for a *stand-in* whose transaction the server does not know. Every operation
//! on that fails with a transient error, as does the commit, and it serves for the next transaction.
//! `mongo::transactions` stages this.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::common::task::{lock, spawn};

/// The driver's `shutdown` waits until every session is dropped, so none is kept for long.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// Those that were not needed, for the next calls. It is `Some` while a task is due to drop them.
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
