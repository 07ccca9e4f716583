//! Timers that wait, and timers that fall due together.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mongodb::bson::{Document, doc};

use crate::backlogs;
use crate::handlers::Kind;
use crate::sample::Sample;
use crate::stage::Stage;
use crate::tick::Tick;

const DUE: u32 = 10_000;
const WAITING: i32 = 1_000_000;

async fn set(stage: &Stage, delay: Duration, numbers: std::ops::Range<u32>) -> Result<()> {
    let set_all = stage.bus.transaction(async |tx| {
        for n in numbers {
            tx.set_timer("t", delay, Tick::new(n, Some(DUE))).await?;
        }
        Ok(())
    });
    set_all.await
}

/// A keyed backlog beside a million timers, which the server copies from one.
pub async fn waiting(count: u32, keys: Option<u32>) -> Result<Sample> {
    let stage = Stage::new().await?;
    set(&stage, Duration::from_hours(24), 0..1).await?;
    let copies = [
        doc! { "$set": { "n": { "$range": [0, WAITING] } } },
        doc! { "$unwind": "$n" },
        doc! { "$set": { "key": { "$toString": "$n" } } },
        doc! { "$set": { "_id": { "$concat": ["t/", "$key"] }, "event.key": "$key" } },
        doc! { "$out": "relaybus_timers" },
    ];
    stage.db.collection::<Document>("relaybus_timers").aggregate(copies).await?;
    stage.db.client().database("admin").run_command(doc! { "fsync": 1 }).await?;
    backlogs::even(&stage, Kind::Plain, count, keys, 1).await
}

/// Events a second, each on a key of its own, that a worker makes of timers and nobody handles yet.
pub async fn due() -> Result<Sample> {
    let stage = Stage::new().await?;
    for start in (0..DUE).step_by(500) {
        set(&stage, Duration::ZERO, start..start + 500).await?;
    }
    let worker = stage.bus.worker().register().await?;
    let started = Instant::now();
    worker.drain().await?;
    rate_since(started, &stage).await
}

/// The same events through `publish_all`.
pub async fn published_at_once() -> Result<Sample> {
    let stage = Stage::new().await?;
    let started = Instant::now();
    stage.publish(DUE, |n| Tick::new(n, Some(DUE)).into()).await?;
    rate_since(started, &stage).await
}

async fn rate_since(started: Instant, stage: &Stage) -> Result<Sample> {
    let rate = f64::from(DUE) / started.elapsed().as_secs_f64();
    ensure!(
        stage.bus.operator().stats("bench").await?.pending == u64::from(DUE),
        "not all came once"
    );
    Ok(Sample::new(rate))
}
