//! The `relaybus` command. Its interface is its flags; nothing here is for other programs to call.

mod environment;
mod job_file;
mod show;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::{Args, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::failure::{describe, printable};
use crate::mail::audit::About;
use crate::mail::{Outbox, Smtp, Templates};
use crate::{Error, Worker};

const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Parser)]
#[command(name = "relaybus", version, about, after_help = environment::HELP)]
struct Cli {
    /// What the names of the collections begin with
    #[arg(long, global = true, default_value = crate::mongo::DEFAULT_PREFIX)]
    prefix: String,
    /// The mail queue
    #[arg(long, global = true, default_value = "mail")]
    queue: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Enqueue, send and inspect mail
    #[command(subcommand)]
    Mail(MailCommand),
}

#[derive(Subcommand)]
enum MailCommand {
    /// Enqueue the mail in a JSON file, and print its job's id
    #[command(after_help = job_file::HELP)]
    Send {
        /// The file, or - for standard input
        file: PathBuf,
    },
    /// Send the queue's mail, until SIGINT or SIGTERM
    Work(Work),
    /// Print a job and its audit trail
    Show {
        /// The job's id
        id: String,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
struct Work {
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

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("relaybus=info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(run(cli));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    let is_bad_input =
        matches!(error.downcast_ref(), Some(Error::Invalid { .. } | Error::KeyReused { .. }));
    eprintln!("relaybus: {}", describe(&*error));
    ExitCode::from(if is_bad_input { 2 } else { 1 })
}

async fn run(Cli { prefix, queue, command: Command::Mail(command) }: Cli) -> anyhow::Result<()> {
    let connect = || environment::outbox(&prefix, &queue);
    match command {
        MailCommand::Send { file } => {
            let mail = job_file::read(&file).with_context(|| file.display().to_string())?;
            print(connect().await?.send(mail).await?.id.as_str())
        }
        MailCommand::Work(work) => {
            let (smtp, templates) =
                (Smtp::from_url(&work.smtp)?, work.templates.as_ref().map(Templates::from_dir));
            let templates = templates.transpose()?;
            work.run(connect().await?, smtp, templates).await
        }
        MailCommand::Show { id, json } => {
            let outbox = connect().await?;
            let missing = || {
                format!("there is no job {id:?} in the queue `{queue}`; it may have been purged")
            };
            let job = outbox.get(id.as_str()).await?.with_context(missing)?;
            let trail = outbox.trail(About::Job(job.id.clone())).await?;
            print(&if json {
                show::json(&job, &trail)
            } else {
                show::text(&job, &trail).chars().map(printable).collect()
            })
        }
    }
}

fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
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

#[cfg(unix)]
fn termination() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn termination() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
