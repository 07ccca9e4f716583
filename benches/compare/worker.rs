//! A worker process, at default settings.
//!
//! It says `ready`, starts at a line of input, and tells how many items it has handled until its
//! input ends. Its last line is its [`Testimony`].

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use mongodb::bson::{Document, doc};
use mongodb::{Client, Database};
use relaybus::mail::{AesGcm, Outbox};
use relaybus::{CancellationToken, MongoEventStore, RelayBus, Worker};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::{sleep, timeout};

use crate::handlers::{Handler, Kind, Work, numbered_subscriber, record_worker, subscriber};
use crate::tick::{Seen, now};

pub const JOB_VARIABLE: &str = "RELAYBUS_BENCH_JOB";
const IDLE_SUBSCRIBERS: usize = 50;
/// A worker that has not shut down by then testifies all the same.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(5);
const QUERY_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub uri: String,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub struct Testimony {
    /// Absent if it did not shut down in time.
    pub completed: Option<u64>,
    /// When it had stored its last outcome and shut down.
    pub ended: u64,
    pub peak_kib: Option<u64>,
    /// Each item that a handler got, after the time at which it did.
    pub calls: Vec<(u64, u32)>,
    /// The microseconds that each of the application's own queries took.
    pub queries: Vec<u64>,
}

pub async fn bus(kind: Kind, db: &Database) -> Result<RelayBus> {
    let store = MongoEventStore::new(db);
    let store = if kind == Kind::Sealed { store.codec(AesGcm::new(&[7; 32])?) } else { store };
    Ok(RelayBus::new(store).await?)
}

pub async fn worker(kind: Kind, db: &Database, seen: &Seen) -> Result<Worker> {
    let named = |id: &str| subscriber(id, kind, db, seen);
    let subscribers = match kind {
        Kind::Mail => {
            return Ok(Outbox::mongo(db)
                .await?
                .worker(Handler(seen.clone(), Work::Nothing))
                .into());
        }
        #[cfg(feature = "bullmq")]
        Kind::BullMq(port) => {
            let outbox = Outbox::bullmq(&format!("redis://127.0.0.1:{port}")).await?;
            return Ok(outbox.worker(Handler(seen.clone(), Work::Nothing)).into());
        }
        Kind::Records => return Ok(record_worker(db, seen).into()),
        Kind::Through(interface, work) => return interface.worker(work, db, seen).await,
        Kind::Idle => Vec::from_iter((0..IDLE_SUBSCRIBERS).map(|n| named(&format!("idle{n}")))),
        Kind::Many { subscribers, events } => Vec::from_iter(
            (0..subscribers).map(|n| numbered_subscriber(n, events, Work::Nothing, db, seen)),
        ),
        Kind::Live { subscribers, events, work } => {
            Vec::from_iter((0..subscribers).map(|n| numbered_subscriber(n, events, work, db, seen)))
        }
        _ => vec![named("bench")],
    };
    let builder = bus(kind, db).await?.worker();
    Ok(subscribers.into_iter().fold(builder, |all, one| all.subscribe(one)).register().await?)
}

/// Reads by id until it is stopped. A query that is under way then counts with its time so far.
async fn query(db: Database, stop: CancellationToken) -> Vec<u64> {
    let rows = db.collection::<Document>("rows");
    let mut times = Vec::new();
    while stop.run_until_cancelled(sleep(QUERY_INTERVAL)).await.is_some() {
        let asked = now();
        stop.run_until_cancelled(rows.find_one(doc! { "_id": 0 }).into_future()).await;
        times.push(now().saturating_sub(asked));
    }
    times
}

fn peak_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse().ok()
}

pub async fn serve(Job { uri, kind }: Job) -> Result<()> {
    let db = Client::with_uri_str(uri).await?.default_database().unwrap();
    let seen = Seen::default();
    let worker = worker(kind, &db, &seen).await?.on_error(|error| eprintln!("{error}"));
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    println!("ready");
    input.next_line().await?;

    let stop = CancellationToken::new();
    let application =
        matches!(kind, Kind::Many { .. }).then(|| tokio::spawn(query(db.clone(), stop.clone())));
    let tell = async {
        while timeout(Duration::from_millis(10), input.next_line()).await.is_err() {
            println!("{}", seen.succeeded());
        }
        stop.cancel();
        sleep(SHUTDOWN_WAIT).await;
    };
    let completed = tokio::select! {
        report = worker.run_until(stop.cancelled()) => Some(report?.completed),
        () = tell => None,
    };
    let ended = now();
    let queries = match application {
        Some(application) => application.await?,
        None => Vec::new(),
    };
    let testimony =
        Testimony { completed, ended, peak_kib: peak_kib(), calls: seen.take_calls(), queries };
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&testimony)?)?)
}
