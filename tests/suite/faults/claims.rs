//! Faults and races between the steps of a claim and of a settlement.

use super::commits::unconfirmed;
use super::*;

#[tokio::test]
async fn a_lease_write_that_failed_and_landed_is_given_back_unrun() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&stage.bus, ["1", "a1"]).await?;
    // A lock gives the same code, but as an error of the write.
    let fault = stage.fail(1, on_deliveries(slow_majority())).await;
    assert!(matches!(worker.drain().await, Err(Error::Unconfirmed { code: 50, .. })));
    fault.reached(1).await;
    assert_eq!(
        (log.all().len(), states(&stage.bus).await),
        (0, vec![(DeliveryState::Pending, 0); 2])
    );
    assert_eq!(worker.drain().await?.completed, 2);
    Ok(())
}

#[tokio::test]
async fn a_claim_gives_way_to_a_letter_that_was_requeued_under_it() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    let ops = stage.bus.operator();
    publish(&stage.bus, ["a1"]).await?;
    ops.bury(&Deliveries::all()).await?;
    publish(&stage.bus, ["a2"]).await?;

    // The claim has taken a2 for the head, and its lease write is on the way.
    let block = doc! { "failCommands": ["update"], "blockConnection": true, "blockTimeMS": 2000 };
    let fault = stage.fail(1, on_deliveries(block)).await;
    let running = Running::start(worker);
    fault.reached(1).await;
    assert_eq!(ops.requeue(&Deliveries::all()).await?.changed, 1);
    log.reaches(2).await;
    running.stop().await;
    assert_eq!(log.all(), ["a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_settlement_that_is_repeated_counts_once() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let failing = Subscriber::new("s", log.clone()).retry(Retry::fixed(HOUR)).on(
        async |log: Log, e: Note, _| {
            log.push(e.label);
            log.has("go").await;
            Err("no".into())
        },
    );
    let running = Running::start(stage.victim.worker().subscribe(failing).register().await?);
    publish(&stage.bus, ["1"]).await?;
    log.has("1").await;
    let fault = stage.fail(2, on_deliveries(unconfirmed("update"))).await;
    log.push("go");
    fault.reached(2).await;
    let report = running.stop().await;
    assert_eq!((report.retried, report.lost), (1, 0));
    assert_eq!(states(&stage.bus).await, [(DeliveryState::Pending, 1)]);
    Ok(())
}

#[tokio::test]
async fn a_claim_whose_transaction_stays_open_holds_its_rows_for_one_lease() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let batched = || {
        Subscriber::new("s", log.clone()).on_batch(async |log: Log, all: Vec<(Note, Context)>| {
            all.into_iter().for_each(|(note, _)| log.push(note.label));
            Ok(())
        })
    };
    let victim = stage.victim.worker().subscribe(batched()).without_purge().register().await?;
    publish(&stage.bus, series("", 200)).await?;
    // To the server, this is a process that died before its commit.
    let block = doc! { "failCommands": ["commitTransaction"], "blockConnection": true, "blockTimeMS": 80_000 };
    let fault = stage.fail(1, block).await;
    let running = Running::start(victim);
    fault.reached(1).await;
    drop(running);

    let clock = testing::ManualClock::at(std::time::SystemTime::now() + MINUTE);
    let later = RelayBus::new(MongoEventStore::new(&stage.db).clock(clock)).await?;
    let running = Running::start(later.worker().subscribe(batched()).register().await?);
    tokio::time::timeout(MINUTE / 2, log.reaches(200)).await?;
    assert_eq!(running.stop().await.completed, 200);
    Ok(())
}
