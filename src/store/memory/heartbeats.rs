//! Workers' heartbeats in memory.

use super::{Client, Step, Table};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::worker::{Heartbeat, RESTART_TIME};

/// Heartbeats, each with the name of its worker's queue. That is empty for the bus.
pub(crate) type HeartbeatTable<T> = Table<(String, Heartbeat<T>)>;

impl<T: Clone + Send + Sync + 'static> HeartbeatTable<T> {
    pub async fn beat(
        self,
        client: &Client,
        queue: &str,
        heartbeat: &Heartbeat<T>,
        now: Timestamp,
    ) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            db.put(self, &heartbeat.worker, (queue.into(), heartbeat.clone()))?;
            let gone = db.all(self).filter(|(_, it)| it.until <= now - RESTART_TIME);
            let gone = Vec::from_iter(gone.map(|(_, it)| it.worker.clone()));
            gone.iter().try_for_each(|id| db.delete(self, id).map(drop))
        };
        client.write_alone("beat", write).await
    }

    pub async fn live(
        self,
        client: &Client,
        queue: &str,
        time: Timestamp,
    ) -> Result<Vec<Heartbeat<T>>> {
        let read = |db: &Step<'_>| {
            let live = db.all(self).filter(|(of, it)| of == queue && it.until > time);
            live.map(|(_, heartbeat)| heartbeat.clone()).collect()
        };
        client.read_alone("live_workers", read).await
    }
}
