//! The documents themselves.

use mongodb::bson::DateTime;
use mongodb::bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::*;

#[tokio::test]
async fn an_ordinary_payload_can_be_queried() -> Test {
    #[derive(Clone, Serialize, Deserialize)]
    struct Placed {
        order: ObjectId,
        at: DateTime,
        cents: u64,
        lines: Vec<Note>,
    }

    impl Event for Placed {
        const NAME: &str = "placed";
    }

    let (db, bus) = setup().await;
    let order = ObjectId::new();
    let at = DateTime::now();
    let placed = Placed { order, at, cents: 1 << 40, lines: vec![note("tea")] };
    bus.transaction(async |tx| tx.publish(placed).await).await?;
    let query = doc! {
        "payload.order": order,
        "payload.at": at,
        "payload.cents": { "$gt": 100 },
        "payload.lines.label": "tea",
    };
    assert_eq!(collection(&db, "events").count_documents(query).await?, 1);
    Ok(())
}

#[tokio::test]
async fn fields_from_a_newer_release_are_passed_over_and_kept() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&bus, ["a1", "a2", "3"]).await?;
    let newer = doc! { "$set": { "newer": { "at": DateTime::now() } } };
    for name in ["events", "deliveries", "keys", "subscriptions"] {
        collection(&db, name).update_many(doc! {}, newer.clone()).await?;
    }
    publish(&bus, ["a3"]).await?;
    assert_eq!(worker.drain().await?.completed, 4);
    let kept = doc! { "state": "completed", "newer": { "$exists": true } };
    assert_eq!(collection(&db, "deliveries").count_documents(kept).await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_head_that_a_crash_left_parked_is_swept_back() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&bus, ["a1", "a2", "b1"]).await?;
    collection(&db, "deliveries")
        .update_many(doc! {}, doc! { "$set": { "lane": "parked" } })
        .await?;
    assert_eq!(worker.drain().await?.completed, 3);
    assert_eq!(log.of_key("a"), ["a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_delivery_whose_event_was_deleted_dies_alone() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&bus, ["a1", "a2"]).await?;
    collection(&db, "events").delete_one(doc! { "sequence": 1 }).await?;
    worker.drain().await?;
    assert_eq!(deliveries(&bus).await[0].failures[0].code, "missing_event");
    bus.operator().bury(&Deliveries::of("s").dead()).await?;
    worker.drain().await?;
    assert_eq!(log.all(), ["a2"]);
    Ok(())
}
