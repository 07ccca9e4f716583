//! The application: accounts that count their postings, and two subscribers that follow them.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use mongodb::Database;
use mongodb::bson::{Document, doc};
use mongodb::options::ReturnDocument;
use relaybus::{
    Context, Error, Event, HandlerResult, RelayBus, Subscriber, Tx, TxSubscriber, WorkerBuilder,
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Posted {
    pub account: String,
    pub version: i64,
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

/// Creates the collections and registers both subscribers.
pub async fn setup(db: &Database, bus: &RelayBus) -> Result<()> {
    let present = db.list_collection_names().await?;
    for name in ["accounts", "views", "applied"] {
        if !present.iter().any(|other| other == name) {
            db.create_collection(name).await?;
        }
    }
    Ok(subscribers(db, bus, None).register().await.map(drop)?)
}

/// Runs the `n`th transaction, with so many postings to one account. One in ten rolls back.
pub async fn post(
    db: &Database,
    bus: &RelayBus,
    n: u64,
    account: u64,
    postings: i64,
) -> Result<()> {
    let account = format!("account-{account}");
    let work = bus.transaction(async |tx| {
        let last = count_up(db, tx, "accounts", &account, ("version", postings)).await?;
        let posted = |version| Posted { account: account.clone(), version };
        tx.publish_all(Vec::from_iter((last - postings + 1..=last).map(posted))).await?;
        ensure!(n % 10 != 9, RolledBack);
        Ok(())
    });
    // Long enough to outlast a killed publisher's hold on an account.
    match work.deadline(Duration::from_secs(120)).await {
        Err(error) if error.is::<RolledBack>() => Ok(()),
        // Either way, the account's version and its events agree.
        Err(error) if matches!(error.downcast_ref(), Some(Error::CommitUnknown { .. })) => Ok(()),
        other => other,
    }
}

/// Both subscribers. The plain one appends to `log`.
pub fn worker(db: &Database, bus: &RelayBus, log: &Path) -> Result<WorkerBuilder> {
    let file = File::options().create(true).append(true).open(log);
    Ok(subscribers(db, bus, Some(file.with_context(|| log.display().to_string())?)))
}

fn subscribers(db: &Database, bus: &RelayBus, log: Option<File>) -> WorkerBuilder {
    let project = TxSubscriber::new("project", db.clone()).on(project).hold_key_when_dead();
    let observe = Subscriber::new("observe", log.map(Arc::new)).on(observe).hold_key_when_dead();
    bus.worker().subscribe(project).subscribe(observe)
}

async fn project(db: Database, e: Posted, _: Context, tx: &mut Tx) -> HandlerResult {
    let position = count_up(&db, tx, "views", &e.account, ("applied", 1)).await?;
    let row = doc! { "account": e.account, "version": e.version, "position": position };
    db.collection("applied").insert_one(row).session(tx.session()).await?;
    Ok(())
}

async fn observe(log: Option<Arc<File>>, e: Posted, _: Context) -> HandlerResult {
    let mut log = log.as_deref().context("there is no log")?;
    Ok(log.write_all(format!("{} {}\n", e.account, e.version).as_bytes())?)
}

/// Adds to a counter of an account, and returns the new count.
async fn count_up(
    db: &Database,
    tx: &mut Tx,
    collection: &str,
    account: &str,
    (field, amount): (&str, i64),
) -> Result<i64> {
    let collection = db.collection::<Document>(collection);
    let update =
        collection.find_one_and_update(doc! { "_id": account }, doc! { "$inc": { field: amount } });
    let counted =
        update.upsert(true).return_document(ReturnDocument::After).session(tx.session()).await?;
    Ok(counted.context("an upsert returned nothing")?.get_i64(field)?)
}
