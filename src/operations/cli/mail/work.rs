//! The command as a mail worker.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use futures::FutureExt;

use super::stores::MailStore;
use super::transports::Transports;
use crate::mail::{MailStats, Templates};
use crate::operations::cli::exit::WorkLeft;
use crate::operations::cli::monitoring::MonitoringArgs;
use crate::operations::cli::signal::termination;
use crate::operations::duration::HumanDuration;
use crate::{Obstacle, Report};

#[derive(Args)]
pub(in crate::operations::cli) struct Work {
    #[command(flatten)]
    transports: Transports,
    /// The folder of templates
    #[arg(long, value_name = "DIR")]
    templates: Option<PathBuf>,
    /// Exit once nothing is running, and nothing is due that this worker can send. The status is 3 if
    /// any mail has failed, is in doubt or has been put off
    #[arg(long)]
    drain: bool,
    /// Delete the jobs that are past the queue's stored retention. This is the default
    #[arg(long, conflicts_with = "no_purge")]
    purge: bool,
    /// Leave purging to others
    #[arg(long)]
    no_purge: bool,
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
        if self.no_purge {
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
        let mut was_stopped = false;
        let signal = signal.map(|()| was_stopped = true);
        let Report { completed, retried, deferred, dead, lost, abandoned, .. } = if self.drain {
            worker.run_until_idle(signal).await?
        } else {
            monitoring.run(worker.into(), signal).await?
        };
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        if self.drain {
            check_nothing_left(&outbox.stats().await?, was_stopped)?;
        }
        Ok(())
    }
}

/// Fails if the drain has left mail behind. Mail that is scheduled for later, or that was enqueued
/// after the drain had found the queue idle, does not count.
fn check_nothing_left(stats: &MailStats, was_stopped: bool) -> Result<(), WorkLeft> {
    let due = if was_stopped { stats.due } else { 0 };
    let counts = [(stats.failed, "failed"), (stats.delivery_unknown, "in doubt"), (due, "due")];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    let waits = stats.waits.iter().map(|Obstacle { kind, detail, .. }| {
        format!("some waits with `{}` ({})", kind.as_str(), detail.as_deref().unwrap_or_default())
    });
    let left = Vec::from_iter(counts.map(|(count, what)| format!("{count} {what}")).chain(waits));
    if left.is_empty() {
        return Ok(());
    }
    let left = left.join(", ");
    Err(WorkLeft(format!("mail is left: {left}; see `relaybus mail list --help`")))
}
