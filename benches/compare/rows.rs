//! The rows, and how each is measured.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use mongodb::Database;
use mongodb::bson::doc;
use relaybus::mail::{Mail, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::{Draft, RelayBus};
use tokio::task::JoinSet;

use crate::crew::Crew;
use crate::worker::{Kind, Seen, Tick, now, record_worker, subscriber};
use crate::{baseline, clutter, server};

/// How many events are seeded in one transaction.
pub const BATCH: usize = 2000;
const PUBLISHERS: usize = 8;
const TRANSACTIONS: u32 = 4000;

pub struct Row {
    pub name: &'static str,
    pub ours: Measure,
    pub baseline: Option<Measure>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Measure {
    Baseline { is_transactional: bool },
    Drain { kind: Kind, count: u32, keys: Option<u32>, processes: usize },
    Cluttered,
    BareTransactions,
    Publish { keys: Option<u32> },
    Latency,
    Idle,
}

const fn drain(kind: Kind, count: u32, keys: Option<u32>, processes: usize) -> Measure {
    Measure::Drain { kind, count, keys, processes }
}

const fn row(name: &'static str, ours: Measure, baseline: Measure) -> Row {
    Row { name, ours, baseline: Some(baseline) }
}

const USUAL: Measure = Measure::Baseline { is_transactional: false };
const USUAL_TRANSACTIONAL: Measure = Measure::Baseline { is_transactional: true };
const BACKLOG: u32 = 50_000;
const UNKEYED: Measure = drain(Kind::Plain, BACKLOG, None, 1);
const KEYS_1000: Measure = drain(Kind::Plain, BACKLOG, Some(1000), 1);

pub const ALL: &[Row] = &[
    row("unkeyed", UNKEYED, USUAL),
    row("keys_1000", KEYS_1000, USUAL),
    row("keys_10", drain(Kind::Plain, BACKLOG, Some(10), 1), USUAL),
    row("transactional", drain(Kind::Transactional, 20_000, None, 1), USUAL_TRANSACTIONAL),
    row("mail", drain(Kind::Mail, 10_000, None, 1), USUAL),
    row("records", drain(Kind::Records, 30_000, None, 1), USUAL),
    row("publish_unkeyed", Measure::Publish { keys: None }, Measure::BareTransactions),
    row("publish_keyed", Measure::Publish { keys: Some(1000) }, Measure::BareTransactions),
    row("clutter", Measure::Cluttered, KEYS_1000),
    row("backlog_10x", drain(Kind::Plain, 10 * BACKLOG, None, 1), UNKEYED),
    row("batch", drain(Kind::Batch, BACKLOG, None, 1), USUAL),
    row(
        "batch_transactional",
        drain(Kind::TransactionalBatch, BACKLOG, None, 1),
        USUAL_TRANSACTIONAL,
    ),
    row("workers_2", drain(Kind::Plain, BACKLOG, None, 2), UNKEYED),
    row("workers_4", drain(Kind::Plain, BACKLOG, None, 4), UNKEYED),
    Row { name: "latency", ours: Measure::Latency, baseline: None },
    Row { name: "idle", ours: Measure::Idle, baseline: None },
];

/// Items a second; for `latency` the p99 in milliseconds, and for `idle` commands a second.
pub struct Sample {
    pub value: f64,
    pub notes: Vec<(&'static str, f64)>,
}

/// What is kept from one run to the next.
#[derive(Default)]
pub struct Bench {
    best_concurrency: HashMap<bool, usize>,
    cluttered: Option<TestDatabase>,
}

impl Bench {
    pub async fn take(&mut self, measure: Measure) -> Result<Sample> {
        match measure {
            Measure::Baseline { is_transactional } => {
                let concurrency = match self.best_concurrency.get(&is_transactional) {
                    Some(best) => *best,
                    None => baseline::best_concurrency(is_transactional).await?,
                };
                self.best_concurrency.insert(is_transactional, concurrency);
                let value = baseline::rate(concurrency, is_transactional).await?;
                Ok(Sample { value, notes: vec![("concurrency", concurrency as f64)] })
            }
            Measure::Drain { kind, count, keys, processes } => {
                seed_and_drain(&subscribed().await?.0, kind, count, keys, processes).await
            }
            Measure::Cluttered => {
                let db = match self.cluttered.take() {
                    Some(db) => db,
                    None => clutter::cluttered().await?,
                };
                seed_and_drain(self.cluttered.insert(db), Kind::Plain, BACKLOG, Some(1000), 1).await
            }
            Measure::BareTransactions => bare_transactions().await,
            Measure::Publish { keys } => publishing(keys).await,
            Measure::Latency => latency().await,
            Measure::Idle => idle().await,
        }
    }
}

/// A fresh database in which the subscriber is registered.
pub async fn subscribed() -> Result<(TestDatabase, RelayBus)> {
    let db = TestDatabase::new().await?;
    db.create_collection("rows").await?;
    let bus = RelayBus::mongo(&db).await?;
    let plain = subscriber("bench", Kind::Plain, &db, &Seen::default());
    drop(bus.worker().subscribe(plain).register().await?);
    Ok((db, bus))
}

pub async fn publish(
    bus: &RelayBus,
    count: u32,
    draft: impl Fn(u32) -> Draft + Sync,
) -> Result<()> {
    for start in (0..count).step_by(BATCH) {
        let drafts = || Vec::from_iter((start..count).take(BATCH).map(&draft));
        bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    }
    Ok(())
}

async fn seed(db: &Database, kind: Kind, count: u32, keys: Option<u32>) -> Result<()> {
    match kind {
        Kind::Mail => {
            let outbox = Outbox::mongo(db).sender("bench@example.com").await?;
            let mail = |n: u32| {
                Mail::with_subject(n.to_string()).text("x".repeat(200)).to("to@example.com").build()
            };
            for start in (0..count).step_by(1000) {
                outbox
                    .send_all((start..count).take(1000).map(mail).collect::<Result<_, _>>()?)
                    .await?;
            }
        }
        Kind::Records => {
            record_worker(db, &Seen::default()).create_indexes().await?;
            let record = |n| doc! { "n": n, "padding": Tick::new(n, None).padding, "queue": { "state": "queued" } };
            db.collection("records").insert_many((0..count).map(record)).await?;
        }
        _ => publish(&RelayBus::mongo(db).await?, count, |n| Tick::new(n, keys).into()).await?,
    }
    Ok(())
}

async fn seed_and_drain(
    db: &Database,
    kind: Kind,
    count: u32,
    keys: Option<u32>,
    processes: usize,
) -> Result<Sample> {
    seed(db, kind, count, keys).await?;
    let before = server::commands(db).await?;
    let outcome = Crew::start(db, kind, processes).await?.finish(count, keys).await?;
    let commands = server::commands(db).await? - before;
    let mut notes = vec![("commands_per_item", commands / f64::from(count))];
    notes.extend(outcome.peak_kib.map(|kib| ("peak_mb", kib as f64 * 1024e-6)));
    Ok(Sample { value: f64::from(count) / outcome.elapsed.as_secs_f64(), notes })
}

/// Shares the transactions among the publishers.
async fn rate_of<Fut>(transaction: impl Fn(u32) -> Fut + Clone + Send + 'static) -> Result<Sample>
where
    Fut: Future<Output = Result<()>> + Send,
{
    let next = Arc::new(AtomicU32::new(0));
    let started = Instant::now();
    let publisher = |_| {
        let next = next.clone();
        let transaction = transaction.clone();
        async move {
            while let n @ ..TRANSACTIONS = next.fetch_add(1, Ordering::Relaxed) {
                transaction(n).await?;
            }
            anyhow::Ok(())
        }
    };
    JoinSet::from_iter((0..PUBLISHERS).map(publisher))
        .join_all()
        .await
        .into_iter()
        .collect::<Result<()>>()?;
    Ok(Sample { value: f64::from(TRANSACTIONS) / started.elapsed().as_secs_f64(), notes: vec![] })
}

async fn insert_order(db: &Database, n: u32, session: &mut mongodb::ClientSession) -> Result<()> {
    let order = doc! { "_id": n, "padding": Tick::new(n, None).padding };
    Ok(db.collection("rows").insert_one(order).session(session).await.map(drop)?)
}

async fn bare_transactions() -> Result<Sample> {
    let (owner, _) = subscribed().await?;
    let db = baseline::by_majority(&owner).await?;
    rate_of(move |n| {
        let db = db.clone();
        async move {
            let mut session = db.client().start_session().await?;
            baseline::begin(&mut session).await?;
            insert_order(&db, n, &mut session).await?;
            Ok(session.commit_transaction().await?)
        }
    })
    .await
}

async fn publishing(keys: Option<u32>) -> Result<Sample> {
    let (owner, bus) = subscribed().await?;
    let db = Database::clone(&owner);
    let sample = rate_of(move |n| {
        let db = db.clone();
        let bus = bus.clone();
        async move {
            bus.transaction(async move |tx| {
                insert_order(&db, n, tx.session()).await?;
                Ok(tx.publish(Tick::new(n, keys)).await.map(drop)?)
            })
            .await
        }
    });
    let sample = sample.await?;
    Crew::start(&owner, Kind::Plain, 1).await?.finish(TRANSACTIONS, keys).await?;
    Ok(sample)
}

/// From just before the commit is sent until the handler starts, at 200 events a second.
async fn latency() -> Result<Sample> {
    const EVENTS: u32 = 2000;
    let (db, bus) = subscribed().await?;
    let crew = Crew::start(&db, Kind::Plain, 1).await?;
    let mut commits = JoinSet::new();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let mut ticks = tokio::time::interval(Duration::from_millis(5));
    for n in 0..EVENTS {
        let bus = bus.clone();
        ticks.tick().await;
        commits.spawn(async move {
            bus.transaction(async move |tx| {
                tx.publish(Tick::new(n, Some(1000))).await.map(|_| (n, now()))
            })
            .await
        });
    }
    let commits: HashMap<_, _> = commits.join_all().await.into_iter().collect::<Result<_, _>>()?;
    let seen = crew.finish(EVENTS, Some(1000)).await?.seen;
    let mut waits = Vec::from_iter(seen.iter().map(|(time, n)| time.saturating_sub(commits[n])));
    waits.sort_unstable();
    let percentile = |share: usize| waits[waits.len() * share / 100] as f64 / 1000.0;
    Ok(Sample {
        value: percentile(99),
        notes: vec![("p50_ms", percentile(50)), ("p99_ms", percentile(99))],
    })
}

async fn idle() -> Result<Sample> {
    const SPAN: Duration = Duration::from_secs(10);
    let (db, _) = subscribed().await?;
    let crew = Crew::start(&db, Kind::Idle, 1).await?;
    tokio::time::sleep(SPAN / 4).await;
    let before = server::commands(&db).await?;
    tokio::time::sleep(SPAN).await;
    let commands = server::commands(&db).await? - before;
    crew.finish(0, None).await?;
    Ok(Sample { value: commands / SPAN.as_secs_f64(), notes: vec![] })
}
