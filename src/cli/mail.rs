//! The `relaybus mail` commands.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, Subcommand};
use serde_json::json;

use super::environment::Place;
use super::terminal::{Consent, Terminal, termination};
use super::{job_file, tables};
use crate::Worker;
use crate::admin::input::{Decision, Paging, Tenant};
use crate::admin::views;
use crate::mail::audit::About;
use crate::mail::{Outbox, Smtp, Templates};

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Subcommand)]
pub(super) enum MailCommand {
    /// Enqueue the mail in a JSON file, and print its job's id
    #[command(after_help = job_file::HELP)]
    Send {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Send the queue's mail, until SIGINT or SIGTERM
    Work(Work),
    /// Show a job, why it has not gone out, and its audit trail
    Show {
        /// The job's id
        id: String,
    },
    /// List finished jobs, latest first
    List {
        /// Their state
        #[arg(long, default_value = "failed", value_parser = ["failed", "delivery_unknown", "accepted"])]
        state: String,
        #[command(flatten)]
        paging: Paging,
    },
    /// Show an audit trail, which outlasts its job
    Trail {
        /// The job's id
        id: String,
        /// Take the id for a correlation id, and show every mail that has it
        #[arg(long)]
        correlation: bool,
    },
    /// Decide about a job that is failed or delivery_unknown
    Resolve {
        /// The job's id
        id: String,
        /// The decision
        decision: Decision,
    },
    /// Stop every worker from claiming mail
    Pause(Tenant),
    /// End a pause
    Resume(Tenant),
    /// Delete accepted jobs after a day, and failed ones after a week
    Purge(Consent),
}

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
    rate: Option<u32>,
    /// How long the mails of a worker that died stay untouched [default: 30000]
    #[arg(long, value_name = "MS")]
    lease_ms: Option<u64>,
}

impl MailCommand {
    pub async fn run(self, place: &Place, terminal: Terminal) -> anyhow::Result<()> {
        let admin = || place.admin();
        match self {
            Self::Send { file } => {
                let mail = job_file::read(&file).with_context(|| file.display().to_string())?;
                let sent = place.outbox().await?.send(mail).await?;
                terminal.show(&json!({ "id": sent.id, "duplicate": sent.duplicate }), |_| {
                    sent.id.to_string()
                })
            }
            Self::Work(work) => {
                let smtp = Smtp::from_url(&work.smtp)?;
                let templates = work.templates.as_ref().map(Templates::from_dir).transpose()?;
                work.run(place.outbox().await?, smtp, templates).await
            }
            Self::Show { id } => terminal.show(&admin().await?.job(&id).await?, tables::job),
            Self::List { state, paging } => {
                terminal.show(&admin().await?.jobs(&state, paging).await?, tables::jobs)
            }
            Self::Trail { id, correlation } => {
                let about =
                    if correlation { About::Correlation(id) } else { About::Job(id.into()) };
                let trail = admin().await?.outbox()?.trail(about).await?;
                terminal.show(
                    &json!({ "audit": views::each(&trail, views::audit_entry) }),
                    tables::trail,
                )
            }
            Self::Resolve { id, decision } => {
                terminal.show(&admin().await?.resolve(&id, decision).await?, tables::job)
            }
            Self::Pause(it) => {
                terminal.show(&admin().await?.set_mail_paused(it, true).await?, tables::pause)
            }
            Self::Resume(it) => {
                terminal.show(&admin().await?.set_mail_paused(it, false).await?, tables::pause)
            }
            Self::Purge(consent) => {
                consent.ask(
                    "This would delete old jobs, whose keys then no longer make a duplicate.",
                )?;
                let jobs = admin().await?.outbox()?.purge().await?;
                terminal.show(&json!({ "jobs": jobs }), |_| format!("Deleted {jobs} jobs."))
            }
        }
    }
}

impl Work {
    async fn run(
        self,
        outbox: Outbox,
        smtp: Smtp,
        templates: Option<Templates>,
    ) -> anyhow::Result<()> {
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
        if let Some(rate) = self.rate {
            worker = worker.rate_limit(rate, Duration::from_secs(1));
        }
        if let Some(lease) = self.lease_ms {
            worker = worker.lease(Duration::from_millis(lease));
        }
        let (signal, mut ending) = (termination()?, Ok(()));
        let stop = async {
            tokio::select! {
                () = signal => {}
                idle = until_idle(&outbox), if self.drain => ending = idle,
            }
        };
        let report = Worker::from(worker).run_until(stop).await?;
        tracing::info!(?report, "stopped");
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
