//! Tells operators, the other workers and health checks that this worker lives, and whether its
//! transports are down.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use uuid::Uuid;

use super::source::MailSource;
use crate::Result;
use crate::common::task::program;
use crate::mail::store::{MailHeartbeat, MailStatus};
use crate::mail::{Outage, codes};
use crate::worker::{Control, HeartbeatWriter, Source, WorkerPart};

/// How often the transports' state is sampled.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

/// Throttling is reported as an outage only once it has lasted this long. It is normal for a
/// provider to throttle a busy worker for moments at a time.
const BRIEF_THROTTLING: Duration = Duration::from_secs(60);

pub(super) struct MailHeartbeats<S: Send + 'static> {
    source: Arc<MailSource<S>>,
    writer: Arc<HeartbeatWriter<MailStatus>>,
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
impl<S: Send + 'static> WorkerPart for MailHeartbeats<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if control.draining {
            return Ok(());
        }
        let mut last_beat = None;
        loop {
            let status = self.status();
            control.note_trouble(&self.writer.part, "send", self.trouble(&status));
            self.writer.beat(&mut last_beat, status, &control).await;
            if !control.rest(SAMPLE_INTERVAL.min(self.writer.interval())).await {
                self.writer.end(self.status()).await;
                return Ok(());
            }
        }
    }
}

impl<S: Send + 'static> MailHeartbeats<S> {
    pub fn new(source: Arc<MailSource<S>>, worker: Uuid) -> Self {
        let (settings, outbox) = (source.settings(), source.worker.outbox.0.clone());
        let writer = HeartbeatWriter {
            worker,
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
        Self { source, writer: Arc::new(writer) }
    }

    fn status(&self) -> MailStatus {
        MailStatus {
            rate_limit: self.source.worker.rate_limit,
            outages: self.source.lasting_outages(),
            is_blocked: self.source.is_blocked(),
        }
    }

    /// The text for the health check, if every transport is down. A health check may be public, so
    /// the text has the failure's code and not the provider's message.
    fn trouble(&self, status: &MailStatus) -> Option<String> {
        let latest = status.outages.iter().max_by_key(|outage| outage.since);
        let Outage { since, failure, .. } = latest.filter(|_| status.is_blocked)?;
        let seconds = self.source.now().since((*since).into()).as_secs();
        Some(format!("waits: the transport has been down for {seconds} s, with `{}`", failure.code))
    }
}
