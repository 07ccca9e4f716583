//! What queries cost on shards, which cannot skip through an index as a replica set does.

use relaybus::mail::transport::MemoryTransport;
use relaybus::mail::{Outbox, Scope};

use super::*;
use crate::mail::hello;

/// The most index keys that one of these commands examined on a shard during a drain: in all, and beyond
/// the rows that it returned.
async fn most_examined(
    shards: &[Database; 2],
    commands: Document,
    worker: &Worker,
) -> anyhow::Result<(i32, i32)> {
    for shard in shards {
        shard.run_command(doc! { "profile": 2 }).await?;
    }
    // A write across shards that have only just started can outlast its limit on a busy machine.
    eventually(Ok(()), async || worker.drain().await.map(drop).map_err(|it| it.to_string())).await;
    let mut examined = Vec::new();
    for shard in shards {
        shard.run_command(doc! { "profile": 0 }).await?;
        let entries = shard.collection::<Document>("system.profile").find(commands.clone()).await?;
        let entries: Vec<_> = entries.try_collect().await?;
        examined.extend(entries.iter().filter_map(|entry| {
            let keys = entry.get_i32("keysExamined").ok()?;
            Some((keys, keys - entry.get_i32("nreturned").unwrap_or(keys)))
        }));
    }
    let most = examined.into_iter().reduce(|a, b| (a.0.max(b.0), a.1.max(b.1)));
    Ok(most.expect("no such command ran"))
}

#[tokio::test]
async fn finding_lanes_and_parked_keys_reads_no_backlog() -> Test {
    let _turn = TURN.lock().await;
    let cluster = Cluster::sharded().await;
    let db = cluster.client().await.database("cost");
    topology::shard(&db).await;
    let shards = shards(&cluster, &db).await;

    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    for (tenant, count) in [("a-paused", 200), ("b", 1), ("c-paused", 200), ("d", 1)] {
        // Shards that have only just started need more than a write's time limit for a large batch.
        for batch in vec![hello("x").tenant(tenant).build()?; count].chunks(50) {
            outbox.send_all(batch.to_vec()).await?;
        }
        if count > 1 {
            outbox.pause(Scope::Tenant(tenant.into())).await?;
        }
    }
    let transport = MemoryTransport::new();
    let worker = Worker::from(outbox.worker(transport.clone()));
    let for_mail = most_examined(&shards, doc! { "ns": "cost.relaybus_mail" }, &worker).await?;
    assert_eq!(transport.sent().len(), 2);

    // When heads finish, the bus asks which of their keys have parked rows. It takes several keys to
    // show the cost, since a shard does skip when a query names just one.
    let bus = RelayBus::mongo(&db).await?;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    for key in ["a", "b", "c", "d"] {
        publish_backlog(&bus, notes(series(key, 700))).await?;
    }
    let deliveries = db.collection::<Document>("relaybus_deliveries");
    let later = mongodb::bson::DateTime::from(std::time::SystemTime::now() + DAY);
    let park = doc! { "$set": { "lane": "parked", "dueAt": later } };
    deliveries.update_many(doc! { "sequence": { "$gt": 1 } }, park).await?;
    let on_parked = doc! { "ns": "cost.relaybus_deliveries", "planSummary": { "$regex": "lane" } };
    let for_bus = most_examined(&shards, on_parked, &worker).await?;
    assert_eq!(log.sorted(), ["a1", "b1", "c1", "d1"]);
    assert_eq!(deliveries.count_documents(doc! { "lane": "ready" }).await?, 4, "the new heads");

    // The sweep reads a page of 512 parked rows.
    assert!(for_mail.0 < 50 && for_bus.0 < 600, "{for_mail:?} for mail, {for_bus:?} for the bus");

    // A paused tenant's backlog lies between those of many others.
    let fair = bus.worker().subscribe(recorder("fair", &log).fair()).register().await?;
    bus.operator().pause_tenant("fair", "t5-paused").await?;
    for _ in 0..4 {
        publish_for(&bus, "t5-paused", series("", 200)).await?;
    }
    for first in [0, 200, 400] {
        let drafts =
            || (first..first + 200).map(|n| Draft::from(note("1")).tenant(format!("t{n}")));
        bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    }
    let on_lanes = doc! { "ns": "cost.relaybus_deliveries", "planSummary": { "$regex": "tenant" } };
    let for_tenants = most_examined(&shards, on_lanes, &fair).await?;
    assert_eq!(bus.operator().stats("fair").await?.completed, 600);
    assert!(for_tenants.1 < 50, "a page passes over {} keys", for_tenants.1);
    Ok(())
}
