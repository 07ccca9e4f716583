//! Moving from one format to the next.

use mongodb::bson::DateTime;

use super::*;

const STAMPS: [&str; 2] = ["subscriptions", "mail_gates"];

async fn format_1() -> anyhow::Result<TestDatabase> {
    load(include_str!("../../fixtures/format-1/states.json")).await
}

async fn versions(db: &TestDatabase) -> Vec<String> {
    let mut versions = Vec::new();
    for home in STAMPS {
        let stamp = collection(db, home).find_one(doc! { "_id": "format" }).await.unwrap();
        versions.push(stamp.unwrap().get("version").unwrap().to_string());
    }
    versions
}

async fn stamp(db: &TestDatabase, home: &str, version: i32) -> Test {
    let set = doc! { "$set": { "version": version } };
    assert_eq!(
        collection(db, home).update_one(doc! { "_id": "format" }, set).await?.matched_count,
        1
    );
    Ok(())
}

/// They are given without the lineage, which the migration adds.
async fn documents(db: &TestDatabase, name: &str) -> anyhow::Result<Vec<Document>> {
    let collection = collection(db, name);
    let find = collection.find(doc! {}).projection(doc! { "lineage": 0 }).sort(doc! { "_id": 1 });
    Ok(find.await?.try_collect().await?)
}

fn assert_refused<T>(result: Result<T>, text: &str) {
    let error = result.err().expect("it was not refused");
    assert!(matches!(error, Error::Format { .. }) && error.to_string().contains(text), "{error}");
}

#[tokio::test]
async fn a_migration_can_be_raced_cut_off_and_repeated_and_keeps_each_event() -> Test {
    let db = format_1().await?;
    let events = documents(&db, "events").await?;
    tokio::try_join!(RelayBus::mongo(&db), RelayBus::mongo(&db), Outbox::mongo(&db).into_future())?;
    assert_eq!(versions(&db).await, ["3", "3"]);

    // As if a second process had been cut off between the stamps, after the first had gone to work.
    let ops = RelayBus::mongo(&db).await?.operator();
    ops.set_retention(Retention::of(90 * DAY)).await?;
    stamp(&db, "mail_gates", 1).await?;
    RelayBus::mongo(&db).await?;
    assert_eq!(versions(&db).await, ["3", "3"]);
    assert_eq!(ops.retention().await?.finished, Some(90 * DAY));
    assert_eq!(documents(&db, "events").await?, events);
    Ok(())
}

#[tokio::test]
async fn a_manual_schema_is_migrated_only_by_set_up() -> Test {
    let db = format_1().await?;
    let store = MongoEventStore::new(&db).manual_schema();
    let before = dump(&db).await?;
    assert_refused(RelayBus::new(store.clone()).await, "relaybus setup");
    assert_refused(Outbox::builder(MongoOutbox::new(&db).manual_schema()).await, "relaybus setup");
    assert_eq!(dump(&db).await?, before);
    store.setup().await?;
    RelayBus::new(store).await?;
    assert_eq!(versions(&db).await, ["3", "3"]);
    Ok(())
}

