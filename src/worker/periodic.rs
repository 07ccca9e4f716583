//! Work that a worker does now and then, beside its loops.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Control, WorkerPart};
use crate::{Result, Retry};

/// Runs when the worker starts, and then at intervals. A drain leaves it out.
pub(crate) struct PeriodicTask<F> {
    pub step: &'static str,
    pub interval: Duration,
    /// The function's future is dropped at shutdown, so it must detach its database calls.
    pub work: F,
}

#[async_trait]
impl<F: Fn() -> BoxFuture<'static, Result<()>> + Send + Sync + 'static> WorkerPart
    for PeriodicTask<F>
{
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let mut pause = Duration::ZERO;
        while control.rest(pause).await {
            if let Some(Err(error)) = control.stop.run_until_cancelled((self.work)()).await {
                control.report_error("worker", self.step, &error);
            }
            // Spread out, so that workers that started together do not keep colliding.
            pause = Retry::fixed(self.interval).jitter(0.25).delay(1);
        }
        Ok(())
    }
}
