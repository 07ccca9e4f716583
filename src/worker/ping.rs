//! Asks a store every second whether it answers. A step that hangs would take much longer to tell.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Control, WorkerPart};
use crate::Result;
use crate::common::task::detached;

const INTERVAL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);

/// It runs only if somebody has the worker's [`Health`](super::Health).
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
                control.troubles.note(&self.part, "ping", &answer);
            }
        }
        Ok(())
    }
}
