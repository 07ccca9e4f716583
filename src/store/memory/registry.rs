//! Subscriptions and workers in memory.

use std::time::Duration;

use async_trait::async_trait;

use super::Tables;
use crate::Result;
use crate::clock::Timestamp;
use crate::store::{Amendment, Heartbeat, Registry, Subscription};
use crate::task::lock;

#[async_trait]
impl Registry for Tables {
    fn staleness(&self) -> Duration {
        Duration::ZERO
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        Ok(lock(&self.subscriptions).clone())
    }

    async fn register(&self, subscriptions: &[Subscription]) -> Result<()> {
        let mut stored = lock(&self.subscriptions);
        for new in subscriptions {
            let Some(old) = stored.iter_mut().find(|old| old.id == new.id) else {
                stored.push(new.clone());
                continue;
            };
            old.hold_key_when_dead = new.hold_key_when_dead;
            old.removed_types.retain(|name| !new.types.contains(name));
            old.types.retain(|name| !new.types.contains(name));
            old.types.extend_from_slice(&new.types);
        }
        Ok(())
    }

    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<bool> {
        let mut stored = lock(&self.subscriptions);
        let Some(found) = stored.iter_mut().find(|s| s.id == subscriber) else { return Ok(false) };
        match amendment {
            Amendment::Pause(paused) => found.paused = *paused,
            Amendment::RemoveType(removed) => {
                found.types.retain(|name| name != removed);
                found.removed_types.retain(|name| name != removed);
                found.removed_types.push(removed.into());
            }
        }
        Ok(true)
    }

    async fn beat(&self, heartbeat: &Heartbeat, now: Timestamp) -> Result<()> {
        let mut workers = lock(&self.workers);
        workers.retain(|other| other.worker != heartbeat.worker);
        workers.push(heartbeat.clone());
        workers.retain(|worker| worker.until > now);
        Ok(())
    }

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<Heartbeat>> {
        Ok(lock(&self.workers).iter().filter(|worker| worker.until > now).cloned().collect())
    }
}
