//! What each worker process runs: the ledger, mail for some postings, records, timers and ticks, a fair,
//! limited subscriber, and an event that aborts the process.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use mongodb::bson::{Document, doc};
use mongodb::{Client, Collection, Database};
use relaybus::mail::{Mail, Outbox, Smtp};
use relaybus::records::RecordContext;
use relaybus::*;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::books::{self, Posted};
use super::{clock, intake, tenants};
use crate::records::queue;
use crate::support::*;

pub const SEND_CONCURRENCY: usize = 4;
/// A posting gives rise to a mail if its version is a multiple of this.
pub const MAIL_EVERY: i64 = 8;

#[derive(Serialize, Deserialize)]
pub struct Poison;

impl Event for Poison {
    const NAME: &str = "poison";
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub uri: String,
    pub smtp: String,
    pub log: PathBuf,
    pub lease: Duration,
    pub takes_poison: bool,
}

/// The database, through a client that fail points hit.
pub async fn connect(uri: &str) -> Database {
    let mut options = mongodb::options::ClientOptions::parse(uri).await.unwrap();
    options.app_name = Some("victim".into());
    Client::with_options(options).unwrap().database("storm")
}

pub async fn outbox(db: &Database) -> Result<Outbox> {
    Outbox::mongo(db).sender("ledger@example.com").await
}

pub async fn worker(settings: &Settings) -> anyhow::Result<Worker> {
    let db = connect(&settings.uri).await;
    let lease = settings.lease;
    let bus = RelayBus::mongo(&db).await?;
    let outbox = outbox(&db).await?;
    let mut events = clock::add_to(books::worker(&db, &bus, &settings.log)?.lease(lease), &db)
        .subscribe(outbox.subscriber("notify", ()).on(notify).hold_key_when_dead())
        .subscribe(tenants::subscriber(&db))
        .subscribe(intake::subscriber(&db))
        .retention(Retention::new(Duration::ZERO, DAY))
        .purge_interval(15 * SECOND);
    if settings.takes_poison {
        let fragile =
            Subscriber::new("fragile", ()).on(async |(), _: Poison, _| std::process::abort());
        events = events.subscribe(fragile);
    }
    let mail = (outbox.worker(Smtp::from_url(&settings.smtp)?).lease(lease))
        .concurrency(SEND_CONCURRENCY)
        .retry(Retry::fixed(200 * MILLI).attempts(20));
    // A fail point reports its write concern error inside a transaction too, which costs an attempt.
    let records = queue(&db.collection("chores"))
        .tx_worker(&bus, db.collection("receipts"), acknowledge)
        .retry(Retry::fixed(SECOND).attempts(10))
        .lease(lease);
    Ok(events.register().await?.and(mail).and(records))
}

async fn notify((): (), e: Posted, _: Context) -> HandlerResult<Vec<Mail>> {
    let mail = Mail::with_subject(format!("{} {}", e.account, e.version));
    let mail = mail.text("Posted.").to("owner@example.com").build()?;
    Ok(Vec::from_iter((e.version % MAIL_EVERY == 0).then_some(mail)))
}

async fn acknowledge(
    receipts: Collection<Document>,
    chore: Note,
    _: RecordContext,
    tx: &mut Tx,
) -> HandlerResult {
    receipts.insert_one(doc! { "label": chore.label }).session(tx.session()).await?;
    Ok(())
}

/// The life of a worker process. It tells its wall clock once it is running.
pub async fn serve(role: &str) -> Test {
    // The pipe closes when the test ends, however it ends.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(0);
    });
    let mut terminate = signal(SignalKind::terminate())?;
    let worker = worker(&serde_json::from_str(role)?).await?;
    eprintln!("running at {}", SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let worker = worker.grace(5 * SECOND).on_error(|error| eprintln!("{error:.300}"));
    worker.run_until(terminate.recv()).await?;
    Ok(())
}
