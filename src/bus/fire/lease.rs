//! Takes the firing lease around a worker's transactions.
//!
//! Such a transaction locks the counters of many keys. If its process died, their publishers would wait a
//! minute for the server to end it. So the lease names its session, and the next holder kills that.

use std::time::Duration;

use uuid::Uuid;

use super::Firer;
use crate::store::{FiringLease, LeaseAnswer};
use crate::worker::Control;
use crate::{Result, Tx};

/// It ends well before a tick counts as missed, so that one worker's death loses none.
const MAX_LEASE: Duration = Duration::from_secs(5);

impl<S: Send + 'static> Firer<S> {
    pub(super) fn lease_time(&self) -> Duration {
        self.timing.lease.min(MAX_LEASE)
    }

    /// Gives the lease's token and a transaction to fire in, unless another worker is firing.
    pub(super) async fn take_lease(&self, control: &Control) -> Result<Option<(Uuid, Tx<S>)>> {
        let mut tx = Tx::new(&self.bus, self.bus.lease_session().await?);
        let session = tx.name_session().await?;
        let now = self.now().await?;
        let lease = FiringLease { token: Uuid::new_v4(), until: now + self.lease_time(), session };
        let answer = self.bus.store().take_firing_lease(lease, now).await;
        if answer.is_err() {
            // It may have landed all the same. If this fails too, it expires.
            let _ = self.end_lease(lease.token).await;
        }
        let LeaseAnswer::Taken { abandoned } = answer? else { return Ok(None) };
        if abandoned.is_some() {
            tracing::debug!("took over a firing lease that had run out");
        }
        if let Err(error) = self.bus.backend().own.kill(abandoned.as_slice()).await {
            control.report_error("worker", "kill_sessions", &error);
        }
        Ok(Some((lease.token, tx)))
    }

    pub(super) async fn end_lease(&self, token: Uuid) -> Result<()> {
        self.bus.store().end_firing_lease(token).await
    }
}
