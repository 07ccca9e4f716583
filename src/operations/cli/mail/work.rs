//! The command as a mail worker.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::mail::{Smtp, Templates};
use crate::operations::cli::signal::termination;
use crate::operations::cli::stores::Stores;
use crate::operations::duration::HumanDuration;
use crate::{Report, Worker};

#[derive(Args)]
pub(in crate::operations::cli) struct Work {
    /// The SMTP server, such as smtp://user:password@host:587
    #[arg(long, value_name = "URL", env = "SMTP_URL", hide_env_values = true)]
    smtp: String,
    /// The user to log in as, apart from the URL. Its password is in SMTP_PASSWORD
    #[arg(
        long,
        value_name = "USER",
        env = "SMTP_USER",
        hide_env_values = true,
        requires = "smtp_password"
    )]
    smtp_user: Option<String>,
    /// The password as it is, with no percent-encoding. Prefer the variable, since others can see a flag
    #[arg(
        long,
        value_name = "PASSWORD",
        env = "SMTP_PASSWORD",
        hide_env_values = true,
        requires = "smtp_user"
    )]
    smtp_password: Option<String>,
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
}

impl Work {
    pub async fn run(self, stores: &Stores) -> anyhow::Result<()> {
        let mut smtp = Smtp::from_url(&self.smtp)?;
        if let (Some(user), Some(password)) = (&self.smtp_user, &self.smtp_password) {
            smtp = smtp.login(user, password)?;
        }
        let templates = self.templates.as_ref().map(Templates::from_dir).transpose()?;
        let outbox = stores.worker_outbox().await?;
        let mut worker = outbox.worker(smtp);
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
            Worker::from(worker).run_until(signal).await?
        };
        tracing::info!(completed, retried, deferred, dead, lost, abandoned, "stopped");
        Ok(())
    }
}
