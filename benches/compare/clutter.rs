//! A store full of deliveries that no claim should pay for.

use std::time::Duration;

use anyhow::{Context, Result};
use mongodb::Database;
use mongodb::bson::{Document, doc};
use relaybus::Draft;

use crate::handlers::Kind;
use crate::stage::{BATCH, Stage};
use crate::tick::{Seen, Tick};
use crate::worker::worker;

const FINISHED: u32 = 500_000;
const DELAYED: u32 = 100_000;
const PARKED: u32 = 100_000;
const BLOCKED_KEYS: u32 = 50_000;

pub async fn cluttered() -> Result<Stage> {
    let stage = Stage::new().await?;
    let worker = worker(Kind::Plain, &stage.db, &Seen::default()).await?;
    stage.publish(1, |n| Tick::new(n, None).into()).await?;
    worker.drain().await?;
    copy_the_finished_one(&stage.db).await?;

    let blocked =
        |n: u32| Draft::from(Tick::new(n, None)).key(format!("blocked {}", n % BLOCKED_KEYS));
    let delayed = |n| if n < BLOCKED_KEYS { blocked(n) } else { Tick::new(n, None).into() };
    stage.publish(DELAYED, |n| delayed(n).delay(Duration::from_secs(24 * 3600))).await?;
    stage.publish(PARKED, blocked).await?;
    let deliveries = stage.db.collection::<Document>("relaybus_deliveries");
    let parked = doc! { "subscriber": "bench", "lane": "parked" };
    while deliveries.count_documents(parked.clone()).await? < u64::from(PARKED) * 999 / 1000 {
        worker.drain().await?;
    }
    Ok(stage)
}

/// Far quicker than publishing and handling each.
async fn copy_the_finished_one(db: &Database) -> Result<()> {
    let events = db.collection::<Document>("relaybus_events");
    let deliveries = db.collection::<Document>("relaybus_deliveries");
    let event = events.find_one(doc! {}).await?.context("no event")?;
    let delivery = deliveries.find_one(doc! {}).await?.context("no delivery")?;
    let with = |original: &Document, changes: Document| {
        Document::from_iter(original.clone().into_iter().chain(changes))
    };
    for start in (1..FINISHED).step_by(BATCH) {
        let ids =
            Vec::from_iter((start..FINISHED).take(BATCH).map(|_| uuid::Uuid::now_v7().to_string()));
        let of_event = |id: &String| doc! { "_id": format!("{id}/bench"), "event": id, "route": format!("e:{id}") };
        tokio::try_join!(
            events.insert_many(ids.iter().map(|id| with(&event, doc! { "_id": id }))),
            deliveries.insert_many(ids.iter().map(|id| with(&delivery, of_event(id)))),
        )?;
    }
    Ok(())
}
