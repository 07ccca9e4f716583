//! The `relaybus` command. Its interface is its flags; nothing here is for other programs to call.

mod arguments;
mod bulk;
mod doctor;
mod environment;
mod erase;
mod exit;
mod flags;
mod follow;
mod intake;
#[cfg(feature = "mail")]
mod keys;
mod limit;
#[cfg(feature = "mail")]
mod mail;
mod monitoring;
mod publish;
mod relay;
mod repair;
#[cfg(feature = "mail")]
mod reseal;
mod retention;
mod serve;
mod signal;
mod stores;
mod summary;
mod tables;
mod terminal;
mod timers;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use tracing_subscriber::EnvFilter;

use self::arguments::{Cli, Command};
use self::exit::WorkLeft;
use self::summary::Summary;
use self::tables::layout::{page, pause};
use self::tables::{events, stats};
use self::terminal::{Terminal, print};
use crate::mongo::checkup;
use crate::operations::Refusal;
use crate::operations::repair::RepairKind;

/// Runs the command on the process's arguments.
pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("relaybus=info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr).init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        flags::check(&matches)?;
        let result = runtime.block_on(run(cli));
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    terminal::tell(format_args!("relaybus: {}", exit::message(&error)));
    ExitCode::from(exit::status(&error))
}

async fn run(Cli { stores, json, command }: Cli) -> anyhow::Result<()> {
    let terminal = Terminal { json };
    let admin = async || {
        let admin = stores.admin().await?;
        if admin.operator.is_none() && admin.mail_queue().is_none() {
            let problem = "this database holds nothing of relaybus; check MONGODB_URI and --prefix";
            return Err(Refusal::NotFound(problem.into()));
        }
        Ok(admin)
    };
    match command {
        Command::Stats { subscriber } => {
            terminal.show(&admin().await?.stats(subscriber).await?, stats::stats)
        }
        Command::Why { subscriber, key } => {
            terminal.show(&admin().await?.why(subscriber, &key).await?, events::why)
        }
        Command::Deliveries(it) => terminal
            .show(&admin().await?.deliveries(it.filter, it.paging).await?, |it| {
                page(it, events::deliveries)
            }),
        Command::Dead(it) => {
            terminal.show(&admin().await?.dead_letters(it).await?, events::dead_letters)
        }
        Command::Events(it) => terminal
            .show(&admin().await?.events(it.filter, it.paging).await?, |it| {
                page(it, events::events)
            }),
        Command::Event { id } => terminal.show(&admin().await?.event(&id).await?, events::event),
        Command::Requeue(it) => it.run(RepairKind::Requeue, admin().await?, terminal).await,
        Command::Bury(it) => it.run(RepairKind::Bury, admin().await?, terminal).await,
        Command::RunNow(it) => it.run(RepairKind::RunNow, admin().await?, terminal).await,
        Command::Cancel(it) => it.run(RepairKind::Cancel, admin().await?, terminal).await,
        Command::Pause(it) => terminal.show(&admin().await?.set_paused(it, true).await?, pause),
        Command::Resume(it) => terminal.show(&admin().await?.set_paused(it, false).await?, pause),
        Command::Limit(it) => it.run(admin().await?, terminal).await,
        Command::Remove(it) => it.run(admin().await?, terminal).await,
        Command::Replay(it) => it.run(admin().await?, terminal).await,
        Command::Purge(it) => it.run(admin().await?, terminal).await,
        Command::Erase(it) => it.run(&stores, terminal).await,
        Command::Export(it) => it.export(&stores).await,
        #[cfg(feature = "mail")]
        Command::Reseal(it) => it.run(&stores, terminal).await,
        Command::Retention(it) => it.run(admin().await?, terminal).await,
        Command::Rebuild(it) => it.run(admin().await?, terminal).await,
        Command::Publish(it) => it.run(&stores, terminal).await,
        #[cfg(feature = "mail")]
        Command::Relay(it) => tokio::select! {
            biased;
            ended = it.run(&stores) => ended,
            failed = monitoring::watch_mail(&stores) => failed,
        },
        #[cfg(not(feature = "mail"))]
        Command::Relay(it) => it.run(&stores).await,
        Command::Intake(it) => it.run(admin().await?, terminal).await,
        Command::Timer(it) => it.run(&stores, terminal).await,
        Command::Schedule(it) => it.run(&stores, terminal).await,
        #[cfg(feature = "mail")]
        Command::Mail(it) => it.run(&stores, terminal).await,
        Command::Dashboard(it) => it.run(stores, terminal).await,
        Command::Doctor => doctor::run(&stores, terminal).await,
        Command::Setup { shard } => {
            stores.set_up(shard).await?;
            terminal.say(
                &Summary::Setup { sharded: shard },
                "The collections and indexes are in place.",
            )?;
            let db = environment::database().await?;
            let outdated =
                checkup::outdated_validator(&db, &stores.schema_in_use(&db).await?).await?;
            outdated.map_or(Ok(()), |problem| Err(WorkLeft(problem).into()))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "relaybus", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }
}
