//! The storm's fair, limited subscriber, which must keep its order and its limit.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use mongodb::Database;
use mongodb::bson::{DateTime, Document, doc};
use relaybus::*;
use serde::{Deserialize, Serialize};

use crate::support::*;

const STARTS_A_SECOND: u32 = 10;
/// So many can have started before a stall, and write after it: four in each of three workers.
const UNDER_WAY: usize = 12;

#[derive(Serialize, Deserialize)]
struct Hook {
    tenant: String,
    key: String,
}

impl Event for Hook {
    const NAME: &str = "hook";

    fn key(&self) -> Option<String> {
        Some(format!("{}/{}", self.tenant, self.key))
    }

    fn tenant(&self) -> Option<String> {
        Some(self.tenant.clone())
    }
}

#[derive(Deserialize)]
struct Call {
    tenant: String,
    key: String,
    sequence: i64,
    at: DateTime,
}

pub fn subscriber(db: &Database) -> TxSubscriber<Database> {
    TxSubscriber::new("hooks", db.clone())
        .on(call)
        .fair()
        .tenant_rate_limit(STARTS_A_SECOND, SECOND)
}

/// Counts the key's calls, so that one that is lost, doubled or out of order shows.
async fn call(db: Database, e: Hook, cx: Context, tx: &mut Tx) -> HandlerResult {
    let calls = db.collection::<Document>("calls");
    let place = calls.count_documents(doc! { "key": cx.key() }).session(tx.session()).await? + 1;
    let sequence = cx.sequence().filter(|sequence| *sequence == place).unwrap_or(0).cast_signed();
    let fields = doc! { "tenant": e.tenant, "key": cx.key(), "sequence": sequence };
    let stamped = doc! { "$set": fields, "$currentDate": { "at": true } };
    calls
        .update_one(doc! { "_id": cx.event_id() }, stamped)
        .upsert(true)
        .session(tx.session())
        .await?;
    Ok(())
}

pub async fn setup(db: &Database) -> Test {
    let by_key = mongodb::IndexModel::builder().keys(doc! { "key": 1 }).build();
    db.collection::<Document>("calls").create_index(by_key).await?;
    Ok(())
}

/// The first is an import far beyond the limit. Whether or not it commits, the keys' counters tell.
pub async fn publish(bus: &RelayBus, is_first: bool, random: &mut fastrand::Rng) {
    let tenant = if is_first { "bulk".into() } else { format!("t{}", random.u8(..5)) };
    let hook = |_| Draft::from(Hook { tenant: tenant.clone(), key: random.u8(..8).to_string() });
    let hooks = Vec::from_iter((0..if is_first { 30 } else { 1 }).map(hook));
    let _ = bus.transaction(async |tx| tx.publish_all(hooks).await).await;
}

pub async fn judge(db: &Database) -> Test {
    let calls = db.collection::<Call>("calls");
    let calls: Vec<_> = calls.find(doc! {}).sort(doc! { "at": 1 }).await?.try_collect().await?;
    let mut counts = BTreeMap::<&str, i64>::new();
    for call in &calls {
        assert_ne!(call.sequence, 0, "{} ran out of order", call.key);
        *counts.entry(&call.key).or_default() += 1;
    }
    let keys = db.collection::<Document>("relaybus_keys");
    let keys: Vec<_> =
        keys.find(doc! { "_id": { "$regex": "^(bulk|t.)/" } }).await?.try_collect().await?;
    let published =
        keys.iter().map(|it| (it.get_str("_id").unwrap(), it.get_i64("sequence").unwrap()));
    assert_eq!(counts, BTreeMap::from_iter(published));

    let bulk = calls.iter().filter(|it| it.tenant == "bulk");
    let bulk = Vec::from_iter(bulk.map(|it| it.at.timestamp_millis()));
    let busiest = bulk
        .iter()
        .map(|from| bulk.iter().filter(|at| (0..1000).contains(&(*at - from))).count())
        .max();
    println!("{} hooks, and at most {busiest:?} of the import in a second", calls.len());
    assert!(busiest.is_some_and(|most| most <= STARTS_A_SECOND as usize + UNDER_WAY));
    Ok(())
}
