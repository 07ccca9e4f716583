//! A ledger that judges the bus from its own collections, for trying it under faults.
//!
//! ```text
//! ledger setup
//! ledger publish --accounts 100 --count 10000
//! ledger work --lease-ms 2000 --log observed.log    # as many as you like; kill them at will
//! ledger check --log observed.log
//! ```
//!
//! `MONGODB_URI` names the database.

mod books;
mod judge;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use mongodb::{Client, Database};
use relaybus::RelayBus;

#[derive(Parser)]
enum Command {
    /// Create the schema and register both subscribers
    Setup,
    /// Run transactions, of which one in ten rolls back
    Publish {
        #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
        accounts: u64,
        #[arg(long)]
        count: u64,
    },
    /// Run both subscribers until SIGTERM
    Work {
        #[arg(long)]
        lease_ms: u64,
        #[arg(long)]
        log: PathBuf,
    },
    /// Report what was lost, doubled or out of order
    Check {
        #[arg(long)]
        log: PathBuf,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    let command = Command::parse();
    let uri = std::env::var("MONGODB_URI").context("set MONGODB_URI")?;
    let db = Client::with_uri_str(uri)
        .await?
        .default_database()
        .context("name a database in MONGODB_URI")?;
    match command {
        Command::Setup => books::setup(&db, &RelayBus::mongo(&db).await?).await,
        Command::Publish { accounts, count } => publish(&db, accounts, count).await,
        Command::Work { lease_ms, log } => work(&db, Duration::from_millis(lease_ms), &log).await,
        Command::Check { log } => check(&db, &log).await,
    }
}

async fn publish(db: &Database, accounts: u64, count: u64) -> Result<()> {
    let bus = RelayBus::mongo(db).await?;
    let posts =
        stream::iter(0..count).map(|n| books::post(db, &bus, n, fastrand::u64(..accounts), 1));
    posts.buffer_unordered(accounts.min(4) as usize).try_collect().await
}

async fn work(db: &Database, lease: Duration, log: &Path) -> Result<()> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_c()?;
    let bus = RelayBus::mongo(db).await?;
    let worker = books::worker(db, &bus, log)?.lease(lease).register().await?;
    let report = worker.on_error(|error| eprintln!("{error}")).run_until(terminate.recv()).await?;
    println!("{report:?}");
    Ok(())
}

async fn check(db: &Database, log: &Path) -> Result<()> {
    let verdict = judge::check(db, log).await?;
    println!("{verdict}");
    ensure!(verdict.is_clean(), "a promise was broken");
    Ok(())
}
