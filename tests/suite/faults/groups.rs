//! Faults in and around a transactional handler that are not its own.

use super::*;

/// Publishes a memo for each note, once the log has "go".
fn relay(log: &Log) -> TxSubscriber<Log> {
    TxSubscriber::new("s", log.clone()).on(async |log: Log, e: Note, _, tx| {
        log.push(&e.label);
        log.has("go").await;
        tx.publish(memo("")).await?;
        Ok(())
    })
}

#[tokio::test]
async fn a_failover_or_a_stray_kill_under_a_publish_charges_nobody() -> Test {
    const NOT_PRIMARY: i32 = 10107;
    const INTERRUPTED: i32 = 11601;
    let stage = Stage::new().await;
    let side_read = doc! { "failCommands": ["findAndModify"], "errorCode": NOT_PRIMARY };
    let write = doc! { "failCommands": ["insert", "bulkWrite"], "errorCode": INTERRUPTED };
    for fault in [side_read, write] {
        let log = Log::default();
        let worker = stage.victim.worker().subscribe(relay(&log)).poll_interval(HOUR).lease(HOUR);
        let worker = worker.register().await?;
        publish(&stage.bus, ["1"]).await?;
        let disturb = async {
            log.has("1").await;
            // Until the worker's copy of the subscriptions is stale.
            tokio::time::sleep(600 * MILLI).await;
            let fault = stage.fail(3, fault).await;
            log.push("go");
            fault
        };
        let (report, fault) = tokio::join!(worker.drain(), disturb);
        assert_eq!(report.map(|report| (report.completed, report.retried))?, (1, 0));
        fault.reached(3).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_delivery_whose_handler_was_never_reached_is_not_charged() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    log.push("go");
    let worker = stage.victim.worker().subscribe(relay(&log).timeout(SECOND)).register().await?;
    let (worker, errors) = watched(worker);
    publish(&stage.bus, ["1"]).await?;
    // The first write leases it and names the session. The second begins the transaction.
    let labels = ["TransientTransactionError"];
    let conflict = doc! { "failCommands": ["update"], "errorCode": 112, "errorLabels": &labels[..], "namespace": "stage.relaybus_deliveries" };
    stage.fail_in_mode(doc! { "skip": 1 }, conflict.clone()).await;
    let running = Running::start(worker);
    errors.until(|errors| errors.iter().any(|error| error.contains("did not commit"))).await;
    stage.fail(0, conflict).await;
    running.stop().await;
    assert_eq!(deliveries(&stage.bus).await[0].failures, []);
    Ok(())
}

#[tokio::test]
async fn an_abort_that_gets_lost_does_not_hold_up_the_settlement() -> Test {
    let stage = Stage::new().await;
    let failing =
        TxSubscriber::new("s", ()).on(async |(), _: Note, _, _| Err(HandlerError::fatal("no")));
    let (worker, errors) = watched(stage.victim.worker().subscribe(failing).register().await?);
    publish(&stage.bus, ["1"]).await?;
    let fault =
        stage.fail(2, doc! { "failCommands": ["abortTransaction"], "closeConnection": true }).await;
    assert_eq!((worker.drain().await?.dead, errors.all()), (1, vec![]));
    fault.reached(2).await;
    Ok(())
}

#[tokio::test]
async fn a_handler_that_aborts_by_itself_doubles_no_neighbours_write() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let writes = stage.db.collection::<Note>("writes");
    let rogue = TxSubscriber::new("s", (writes.clone(), log.clone())).retry(Retry::fixed(HOUR)).on(
        async |(writes, log), e: Note, _, tx: &mut Tx| {
            log.push(&e.label);
            match e.label.as_str() {
                "250" => tx.session().abort_transaction().await?,
                _ => drop(writes.insert_one(e).session(tx.session()).await?),
            }
            Ok(())
        },
    );
    let worker = stage.bus.worker().subscribe(rogue.concurrency(1)).register().await?;
    publish(&stage.bus, series("", 300)).await?;
    let report = worker.drain().await?;
    assert_eq!(log.count("250"), 2, "it did not run in a group first");
    assert_eq!(
        (report.completed, report.retried, writes.count_documents(doc! {}).await?),
        (299, 1, 299)
    );
    Ok(())
}
