//! The storm's timers and ticks, none of which may be lost or doubled.

use std::time::UNIX_EPOCH;

use futures::TryStreamExt;
use mongodb::Database;
use mongodb::bson::{Document, doc};
use relaybus::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Serialize, Deserialize)]
struct Tick;

impl Event for Tick {
    const NAME: &str = "tick";
}

pub async fn setup(db: &Database) -> Test {
    for name in ["alarms", "rung", "ticks"] {
        db.create_collection(name).await?;
    }
    Ok(())
}

pub fn add_to(worker: WorkerBuilder, db: &Database) -> WorkerBuilder {
    let subscriber = TxSubscriber::new("clock", db.clone()).on(ring).on(tick);
    worker.subscribe(subscriber).schedule(Schedule::every("tick", SECOND, Tick).missed(Missed::All))
}

async fn ring(db: Database, e: Memo, _: Context, tx: &mut Tx) -> HandlerResult {
    db.collection("rung").insert_one(doc! { "value": e.label }).session(tx.session()).await?;
    Ok(())
}

async fn tick(db: Database, _: Tick, cx: Context, tx: &mut Tx) -> HandlerResult {
    let second = cx.planned_at().unwrap().duration_since(UNIX_EPOCH)?.as_secs();
    let tick = doc! { "value": second.to_string() };
    db.collection("ticks").insert_one(tick).session(tx.session()).await?;
    Ok(())
}

/// Sets a timer with its record, and perhaps races a cancellation against its firing. Whether or not
/// these commit, the records tell what must ring.
pub async fn set_alarm(db: &Database, bus: &RelayBus, random: &mut fastrand::Rng) {
    let alarms = db.collection::<Document>("alarms");
    let key = format!("alarm{}-", random.u64(..));
    let delay = MILLI * random.u32(0..100);
    let set = bus.transaction(async |tx| {
        alarms.insert_one(doc! { "_id": &key, "value": &key }).session(tx.session()).await?;
        anyhow::Ok(tx.set_timer("alarm", delay, memo(&key)).await?)
    });
    if set.await.is_ok() && random.bool() {
        let cancel = bus.transaction(async |tx| {
            if tx.cancel_timer("alarm", &key).await? == CancelOutcome::Cancelled {
                alarms.delete_one(doc! { "_id": &key }).session(tx.session()).await?;
            }
            anyhow::Ok(())
        });
        let _ = cancel.await;
    }
}

/// Waits for the first tick. A fault before it could lock the schedule for the whole storm, and leave
/// no tick to judge.
pub async fn has_ticked(db: &Database) {
    let ticks = db.collection::<Document>("ticks");
    eventually(true, async || ticks.count_documents(doc! {}).await.unwrap() > 0).await;
}

pub async fn judge(db: &Database) -> Test {
    let values = async |name| {
        let all = db.collection::<Document>(name);
        let all = all.find(doc! {}).sort(doc! { "value": 1 }).await?;
        let values = all.map_ok(|it| it.get_str("value").unwrap().to_owned());
        anyhow::Ok(values.try_collect::<Vec<_>>().await?)
    };
    let (alarms, rung, ticks) =
        (values("alarms").await?, values("rung").await?, values("ticks").await?);
    println!("{} alarms, {} rung, {} ticks", alarms.len(), rung.len(), ticks.len());
    assert!(alarms == rung && !alarms.is_empty());
    let seconds = (ticks[0].parse::<u64>()?..).map(|second| second.to_string());
    assert!(seconds.zip(&ticks).all(|(second, tick)| second == *tick), "{ticks:?}");
    Ok(())
}
