//! A cluster of two shards.

mod cost;

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::{Client, Database};
use relaybus::*;

use crate::across_processes::storm::app;
use crate::across_processes::storm::scene::Scene;
use crate::support::cluster::{Cluster, TURN, insist};
use crate::support::*;

const SHARDED: [&str; 4] =
    ["relaybus_deliveries", "relaybus_events", "relaybus_keys", "relaybus_mail"];

#[tokio::test]
async fn collections_are_sharded_and_their_chunks_moved_under_load() -> Test {
    if let Some(role) = child_role() {
        return app::serve(&role).await;
    }
    let _turn = TURN.lock().await;
    let scene = Scene::on(Cluster::sharded().await, 30 * SECOND).await?;
    let moves = async {
        tokio::time::sleep(SECOND).await;
        scene.shard().await?;
        for collection in SHARDED.iter().chain(&SHARDED[..1]) {
            move_a_chunk(&scene.db, collection).await?;
        }
        scene.shard().await
    };
    scene.under_load(seed(), moves).await?;
    let found = scene.reckon().await?;
    assert_eq!((found.repeated, found.unknown_mails), (0, 0));

    let db = scene.cluster.client().await.database("direct");
    topology::shard(&db).await;
    a_claim_reads_no_backlog(&scene.cluster, &db).await?;
    a_copy_that_a_move_left_behind_lends_no_lease(&scene.cluster, &db).await?;
    a_replay_sees_the_shards_open_transactions(&db).await
}

async fn a_replay_sees_the_shards_open_transactions(db: &Database) -> Test {
    let store = MongoEventStore::new(db).prefix("replayed_");
    store.shard().await?;
    let bus = RelayBus::new(store).await?;
    let mut session = db.client().start_session().await?;
    session.start_transaction().await?;
    bus.join(&mut session).publish_all(["a1", "b1", "1"].map(note)).await?;
    drop(bus.worker().subscribe(recorder("s", &Log::default()).with_history()).register().await?);

    let ops = bus.operator();
    let commit = async {
        tokio::time::sleep(3 * SECOND).await;
        Ok(session.commit_transaction().await?)
    };
    assert_eq!(tokio::try_join!(ops.replay("s"), commit)?.0.added, 3);
    Ok(())
}

/// Splits the last chunk, and moves its lower half to the other shard. The donor keeps its copy for now.
async fn move_a_chunk(db: &Database, collection: &str) -> Test {
    let config = db.client().database("config");
    let admin = db.client().database("admin");
    let namespace = format!("{}.{collection}", db.name());
    let collections = config.collection::<Document>("collections");
    let entry = collections.find_one(doc! { "_id": &namespace });
    let entry = entry.await?.expect("it is not sharded");
    let chunks = config.collection("chunks");
    let last = async || -> anyhow::Result<Document> {
        let last = chunks.find_one(doc! { "uuid": entry.get("uuid") }).sort(doc! { "min": -1 });
        Ok(last.await?.unwrap())
    };
    let (field, _) = entry.get_document("key")?.iter().next().unwrap();
    let lower = last().await?.get_document("min")?.get_i64(field).unwrap_or(i64::MIN);
    let middle = doc! { field: lower / 2 + i64::MAX / 2 };
    insist(&admin, doc! { "split": &namespace, "middle": &middle }).await;
    let filter = doc! { "uuid": entry.get("uuid"), "max": middle };
    let chunk: Document = chunks.find_one(filter.clone()).await?.unwrap();
    let to = if chunk.get_str("shard")? == "shard1" { "shard2" } else { "shard1" };
    let bounds = [chunk.get("min"), chunk.get("max")];
    insist(&admin, doc! { "moveChunk": &namespace, "bounds": &bounds[..], "to": to }).await;
    assert_eq!(chunks.find_one(filter).await?.unwrap().get_str("shard")?, to);
    Ok(())
}

async fn shards(cluster: &Cluster, db: &Database) -> [Database; 2] {
    let on =
        async |server| Client::clone(cluster.direct(server).await.client()).database(db.name());
    [on(1).await, on(2).await]
}

