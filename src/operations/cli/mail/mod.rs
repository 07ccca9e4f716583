//! The `relaybus mail` commands.

mod job_file;
pub(super) mod keys;
mod preview;
mod repair;
pub(super) mod retention;
mod stores;
mod tables;
mod work;

use std::path::PathBuf;

use anyhow::Context;
use clap::Subcommand;
use serde_json::json;

use self::preview::Preview;
use self::repair::JobTarget;
use self::work::Work;
use crate::mail::audit::About;
use crate::operations::cli::stores::Stores;
use crate::operations::cli::tables::pause;
use crate::operations::cli::terminal::{Consent, Terminal, tell};
use crate::operations::duration::HumanDuration;
use crate::operations::input::Paging;
use crate::operations::mail::{JobSelection, MailAction, ResolutionName, Tenant, views};
use crate::operations::views::each;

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
    /// Render a template with a file of values, with no database
    Preview(Preview),
    /// Show a job, why it has not gone out, and its audit trail
    Show {
        /// The job's id
        id: String,
    },
    /// List jobs, the failed ones unless --state names others
    List {
        #[command(flatten)]
        selection: JobSelection,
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
    /// Decide about a job that is failed or delivery_unknown, or about all that a filter selects
    #[command(allow_missing_positional = true)]
    Resolve {
        #[command(flatten)]
        target: JobTarget,
        /// What to do with it
        resolution: ResolutionName,
    },
    /// Call off queued mail for good, or dismiss failed mail
    Cancel(JobTarget),
    /// End queued mail's wait for its scheduled time or its retry
    RunNow(JobTarget),
    /// Stop every worker from claiming mail
    Pause(Tenant),
    /// End a pause
    Resume(Tenant),
    /// Delete the jobs that are past the queue's stored retention
    Purge {
        /// Refused: set the stored retention with `relaybus retention`
        #[arg(long, value_name = "DURATION", hide = true)]
        accepted: Option<HumanDuration>,
        /// Refused, as above
        #[arg(long, value_name = "DURATION", hide = true)]
        failed: Option<HumanDuration>,
        #[command(flatten)]
        consent: Consent,
    },
}

impl MailCommand {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        let admin = || stores.admin();
        match self {
            Self::Send { file } => {
                let mail = job_file::read(&file).with_context(|| file.display().to_string())?;
                let sent = stores.outbox().await?.send(mail).await?;
                if sent.cancelled {
                    tell("The mail with this idempotency key was cancelled, so none will go out.");
                }
                let result = json!({ "id": sent.id, "duplicate": sent.duplicate, "cancelled": sent.cancelled });
                terminal.show(&result, |_| sent.id.to_string())
            }
            Self::Work(work) => work.run(stores).await,
            Self::Preview(preview) => preview.run(terminal).await,
            Self::Show { id } => terminal.show(&admin().await?.job(&id).await?, tables::job),
            Self::List { mut selection, paging } => {
                selection.state.get_or_insert("failed".into());
                terminal.show(&admin().await?.jobs(selection, paging).await?, tables::jobs)
            }
            Self::Trail { id, correlation } => {
                let about =
                    if correlation { About::Correlation(id) } else { About::Job(id.into()) };
                let trail = admin().await?.outbox()?.trail(about).await?;
                terminal.show(&json!({ "audit": each(&trail, views::audit_entry) }), tables::trail)
            }
            Self::Resolve { target, resolution } => {
                target.repair(resolution.into(), stores, terminal).await
            }
            Self::Cancel(target) => target.repair(MailAction::Cancel, stores, terminal).await,
            Self::RunNow(target) => target.repair(MailAction::RunNow, stores, terminal).await,
            Self::Pause(it) => {
                terminal.show(&admin().await?.set_mail_paused(&it, true).await?, pause)
            }
            Self::Resume(it) => {
                terminal.show(&admin().await?.set_mail_paused(&it, false).await?, pause)
            }
            Self::Purge { accepted, failed, consent } => {
                if accepted.is_some() || failed.is_some() {
                    let problem =
                        "a purge obeys the stored one; set that with `relaybus retention`";
                    return Err(crate::Error::invalid("retention", problem).into());
                }
                consent.ask(
                    "This would delete the jobs that are past the queue's stored retention."
                        .to_owned(),
                )?;
                let jobs = admin().await?.outbox()?.purge().await?.jobs;
                terminal.show(&json!({ "jobs": jobs }), |_| format!("Deleted {jobs} jobs."))
            }
        }
    }
}
