//! Keeps a caller from committing half of a publish in a session of its own.
//!
//! A publish is several commands. If its future is dropped between two, as by a timeout, the caller
//! could commit an event that has no deliveries. Nothing can be sent to the server from a `drop`, and
//! an abort in the driver would let the caller's later writes commit one by one. So the caller's
//! session is swapped for a *stand-in* whose transaction the server does not know. Every operation
//! on that fails with a transient error, as does the commit, and it serves for the next transaction.
//! `mongo::transactions` stages this.

use std::sync::Mutex;

use crate::task::{DATABASE_WAIT, detached, lock};
use crate::{RelayBus, Result};

/// Those that no call has at hand. There is one more than the most calls that have run at once.
pub(in crate::bus) struct StandIns<S>(Mutex<Vec<S>>);

impl<S> Default for StandIns<S> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<S: Send + 'static> RelayBus<S> {
    pub(in crate::bus) async fn add_stand_in(self) -> Result<()> {
        detached(DATABASE_WAIT, async move {
            self.return_stand_in(self.backend().business.open_aborted().await?);
            Ok(())
        })
        .await
    }

    /// It does not wait, so that a call is covered from its first poll.
    pub(super) fn take_stand_in(&self) -> Option<S> {
        let mut stock = lock(&self.0.stand_ins.0);
        let taken = stock.pop();
        if taken.is_some() && stock.is_empty() {
            tokio::spawn(self.clone().add_stand_in());
        }
        taken
    }

    pub(super) fn return_stand_in(&self, session: S) {
        lock(&self.0.stand_ins.0).push(session);
    }
}
