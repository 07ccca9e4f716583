//! Pings a store every second, for health checks. Waiting for a hung step to time out would reveal
//! an outage much later.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Control, WorkerPart};
use crate::Result;
use crate::common::task::detached;

const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);

/// Pings only if somebody holds the worker's [`Health`](super::Health).
pub(crate) struct Ping<F> {
    pub part: String,
    pub call: F,
}

#[async_trait]
impl<F: Fn() -> BoxFuture<'static, Result<()>> + Send + Sync + 'static> WorkerPart for Ping<F> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        while control.is_health_watched && control.rest(INTERVAL).await {
            let asking = detached(PATIENCE, (self.call)());
            if let Some(answer) = control.stop.run_until_cancelled(asking).await {
                control.note_result(&self.part, "ping", &answer);
            }
        }
        Ok(())
    }
}
