//! Tells operators which subscribers and event types have a worker, in which program, and how fast
//! it goes. No promise rests on it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use uuid::Uuid;

use super::RelayBus;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::common::{pattern, telemetry};
use crate::store::{Outage, Served, WorkerHeartbeat};
use crate::worker::{Control, Downstream, Meter, WorkerPart};
use crate::{Report, Result};

/// Shutdown does not wait long for a farewell that will happen by itself.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// How often rates are measured. They are written only if they have changed.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

/// How often the subscriptions are told that they have a worker, and other programs are looked for.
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
        let mut told = None::<(Instant, Vec<Served>)>;
        let mut checked_in = None::<Instant>;
        loop {
            let earlier = std::mem::replace(&mut sample, self.sample());
            let served = self.served(&earlier, &sample);
            let is_news =
                |(at, last): &(Instant, _)| *last != served || at.elapsed() >= self.lease / 3;
            if told.as_ref().is_none_or(is_news) {
                told = Some((sample.at, served.clone()));
                if let Err(error) =
                    detached(DATABASE_WAIT, self.clone().beat(served, self.lease)).await
                {
                    control.report_error("worker", "heartbeat", &error);
                }
            }
            // After the first beat, so that one of two programs that start together sees the other.
            if checked_in.is_none_or(|at| at.elapsed() >= CHECK_IN_INTERVAL) {
                match detached(DATABASE_WAIT, self.clone().check_in()).await {
                    Ok(()) => checked_in = Some(sample.at),
                    Err(error) => control.report_error("worker", "heartbeat", &error),
                }
            }
            if !control.rest(SAMPLE_INTERVAL.min(self.lease / 3)).await {
                let _ = detached(FAREWELL_WAIT, self.beat(Vec::new(), Duration::ZERO)).await;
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

    async fn beat(self: Arc<Self>, subscribers: Vec<Served>, lasting: Duration) -> Result<()> {
        let now = self.bus.backend().clock.synced().await?;
        let heartbeat = WorkerHeartbeat {
            worker: self.worker.to_string(),
            until: now + lasting,
            program: self.program.clone(),
            has_metrics: telemetry::has_recorder(),
            subscribers,
        };
        self.bus.store().beat(&heartbeat, now).await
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
