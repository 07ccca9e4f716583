//! What every kind of worker does beside its lease loop. A drain leaves all of it out.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::Instant;

use super::{Control, OUTAGE_BACKOFF, WorkerPart};
use crate::common::task::{detached, spawn};
use crate::common::telemetry::{self, Exported, GaugeValues};
use crate::{CancellationToken, Result, Retry};

const PING_INTERVAL: Duration = Duration::from_secs(1);
const PING_WAIT: Duration = Duration::from_secs(3);

const GAUGE_INTERVAL: Duration = Duration::from_secs(5);
/// Long enough for the first heartbeats of this worker and of those that start with it.
const FIRST_GAUGE_WAIT: Duration = Duration::from_secs(1);
/// Keeps a reading of the gauges quick, however large the store is.
pub(crate) const GAUGE_COUNT_LIMIT: u64 = 100_000;

/// A stream that has lived this long was healthy, so the backoff is reset.
const HEALTHY_STREAM_AGE: Duration = Duration::from_secs(10);

pub(crate) type ChoreFn<C, T> = fn(&C) -> BoxFuture<'_, Result<T>>;
type WatchFn<C> = fn(&C, CancellationToken) -> BoxFuture<'_, Result<()>>;

/// A chore, with the function that does it. That function borrows a context `C`, such as the bus.
pub(crate) enum Chore<C> {
    /// Pings the store for the named part, if somebody holds the worker's [`Health`](super::Health).
    /// Waiting for a hung step to time out would reveal an outage much later.
    Ping(String, ChoreFn<C, ()>),
    /// Exports the store's gauges. The function returns none if that is another worker's job. Its
    /// future is dropped at shutdown, so it must detach its database calls.
    Gauges(ChoreFn<C, Vec<GaugeValues>>),
    /// Runs when the worker starts, and then at intervals. The future of `work` is dropped at
    /// shutdown, so it must detach its database calls.
    Periodic { step: &'static str, interval: Duration, work: ChoreFn<C, ()> },
    /// Keeps the store's stream of hints open. The function watches until its stream ends or its
    /// token is cancelled. Polling makes up for lost hints, so a stream is never resumed: a new one
    /// is opened after a backoff.
    Watch(WatchFn<C>),
}

/// The part of a worker that does `chore`.
pub(crate) fn chore<C: Send + Sync + 'static>(context: C, chore: Chore<C>) -> Arc<dyn WorkerPart> {
    Arc::new(ChoreRunner { context, chore })
}

struct ChoreRunner<C> {
    context: C,
    chore: Chore<C>,
}

#[async_trait]
impl<C: Send + Sync + 'static> WorkerPart for ChoreRunner<C> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        match self.chore {
            Chore::Ping(ref part, ping) => self.ping(part, ping, &control).await,
            Chore::Gauges(read) => self.export_gauges(read, &control).await,
            Chore::Periodic { step, interval, work } => {
                let mut pause = Duration::ZERO;
                while control.rest(pause).await {
                    if let Some(Err(error)) =
                        control.stop.run_until_cancelled(work(&self.context)).await
                    {
                        control.report_error("worker", step, &error);
                    }
                    // Spread out, so that workers that started together do not keep colliding.
                    pause = Retry::fixed(interval).jitter(0.25).delay(1);
                }
            }
            // The task is detached and ends by itself, so that shutdown neither waits for a driver
            // call nor drops one.
            Chore::Watch(watch) => drop(spawn(self.keep_watching(watch, control))),
        }
        Ok(())
    }
}

impl<C: Send + Sync + 'static> ChoreRunner<C> {
    async fn ping(self: &Arc<Self>, part: &str, ping: ChoreFn<C, ()>, control: &Control) {
        while control.is_health_watched && control.rest(PING_INTERVAL).await {
            let runner = self.clone();
            let asking = detached(PING_WAIT, async move { ping(&runner.context).await });
            if let Some(answer) = control.stop.run_until_cancelled(asking).await {
                control.note_result(part, "ping", &answer);
            }
        }
    }

    async fn export_gauges(&self, read: ChoreFn<C, Vec<GaugeValues>>, control: &Control) {
        let mut exported = Exported::default();
        let mut pause = FIRST_GAUGE_WAIT;
        while control.rest(std::mem::replace(&mut pause, GAUGE_INTERVAL)).await {
            if !telemetry::has_recorder() {
                continue;
            }
            match control.stop.run_until_cancelled(read(&self.context)).await {
                Some(Ok(gauge_values)) => exported.replace(gauge_values),
                Some(Err(error)) => control.report_error("worker", "gauges", &error),
                None => {}
            }
        }
    }

    async fn keep_watching(self: Arc<Self>, watch: WatchFn<C>, control: Arc<Control>) {
        let mut breaks = 0_u32;
        let mut pause = Duration::ZERO;
        while control.rest(pause).await {
            let opened = Instant::now();
            if let Err(error) = watch(&self.context, control.stop.clone()).await
                && !control.stop.is_cancelled()
            {
                control.report_error("worker", "watch", &error);
            }
            breaks =
                if opened.elapsed() > HEALTHY_STREAM_AGE { 1 } else { breaks.saturating_add(1) };
            pause = OUTAGE_BACKOFF.delay(breaks);
        }
    }
}
