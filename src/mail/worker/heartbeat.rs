//! Tells operators, the other workers and health checks that this worker lives, and whether its
//! transports are down.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use uuid::Uuid;

use super::settings::MailWorker;
use crate::Result;
use crate::common::task::program;
use crate::mail::store::{MailHeartbeat, MailStatus};
use crate::mail::{Outage, codes};
use crate::worker::{Control, HeartbeatWriter, SourceSettings, WorkerPart};

/// How often the transports' state is sampled.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

/// Throttling is reported as an outage only once it has lasted this long. It is normal for a
/// provider to throttle a busy worker for moments at a time.
const BRIEF_THROTTLING: Duration = Duration::from_secs(60);

pub(super) struct MailHeartbeats<S: Send + 'static> {
    worker: Arc<MailWorker<S>>,
    writer: Arc<HeartbeatWriter<MailStatus>>,
}

/// The worker's status. It lists only the outages that are worth an operator's attention, and the
/// worker is blocked if every transport has one of those.
pub(super) fn status_of<S: Send + 'static>(worker: &MailWorker<S>) -> MailStatus {
    let (outages, brief): (Vec<_>, _) =
        worker.transport.outages().into_iter().partition(|outage| {
            outage.failure.code != codes::RATE_LIMITED
                || worker.now().since(outage.since.into()) >= BRIEF_THROTTLING
        });
    let is_blocked = worker.transport.is_down() && brief.is_empty();
    MailStatus { rate_limit: worker.rate_limit, outages, is_blocked }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for MailHeartbeats<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        let mut last_beat = None;
        loop {
            let status = status_of(&self.worker);
            control.note_trouble(&self.writer.part, "send", self.trouble(&status));
            control
                .stop
                .run_until_cancelled(self.writer.beat(&mut last_beat, status, &control))
                .await;
            if !control.rest(SAMPLE_INTERVAL.min(self.writer.interval())).await {
                self.writer.end(status_of(&self.worker)).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> MailHeartbeats<S> {
    pub fn new(worker: Arc<MailWorker<S>>, settings: &SourceSettings, id: Uuid) -> Self {
        let outbox = worker.outbox.0.clone();
        let writer = HeartbeatWriter {
            worker: id,
            program: program::name(),
            lease: settings.timing.lease,
            part: settings.name.clone(),
            clock: settings.clock.clone(),
            write: Box::new(move |heartbeat| {
                let outbox = outbox.clone();
                async move { outbox.store.beat(&outbox.queue, &MailHeartbeat(heartbeat)).await }
                    .boxed()
            }),
        };
        Self { worker, writer: Arc::new(writer) }
    }

    /// The text for the health check, if every transport is down. A health check may be public, so
    /// the text has the failure's code and not the provider's message.
    fn trouble(&self, status: &MailStatus) -> Option<String> {
        let latest = status.outages.iter().max_by_key(|outage| outage.since);
        let Outage { since, failure, .. } = latest.filter(|_| status.is_blocked)?;
        let seconds = self.worker.now().since((*since).into()).as_secs();
        Some(format!("waits: the transport has been down for {seconds} s, with `{}`", failure.code))
    }
}
