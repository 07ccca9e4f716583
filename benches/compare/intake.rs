//! Documents of the intake on their way to becoming events.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mongodb::bson::{Document, Timestamp, doc};
use relaybus::testing::MongoServer;
use tokio::time::sleep;

use crate::crew::PATIENCE;
use crate::handlers::Kind;
use crate::sample::{Sample, percentile_ms};
use crate::server;
use crate::stage::{BATCH, Stage};
use crate::tick::{Tick, now};

pub fn document(Tick { n, key, padding }: Tick) -> Document {
    let ts = Timestamp { time: 0, increment: 0 };
    doc! { "type": "tick", "key": key, "payload": { "n": n, "key": key, "padding": padding }, "ts": ts }
}

async fn insert(stage: &Stage, documents: impl IntoIterator<Item = Document>) -> Result<()> {
    Ok(stage.db.collection("relaybus_intake").insert_many(documents).await.map(drop)?)
}

/// The seconds in which a worker makes events of all documents. Nobody handles those yet.
async fn adoption_time(stage: &Stage, subscriber: &str, count: u32) -> Result<f64> {
    let worker = stage.bus.worker().register().await?;
    let started = Instant::now();
    worker.drain().await?;
    let seconds = started.elapsed().as_secs_f64();
    ensure!(
        stage.bus.operator().stats(subscriber).await?.pending == u64::from(count),
        "not all came once"
    );
    Ok(seconds)
}

/// Documents a second, on 1,000 keys.
pub async fn adopt(count: u32) -> Result<Sample> {
    let stage = Stage::new().await?;
    insert(&stage, (0..count).map(|n| document(Tick::new(n, Some(1000))))).await?;
    Ok(Sample::new(f64::from(count) / adoption_time(&stage, "bench", count).await?))
}

/// Deliveries a second, of events with 200 subscribers that are adopted or else published with `publish_all`.
pub async fn fan_out(is_adopted: bool) -> Result<Sample> {
    const SUBSCRIBERS: u32 = 200;
    const EVENTS: u32 = 500;
    let kind = Kind::Many { subscribers: SUBSCRIBERS, events: EVENTS };
    let stage = Stage::on(MongoServer::shared().await?, kind).await?;
    let tick = |n| Tick::new(n, Some(EVENTS));
    let seconds = if is_adopted {
        insert(&stage, (0..EVENTS).map(|n| document(tick(n)))).await?;
        adoption_time(&stage, "bench0", EVENTS).await?
    } else {
        let started = Instant::now();
        stage.publish_by(BATCH / SUBSCRIBERS as usize, EVENTS, |n| tick(n).into()).await?;
        started.elapsed().as_secs_f64()
    };
    Ok(Sample::new(f64::from(SUBSCRIBERS * EVENTS) / seconds))
}

/// The bytes that the server sends for each byte of payload.
pub async fn large() -> Result<Sample> {
    const EVENTS: u32 = 500;
    const PAYLOAD_BYTES: usize = 200_000;
    let stage = Stage::new().await?;
    let tick = |n| Tick { padding: "x".repeat(PAYLOAD_BYTES), ..Tick::new(n, Some(100)) };
    insert(&stage, (0..EVENTS).map(|n| document(tick(n)))).await?;
    let before = server::bytes_sent(&stage.db).await?;
    let seconds = adoption_time(&stage, "bench", EVENTS).await?;
    let (sent, payloads) =
        (server::bytes_sent(&stage.db).await? - before, f64::from(EVENTS) * PAYLOAD_BYTES as f64);
    Ok(Sample::new(sent / payloads).note("mb_per_second", payloads / seconds / 1e6))
}

/// The longest milliseconds from a commit until the handler starts, for a quiet tenant's documents and for timers of
/// other keys. They come behind another tenant's 150,000 documents, or behind those and the timers of 30 locked keys.
pub async fn quiet(has_locked_keys: bool) -> Result<Sample> {
    const PROBES: u32 = 20;
    const LOCKED_KEYS: u32 = 30;
    let stage = Stage::new().await?;
    // Nobody subscribes to these, so the handler waits only for the adoption.
    let bulk = |n, keys| {
        let mut document = document(Tick::new(n, Some(keys)));
        document.extend(
            doc! { "type": "import", "tenant": "bulk", "key": format!("bulk{}", n % keys) },
        );
        document
    };
    insert(&stage, (0..150_000).map(|n| bulk(n, if has_locked_keys { LOCKED_KEYS } else { 1000 })))
        .await?;
    let mut session = stage.db.client().start_session().await?;
    session.start_transaction().await?;
    for key in (0..LOCKED_KEYS).filter(|_| has_locked_keys).map(|key| format!("bulk{key}")) {
        let event = relaybus::Draft::json("import", "{}").key(key);
        stage
            .bus
            .transaction(async |tx| tx.set_timer("t", std::time::UNIX_EPOCH, event.clone()).await)
            .await?;
        stage.bus.join(&mut session).publish(event).await?;
    }
    let crew = stage.start(Kind::Plain, 1).await?;
    let mut commits = Vec::new();
    for n in 0..PROBES {
        sleep(Duration::from_millis(150)).await;
        let tick = Tick::new(n, Some(PROBES));
        if n % 2 == 0 {
            let mut document = document(tick);
            document.insert("tenant", "quiet");
            insert(&stage, [document]).await?;
            commits.push(now());
        } else {
            // The worker is in another process, and learns of a timer at its next poll. So this one is set ahead.
            let delay = Duration::from_millis(1200);
            commits.push(now() + delay.as_micros() as u64);
            stage.bus.transaction(async |tx| tx.set_timer("t", delay, tick).await).await?;
        }
    }
    let outcome = crew.drain(PROBES, PATIENCE).await?.checked(Some(PROBES))?;
    ensure!(
        stage.bus.operator().intake(None).await?.waiting > 0,
        "the backlog did not outlast the row"
    );
    let waits = |parity| {
        let calls = outcome.calls.iter().filter(|(_, n)| n % 2 == parity);
        percentile_ms(
            &Vec::from_iter(calls.map(|(time, n)| time.saturating_sub(commits[*n as usize]))),
            100,
        )
    };
    Ok(outcome
        .sample(waits(0).max(waits(1)))
        .note("document_ms", waits(0))
        .note("timer_ms", waits(1)))
}