async fn a_claim_reads_no_backlog(cluster: &Cluster, db: &Database) -> Test {
    let bus = RelayBus::mongo(db).await?;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    let keys = || ["a", "b", "c", "d"].into_iter();
    let delayed = Vec::from_iter(keys().map(|key| note(format!("{key}0"))));
    bus.transaction(async |tx| {
        tx.publish_all(delayed.iter().map(|it| Draft::new(it).delay(DAY))).await
    })
    .await?;
    publish_backlog(&bus, notes(keys().flat_map(|key| series(key, 300)))).await?;
    let deliveries = db.collection::<Document>("relaybus_deliveries");
    eventually(1200, async || {
        worker.drain().await.unwrap();
        deliveries.count_documents(doc! { "lane": "parked" }).await.unwrap()
    })
    .await;

    publish(&bus, keys().chain(["e1", "e2"])).await?;
    let shards = shards(cluster, db).await;
    for shard in &shards {
        shard.run_command(doc! { "profile": 2 }).await?;
    }
    worker.drain().await?;
    let mut examined = Vec::new();
    for shard in &shards {
        shard.run_command(doc! { "profile": 0 }).await?;
        let profile = shard.collection::<Document>("system.profile");
        let entries = profile.find(doc! { "planSummary": { "$regex": "open" } }).await?;
        let entries: Vec<_> = entries.try_collect().await?;
        examined.extend(entries.iter().map(|entry| entry.get_i32("keysExamined").unwrap()));
    }
    assert_eq!(log.all(), ["e1", "e2"]);
    assert!(examined.iter().max().is_some_and(|most| *most < 100), "{examined:?}");
    Ok(())
}

/// A worker scans some rows, and another takes them before its lease write arrives.
async fn a_copy_that_a_move_left_behind_lends_no_lease(cluster: &Cluster, db: &Database) -> Test {
    let victims_db = app::connect(&cluster.uri()).await.client().database(db.name());
    let victim = RelayBus::mongo(&victims_db).await?;
    let log = Log::default();
    let subscriber = || {
        Subscriber::new("t", log.clone()).on(async |log: Log, e: Memo, _| {
            log.push(e.label);
            Ok(())
        })
    };
    let bus = RelayBus::mongo(db).await?;
    let late = victim.worker().subscribe(subscriber());
    let quick = bus.worker().subscribe(subscriber());
    let (late, quick) = tokio::try_join!(late.register(), quick.register())?;
    bus.transaction(async |tx| tx.publish_all(series("", 16).into_iter().map(memo)).await).await?;

    let [one, other] =
        shards(cluster, db).await.map(|it| it.collection::<Document>("relaybus_deliveries"));
    let rows = async |shard: &mongodb::Collection<Document>| {
        shard.find(doc! { "subscriber": "t" }).await?.try_collect::<Vec<_>>().await
    };
    let of_one = rows(&one).await?;
    let of_other = rows(&other).await?;
    let admin = db.client().database("admin");
    let block = doc! { "failCommands": ["update"], "blockConnection": true, "blockTimeMS": 2000, "appName": "victim" };
    let fault = doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": block };
    admin.run_command(fault).await?;
    let overtake = async {
        let wait =
            doc! { "waitForFailPoint": "failCommand", "timesEntered": 1, "maxTimeMS": 60_000 };
        admin.run_command(wait).await?;
        quick.drain().await?;
        one.insert_many(of_other).await?;
        anyhow::Ok(other.insert_many(of_one).await?)
    };
    tokio::try_join!(async { Ok(late.drain().await?) }, overtake)?;
    assert_eq!(log.all().len(), 16);
    Ok(())
}

#[tokio::test]
async fn sharding_anything_but_a_cluster_is_refused_with_the_remedy() -> Test {
    let db = test_database().await?;
    let is_cluster = db.run_command(doc! { "hello": 1 }).await?.contains_key("msg");
    let refusal = MongoEventStore::new(&db).shard().await.err().map(|error| error.to_string());
    assert_eq!(refusal.is_some_and(|text| text.contains("connect to a `mongos`")), !is_cluster);
    Ok(())
}
