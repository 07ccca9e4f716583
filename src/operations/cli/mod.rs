//! The `relaybus` command. Its interface is its flags; nothing here is for other programs to call.

mod arguments;
mod bulk;
mod doctor;
mod environment;
mod erase;
mod flags;
mod follow;
mod intake;
mod limit;
#[cfg(feature = "mail")]
mod mail;
mod monitoring;
mod publish;
mod relay;
#[cfg(feature = "mail")]
mod reseal;
mod retention;
mod serve;
mod signal;
mod stores;
mod tables;
mod terminal;
mod timers;

use std::io;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};
use mongodb::error::ErrorKind;
use serde_json::json;
use tracing_subscriber::EnvFilter;

use self::arguments::{Cli, Command};
use self::terminal::{Terminal, print};
use crate::Error;
use crate::common::failure::describe;
use crate::mongo::{checkup, code_of};
use crate::operations::Refusal;
use crate::operations::input::RepairKind;

const NOT_PRIMARY_OR_SECONDARY: i32 = 13436;

/// The command did what it could, and something is left for the operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Unfinished(String);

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
    let ours = match error.downcast_ref() {
        Some(Refusal::Failed(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    // The driver's own text adds the server's whole reply, in hex.
    let text = match ours {
        Some(Error::Database(error))
            if matches!(*error.kind, ErrorKind::ServerSelection { .. }) =>
        {
            format!(
                "cannot reach the server in MONGODB_URI; check that it is up, and its address. {}",
                error.kind
            )
        }
        Some(Error::Database(error)) if code_of(error) == Some(NOT_PRIMARY_OR_SECONDARY) => {
            "the server in MONGODB_URI is in no working replica set; if it is new, run `rs.initiate()`".into()
        }
        Some(Error::Database(error)) => {
            format!("cannot use the database in MONGODB_URI: {}", error.kind)
        }
        // The library's messages name Rust methods. These replacements name the command's variables
        // and flags.
        Some(Error::Invalid { what: "codec", .. }) => {
            "the queue is sealed, and this mail would be stored in clear; set RELAYBUS_SEALING_KEYS \
             to the queue's keys"
                .into()
        }
        Some(Error::Sealed { .. }) => {
            "the events are sealed with a key that this process lacks; set RELAYBUS_SEALING_KEYS to the \
             store's keys. An old key can go only after `relaybus reseal`"
                .into()
        }
        Some(Error::Invalid { what: "id secret", problem }) if problem.contains("`id_secret`") => {
            "the queue derives its job ids in another way, so one key would make two mails; set \
             RELAYBUS_ID_SECRET as the queue's other producers have it. If they have an id format of \
             their own, only they can enqueue"
                .into()
        }
        _ => describe(&*error),
    };
    terminal::tell(format_args!("relaybus: {text}"));
    ExitCode::from(match ours {
        Some(
            Error::Invalid { .. }
            | Error::Changed { .. }
            | Error::Sealed { .. }
            | Error::IdReused { .. }
            | Error::KeyReused { .. }
            | Error::UnknownSubscriber { .. }
            | Error::UnknownJob { .. },
        ) => 2,
        Some(Error::NotErased { .. }) => 3,
        _ if matches!(error.downcast_ref(), Some(Refusal::NotFound(_))) => 2,
        _ if error.is::<Unfinished>() => 3,
        _ => 1,
    })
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
            terminal.show(&admin().await?.stats(subscriber).await?, tables::stats)
        }
        Command::Why { subscriber, key } => {
            terminal.show(&admin().await?.why(subscriber, &key).await?, tables::why)
        }
        Command::Deliveries(it) => terminal
            .show(&admin().await?.deliveries(it.filter, it.paging).await?, tables::deliveries),
        Command::Dead(it) => {
            terminal.show(&admin().await?.dead_letters(it).await?, tables::dead_letters)
        }
        Command::Events(it) => {
            terminal.show(&admin().await?.events(it.filter, it.paging).await?, tables::events)
        }
        Command::Event { id } => terminal.show(&admin().await?.event(&id).await?, tables::event),
        Command::Requeue(it) => it.run(RepairKind::Requeue, admin().await?, terminal).await,
        Command::Bury(it) => it.run(RepairKind::Bury, admin().await?, terminal).await,
        Command::RunNow(it) => it.run(RepairKind::RunNow, admin().await?, terminal).await,
        Command::Cancel(it) => it.run(RepairKind::Cancel, admin().await?, terminal).await,
        Command::Pause(it) => {
            terminal.show(&admin().await?.set_paused(&it, true).await?, tables::pause)
        }
        Command::Resume(it) => {
            terminal.show(&admin().await?.set_paused(&it, false).await?, tables::pause)
        }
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
            terminal.show(&json!({ "sharded": shard }), |_| {
                "The collections and indexes are in place.".into()
            })?;
            let db = environment::database().await?;
            let outdated =
                checkup::outdated_validator(&db, &stores.schema_in_use(&db).await?).await?;
            outdated.map_or(Ok(()), |problem| Err(Unfinished(problem).into()))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "relaybus", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }
}
