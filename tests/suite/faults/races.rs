//! Operators and cancellations that race with claims, parking and each other.

use super::*;

async fn set(stage: &Stage, filter: Document, fields: Document) -> Test {
    let deliveries = stage.db.collection::<Document>("relaybus_deliveries");
    assert!(deliveries.update_many(filter, doc! { "$set": fields }).await?.matched_count > 0);
    Ok(())
}

#[tokio::test]
async fn a_type_that_comes_back_during_its_removal_loses_no_event() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
    let register = || stage.bus.worker().subscribe(recorder("s", &log)).register();
    drop(register().await?);

    // The removal is stored, and the list of what to cancel is on its way.
    let mut listing = block("find", 3000);
    listing.insert("namespace", "stage.relaybus_deliveries");
    let fault = stage.fail(1, listing).await;
    let ops = stage.victim.operator();
    let removal = async { anyhow::Ok(ops.remove_event_type("s", Note::NAME).await?) };
    let deploy = async {
        fault.reached(1).await;
        let worker = register().await?;
        publish(&stage.bus, ["a1"]).await.map(|()| worker)
    };
    let (removed, worker) = tokio::try_join!(removal, deploy)?;
    assert_eq!((removed.changed, worker.drain().await?.completed), (0, 1));
    Ok(())
}

#[tokio::test]
async fn a_requeue_does_not_let_a_run_pass_over_a_burial_in_flight() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
    drop(stage.bus.worker().subscribe(recorder("s", &log)).register().await?);
    let drafts = || series("a", 4).into_iter().map(|label| Draft::new(&note(&label)).id(label));
    stage.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    let (ops, victim) = (stage.bus.operator(), stage.victim.operator());
    ops.bury(&Deliveries::all().event("a1")).await?;

    let (fault, third) =
        (stage.fail(1, block("commitTransaction", 1500)).await, Deliveries::all().event("a3"));
    let requeue = async {
        fault.reached(1).await;
        ops.requeue(&Deliveries::all().event("a1")).await?;
        // A worker could claim a1 now, and would read a3 as a part of its run.
        Ok(states(&stage.bus).await[2].0)
    };
    assert_eq!(tokio::try_join!(victim.bury(&third), requeue)?.1, DeliveryState::Dead);
    Ok(())
}

#[tokio::test]
async fn a_head_that_finishes_during_the_cancellation_behind_it_strands_nothing() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
    drop(stage.bus.worker().subscribe(recorder("s", &log)).register().await?);
    let drafts = || {
        [
            Draft::from(note("a1")).id("a1"),
            Draft::from(note("a2")).id("a2").delay(DAY),
            note("a3").into(),
        ]
    };
    stage.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    set(&stage, doc! { "sequence": 3 }, doc! { "lane": "parked" }).await?;

    let mut session = stage.db.client().start_session().await?;
    session.start_transaction().await?;
    assert_eq!(stage.bus.join(&mut session).cancel("a2").await?, CancelOutcome::Cancelled);
    stage.bus.operator().bury(&Deliveries::all().event("a1")).await?;
    session.commit_transaction().await?;
    let deliveries = stage.db.collection::<Document>("relaybus_deliveries");
    assert_eq!(deliveries.count_documents(doc! { "lane": "ready" }).await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_new_worker_finds_a_parked_head_behind_any_number_of_blocked_keys() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
    let worker = stage.bus.worker().subscribe(recorder("s", &log)).register().await?;
    let blocked = || (0..1500).map(|n| format!("k{n}-"));
    let heads = || blocked().map(|key| Draft::from(note(key)).delay(DAY));
    stage.bus.transaction(async |tx| tx.publish_all(heads()).await).await?;
    publish(&stage.bus, blocked().chain(["z1".into()])).await?;
    set(&stage, doc! { "delayed": null }, doc! { "lane": "parked" }).await?;
    worker.drain().await?;
    assert_eq!(log.all(), ["z1"]);
    Ok(())
}

#[tokio::test]
async fn a_crash_before_a_delayed_event_leaves_it_open_to_cancelling() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
    let worker = stage.bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&stage.bus, ["a1"]).await?;
    stage.bus.transaction(async |tx| tx.publish(note("a2")).id("a2").delay(DAY).await).await?;
    let (id, long_ago) = (mongodb::bson::Uuid::new(), mongodb::bson::DateTime::from_millis(0));
    let lease = doc! { "token": id, "worker": id, "since": mongodb::bson::DateTime::MIN, "until": long_ago, "span": 8 };
    set(&stage, doc! { "sequence": 1 }, doc! { "state": "running", "lane": null, "lease": lease })
        .await?;
    assert_eq!(worker.drain().await?.completed, 1);
    let cancelled = stage.bus.transaction(async |tx| tx.cancel("a2").await).await?;
    assert_eq!(cancelled, CancelOutcome::Cancelled);
    Ok(())
}
