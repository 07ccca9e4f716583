//! The storm's events that come through the intake, none of which may be lost, doubled or out of order.

use futures::TryStreamExt;
use mongodb::Database;
use mongodb::bson::{Document, Timestamp, doc};
use mongodb::options::ReturnDocument;
use relaybus::*;
use serde::Deserialize;

use crate::support::*;

#[derive(Deserialize)]
struct Scan {
    number: i32,
}

pub async fn setup(db: &Database) -> Test {
    let parcels = (0..4).map(|n| doc! { "_id": format!("parcel{n}"), "number": 0 });
    for name in ["scanned", "tracked"] {
        db.collection(name).insert_many(parcels.clone()).await?;
    }
    Ok(())
}

pub fn subscriber(db: &Database) -> TxSubscriber<Database> {
    TxSubscriber::new("tracking", db.clone()).on_matching("parcel.*", track)
}

/// A scan that does not follow the one before it spoils its parcel's record for good.
async fn track(db: Database, e: Scan, cx: Context, tx: &mut Tx) -> HandlerResult {
    let (tracked, parcel) = (db.collection::<Document>("tracked"), doc! { "_id": cx.key() });
    let before = tracked.find_one(parcel.clone()).session(tx.session()).await?.unwrap();
    let number = if before.get_i32("number")? == e.number - 1 { e.number } else { -1 };
    tracked.update_one(parcel, doc! { "$set": { "number": number } }).session(tx.session()).await?;
    Ok(())
}

/// Whether or not it commits, the parcel's record tells.
pub async fn scan(db: &Database, bus: &RelayBus, random: &mut fastrand::Rng) {
    let key = format!("parcel{}", random.u8(..4));
    let scanned = db.collection::<Scan>("scanned");
    let inserting = bus.transaction(async |tx| {
        let count = scanned.find_one_and_update(doc! { "_id": &key }, doc! { "$inc": { "number": 1 } });
        let Scan { number } = count.return_document(ReturnDocument::After).session(tx.session()).await?.unwrap();
        let ts = Timestamp { time: 0, increment: 0 };
        let document = doc! { "type": "parcel.scanned", "key": &key, "payload": { "number": number }, "ts": ts };
        db.collection("relaybus_intake").insert_one(document).session(tx.session()).await?;
        anyhow::Ok(())
    });
    let _ = inserting.await;
}

pub async fn judge(db: &Database) -> Test {
    let numbers = async |name| {
        let all = db.collection::<Scan>(name);
        let all = all.find(doc! {}).sort(doc! { "_id": 1 }).await?;
        anyhow::Ok(all.map_ok(|it| it.number).try_collect::<Vec<_>>().await?)
    };
    let (scanned, tracked) = (numbers("scanned").await?, numbers("tracked").await?);
    println!("{scanned:?} scans through the intake, {tracked:?} tracked");
    assert!(scanned == tracked && scanned.iter().sum::<i32>() > 0);
    Ok(())
}
