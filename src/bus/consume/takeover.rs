//! Wakes the subscribers whose deliveries another replica should have claimed by now.
//!
//! A new delivery is left to the replica whose [partition](crate::bus::wakes) it is in. That replica
//! may be busy or dead, so this worker looks for such deliveries a moment later.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::poll::Poller;
use super::shared::SharedCalls;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::worker::{Control, PATIENCE, WorkerPart};
use crate::{RelayBus, Result};

/// How long a new delivery is left to the replica whose partition it is in.
const PEER_WAIT: Duration = Duration::from_millis(250);

pub(in crate::bus) struct Takeover<S> {
    bus: RelayBus<S>,
    poller: Arc<Poller<S>>,
    subscribers: Vec<String>,
}

impl<S: Send + 'static> Takeover<S> {
    pub fn new(bus: &RelayBus<S>, shared: &SharedCalls<S>, subscribers: Vec<String>) -> Self {
        Self { bus: bus.clone(), poller: shared.poller.clone(), subscribers }
    }

    /// The subscribers for which a delivery may be waiting. Each is included until a query has
    /// begun well after its last such delivery, which allows for a publisher whose clock is ahead.
    fn watched(&self) -> Vec<String> {
        let is_watched = |id: &&String| {
            let signals = self.bus.0.wakes.of(id);
            let mut left_at = lock(&signals.left_to_peer_at);
            let is_watched = left_at.is_some();
            *left_at = left_at.filter(|at| at.elapsed() <= PATIENCE);
            is_watched
        };
        self.subscribers.iter().filter(is_watched).cloned().collect()
    }

    async fn overdue(self: Arc<Self>, ids: Vec<String>) -> Result<Vec<String>> {
        let now = self.bus.backend().clock.synced().await?;
        self.poller.with_due_rows(ids, now - PEER_WAIT).await
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for Takeover<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let wakes = &self.bus.0.wakes;
        let mut left = wakes.left_to_peer.subscribe();
        while !control.draining && control.stop.run_until_cancelled(left.changed()).await.is_some()
        {
            while control.rest(PEER_WAIT).await {
                let ids = self.watched();
                if ids.is_empty() {
                    break;
                }
                let query = detached(DATABASE_WAIT, self.clone().overdue(ids.clone()));
                let found = control.stop.run_until_cancelled(query).await;
                // If the query fails, each subscriber scans and reports its own error.
                for id in found.and_then(Result::ok).unwrap_or(ids) {
                    wakes.of(&id).ask_for_scan();
                }
            }
        }
        Ok(())
    }
}
