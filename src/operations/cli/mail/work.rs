//! The command as a mail worker.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::stores::MailStore;
use super::transports::Transports;
use crate::Report;
use crate::mail::Templates;
use crate::operations::cli::monitoring::MonitoringArgs;
use crate::operations::cli::signal::termination;
use crate::operations::duration::HumanDuration;

#[derive(Args)]
pub(in crate::operations::cli) struct Work {
    #[command(flatten)]
    transports: Transports,
    /// The folder of templates
    #[arg(long, value_name = "DIR")]
    templates: Option<PathBuf>,
    /// Exit once nothing is running, and nothing is due that this worker can send
    #[arg(long)]
    drain: bool,
    /// Also delete the jobs that are past the queue's stored retention
    #[arg(long)]
    purge: bool,
    /// How many mails are on their way at once [default: 8]
    #[arg(long, value_name = "N")]
    concurrency: Option<usize>,
    /// The most mails a second, over all the queue's workers
    #[arg(long, value_name = "N")]
    rate_limit: Option<u32>,
    /// How long the mails of a worker that died stay untouched [default: 30s]
    #[arg(long, value_name = "DURATION")]
    lease: Option<HumanDuration>,
    #[command(flatten)]
    monitoring: MonitoringArgs,
}

impl Work {
    pub(super) async fn run(self, store: &impl MailStore) -> anyhow::Result<()> {
        let transport = self.transports.open()?;
        let templates = self.templates.as_ref().map(Templates::from_dir).transpose()?;
        let monitoring = self.monitoring.open().await?;
        // A worker needs no id secret, and has no say in the queue's policy.
        let outbox = store.outbox().await?.for_operator().await?;
        let mut worker = outbox.worker(transport);
        if !self.purge {
            worker = worker.without_purge();
        }
        if let Some(templates) = templates {
            worker = worker.templates(templates);
        }
        if let Some(concurrency) = self.concurrency {
            worker = worker.concurrency(concurrency);
        }
        if let Some(rate) = self.rate_limit {
            worker = worker.rate_limit(rate, Duration::from_secs(1));
        }
        if let Some(HumanDuration(lease)) = self.lease {
            worker = worker.lease(lease);
        }
        let signal = termination()?;
        let Report { completed, retried, deferred, dead, lost, abandoned, .. } = if self.drain {
            worker.run_until_idle(signal).await?
        } else {
            monitoring.run(worker.into(), signal).await?
        };
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        Ok(())
    }
}
