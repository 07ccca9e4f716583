//! Timers that wait, and timers or ticks that fall due together.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use mongodb::bson::{DateTime, Document, doc};
use relaybus::{Missed, Schedule};

use crate::backlogs;
use crate::crew::PATIENCE;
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

/// The same for the ticks of 100,000 schedules that would drop a tick that was missed.
pub async fn schedules_due() -> Result<Sample> {
    const SCHEDULES: i32 = 100_000;
    let stage = Stage::new().await?;
    let monthly = Schedule::cron("0", "0 0 1 * *", Tick::new(0, Some(1))).zone("Europe/Berlin");
    stage.bus.operator().set_schedule(monthly.missed(Missed::None)).await?;
    let worker = stage.bus.worker().register().await?;
    // It takes the server a moment to copy them.
    let due_at = SystemTime::now() + Duration::from_secs(6);
    let copies = [
        doc! { "$set": { "n": { "$range": [0, SCHEDULES] } } },
        doc! { "$unwind": "$n" },
        doc! { "$set": { "_id": { "$toString": "$n" }, "nextAt": DateTime::from_system_time(due_at) } },
        doc! { "$set": { "event.key": "$_id" } },
        doc! { "$out": "relaybus_schedules" },
    ];
    stage.db.collection::<Document>("relaybus_schedules").aggregate(copies).await?;
    tokio::time::sleep(
        due_at.duration_since(SystemTime::now()).unwrap_or_default() + Duration::from_millis(50),
    )
    .await;
    let started = Instant::now();
    worker.drain().await?;
    let rate = f64::from(SCHEDULES) / started.elapsed().as_secs_f64();
    let ticks = stage.bus.operator().stats("bench").await?.pending;
    ensure!(ticks == SCHEDULES as u64, "{ticks} ticks came");
    Ok(Sample::new(rate))
}

/// The rate at which a worker handles the events of one key, which are a schedule's missed ticks or else ordinary ones.
pub async fn one_key(is_ticks: bool) -> Result<Sample> {
    let stage = Stage::new().await?;
    if !is_ticks {
        return backlogs::even(&stage, Kind::Plain, DUE, Some(1), 1).await;
    }
    let daily = Schedule::every("daily", Duration::from_hours(24), Tick::new(0, Some(1)));
    stage.bus.operator().set_schedule(daily.missed(Missed::All)).await?;
    let earlier =
        doc! { "$set": { "nextAt": { "$subtract": ["$nextAt", i64::from(DUE) * 86_400_000] } } };
    stage
        .db
        .collection::<Document>("relaybus_schedules")
        .update_one(doc! {}, vec![earlier])
        .await?;
    stage.bus.worker().register().await?.drain().await?;
    // All ticks have one payload, so the crew's count of different items cannot tell when they are done.
    let crew = stage.start(Kind::Plain, 1).await?;
    let unfinished = doc! { "subscriber": "bench", "open": true };
    while stage
        .db
        .collection::<Document>("relaybus_deliveries")
        .find_one(unfinished.clone())
        .await?
        .is_some()
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let outcome = crew.drain(1, PATIENCE).await?;
    ensure!(outcome.calls.len() == DUE as usize, "{} ticks came", outcome.calls.len());
    Ok(outcome.sample(f64::from(DUE) / outcome.progress.elapsed.as_secs_f64()))
}

async fn rate_since(started: Instant, stage: &Stage) -> Result<Sample> {
    let rate = f64::from(DUE) / started.elapsed().as_secs_f64();
    ensure!(
        stage.bus.operator().stats("bench").await?.pending == u64::from(DUE),
        "not all came once"
    );
    Ok(Sample::new(rate))
}
