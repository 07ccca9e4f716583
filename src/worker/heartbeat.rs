//! The heartbeat, by which a worker tells operators and the other workers that it lives, and how it
//! is doing. No guarantee depends on it.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Control;
use crate::Result;
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::common::telemetry;

/// How long a heartbeat stays stored after its end, since its worker may only be restarting.
pub(crate) const RESTART_TIME: Duration = Duration::from_secs(60);

/// How long shutdown waits for the last write, which ends the heartbeat. It is short, since the
/// heartbeat ends by itself anyway.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// A worker's sign of life, with a status `T` that is particular to its kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Heartbeat<T> {
    /// The worker's id, which is new with each start.
    pub worker: String,
    pub program: String,
    /// When the worker counts as gone, unless it beats again.
    pub until: Timestamp,
    /// Whether its process has a recorder of metrics.
    pub has_metrics: bool,
    #[serde(flatten)]
    pub status: T,
}

/// Whether the worker `own` should read its store's gauges. That is the job of the oldest live
/// worker that has a recorder of metrics, and ids sort by their creation time.
pub(crate) fn reads_gauges<T>(own: &str, live: &[Heartbeat<T>]) -> bool {
    live.iter().all(|other| !other.has_metrics || own <= other.worker.as_str())
}

type Write<T> = Box<dyn Fn(Heartbeat<T>) -> BoxFuture<'static, Result<()>> + Send + Sync>;

/// Writes one worker's heartbeats.
pub(crate) struct HeartbeatWriter<T> {
    pub worker: Uuid,
    pub program: String,
    /// How long each heartbeat lasts.
    pub lease: Duration,
    /// The name under which errors are reported.
    pub part: String,
    pub clock: Arc<dyn TimeSource>,
    pub write: Write<T>,
}

/// The status that was last written, and when.
pub(crate) type LastBeat<T> = Option<(Timestamp, T)>;

impl<T: Clone + PartialEq + Send + 'static> HeartbeatWriter<T> {
    /// The longest time for which a worker may go without calling [`beat`](Self::beat).
    pub fn interval(&self) -> Duration {
        self.lease / 3
    }

    /// Writes a heartbeat if the status has changed, or if the last one needs renewing.
    pub async fn beat(self: &Arc<Self>, last: &mut LastBeat<T>, status: T, control: &Control) {
        let now = self.clock.now();
        if last.as_ref().is_some_and(|(at, old)| *old == status && now.since(*at) < self.interval())
        {
            return;
        }
        *last = Some((now, status.clone()));
        let beat = detached(DATABASE_WAIT, self.clone().write(status, self.lease));
        if let Err(error) = beat.await {
            control.report_error(&self.part, "heartbeat", &error);
        }
    }

    /// Marks the worker as gone.
    pub async fn end(self: &Arc<Self>, status: T) {
        let _ = detached(FAREWELL_WAIT, self.clone().write(status, Duration::ZERO)).await;
    }

    async fn write(self: Arc<Self>, status: T, lasting: Duration) -> Result<()> {
        // A mail store also checks its format here, which keeps a worker from writing into a format
        // that it does not know.
        let until = self.clock.synced().await? + lasting;
        let (worker, program) = (self.worker.to_string(), self.program.clone());
        let has_metrics = telemetry::has_recorder();
        (self.write)(Heartbeat { worker, program, until, has_metrics, status }).await
    }
}
