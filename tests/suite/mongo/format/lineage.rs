//! The migration gives the documents of format 2 their lineage.

use super::*;
use crate::mail::hello;

/// A chain `a1`, `b1`, `c1` with a timer and a mail at its end, and another from `x1`, as format 2 stored them.
async fn chains() -> anyhow::Result<TestDatabase> {
    let db = test_database().await?;
    let kit = TestBus::new(MongoEventStore::new(&db), ManualClock::new()).await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    let follower =
        TxSubscriber::new("s", outbox).on(async |outbox: Outbox, e: Note, _, tx: &mut Tx| {
            let next = match e.label.as_str() {
                "a1" => "b1",
                "b1" => "c1",
                "x1" => "y1",
                last => {
                    tx.set_timer("t", DAY, memo(format!("timer-{last}"))).await?;
                    return Ok(outbox
                        .enqueue(tx.session(), hello(last).build()?)
                        .await
                        .map(drop)?);
                }
            };
            // The ids of causes sort after those of their effects.
            let id = format!("{}", u8::MAX - next.as_bytes()[0]);
            Ok(tx.publish(Draft::from(note(next)).id(id)).await.map(drop)?)
        });
    kit.subscribe(follower).await?;
    publish(kit.bus(), ["a1", "x1"]).await?;
    kit.drain().await?;
    for (name, field) in [("events", "lineage"), ("timers", "event.lineage"), ("mail", "lineage")] {
        let changed =
            collection(&db, name).update_many(doc! {}, doc! { "$unset": { field: "" } }).await?;
        assert!(changed.modified_count >= 2, "{name}");
    }
    Ok(db)
}

async fn migrated(db: &TestDatabase) -> anyhow::Result<Operator> {
    collection(db, "workers").delete_many(doc! {}).await?;
    for home in ["subscriptions", "mail_gates"] {
        collection(db, home)
            .update_one(doc! { "_id": "format" }, doc! { "$set": { "version": 2 } })
            .await?;
    }
    Ok(RelayBus::mongo(db).await?.operator())
}

#[tokio::test]
async fn a_chain_outlasts_the_purge_of_its_start_after_the_migration() -> Test {
    let db = chains().await?;
    let ops = migrated(&db).await?;
    collection(&db, "events").delete_many(doc! { "key": { "$in": ["a", "b"] } }).await?;
    let erased = ops.erase_key("a").cancel_unfinished().await?;
    assert_eq!([erased.events, erased.timers, erased.mails], [1, 1, 1]);
    let left = stored_text(&db).await?;
    assert_eq!(["\"c1", "timer-c1", "timer-y1"].map(|it| left.contains(it)), [false, false, true]);
    Ok(())
}

#[tokio::test]
async fn orphans_are_counted_and_stop_an_erasure_until_they_are_acknowledged() -> Test {
    let db = chains().await?;
    collection(&db, "events").delete_one(doc! { "key": "x" }).await?;
    let purged = doc! { "$set": { "through": mongodb::bson::DateTime::MIN } };
    collection(&db, "subscriptions")
        .update_one(doc! { "_id": "purge" }, purged)
        .upsert(true)
        .await?;
    // A migration that begins again counts the same.
    migrated(&db).await?;
    let ops = migrated(&db).await?;
    assert_eq!(ops.erase_key("a").dry_run().await?.orphans, 3);
    let refusal = ops.erase_key("a").cancel_unfinished().await.unwrap_err().to_string();
    assert!(refusal.contains("acknowledge_orphans"), "{refusal}");
    ops.erase_subject("new").await?;
    assert_eq!(ops.acknowledge_orphans().await?, 3);
    assert_eq!(ops.erase_key("a").cancel_unfinished().await?.events, 3);
    assert_eq!(ops.erase_key("y").cancel_unfinished().await?.mails, 1);
    Ok(())
}

#[tokio::test]
async fn a_chain_through_more_keys_than_an_event_has_labels_keeps_them_all() -> Test {
    let (db, bus) = setup().await;
    let link = |n: usize| {
        Draft::from(note("x"))
            .id(format!("{n}"))
            .key(format!("k{n}"))
            .causation_id(format!("{}", n - 1))
    };
    let first = Draft::from(note("x")).id("0").key("first");
    bus.transaction(async |tx| tx.publish_all([first].into_iter().chain((1..300).map(link))).await)
        .await?;
    collection(&db, "events").update_many(doc! {}, doc! { "$unset": { "lineage": "" } }).await?;
    let ops = migrated(&db).await?;
    assert_eq!(ops.erase_key("first").await?.events, 300);
    Ok(())
}