#[tokio::test]
async fn nothing_is_migrated_while_a_worker_of_the_earlier_release_lives() -> Test {
    let db = format_1().await?;
    let soon = DateTime::from(SystemTime::now() + 10 * MINUTE);
    let heartbeat = doc! { "_id": "old", "until": soon, "subscribers": [{ "id": "billing" }] };
    collection(&db, "workers").insert_one(heartbeat).await?;
    assert_refused(RelayBus::mongo(&db).await, r#"subscribers {"billing"}; stop"#);
    assert_refused(Outbox::mongo(&db).await, "billing");
    collection(&db, "workers").delete_one(doc! { "_id": "old" }).await?;

    collection(&db, "mail")
        .insert_one(doc! { "_id": "old", "queue": "q", "leaseUntil": soon })
        .await?;
    assert_refused(RelayBus::mongo(&db).await, "a mail worker");
    collection(&db, "mail").delete_one(doc! { "_id": "old" }).await?;

    // All that an idle mail worker does.
    let added = doc! { "$match": { "operationType": "insert", "fullDocument.queue": "mail" } };
    let mut stream = collection(&db, "mail").watch().pipeline([added]).await?;
    tokio::select! {
        _ = stream.try_next() => panic!("the stream ended"),
        refused = RelayBus::mongo(&db) => assert_refused(refused, "a mail worker"),
    }
    assert_eq!(versions(&db).await, ["1", "1"]);
    drop(stream);
    eventually(true, async || RelayBus::mongo(&db).await.is_ok()).await;
    Ok(())
}

#[tokio::test]
async fn format_2_is_migrated_unchanged_once_its_mail_worker_has_gone() -> Test {
    let db = load(include_str!("../../fixtures/format-2/states.json")).await?;
    let soon = DateTime::from(SystemTime::now() + 10 * MINUTE);
    let heartbeat = doc! { "_id": "/worker/mail/old", "until": soon };
    collection(&db, "mail_gates").insert_one(heartbeat.clone()).await?;
    assert_refused(RelayBus::mongo(&db).await, "a mail worker");
    assert_eq!(versions(&db).await, ["2", "2"]);

    collection(&db, "mail_gates").delete_one(heartbeat).await?;
    let contents =
        async || anyhow::Ok([documents(&db, "deliveries").await?, documents(&db, "mail").await?]);
    let before = contents().await?;
    RelayBus::mongo(&db).await?;
    assert_eq!(versions(&db).await, ["3", "3"]);
    assert_eq!(contents().await?, before);
    assert!(collection(&db, "deliveries").list_index_names().await?.contains(&"put_off".into()));
    Ok(())
}

#[tokio::test]
async fn a_migrated_store_loses_nothing_before_its_owner_has_set_a_retention() -> Test {
    let db = format_1().await?;
    let kit = TestBus::new(MongoEventStore::new(&db), ManualClock::at(start() + 50 * DAY)).await?;
    let ops = kit.bus().operator();
    // Its wait for a replay would stop every purge anyway.
    ops.remove("gated").await?;
    for asked in [Retention::default(), Retention::new(SECOND, SECOND)] {
        let purged = ops.purge(asked).await?;
        assert_eq!((purged.events, purged.awaits_retention), (0, true));
    }
    drop(kit.bus().worker().retention(Retention::of(90 * DAY)).register().await?);
    assert_eq!(ops.purge(Retention::default()).await?, Purged::default());
    kit.clock().advance(50 * DAY);
    assert_eq!(ops.purge(Retention::default()).await?.events, 2);
    Ok(())
}

#[tokio::test]
async fn a_later_format_stops_running_processes_and_is_left_alone() -> Test {
    let (db, bus) = setup().await;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    let events = bus.worker().subscribe(recorder("s", &Log::default())).register().await?;
    let mail = Worker::from(outbox.worker(MemoryTransport::new()));
    let healths = [events.health(), mail.health()];
    let take_over = async {
        eventually(true, async || healths.iter().all(|health| health.check().is_ok())).await;
        for home in STAMPS {
            stamp(&db, home, 4).await.unwrap();
        }
    };
    let patience = || tokio::time::sleep(PATIENCE);
    let (events, mail, ()) =
        tokio::join!(events.run_until(patience()), mail.run_until(patience()), take_over);
    let remedy = "format 4, and this release reads format 3; upgrade";
    assert_refused(events, remedy);
    assert_refused(mail, remedy);
    assert_refused(bus.transaction(async |tx| tx.publish(note("a1")).await).await, remedy);
    assert_refused(outbox.send(crate::mail::hello("late").build()?).await, remedy);

    collection(&db, "events").drop().await?;
    assert_refused(RelayBus::mongo(&db).await, remedy);
    assert_refused(Outbox::mongo(&db).await, remedy);
    assert!(!db.list_collection_names().await?.contains(&"relaybus_events".into()));
    Ok(())
}
