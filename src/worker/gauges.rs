//! Exports a store's gauges from one of its workers.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;

use super::{Control, WorkerPart};
use crate::Result;
use crate::common::telemetry::{self, Exported, GaugeValues};

const INTERVAL: Duration = Duration::from_secs(5);

/// Long enough for the first heartbeats of this worker and of those that start with it.
const FIRST_WAIT: Duration = Duration::from_secs(1);

/// Keeps a reading quick, however large the store is.
pub(crate) const GAUGE_COUNT_LIMIT: u64 = 100_000;

/// Holds a function that reads the gauge values, or returns none if that is another worker's job.
/// The function's future is dropped at shutdown, so it must detach its database calls.
pub(crate) struct Gauges<F>(pub F);

#[async_trait]
impl<F: Fn() -> BoxFuture<'static, Result<Vec<GaugeValues>>> + Send + Sync + 'static> WorkerPart
    for Gauges<F>
{
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let mut exported = Exported::default();
        let mut pause = FIRST_WAIT;
        while control.rest(std::mem::replace(&mut pause, INTERVAL)).await {
            if !telemetry::has_recorder() {
                continue;
            }
            match control.stop.run_until_cancelled(self.0()).await {
                Some(Ok(gauge_values)) => exported.replace(gauge_values),
                Some(Err(error)) => control.report_error("worker", "gauges", &error),
                None => {}
            }
        }
        Ok(())
    }
}
