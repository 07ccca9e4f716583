//! Replays that race with claims, publishers, and their own dead predecessors.

use super::*;

#[tokio::test]
async fn a_claim_whose_lease_lands_after_the_gate_runs_nothing() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let generations =
        Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, cx: Context| {
            log.push(format!("{}.{}", e.label, cx.generation()));
            Ok(())
        });
    let worker = stage.victim.worker().subscribe(generations).register().await?;
    publish(&stage.bus, ["1"]).await?;

    let fault = stage.fail(1, block("update", 2800)).await;
    let ops = stage.bus.operator();
    let rerun = async {
        fault.reached(1).await;
        ops.replay("s").rerun().await
    };
    tokio::try_join!(worker.drain(), rerun)?;
    worker.drain().await?;
    assert_eq!(log.all(), ["1.1"]);
    Ok(())
}

#[tokio::test]
async fn a_publish_that_reaches_the_server_after_a_replay_misses_nobody() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let fault = stage.fail(1, block("insert", 5000)).await;
    let backfill = async {
        fault.reached(1).await;
        let worker =
            stage.bus.worker().subscribe(recorder("s", &log).with_history()).register().await?;
        stage.bus.operator().replay("s").await?;
        Ok(worker)
    };
    let ((), worker) = tokio::try_join!(publish(&stage.victim, ["1"]), backfill)?;
    worker.drain().await?;
    assert_eq!(log.all(), ["1"]);
    Ok(())
}

/// A worker that awaits a replay, and the session of a replay that was killed in the middle of a page.
async fn cut_off_replay(stage: &Stage) -> anyhow::Result<(Worker, ClientSession)> {
    publish(&stage.bus, ["a1", "a2"]).await?;
    let subscriber = recorder("s", &Log::default()).with_history();
    let worker = stage.bus.worker().subscribe(subscriber).register().await?;

    let patient = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 3600 };
    stage.db.client().database("admin").run_command(patient).await?;
    let mut dead = stage.db.client().start_session().await?;
    let marks = stage.db.collection::<Document>("relaybus_subscriptions");
    let mark = doc! { "_id": "replay/s" };
    let fields = doc! {
        "plan": "", "types": [], "at": mongodb::bson::DateTime::now(), "event": "", "added": 0, "reset": 0, "done": false,
        "session": dead.id().get("id"),
    };
    marks.update_one(mark.clone(), doc! { "$set": fields }).upsert(true).await?;
    dead.start_transaction().await?;
    marks.update_one(mark, doc! { "$set": { "added": 1 } }).session(&mut dead).await?;
    Ok((worker, dead))
}

#[tokio::test]
async fn a_replay_ends_the_transaction_that_a_dead_one_left_open() -> Test {
    let stage = Stage::new().await;
    let (worker, mut dead) = cut_off_replay(&stage).await?;
    assert_eq!(tokio::time::timeout(PATIENCE, stage.bus.operator().replay("s")).await??.added, 2);
    assert!(dead.commit_transaction().await.is_err());
    assert_eq!(worker.drain().await?.completed, 2);
    Ok(())
}

#[tokio::test]
async fn where_sessions_cannot_be_killed_a_replay_outlasts_that_transaction() -> Test {
    let stage = Stage::new().await;
    let (worker, mut dead) = cut_off_replay(&stage).await?;
    // Or the replay would wait for that transaction as for a slow publisher's.
    let long_ago = doc! { "subscribers.s.registeredAt": mongodb::bson::DateTime::from_millis(0) };
    let notes = stage.db.collection::<Document>("relaybus_subscriptions");
    notes.update_one(doc! { "_id": "subscriptions" }, doc! { "$set": long_ago }).await?;

    let fault =
        stage.fail(1000, doc! { "failCommands": ["killSessions"], "errorCode": 8000 }).await;
    let server_ends_it = async {
        fault.reached(1).await;
        // A scene of the simulation waits for the server's whole minute.
        tokio::time::sleep(2 * SECOND).await;
        Ok(dead.abort_transaction().await?)
    };
    let ops = stage.victim.operator();
    let (replayed, ()) = tokio::try_join!(ops.replay("s").into_future(), server_ends_it)?;
    assert_eq!((replayed.added, worker.drain().await?.completed), (2, 2));

    #[cfg(feature = "cli")]
    {
        let uri = format!("{}&appName=victim", stage.server.uri_for("stage"));
        let (found, _) = command::outputs(command::relaybus(&uri).arg("doctor"), 0).await;
        assert!(found.contains("refuses `killSessions`"), "{found}");
    }
    Ok(())
}
