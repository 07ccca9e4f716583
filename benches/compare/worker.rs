//! A worker process, at default settings.
//!
//! It says `ready`, starts at a line of input, and tells how many items it has handled until its
//! input ends. Its last line is its [`Testimony`].

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use async_trait::async_trait;
use mongodb::bson::{Document, doc};
use mongodb::{Client, Collection, Database};
use relaybus::mail::transport::{Prepared, Receipt, SendError, Transport};
use relaybus::mail::{Message, Outbox};
use relaybus::records::{RecordQueue, RecordWorker};
use relaybus::{AnySubscriber, Context, Event, RelayBus, Subscriber, Tx, TxSubscriber, Worker};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};

pub const JOB_VARIABLE: &str = "RELAYBUS_BENCH_JOB";
pub const IDLE_SUBSCRIBERS: usize = 50;

/// 200 bytes of JSON, give or take the digits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tick {
    pub n: u32,
    pub key: Option<u32>,
    pub padding: String,
}

impl Tick {
    pub fn new(n: u32, keys: Option<u32>) -> Self {
        Self { n, key: keys.map(|keys| n % keys), padding: "x".repeat(166) }
    }
}

impl Event for Tick {
    const NAME: &str = "tick";

    fn key(&self) -> Option<String> {
        self.key.map(|key| key.to_string())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Plain,
    Transactional,
    Batch,
    TransactionalBatch,
    Mail,
    Records,
    Idle,
}

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub uri: String,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
pub struct Testimony {
    pub completed: u64,
    /// When it had stored its last outcome and shut down.
    pub ended: u64,
    pub peak_kib: Option<u64>,
    /// Each item that a handler got, after the time at which it did.
    pub seen: Vec<(u64, u32)>,
}

/// Microseconds, on a clock that all processes share.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Vec<(u64, u32)>>>);

impl Seen {
    fn note(&self, n: u32) {
        self.0.lock().unwrap().push((now(), n));
    }
}

pub fn subscriber(id: &str, kind: Kind, db: &Database, seen: &Seen) -> AnySubscriber {
    type DeliveryState = (Seen, Collection<Document>);
    let state: DeliveryState = (seen.clone(), db.collection("rows"));
    let plain = Subscriber::new(id, seen.clone());
    let transactional = TxSubscriber::new(id, state);
    match kind {
        Kind::Transactional => transactional
            .on(async |(seen, rows): DeliveryState, e: Tick, _, tx: &mut Tx| {
                rows.insert_one(doc! { "_id": e.n }).session(tx.session()).await?;
                seen.note(e.n);
                Ok(())
            })
            .into(),
        Kind::TransactionalBatch => transactional
            .on_batch(
                async |(seen, rows): DeliveryState, batch: Vec<(Tick, Context)>, tx: &mut Tx| {
                    let documents = Vec::from_iter(batch.iter().map(|(e, _)| doc! { "_id": e.n }));
                    rows.insert_many(documents).session(tx.session()).await?;
                    batch.iter().for_each(|(e, _)| seen.note(e.n));
                    Ok(())
                },
            )
            .into(),
        Kind::Batch => plain
            .on_batch(async |seen: Seen, batch: Vec<(Tick, Context)>| {
                batch.iter().for_each(|(e, _)| seen.note(e.n));
                Ok(())
            })
            .into(),
        _ => plain
            .on(async |seen: Seen, e: Tick, _| {
                seen.note(e.n);
                Ok(())
            })
            .into(),
    }
}

pub fn record_worker(db: &Database, seen: &Seen) -> RecordWorker<Tick> {
    RecordQueue::new(db.collection("records")).worker(
        seen.clone(),
        async |seen: Seen, e: Tick, _| {
            seen.note(e.n);
            Ok(())
        },
    )
}

/// Accepts at once.
#[async_trait]
impl Transport for Seen {
    async fn prepare<'a>(&'a self, mail: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Ok(Box::new(Ready(self, mail)))
    }
}

struct Ready<'a>(&'a Seen, &'a Message);

#[async_trait]
impl Prepared for Ready<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        self.0.note(self.1.subject.parse().unwrap());
        Ok(Receipt::new("bench"))
    }
}

async fn worker(kind: Kind, db: &Database, seen: &Seen) -> Result<Worker> {
    let ids = match kind {
        Kind::Mail => return Ok(Outbox::mongo(db).await?.worker(seen.clone()).into()),
        Kind::Records => return Ok(record_worker(db, seen).into()),
        Kind::Idle => Vec::from_iter((0..IDLE_SUBSCRIBERS).map(|n| format!("idle{n}"))),
        _ => vec!["bench".into()],
    };
    let builder = RelayBus::mongo(db).await?.worker();
    let builder = ids.iter().fold(builder, |all, id| all.subscribe(subscriber(id, kind, db, seen)));
    Ok(builder.register().await?)
}

pub async fn serve(Job { uri, kind }: Job) -> Result<()> {
    let db = Client::with_uri_str(uri).await?.default_database().unwrap();
    let seen = Seen::default();
    let worker = worker(kind, &db, &seen).await?;
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    println!("ready");
    input.next_line().await?;
    let tell = async {
        while tokio::time::timeout(Duration::from_millis(10), input.next_line()).await.is_err() {
            println!("{}", seen.0.lock().unwrap().len());
        }
    };
    let completed = worker.on_error(|error| eprintln!("{error}")).run_until(tell).await?.completed;
    let ended = now();
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    let seen = std::mem::take(&mut *seen.0.lock().unwrap());
    let testimony =
        Testimony { completed, ended, peak_kib: peak.and_then(|it| it.parse().ok()), seen };
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&testimony)?)?)
}
