//! Commits that fail, hang or go unanswered.

use super::*;

/// The write takes effect, and its answer says that it may not have.
pub fn unconfirmed(command: &str) -> Document {
    let error = doc! { "code": 64, "errmsg": "waiting for replication timed out", "errInfo": { "wtimeout": true } };
    doc! { "failCommands": [command], "writeConcernError": error }
}

#[tokio::test]
async fn only_the_commit_is_repeated_while_its_result_is_unknown() -> Test {
    let stage = Stage::new().await;
    let tries = Log::default();
    let work = async |tx: &mut Tx| {
        tries.push("try");
        tx.publish(note("a1")).await
    };
    let events =
        async || stage.db.collection::<Document>("relaybus_events").count_documents(doc! {}).await;
    let fault = stage.fail(3, unconfirmed("commitTransaction")).await;
    stage.victim.transaction(work).await?;
    fault.reached(3).await;
    assert_eq!((tries.count("try"), events().await?), (1, 1));

    stage.fail(i32::MAX, unconfirmed("commitTransaction")).await;
    let result = stage.victim.transaction(work).deadline(SECOND).await;
    assert!(
        matches!(&result, Err(error @ Error::CommitUnknown { .. }) if !error.is_transient()),
        "{result:?}"
    );
    assert_eq!((tries.count("try"), events().await?), (2, 2));
    Ok(())
}

#[tokio::test]
async fn a_caller_that_is_cancelled_at_any_step_leaves_no_transaction_open() -> Test {
    let stage = Stage::new().await;
    let keys = stage.db.collection::<Document>("relaybus_keys");
    // The commit goes through without its caller. The first operation must not.
    for (command, namespace, sequence) in
        [("commitTransaction", None, 2), ("findAndModify", Some(keys.namespace()), 3)]
    {
        let mut block =
            doc! { "failCommands": [command], "blockConnection": true, "blockTimeMS": 500 };
        namespace.map(|namespace| block.insert("namespace", namespace.to_string()));
        let fault = stage.fail(1, block).await;
        tokio::select! {
            _ = publish(&stage.victim, ["a1"]) => unreachable!(),
            () = fault.reached(1) => {}
        }
        tokio::time::sleep(SECOND).await;
        stage
            .bus
            .transaction(async |tx| tx.publish(note("a2")).await)
            .deadline(10 * SECOND)
            .await?;
        assert_eq!(
            keys.find_one(doc! {}).await?.unwrap().get("sequence"),
            Some(&Bson::Int64(sequence))
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_handlers_commit_with_an_unknown_result_takes_effect_once() -> Test {
    let stage = Stage::new().await;
    let writes = stage.victims_db.collection::<Note>("writes");
    let writer = TxSubscriber::new("s", writes.clone()).on(async |writes, e: Note, _, tx| {
        writes.insert_one(e).session(tx.session()).await?;
        Ok(())
    });
    let (worker, errors) =
        watched(stage.victim.worker().subscribe(writer.timeout(SECOND)).register().await?);
    publish(&stage.bus, series("a", 3)).await?;
    stage.fail(i32::MAX, unconfirmed("commitTransaction")).await;
    let running = Running::start(worker);
    errors.until(|errors| errors.iter().any(|error| error.contains("result is unknown"))).await;
    stage.fail(0, unconfirmed("commitTransaction")).await;
    eventually(vec![(DeliveryState::Completed, 1); 3], async || states(&stage.bus).await).await;
    running.stop().await;
    assert_eq!(writes.count_documents(doc! {}).await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_commit_that_fails_for_no_known_reason_is_asked_for_again() -> Test {
    // The error may answer the driver's own second try, after a first that landed.
    let stage = Stage::new().await;
    let tries = Log::default();
    let fault = stage.fail(1, doc! { "failCommands": ["commitTransaction"], "errorCode": 8 }).await;
    let work = stage.victim.transaction(async |tx| {
        tries.push("try");
        tx.publish(note("1")).await
    });
    work.await?;
    fault.reached(1).await;
    assert_eq!(tries.count("try"), 1);
    Ok(())
}
