//! Handlers that fail, take long or conflict.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use mongodb::Database;
use mongodb::bson::{Document, doc};
use tokio::time::sleep;

use crate::crew::{Outcome, PATIENCE, Progress};
use crate::handlers::{Kind, OUTAGE, is_slow_member};
use crate::sample::Sample;
use crate::stage::Stage;

/// The time that a backlog gets to commit.
const COMMIT_PATIENCE: Duration = PATIENCE.saturating_mul(3);

/// A failed event waits a second for its retry, so the backlog is long beside that.
pub async fn failing(percent: u32) -> Result<Sample> {
    let outcome = commit_all(Kind::Failing { percent }, 100_000, None).await?;
    Ok(outcome.sample(outcome.rate()).note("calls_per_item", outcome.calls_per_item()))
}

/// The most calls that one of the slow events got.
pub async fn slow_member() -> Result<Sample> {
    let outcome = commit_all(Kind::SlowMember, 5000, None).await?;
    let mut calls = HashMap::<u32, u32>::new();
    for (_, n) in outcome.calls.iter().filter(|(_, n)| is_slow_member(*n)) {
        *calls.entry(*n).or_default() += 1;
    }
    Ok(outcome
        .sample(calls.into_values().max().map_or(f64::NAN, f64::from))
        .note("calls_per_item", outcome.calls_per_item())
        .note("per_second", outcome.rate()))
}

pub async fn shared_document(is_alone: bool) -> Result<Sample> {
    let outcome = commit_all(Kind::SharedDocument { is_alone }, 10_000, Some(1000)).await?;
    Ok(outcome.sample(outcome.rate()).note("calls_per_item", outcome.calls_per_item()))
}

/// How often an event is handed over, the time that succeeds included.
pub async fn batch_outage() -> Result<Sample> {
    const EVENTS: u32 = 2000;
    let stage = Stage::new().await?;
    stage.seed(Kind::BatchOutage, EVENTS, None).await?;
    let crew = stage.start(Kind::BatchOutage, 1).await?;
    let outcome = crew.drain(EVENTS, OUTAGE + PATIENCE).await?;
    let recovery = outcome.progress.elapsed.saturating_sub(OUTAGE);
    let calls = outcome.calls.len() as f64 / f64::from(EVENTS);
    Ok(outcome.sample(calls).note("recovery_s", recovery.as_secs_f64()))
}

/// A handler that has succeeded may be rolled back, so the progress is read from the database.
async fn commit_all(kind: Kind, count: u32, keys: Option<u32>) -> Result<Outcome> {
    let stage = Stage::new().await?;
    stage.seed(kind, count, keys).await?;
    let mut crew = stage.start(kind, 1).await?;
    crew.reach(count, COMMIT_PATIENCE).await;
    loop {
        let elapsed = crew.elapsed();
        let handled = committed(&stage.db, kind).await?;
        ensure!(handled <= count, "{handled} commits for {count} events");
        if handled == count || elapsed >= COMMIT_PATIENCE {
            return crew.stop(Progress { handled, wanted: count, elapsed }).await;
        }
        sleep(Duration::from_millis(25)).await;
    }
}

async fn committed(db: &Database, kind: Kind) -> Result<u32> {
    let rows = db.collection::<Document>("rows");
    Ok(match kind {
        Kind::SharedDocument { .. } => match rows.find_one(doc! {}).await? {
            Some(total) => total.get_i32("items")?.try_into()?,
            None => 0,
        },
        _ => rows.count_documents(doc! {}).await?.try_into()?,
    })
}
