//! Writes the heartbeat that tells operators which subscribers and event types have a worker, in
//! which program, and at what throughput. Workers also derive their partitions of the keys from
//! heartbeats. No guarantee depends on them.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use uuid::Uuid;

use super::RelayBus;
use super::wakes::Partition;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::common::{pattern, telemetry};
use crate::store::{Outage, Served, WorkerHeartbeat};
use crate::worker::{Control, Downstream, Meter, WorkerPart};
use crate::{Report, Result};

/// How long shutdown waits for the last write, which withdraws the heartbeat. It is short, since
/// the heartbeat expires anyway.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// How often rates are measured. They are written only if they have changed.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// How often the worker marks its subscriptions as served, and checks whether another program runs
/// the same subscribers.
const CHECK_IN_INTERVAL: Duration = Duration::from_secs(300);

pub(crate) struct HeartbeatWriter<S> {
    pub(super) bus: RelayBus<S>,
    pub(super) worker: Uuid,
    pub(super) program: String,
    pub(super) subscribers: Vec<Observed>,
    pub(super) lease: Duration,
}

/// A subscriber that runs in this worker.
pub(super) struct Observed {
    pub id: String,
    pub types: Vec<String>,
    pub meter: Arc<Meter>,
    pub downstream: Arc<Downstream>,
}

struct Sample {
    at: Instant,
    totals: Vec<Report>,
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for HeartbeatWriter<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        let types = self.subscribers.iter().flat_map(|it| &it.types).map(String::as_str);
        telemetry::start_counters(types.filter(|name| !pattern::is_pattern(name)));
        let mut sample = self.sample();
        let mut streams = self.bus.0.wakes.stream.subscribe();
        let mut told = None::<(Instant, _)>;
        let mut checked_in = None::<Instant>;
        loop {
            let earlier = std::mem::replace(&mut sample, self.sample());
            let stream = streams.borrow_and_update().clone();
            let state = (self.served(&earlier, &sample), stream.clone());
            let is_news =
                |(at, last): &(Instant, _)| *last != state || at.elapsed() >= self.lease / 3;
            if told.as_ref().is_none_or(is_news) {
                told = Some((sample.at, state.clone()));
                let beat = self.clone().beat(state.0, state.1, self.lease);
                if let Err(error) = detached(DATABASE_WAIT, beat).await {
                    control.report_error("worker", "heartbeat", &error);
                }
            }
            if let Err(error) = detached(DATABASE_WAIT, self.clone().partition(stream)).await {
                control.report_error("worker", "heartbeat", &error);
            }
            // After the first beat, so that one of two programs that start together sees the other.
            if checked_in.is_none_or(|at| at.elapsed() >= CHECK_IN_INTERVAL) {
                match detached(DATABASE_WAIT, self.clone().check_in()).await {
                    Ok(()) => checked_in = Some(sample.at),
                    Err(error) => control.report_error("worker", "heartbeat", &error),
                }
            }
            let goes_on = tokio::select! {
                biased;
                goes_on = control.rest(SAMPLE_INTERVAL.min(self.lease / 3)) => goes_on,
                _ = streams.changed() => true,
            };
            if !goes_on {
                let _ = detached(FAREWELL_WAIT, self.beat(Vec::new(), None, Duration::ZERO)).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> HeartbeatWriter<S> {
    fn sample(&self) -> Sample {
        Sample {
            at: Instant::now(),
            totals: self.subscribers.iter().map(|it| it.meter.total()).collect(),
        }
    }

    fn served(&self, earlier: &Sample, later: &Sample) -> Vec<Served> {
        let seconds = (later.at - earlier.at).as_secs_f64().max(0.001);
        let failed = |it: &Report| it.retried + it.dead;
        let totals = earlier.totals.iter().zip(&later.totals);
        let served = self.subscribers.iter().zip(totals).map(|(subscriber, (from, to))| Served {
            id: subscriber.id.clone(),
            types: subscriber.types.clone(),
            outage: subscriber
                .downstream
                .outage()
                .map(|(since, code)| Outage { since, code: code.into() }),
            completed_per_second: (to.completed - from.completed) as f64 / seconds,
            failed_per_second: (failed(to) - failed(from)) as f64 / seconds,
        });
        served.collect()
    }

    async fn beat(
        self: Arc<Self>,
        subscribers: Vec<Served>,
        stream: Option<String>,
        lasting: Duration,
    ) -> Result<()> {
        let now = self.bus.backend().clock.synced().await?;
        let heartbeat = WorkerHeartbeat {
            worker: self.worker.to_string(),
            until: now + lasting,
            program: self.program.clone(),
            has_metrics: telemetry::has_recorder(),
            stream,
            subscribers,
        };
        self.bus.store().beat(&heartbeat, now).await
    }

    /// Divides each subscriber's routes among the change streams of the workers that can run it
    /// now. A process without its `own` stream takes all routes.
    async fn partition(self: Arc<Self>, own: Option<String>) -> Result<()> {
        let mut workers = Vec::new();
        if own.is_some() && !self.subscribers.is_empty() {
            workers =
                self.bus.store().live_workers(self.bus.backend().clock.synced().await?).await?;
        }
        let mut others = HashMap::<_, BTreeSet<_>>::new();
        for worker in workers.into_iter().filter(|it| it.stream.is_some() && it.stream != own) {
            for served in worker.subscribers.into_iter().filter(|it| it.outage.is_none()) {
                others.entry(served.id).or_default().insert(worker.stream.clone());
            }
        }
        for Observed { id, .. } in &self.subscribers {
            let others = others.remove(id).unwrap_or_default();
            let position = others.iter().filter(|stream| **stream < own).count();
            *lock(&self.bus.0.wakes.of(id).partition) =
                Partition { position, others: others.len() };
        }
        Ok(())
    }

    async fn check_in(self: Arc<Self>) -> Result<()> {
        let now = self.bus.backend().clock.synced().await?;
        let ids = Vec::from_iter(self.subscribers.iter().map(|it| it.id.clone()));
        self.bus.store().note_served(&ids, now).await?;
        let workers = self.bus.store().live_workers(now).await?;
        let others = workers.iter().filter(|worker| worker.program != self.program);
        let served = others.flat_map(|it| it.subscribers.iter().map(|one| (&one.id, &it.program)));
        for (part, other_program) in BTreeSet::from_iter(served) {
            if ids.contains(part) {
                tracing::error!(
                    part,
                    program = self.program,
                    other_program,
                    "two programs run one subscriber, and each gets only a share of its events; \
                     give each service its own subscriber id, or both the same `program` name"
                );
            }
        }
        Ok(())
    }
}
