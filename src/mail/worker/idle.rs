//! A worker that stops once the queue is idle. Unlike a drain, it writes heartbeats, purges, and
//! waits for the jobs that other workers have leased.

use std::sync::Arc;
use std::time::Duration;

use super::source::MailSource;
use super::{MailWorker, worker_of};
use crate::mail::store::Lane;
use crate::{Report, Result};

const INTERVAL: Duration = Duration::from_millis(100);

impl<S: Send + 'static> MailWorker<S> {
    /// Works until `stop` resolves, or until no mail is running and none is due that it could send.
    pub(crate) async fn run_until_idle(self, stop: impl Future<Output = ()>) -> Result<Report> {
        self.check_settings()?;
        let source = Arc::new(MailSource::new(self));
        let mut ending = Ok(());
        let stop = async {
            tokio::select! {
                () = stop => {}
                idle = until_idle(&source) => ending = idle,
            }
        };
        let report = worker_of(source.clone()).run_until(stop).await?;
        ending.map(|()| report)
    }
}

async fn until_idle<S: Send + 'static>(source: &Arc<MailSource<S>>) -> Result<()> {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let worker = source.clone();
        let is_blocked = move |lane: &Lane| {
            worker.is_blocked()
                || lane.need.as_ref().is_some_and(|need| worker.needs.cause(need).is_some())
        };
        if source.worker.outbox.is_idle_but_for(is_blocked).await? {
            // Purge here, because stopping the worker would cancel the background purge that began
            // at its start.
            if source.worker.purges {
                source.worker.outbox.purge().await?;
            }
            return Ok(());
        }
    }
}
