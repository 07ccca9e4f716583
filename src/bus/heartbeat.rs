//! Writes the heartbeat that tells operators which subscribers and event types have a worker, in
//! which program, and at what throughput. Workers also derive their partitions of the keys from
//! heartbeats.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::time::Instant;
use uuid::Uuid;

use super::RelayBus;
use super::wakes::Partition;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::common::{pattern, telemetry};
use crate::store::{BusHeartbeat, BusStatus, DownstreamOutage, Served};
use crate::worker::{Control, Downstream, HeartbeatWriter, Meter, WorkerPart};
use crate::{Report, Result};

/// How often rates are measured. They are written only if they have changed.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// How often the worker marks its subscriptions as served, and checks whether another program runs
/// the same subscribers.
const CHECK_IN_INTERVAL: Duration = Duration::from_secs(300);

pub(super) struct BusHeartbeats<S> {
    bus: RelayBus<S>,
    subscribers: Vec<Observed>,
    writer: Arc<HeartbeatWriter<BusStatus>>,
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
impl<S: Send + 'static> WorkerPart for BusHeartbeats<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        let types = self.subscribers.iter().flat_map(|it| &it.types).map(String::as_str);
        telemetry::start_counters(types.filter(|name| !pattern::is_pattern(name)));
        let mut sample = self.sample();
        let mut streams = self.bus.0.wakes.stream.subscribe();
        let mut last_beat = None;
        let mut checked_in = None::<Instant>;
        loop {
            let earlier = std::mem::replace(&mut sample, self.sample());
            let stream = streams.borrow_and_update().clone();
            let subscribers = self.served(&earlier, &sample);
            let status = BusStatus { stream: stream.clone(), subscribers };
            self.writer.beat(&mut last_beat, status, &control).await;
            // This comes after the first beat, so that one of two programs that start together sees
            // the other.
            let checks_in = checked_in.is_none_or(|at| at.elapsed() >= CHECK_IN_INTERVAL);
            match detached(DATABASE_WAIT, self.clone().look_around(stream, checks_in)).await {
                Ok(()) if checks_in => checked_in = Some(sample.at),
                Ok(()) => {}
                Err(error) => control.report_error("worker", "heartbeat", &error),
            }
            let goes_on = tokio::select! {
                biased;
                goes_on = control.rest(SAMPLE_INTERVAL.min(self.writer.interval())) => goes_on,
                _ = streams.changed() => true,
            };
            if !goes_on {
                self.writer.end(BusStatus::default()).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> BusHeartbeats<S> {
    pub fn new(
        bus: RelayBus<S>,
        worker: Uuid,
        program: String,
        subscribers: Vec<Observed>,
        lease: Duration,
    ) -> Self {
        let (clock, writing) = (bus.backend().clock.clone(), bus.clone());
        let write = Box::new(move |heartbeat: BusHeartbeat| {
            let bus = writing.clone();
            async move { bus.store().beat(&heartbeat, bus.backend().clock.now()).await }.boxed()
        });
        let writer =
            HeartbeatWriter { worker, program, lease, part: "worker".into(), clock, write };
        Self { bus, subscribers, writer: Arc::new(writer) }
    }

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
                .map(|(since, code)| DownstreamOutage { since, code: code.into() }),
            completed_per_second: (to.completed - from.completed) as f64 / seconds,
            failed_per_second: (failed(to) - failed(from)) as f64 / seconds,
        });
        served.collect()
    }

    /// Reads the other workers' heartbeats, if this worker needs them.
    async fn look_around(self: Arc<Self>, stream: Option<String>, checks_in: bool) -> Result<()> {
        if stream.is_none() {
            self.partition(None, &[]);
        }
        if self.subscribers.is_empty() || stream.is_none() && !checks_in {
            return Ok(());
        }
        let now = self.bus.backend().clock.synced().await?;
        let workers = self.bus.store().live_workers(now).await?;
        if stream.is_some() {
            self.partition(stream.as_ref(), &workers);
        }
        if checks_in {
            let ids = Vec::from_iter(self.subscribers.iter().map(|it| it.id.clone()));
            self.warn_of_other_programs(&ids, &workers);
            self.bus.store().note_served(&ids, now).await?;
        }
        Ok(())
    }

    /// Divides each subscriber's routes among the change streams of the workers that can run it
    /// now. Without other `workers`, this one takes all routes.
    fn partition(&self, own: Option<&String>, workers: &[BusHeartbeat]) {
        let mut others = HashMap::<_, BTreeSet<_>>::new();
        for BusStatus { stream, subscribers } in workers.iter().map(|worker| &worker.status) {
            let stream = stream.as_ref().filter(|stream| Some(*stream) != own);
            for served in subscribers.iter().filter(|it| it.outage.is_none()) {
                others.entry(&served.id).or_default().extend(stream);
            }
        }
        for Observed { id, .. } in &self.subscribers {
            let others = others.remove(id).unwrap_or_default();
            let position = others.iter().filter(|stream| Some(**stream) < own).count();
            *lock(&self.bus.0.wakes.of(id).partition) =
                Partition { position, others: others.len() };
        }
    }

    fn warn_of_other_programs(&self, ids: &[String], workers: &[BusHeartbeat]) {
        let others = workers.iter().filter(|worker| worker.program != self.writer.program);
        let served =
            others.flat_map(|it| it.status.subscribers.iter().map(|one| (&one.id, &it.program)));
        for (part, other_program) in BTreeSet::from_iter(served) {
            if ids.contains(part) {
                tracing::error!(
                    part,
                    program = self.writer.program,
                    other_program,
                    "two programs run one subscriber, and each gets only a share of its events; \
                     give each service its own subscriber id, or both the same `program` name"
                );
            }
        }
    }
}
