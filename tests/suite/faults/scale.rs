//! What operators' questions cost in a large store.

use super::cost::profile;
use super::*;

const COPIES: i32 = 20_000;

/// Has the server multiply a collection's only document.
async fn multiply(stage: &Stage, name: &str, changes: Document) -> Test {
    let pipeline = [
        doc! { "$limit": 1 },
        doc! { "$set": { "n": { "$range": [0, COPIES] } } },
        doc! { "$unwind": "$n" },
        doc! { "$set": { "n": { "$toString": { "$add": ["$n", 1_000_000] } } } },
        doc! { "$set": changes },
        doc! { "$out": name },
    ];
    stage.db.collection::<Document>(name).aggregate(pipeline).await?;
    Ok(())
}

#[tokio::test]
async fn the_first_and_the_last_page_of_20_000_each_cost_a_page() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    drop(stage.bus.worker().subscribe(recorder("s", &log)).register().await?);
    publish(&stage.bus, ["1".repeat(1000)]).await?;
    let of_event = doc! { "_id": { "$concat": ["$n", "/s"] }, "event": "$n", "route": { "$concat": ["e:", "$n"] } };
    tokio::try_join!(
        multiply(&stage, "relaybus_events", doc! { "_id": "$n" }),
        multiply(&stage, "relaybus_deliveries", of_event),
    )?;
    let ops = stage.victim.operator();
    let deliveries = Deliveries::of("s");
    let events = Events::all();

    // A cursor near the end, from a list that begins there.
    let marked = doc! { "_id": { "$in": ["1019980/s", "1019981/s"] } };
    let dead = doc! { "$set": { "state": "dead" }, "$unset": { "lane": "" } };
    stage.deliveries().update_many(marked, dead).await?;
    let late = ops.list(&deliveries.clone().dead()).limit(1).await?.next;
    let marked = doc! { "_id": { "$in": ["1000019", "1000018"] } };
    stage
        .db
        .collection::<Document>("relaybus_events")
        .update_many(marked, doc! { "$set": { "type": "memo" } })
        .await?;
    let early = ops.events(&events.clone().event_type("memo")).limit(1).await?.next;

    for (in_deliveries, in_events, length) in [(None, None, 20), (late, early, 19)] {
        let pages = async {
            assert_eq!(
                ops.list(&deliveries).limit(20).after(in_deliveries).await?.items.len(),
                length
            );
            assert_eq!(ops.events(&events).limit(20).after(in_events).await?.items.len(), length);
            Ok(())
        };
        let (examined, _) = profile(&stage, pages).await?;
        assert!(examined < 150, "{examined} examined for two pages of 20");
    }

    let questions = async {
        assert_eq!(ops.clone().count_up_to(1000).stats("s").await?.pending, 1000);
        assert_eq!(ops.dead_letters(&deliveries.clone().failure_code("none")).await?.len(), 0);
        assert_eq!(ops.list(&deliveries.clone().event("1010000")).await?.items.len(), 1);
        assert!(ops.events(&events.clone().caused_by("1010000")).await?.items.is_empty());
        assert!(ops.events(&events.clone().key("a")).await?.items.is_empty());
        assert!(ops.why("s", "a").await?.head.is_none() && ops.retained().await?.oldest.is_some());
        Ok(())
    };
    let (examined, _) = profile(&stage, questions).await?;
    assert!(examined < 3100, "{examined} examined, with three counts of up to 1,000");
    let unlimited = doc! { "appName": "victim", "command.aggregate": { "$exists": true }, "command.maxTimeMS": null };
    assert_eq!(
        stage.db.collection::<Document>("system.profile").count_documents(unlimited).await?,
        0
    );
    Ok(())
}
