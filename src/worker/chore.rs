//! Work that a worker does now and then, beside its loops.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Control, Part};
use crate::Result;

/// Runs when the worker starts, and then at intervals. A drain leaves it out.
pub(crate) struct Chore<F> {
    pub name: &'static str,
    pub interval: Duration,
    /// It is dropped at shutdown, so it must detach its database calls.
    pub work: F,
}

#[async_trait]
impl<F: Fn() -> BoxFuture<'static, Result<()>> + Send + Sync + 'static> Part for Chore<F> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let mut pause = Duration::ZERO;
        while control.rest(pause).await {
            if let Some(Err(error)) = control.stop.run_until_cancelled((self.work)()).await {
                control.report_error(self.name, "run", &error);
            }
            // Spread out, so that workers that started together do not keep colliding.
            pause = self.interval.mul_f32(1.0 - fastrand::f32() / 4.0);
        }
        Ok(())
    }
}
