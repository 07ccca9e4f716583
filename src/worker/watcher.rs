//! Keeps a store's stream of hints open.
//!
//! Polling makes up for lost hints. So a stream that broke or ended is never resumed: a new one is
//! opened after a backoff.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Control, OUTAGE_BACKOFF, WorkerPart};
use crate::Result;
use crate::common::task::spawn;

/// A stream that has lived this long was healthy, so the backoff is reset.
const HEALTHY_AGE: Duration = Duration::from_secs(10);

/// Holds a function that watches until its stream ends or its token is cancelled.
pub(crate) struct Watcher<F>(pub F);

#[async_trait]
impl<F> WorkerPart for Watcher<F>
where
    F: Fn(CancellationToken) -> BoxFuture<'static, Result<()>> + Send + Sync + 'static,
{
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        // The task is detached and ends by itself, so that shutdown neither waits for a driver call
        // nor drops one.
        spawn(async move {
            let mut breaks = 0_u32;
            let mut pause = Duration::ZERO;
            while control.rest(pause).await {
                let opened = Instant::now();
                if let Err(error) = (self.0)(control.stop.clone()).await
                    && !control.stop.is_cancelled()
                {
                    control.report_error("worker", "watch", &error);
                }
                breaks = if opened.elapsed() > HEALTHY_AGE { 1 } else { breaks.saturating_add(1) };
                pause = OUTAGE_BACKOFF.delay(breaks);
            }
        });
        Ok(())
    }
}
