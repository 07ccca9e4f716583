//! Tells operators which subscribers and event types have a worker. No promise rests on it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use super::RelayBus;
use crate::Result;
use crate::store::{Heartbeat, Subscription};
use crate::task::{DATABASE_WAIT, detached};
use crate::worker::{Control, Part};

/// Shutdown does not wait long for a farewell that will happen by itself.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Pulse<S> {
    pub(super) bus: RelayBus<S>,
    pub(super) worker: Uuid,
    pub(super) subscriptions: Vec<Subscription>,
    pub(super) lease: Duration,
}

#[async_trait]
impl<S: Send + 'static> Part for Pulse<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        loop {
            if let Err(error) = detached(DATABASE_WAIT, self.clone().beat(self.lease)).await {
                control.report_error("heartbeat", "beat", &error);
            }
            if !control.rest(self.lease / 3).await {
                let _ = detached(FAREWELL_WAIT, self.beat(Duration::ZERO)).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> Pulse<S> {
    pub(crate) async fn beat(self: Arc<Self>, lasting: Duration) -> Result<()> {
        let now = self.bus.backend().clock.synced().await?;
        let subscribers = self.subscriptions.clone();
        let heartbeat =
            Heartbeat { worker: self.worker.to_string(), until: now + lasting, subscribers };
        self.bus.store().beat(&heartbeat, now).await
    }
}
