//! The `relaybus mail` commands.

use std::path::PathBuf;

use anyhow::Context;
use clap::Subcommand;
use serde_json::json;

use super::mail_preview::Preview;
use super::mail_repair::Target;
use super::mail_worker::Work;
use super::place::Place;
use super::terminal::{Consent, Terminal, tell};
use super::{job_file, tables};
use crate::admin::input::{Paging, ResolutionName, Tenant};
use crate::admin::mail::{JobSelection, MailAction};
use crate::admin::span::Span;
use crate::admin::views;
use crate::mail::audit::About;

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
        target: Target,
        /// What to do with it
        resolution: ResolutionName,
    },
    /// Call off queued mail for good, or dismiss failed mail
    Cancel(Target),
    /// End queued mail's wait for its scheduled time or its retry
    RunNow(Target),
    /// Stop every worker from claiming mail
    Pause(Tenant),
    /// End a pause
    Resume(Tenant),
    /// Delete the jobs that are past the queue's stored retention
    Purge {
        /// Refused: set the stored retention with `relaybus retention`
        #[arg(long, value_name = "SPAN", hide = true)]
        accepted: Option<Span>,
        /// Refused, as above
        #[arg(long, value_name = "SPAN", hide = true)]
        failed: Option<Span>,
        #[command(flatten)]
        consent: Consent,
    },
}

impl MailCommand {
    pub async fn run(self, place: &Place, terminal: Terminal) -> anyhow::Result<()> {
        let admin = || place.admin();
        match self {
            Self::Send { file } => {
                let mail = job_file::read(&file).with_context(|| file.display().to_string())?;
                let sent = place.outbox().await?.send(mail).await?;
                if sent.cancelled {
                    tell("The mail with this idempotency key was cancelled, so none will go out.");
                }
                terminal.show(&json!({ "id": sent.id, "duplicate": sent.duplicate, "cancelled": sent.cancelled }), |_| {
                    sent.id.to_string()
                })
            }
            Self::Work(work) => work.run(place).await,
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
                terminal.show(
                    &json!({ "audit": views::each(&trail, views::audit_entry) }),
                    tables::trail,
                )
            }
            Self::Resolve { target, resolution } => {
                target.repair(resolution.into(), place, terminal).await
            }
            Self::Cancel(target) => target.repair(MailAction::Cancel, place, terminal).await,
            Self::RunNow(target) => target.repair(MailAction::RunNow, place, terminal).await,
            Self::Pause(it) => {
                terminal.show(&admin().await?.set_mail_paused(&it, true).await?, tables::pause)
            }
            Self::Resume(it) => {
                terminal.show(&admin().await?.set_mail_paused(&it, false).await?, tables::pause)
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
