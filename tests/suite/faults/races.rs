//! Operators and cancellations that race with claims and each other.

use super::*;

#[tokio::test]
async fn a_type_that_comes_back_during_its_removal_loses_no_event() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let register = || stage.bus.worker().subscribe(recorder("s", &log)).register();
    drop(register().await?);

    // The removal is stored, and the list of what to cancel is on its way.
    let fault = stage.fail(1, on_deliveries(block("find", 3000))).await;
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
    let stage = Stage::new().await;
    let log = Log::default();
    drop(stage.bus.worker().subscribe(recorder("s", &log)).register().await?);
    let drafts = || series("a", 4).into_iter().map(|label| Draft::new(&note(&label)).id(label));
    stage.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    let ops = stage.bus.operator();
    let victim = stage.victim.operator();
    ops.bury(&Deliveries::all().event("a1")).await?;

    let fault = stage.fail(1, block("commitTransaction", 1500)).await;
    let third = Deliveries::all().event("a3");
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
async fn a_crash_before_a_delayed_event_leaves_it_open_to_cancelling() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&stage.bus, ["a1"]).await?;
    stage.bus.transaction(async |tx| tx.publish(note("a2")).id("a2").delay(DAY).await).await?;
    abandon_head(&stage).await?;
    assert_eq!(worker.drain().await?.completed, 1);
    let cancelled = stage.bus.transaction(async |tx| tx.cancel("a2").await).await?;
    assert_eq!(cancelled, CancelOutcome::Cancelled);
    Ok(())
}
