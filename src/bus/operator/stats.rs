//! How a subscriber is doing.

use std::time::Duration;

use super::Operator;
use crate::Result;
use crate::store::State;
use crate::task::{DATABASE_WAIT, detached};

/// A subscriber's numbers. They are read one after another, not at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Deliveries that wait for their time, their turn or a worker.
    pub pending: u64,
    /// Those of the pending ones whose time has come.
    pub due: u64,
    /// Deliveries under a lease. The rest of their runs count as pending.
    pub running: u64,
    /// Dead letters that hold their key.
    pub held: u64,
    /// Dead letters that have let their key go on.
    pub dead: u64,
    /// Completed deliveries that have not been purged.
    pub completed: u64,
    /// Cancelled deliveries that have not been purged.
    pub cancelled: u64,
    /// How long the oldest due delivery has been due. This is the lag to alert on.
    pub oldest_due: Option<Duration>,
    /// Whether an operator has paused the subscriber.
    pub paused: bool,
    /// The live workers that run the subscriber.
    pub workers: usize,
    /// The event types in the stored subscription.
    pub event_types: Vec<String>,
    /// Event types that have pending deliveries and no live worker that knows them. Their keys
    /// wait until one does, or until the type is [removed](Operator::remove_event_type).
    pub unknown_types: Vec<String>,
}

impl<S: Send + 'static> Operator<S> {
    /// Counts a subscriber's deliveries. It reads every pending one, and an index entry for each
    /// of the others.
    pub async fn stats(&self, subscriber: &str) -> Result<Stats> {
        let (bus, subscription) = (self.0.clone(), self.subscription(subscriber).await?);
        detached(2 * DATABASE_WAIT, async move {
            let (store, id) = (bus.store(), subscription.id.as_str());
            let now = bus.backend().clock.synced().await?;
            let workers = store.live_workers(now).await?;
            let served: Vec<_> = workers
                .iter()
                .flat_map(|worker| &worker.subscribers)
                .filter(|s| s.id == id)
                .collect();
            let mut session = bus.session().await?;
            let conn = &mut session.conn()?;
            let backlog = store.backlog(conn, id, now).await?;
            let mut unknown_types: Vec<_> = backlog.iter().map(|b| b.event_type.clone()).collect();
            unknown_types.retain(|name| !served.iter().any(|s| s.types.contains(name)));
            unknown_types.sort();
            let mut event_types = subscription.types.clone();
            event_types.sort();
            Ok(Stats {
                pending: backlog.iter().map(|b| b.pending).sum(),
                due: backlog.iter().map(|b| b.due).sum(),
                running: store.count(conn, id, State::Running).await?,
                held: store.count(conn, id, State::Held).await?,
                dead: store.count(conn, id, State::Dead).await?,
                completed: store.count(conn, id, State::Completed).await?,
                cancelled: store.count(conn, id, State::Cancelled).await?,
                oldest_due: backlog
                    .iter()
                    .filter(|b| b.due > 0)
                    .map(|b| now.since(b.soonest))
                    .max(),
                paused: subscription.paused,
                workers: served.len(),
                event_types,
                unknown_types,
            })
        })
        .await
    }
}
