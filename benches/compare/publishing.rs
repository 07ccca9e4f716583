//! Business transactions, with and without an event.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use mongodb::bson::doc;
use mongodb::{Client, ClientSession, Database};
use relaybus::RelayBus;
use tokio::task::JoinSet;

use crate::crew::PATIENCE;
use crate::handlers::Kind;
use crate::link::Link;
use crate::sample::{Sample, percentile_ms};
use crate::stage::Stage;
use crate::tick::Tick;
use crate::{baseline, server};

pub const PUBLISHERS: usize = 8;
const TRANSACTIONS: u32 = 4000;

/// Shares the transactions among the publishers.
async fn rate_of<Fut>(transaction: impl Fn(u32) -> Fut + Clone + Send + 'static) -> Result<f64>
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
    Ok(f64::from(TRANSACTIONS) / started.elapsed().as_secs_f64())
}

pub async fn insert_order(db: &Database, n: u32, session: &mut ClientSession) -> Result<()> {
    let order = doc! { "_id": n, "padding": Tick::new(n, None).padding };
    Ok(db.collection("rows").insert_one(order).session(session).await.map(drop)?)
}

pub async fn bare_transactions() -> Result<Sample> {
    let stage = Stage::new().await?;
    let db = baseline::by_majority(&stage.db).await?;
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
    .map(Sample::new)
}

pub async fn with_event(keys: Option<u32>) -> Result<Sample> {
    let stage = Stage::new().await?;
    let db = Database::clone(&stage.db);
    let bus = stage.bus.clone();
    let rate = rate_of(move |n| {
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
    let rate = rate.await?;
    let crew = stage.start(Kind::Plain, 1).await?;
    Ok(crew.drain(TRANSACTIONS, PATIENCE).await?.checked(keys)?.sample(rate))
}

#[derive(Default)]
struct Counts {
    arrivals: AtomicU32,
    tries: AtomicU32,
    errors: AtomicU32,
}

/// Commits a second, when all `tasks` publish on one key.
pub async fn hot_key(tasks: usize, is_far: bool) -> Result<Sample> {
    const SPAN: Duration = Duration::from_secs(6);
    let server = server::local().await?;
    let stage = Stage::on(server, Kind::Plain).await?;
    let link = Link::far(server)?;
    let uri = if is_far { link.uri_for(&stage.db) } else { server.uri().into() };
    let db = Client::with_uri_str(uri).await?.database(stage.db.name());
    let bus = RelayBus::mongo(&db).await?;

    let counts = Arc::new(Counts::default());
    let started = Instant::now();
    let task = |_| publish_until(started + SPAN, bus.clone(), db.clone(), counts.clone());
    let waits = JoinSet::from_iter((0..tasks).map(task)).join_all().await.concat();
    let elapsed = started.elapsed();
    let errors = counts.errors.load(Ordering::Relaxed);
    let commits = counts.arrivals.load(Ordering::Relaxed) - errors;

    // A worker gets the events in the order of their commits.
    let outcome = stage.start(Kind::Plain, 1).await?.drain(commits, PATIENCE).await?;
    let mut latest = 0;
    let overtaken = outcome.calls.iter().filter(|(_, n)| {
        latest = latest.max(*n);
        *n < latest
    });
    Ok(outcome
        .sample(f64::from(commits) / elapsed.as_secs_f64())
        .note("errors", errors.into())
        .note("p99_ms", percentile_ms(&waits, 99))
        .note("tries_per_commit", outcome.per_item(counts.tries.load(Ordering::Relaxed).into()))
        .note("share_overtaken", outcome.per_item(overtaken.count() as f64)))
}

/// Returns the microseconds that each transaction took.
async fn publish_until(end: Instant, bus: RelayBus, db: Database, counts: Arc<Counts>) -> Vec<u64> {
    let mut waits = Vec::new();
    while Instant::now() < end {
        let arrived = Instant::now();
        let n = counts.arrivals.fetch_add(1, Ordering::Relaxed);
        let (db, tried) = (db.clone(), counts.clone());
        let placed = bus.transaction(async move |tx| {
            tried.tries.fetch_add(1, Ordering::Relaxed);
            insert_order(&db, n, tx.session()).await?;
            anyhow::Ok(tx.publish(Tick::new(n, Some(1))).await?)
        });
        counts.errors.fetch_add(placed.await.is_err().into(), Ordering::Relaxed);
        waits.push(arrived.elapsed().as_micros() as u64);
    }
    waits
}
