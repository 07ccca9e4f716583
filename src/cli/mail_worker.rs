//! The command as a mail worker.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::place::Place;
use super::signal::termination;
use crate::admin::span::Span;
use crate::mail::{Outbox, Smtp, Templates};
use crate::{Report, Worker};

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(super) struct Work {
    /// The SMTP server, such as smtp://user:password@host:587
    #[arg(long, value_name = "URL", env = "SMTP_URL", hide_env_values = true)]
    smtp: String,
    /// The folder of templates
    #[arg(long, value_name = "DIR")]
    templates: Option<PathBuf>,
    /// Exit once nothing is due or running
    #[arg(long)]
    drain: bool,
    /// Also delete accepted jobs after a day, and failed ones after a week
    #[arg(long)]
    purge: bool,
    /// How many mails are on their way at once [default: 8]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// The most mails a second, over all the queue's workers
    #[arg(long, value_name = "N")]
    rate_limit: Option<u32>,
    /// How long the mails of a worker that died stay untouched [default: 30s]
    #[arg(long, value_name = "SPAN")]
    lease: Option<Span>,
}

impl Work {
    pub async fn run(self, place: &Place) -> anyhow::Result<()> {
        let smtp = Smtp::from_url(&self.smtp)?;
        let templates = self.templates.as_ref().map(Templates::from_dir).transpose()?;
        let outbox = place.outbox().await?;
        let mut worker = outbox.worker(smtp);
        // The application may keep its jobs longer, and a purged job no longer tells a duplicate.
        if !self.purge {
            worker = worker.without_purge();
        }
        if let Some(templates) = templates {
            templates
                .check()
                .unwrap_or_else(|error| tracing::warn!(%error, "mails that use this will fail"));
            worker = worker.templates(templates);
        }
        if let Some(concurrency) = self.concurrency {
            worker = worker.concurrency(concurrency);
        }
        if let Some(rate) = self.rate_limit {
            worker = worker.rate_limit(rate, Duration::from_secs(1));
        }
        if let Some(Span(lease)) = self.lease {
            worker = worker.lease(lease);
        }
        let (signal, mut ending) = (termination()?, Ok(()));
        let stop = async {
            tokio::select! {
                () = signal => {}
                idle = until_idle(&outbox), if self.drain => ending = idle,
            }
        };
        let Report { completed, retried, deferred, dead, lost, abandoned, .. } =
            Worker::from(worker).run_until(stop).await?;
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        Ok(ending?)
    }
}

async fn until_idle(outbox: &Outbox) -> crate::Result<()> {
    loop {
        tokio::time::sleep(IDLE_CHECK_INTERVAL).await;
        if outbox.is_idle().await? {
            return Ok(());
        }
    }
}
