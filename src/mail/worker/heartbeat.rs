//! Tells operators, the other workers and health checks that this worker lives, and whether its
//! transports are down.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use super::source::MailSource;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached, program};
use crate::common::telemetry;
use crate::mail::store::Heartbeat;
use crate::mail::{Outage, codes};
use crate::worker::{Control, Source, WorkerPart};

/// How often the transports' state is sampled. A heartbeat is written only if that state has
/// changed, or if a third of a lease has passed since the last one.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

/// The timeout for the last heartbeat, which marks the worker as gone. It is short, because the
/// previous heartbeat expires by itself anyway.
const FAREWELL_WAIT: Duration = Duration::from_secs(1);

/// Throttling is reported as an outage only once it has lasted this long. It is normal for a
/// provider to throttle a busy worker for moments at a time.
const BRIEF_THROTTLING: Duration = Duration::from_secs(60);

pub(super) struct Heartbeats<S: Send + 'static> {
    source: Arc<MailSource<S>>,
    worker: Uuid,
    program: String,
}

impl<S: Send + 'static> MailSource<S> {
    /// The outages that are worth an operator's attention.
    fn lasting_outages(&self) -> Vec<Outage> {
        let mut outages = self.transport.outages();
        outages.retain(|outage| {
            outage.failure.code != codes::RATE_LIMITED
                || self.now().since(outage.since.into()) >= BRIEF_THROTTLING
        });
        outages
    }

    /// Whether every transport has one of the outages that `lasting_outages` reports.
    pub(super) fn is_blocked(&self) -> bool {
        self.transport.is_down() && self.lasting_outages().len() == self.transport.outages().len()
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for Heartbeats<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        let settings = self.source.settings();
        let lease = settings.timing.lease;
        let mut written = None::<Heartbeat>;
        loop {
            let heartbeat = self.heartbeat(lease);
            control.note_trouble(&settings.name, "send", self.trouble(&heartbeat));
            if written.as_ref().is_none_or(|written| has_changed(written, &heartbeat, lease / 3)) {
                let beat = detached(DATABASE_WAIT, self.clone().beat(heartbeat.clone()));
                if let Some(Err(error)) = control.stop.run_until_cancelled(beat).await {
                    control.report_error(&settings.name, "heartbeat", &error);
                }
                written = Some(heartbeat);
            }
            if !control.rest(SAMPLE_INTERVAL.min(lease / 3)).await {
                let farewell = self.heartbeat(Duration::ZERO);
                let _ = detached(FAREWELL_WAIT, self.beat(farewell)).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> Heartbeats<S> {
    pub fn new(source: Arc<MailSource<S>>, worker: Uuid) -> Self {
        Self { source, worker, program: program::name() }
    }

    fn heartbeat(&self, lasting: Duration) -> Heartbeat {
        Heartbeat {
            worker: self.worker.to_string(),
            program: self.program.clone(),
            until: (self.source.now() + lasting).into(),
            rate_limit: self.source.worker.rate_limit,
            outages: self.source.lasting_outages(),
            is_blocked: self.source.is_blocked(),
            has_metrics: telemetry::has_recorder(),
        }
    }

    /// The text for the health check, if every transport is down. A health check may be public, so
    /// the text has the failure's code and not the provider's message.
    fn trouble(&self, heartbeat: &Heartbeat) -> Option<String> {
        let latest = heartbeat.outages.iter().max_by_key(|outage| outage.since);
        let Outage { since, failure, .. } = latest.filter(|_| heartbeat.is_blocked)?;
        let seconds = self.source.now().since((*since).into()).as_secs();
        Some(format!("waits: the transport has been down for {seconds} s, with `{}`", failure.code))
    }

    async fn beat(self: Arc<Self>, heartbeat: Heartbeat) -> Result<()> {
        let outbox = &self.source.worker.outbox.0;
        // `sync_clock` also checks the store's format version, which keeps a worker from writing
        // into a format that it does not know.
        outbox.store.sync_clock().await?;
        outbox.store.beat(&outbox.queue, &heartbeat).await
    }
}

fn has_changed(written: &Heartbeat, heartbeat: &Heartbeat, interval: Duration) -> bool {
    let gist = |it: &Heartbeat| {
        let outages = it.outages.iter().map(|it| (it.transport, it.since, it.failure.code.clone()));
        (it.is_blocked, Vec::from_iter(outages))
    };
    gist(written) != gist(heartbeat)
        || Timestamp::from(heartbeat.until).since(written.until.into()) >= interval
}
