//! The `relaybus mail` commands.

pub(super) mod erase;
mod preview;
mod repair;
pub(super) mod retention;
pub(super) mod stores;
mod transports;
mod work;

use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::{Args, Subcommand};
use serde::Serialize;

use self::preview::TemplatePreview;
use self::repair::JobTarget;
use self::stores::{MailStore, tell_of_other_queues};
use self::work::Work;
use crate::common::text;
use crate::mail::audit::About;
use crate::mail::{Mail, Outbox, job_file};
use crate::operations::cli::exit::WorkLeft;
use crate::operations::cli::stores::Stores;
use crate::operations::cli::summary::Summary;
use crate::operations::cli::tables::layout::{page, pause};
use crate::operations::cli::tables::{mail as tables, stats::stats};
use crate::operations::cli::terminal::{Consent, Terminal, tell};
use crate::operations::input::Paged;
use crate::operations::mail::{JobSelection, MailAction, MailPauseTarget, ResolutionName};
use crate::operations::views::{AuditEntry, each};
use crate::operations::{Admin, Answer, Refusal};

const JOB_FILE_HELP: &str = "\
Fields:
  from, to, cc, bcc, replyTo   One address or a list, as \"a@example.com\" or \"Name <a@example.com>\",
                               or as {name, address}
  subject, text, html          Ready content
  template, context, locale    Or a template's name, an object of its values, and a language
  headers                      An object of further headers
  attachments                  A list of {filename, contentType, contentId, and content or ref}. Give
                               content an encoding: base64, utf8, hex or latin1. A Buffer needs none
  idempotencyKey               Enqueues the mail only once
  priority                     high, normal or low
  scheduledAt, expiresAt       Times with their zone, such as 2030-01-31T09:00:00Z
  tenant (or tenantId), subjects, correlationId, maxAttempts";

#[derive(Args)]
pub(super) struct MailArguments {
    /// Use the BullMQ queue named by --queue in this Redis or Valkey, and no MongoDB. The URL's query
    /// may hold ca=FILE, prefix=NAME and accept_data_loss=true
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "RELAYBUS_BULLMQ_URL",
        hide_env_values = true
    )]
    bullmq: Option<String>,
    #[command(subcommand)]
    command: MailCommand,
}

impl MailArguments {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        match self.bullmq {
            None => self.command.run(stores, terminal).await,
            #[cfg(feature = "bullmq")]
            Some(url) => self.command.run(&stores::BullMqQueue::new(&url, stores), terminal).await,
            #[cfg(not(feature = "bullmq"))]
            Some(_) => Err(stores::without_bullmq().into()),
        }
    }
}

#[derive(Subcommand)]
enum MailCommand {
    /// Enqueue the mail in a JSON file, and print its job's id
    #[command(after_help = JOB_FILE_HELP)]
    Send {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Send the queue's mail, until SIGINT or SIGTERM
    Work(Work),
    /// Render a template with a file of values, with no database
    Preview(TemplatePreview),
    /// Show a job, why it has not gone out, and its audit trail
    Show {
        /// The job's id
        id: String,
    },
    /// List jobs, the failed ones unless --state names others
    List(Paged<JobSelection>),
    /// Count the queue's jobs
    Stats,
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
    Pause(MailPauseTarget),
    /// End a pause
    Resume(MailPauseTarget),
    /// Show how long the queue keeps its jobs, or set that for every process
    Retention {
        #[command(flatten)]
        periods: retention::MailRetentionArgs,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete the jobs that are past the queue's stored retention
    Purge(Consent),
}

#[derive(Serialize)]
struct TrailView {
    audit: Vec<AuditEntry>,
}

impl MailCommand {
    async fn run(self, stores: &impl MailStore, terminal: Terminal) -> anyhow::Result<()> {
        let admin = async || {
            let admin = stores.admin().await?;
            tell_of_other_queues(&admin).await?;
            Answer::Ok(admin)
        };
        match self {
            Self::Send { file } => {
                let mail = read_job_file(&file).with_context(|| file.display().to_string())?;
                let sent = stores.outbox().await?.await?.send(mail).await?;
                if sent.cancelled {
                    tell("The mail with this idempotency key was cancelled, so none will go out.");
                } else if sent.duplicate {
                    tell(
                        "The mail with this idempotency key had been enqueued already, so nothing was added.",
                    );
                }
                let (id, duplicate, cancelled) =
                    (&sent.id.to_string(), sent.duplicate, sent.cancelled);
                terminal.say(&Summary::MailSend { id, duplicate, cancelled }, id)
            }
            Self::Work(work) => work.run(stores).await,
            Self::Preview(preview) => preview.run(terminal).await,
            Self::Show { id } => terminal.show(&admin().await?.job(&id).await?, tables::job),
            Self::List(Paged { mut filter, paging }) => {
                if filter.state.is_none() {
                    tell("These are the failed mails. Name any other state with --state.");
                    filter.state = Some("failed".into());
                }
                let listed = admin().await?.jobs(filter, paging).await?;
                terminal.show(&listed, |it| page(it, tables::jobs))
            }
            Self::Stats => {
                let admin = Admin { operator: None, ..stores.admin().await? };
                admin.outbox()?;
                terminal.show(&admin.stats(None).await?, stats)
            }
            Self::Trail { id, correlation } => {
                let about =
                    if correlation { About::Correlation(id) } else { About::Job(id.into()) };
                let audit = trail(stores.admin().await?.outbox()?, about).await?;
                terminal.show(&TrailView { audit }, |it| tables::trail(&it.audit))
            }
            Self::Resolve { target, resolution } => {
                target.repair(resolution.into(), stores, terminal).await
            }
            Self::Cancel(target) => target.repair(MailAction::Cancel, stores, terminal).await,
            Self::RunNow(target) => target.repair(MailAction::RunNow, stores, terminal).await,
            Self::Pause(it) => {
                terminal.show(&admin().await?.set_mail_paused(it, true).await?, pause)
            }
            Self::Resume(it) => {
                terminal.show(&admin().await?.set_mail_paused(it, false).await?, pause)
            }
            Self::Retention { periods, consent } => {
                periods.run(admin().await?, consent, terminal).await
            }
            Self::Purge(consent) => {
                consent.ask(
                    "This would delete the jobs that are past the queue's stored retention.",
                )?;
                let admin = admin().await?;
                if admin.outbox()?.retention().await?.effective.is_none() {
                    let left = "the queue has no retention yet, so nothing is purged; set one with \
                                `relaybus mail retention`";
                    return Err(WorkLeft(left.into()).into());
                }
                let jobs = admin.outbox()?.purge().await?.jobs;
                terminal.say(&Summary::MailPurge { jobs }, format!("Deleted {jobs} jobs."))
            }
        }
    }
}

/// Reads an audit trail, and fails if it is empty. An empty result would look like a mail to which
/// nothing has happened.
async fn trail<S: Send + 'static>(outbox: &Outbox<S>, about: About) -> Answer<Vec<AuditEntry>> {
    let trail = outbox.trail(about).await?;
    let problem = match outbox.has_trail() {
        _ if !trail.is_empty() => return Ok(each(trail)),
        true => {
            "the audit trail has no entry for this id; it may have expired, or its producer keeps no trail"
        }
        false => "this database keeps no audit trail",
    };
    Err(Refusal::NotFound(format!("{problem}. `relaybus why ID` finds the mail that is retained")))
}

fn read_job_file(path: &Path) -> crate::Result<Mail> {
    let json = text::read_argument(path, job_file::MAX_BYTES);
    job_file::parse(&json.map_err(|error| crate::Error::invalid("job file", error.to_string()))?)
}
