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

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use mongodb::bson::{Document, doc};
use mongodb::options::{ReadConcern, ReturnDocument};
use mongodb::{Client, Database};
use relaybus::{
    Context, Error, Event, HandlerResult, RelayBus, Subscriber, Tx, TxSubscriber, WorkerBuilder,
};
use serde::{Deserialize, Serialize};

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

#[derive(Serialize, Deserialize)]
struct Posted {
    account: String,
    version: i64,
}

impl Event for Posted {
    const NAME: &str = "ledger.posted";

    fn key(&self) -> Option<String> {
        Some(self.account.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("rolled back on purpose")]
struct RolledBack;

#[tokio::main]
async fn main() -> Result<()> {
    let command = Command::parse();
    let uri = std::env::var("MONGODB_URI").context("set MONGODB_URI")?;
    let db = Client::with_uri_str(uri)
        .await?
        .default_database()
        .context("name a database in MONGODB_URI")?;
    match command {
        Command::Setup => setup(&db).await,
        Command::Publish { accounts, count } => publish(&db, accounts, count).await,
        Command::Work { lease_ms, log } => work(&db, Duration::from_millis(lease_ms), &log).await,
        Command::Check { log } => check(&db, &log).await,
    }
}

async fn setup(db: &Database) -> Result<()> {
    let present = db.list_collection_names().await?;
    for name in ["accounts", "views", "applied"] {
        if !present.iter().any(|other| other == name) {
            db.create_collection(name).await?;
        }
    }
    Ok(subscribers(db, None).await?.register().await.map(drop)?)
}

/// Adds one to a counter of an account, and returns the new count.
async fn count_up(
    db: &Database,
    tx: &mut Tx,
    collection: &str,
    account: &str,
    field: &str,
) -> Result<i64> {
    let collection = db.collection::<Document>(collection);
    let update =
        collection.find_one_and_update(doc! { "_id": account }, doc! { "$inc": { field: 1_i64 } });
    let counted =
        update.upsert(true).return_document(ReturnDocument::After).session(tx.session()).await?;
    Ok(counted.context("an upsert returned nothing")?.get_i64(field)?)
}

async fn publish(db: &Database, accounts: u64, count: u64) -> Result<()> {
    let bus = RelayBus::mongo(db).await?;
    let post = async |n: u64| {
        let account = format!("account-{}", fastrand::u64(..accounts));
        let work = bus.transaction(async |tx| {
            let version = count_up(db, tx, "accounts", &account, "version").await?;
            tx.publish(Posted { account, version }).await?;
            ensure!(n % 10 != 9, RolledBack);
            Ok(())
        });
        // Long enough to outlast a killed publisher's hold on an account.
        match work.deadline(Duration::from_secs(120)).await {
            Err(error) if error.is::<RolledBack>() => Ok(()),
            // Either way, the account's version and its events agree.
            Err(error) if matches!(error.downcast_ref(), Some(Error::CommitUnknown { .. })) => {
                Ok(())
            }
            other => other,
        }
    };
    stream::iter(0..count).map(post).buffer_unordered(accounts.min(4) as usize).try_collect().await
}

async fn project(db: Database, e: Posted, _: Context, tx: &mut Tx) -> HandlerResult {
    let position = count_up(&db, tx, "views", &e.account, "applied").await?;
    let row = doc! { "account": e.account, "version": e.version, "position": position };
    db.collection("applied").insert_one(row).session(tx.session()).await?;
    Ok(())
}

async fn observe(log: Option<Arc<File>>, e: Posted, _: Context) -> HandlerResult {
    let mut log = log.as_deref().context("there is no log")?;
    Ok(log.write_all(format!("{} {}\n", e.account, e.version).as_bytes())?)
}

async fn subscribers(db: &Database, log: Option<File>) -> Result<WorkerBuilder> {
    let project = TxSubscriber::new("project", db.clone()).on(project).hold_key_when_dead();
    let observe = Subscriber::new("observe", log.map(Arc::new)).on(observe).hold_key_when_dead();
    Ok(RelayBus::mongo(db).await?.worker().subscribe(project).subscribe(observe))
}

async fn work(db: &Database, lease: Duration, log: &Path) -> Result<()> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_c()?;
    let log = File::options().create(true).append(true).open(log)?;
    let worker = subscribers(db, Some(log)).await?.lease(lease).register().await?;
    let report = worker.on_error(|error| eprintln!("{error}")).run_until(terminate.recv()).await?;
    println!("{report:?}");
    Ok(())
}

#[derive(Default)]
struct Findings {
    lost: i64,
    doubled: i64,
    out_of_order: i64,
    /// Events of transactions that never committed.
    phantom: i64,
}

impl Findings {
    /// Judges the versions that one subscriber saw of one account, in the order that it saw them.
    fn judge(&mut self, seen: &[i64], committed: i64) {
        let mut distinct = seen.to_vec();
        distinct.sort_unstable();
        distinct.dedup();
        let real =
            distinct.iter().filter(|version| (1..=committed).contains(*version)).count() as i64;
        self.lost += committed - real;
        self.doubled += (seen.len() - distinct.len()) as i64;
        self.phantom += distinct.len() as i64 - real;
    }
}

/// Counts the steps that promise 3 does not allow a plain subscriber. It may go back and repeat
/// from there without a gap, and a frozen worker may add one stale line anywhere.
fn gaps(seen: &[i64]) -> i64 {
    // Where the live run may be: at the last line, or before a stale one.
    let (mut highest, mut places, mut gaps) = (0, vec![0], 0);
    for (at, &version) in seen.iter().enumerate() {
        let follows = |version: &i64| places.contains(&(version - 1));
        let goes_on = follows(&version);
        // A stale line is new only if its worker froze between starting the event and writing.
        let is_stale =
            version <= highest || (version == highest + 1 && seen.get(at + 1).is_some_and(follows));
        gaps += i64::from(!goes_on && !is_stale);
        places.retain(|_| !goes_on && is_stale);
        places.push(version);
        highest = highest.max(version);
    }
    gaps
}

async fn check(db: &Database, log: &Path) -> Result<()> {
    let read = async |name: &str, order: Document| -> Result<Vec<Document>> {
        let collection = db.collection::<Document>(name);
        let find = collection.find(doc! {}).sort(order).read_concern(ReadConcern::majority());
        Ok(find.await?.try_collect().await?)
    };
    // For each account: its version, and what each subscriber saw.
    let mut accounts = HashMap::<String, (i64, Vec<i64>, Vec<i64>)>::new();
    let (mut project, mut observe) = (Findings::default(), Findings::default());
    for account in read("accounts", doc! {}).await? {
        accounts.entry(account.get_str("_id")?.into()).or_default().0 =
            number(&account, "version")?;
    }
    for row in read("applied", doc! { "position": 1 }).await? {
        let version = number(&row, "version")?;
        project.out_of_order += i64::from(version != number(&row, "position")?);
        accounts.entry(row.get_str("account")?.into()).or_default().1.push(version);
    }
    for view in read("views", doc! {}).await? {
        let rows = accounts.entry(view.get_str("_id")?.into()).or_default().1.len() as i64;
        project.doubled += (number(&view, "applied")? - rows).abs();
    }
    for line in BufReader::new(File::open(log).with_context(|| log.display().to_string())?).lines()
    {
        let line = line?;
        let parsed = line
            .split_once(' ')
            .and_then(|(account, version)| Some((account, version.parse().ok()?)));
        let (account, version) =
            parsed.with_context(|| format!("{line:?} is not `account version`"))?;
        accounts.entry(account.into()).or_default().2.push(version);
    }
    for (committed, applied, observed) in accounts.values() {
        project.judge(applied, *committed);
        observe.judge(observed, *committed);
        observe.out_of_order += gaps(observed);
    }

    println!("{} events committed", accounts.values().map(|account| account.0).sum::<i64>());
    for (name, again, found) in
        [("project", "doubled", &project), ("observe", "repeated", &observe)]
    {
        let Findings { lost, doubled, out_of_order, phantom } = found;
        println!(
            "{name}: {lost} lost, {doubled} {again}, {out_of_order} out of order, {phantom} never committed"
        );
    }
    let wrong = |found: &Findings| found.lost + found.out_of_order + found.phantom;
    ensure!(wrong(&project) + project.doubled + wrong(&observe) == 0, "a promise was broken");
    Ok(())
}

fn number(document: &Document, field: &str) -> Result<i64> {
    Ok(document.get_i64(field).or(document.get_i32(field).map(i64::from))?)
}

#[test]
fn a_plain_subscriber_may_repeat_and_may_not_skip() {
    for allowed in [&[1, 2, 3][..], &[1, 2, 3, 2, 3, 4], &[1, 2, 3, 4, 1, 2, 2, 3, 4, 5]] {
        assert_eq!(gaps(allowed), 0, "{allowed:?}");
    }
    for forbidden in [&[2, 1][..], &[1, 3, 2], &[1, 2, 3, 4, 1, 2, 5]] {
        assert!(gaps(forbidden) > 0, "{forbidden:?}");
    }
}
