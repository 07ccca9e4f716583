//! Leases that run out under a worker which is still alive. One expiry must not cause the next.

use mongodb::event::EventHandler;
use mongodb::event::command::CommandEvent;

use super::*;

/// A bus that fail points hit, and the names of the commands that it sends.
async fn overheard(stage: &Stage) -> anyhow::Result<(RelayBus, Log)> {
    let uri = format!("{}&appName=victim", stage.server.uri());
    let commands = Log::default();
    let mut options = mongodb::options::ClientOptions::parse(uri).await?;
    let log = commands.clone();
    options.command_event_handler = Some(EventHandler::callback(move |event| {
        if let CommandEvent::Started(command) = event {
            log.push(command.command_name);
        }
    }));
    Ok((RelayBus::mongo(&Client::with_options(options)?.database("stage")).await?, commands))
}

fn waiting(log: &Log) -> Subscriber<Log> {
    Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(e.label);
        log.has("go").await;
        Ok(())
    })
}

#[tokio::test]
async fn outcomes_that_lost_their_leases_cost_a_few_transactions_and_not_one_each() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (victim, commands) = overheard(&stage).await?;
    let worker = victim.worker().subscribe(waiting(&log).concurrency(128)).lease(HOUR);
    let worker = worker.without_purge().register().await?;
    publish(&stage.bus, series("", 128)).await?;
    let running = Running::start(worker);
    log.reaches(128).await;

    stage.bus.operator().pause("s").await?;
    let clock = testing::ManualClock::at(std::time::SystemTime::now() + 2 * HOUR);
    let later = RelayBus::new(MongoEventStore::new(&stage.db).clock(clock)).await?;
    later.worker().subscribe(waiting(&log)).register().await?.drain().await?;
    log.push("go");
    assert_eq!(running.stop().await.lost, 128);
    let aborts = commands.count("abortTransaction");
    assert!((1..=4).contains(&aborts), "{aborts}");
    Ok(())
}

#[tokio::test]
async fn a_renewal_that_is_slow_does_not_make_the_next_one_measure_the_clock() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (victim, commands) = overheard(&stage).await?;
    let worker = victim.worker().subscribe(waiting(&log)).lease(1500 * MILLI).without_purge();
    let (worker, errors) = watched(worker.register().await?);
    publish(&stage.bus, series("", 4)).await?;
    let _running = Running::start(worker);
    log.reaches(4).await;

    let before = commands.count("hello");
    let slow = on_deliveries(block("update", 600));
    stage.fail(1000, slow).await;
    errors.until(|all| all.iter().filter(|it| it.contains("did not answer")).count() >= 6).await;
    // The clock is measured every ten seconds anyway, in up to three round trips.
    assert!(commands.count("hello") - before <= 3);
    Ok(())
}

#[tokio::test]
async fn a_late_recovery_suspects_nothing_that_the_lease_did_not_cover() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&stage.bus, ["a1"]).await?;
    abandon_head(&stage).await?;
    stage.bus.operator().pause("s").await?;

    // The recovery has found the expired lease, and is about to read its key.
    let fault = stage.fail(1, block("killSessions", 3000)).await;
    let move_on = async {
        fault.reached(1).await;
        assert_eq!(stage.bus.operator().bury(&Deliveries::all()).await?.changed, 1);
        publish(&stage.bus, ["a2", "a3"]).await
    };
    tokio::try_join!(async { Ok(worker.drain().await?) }, move_on)?;
    assert_eq!(stage.deliveries().count_documents(doc! { "suspect": true }).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_cannot_be_ended_holds_up_a_recovery_once_and_no_other_key() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (worker, errors) = watched_recorder(&stage.victim, &log).await?;
    let portions = [("a1", 1), ("b1", 1), ("c1", 2), ("d1", 3), ("e1", 4)];
    let drafts = || portions.map(|(id, _)| Draft::from(note(id)).id(id));
    stage.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    abandon_head(&stage).await?;
    for (id, span) in portions {
        set(&stage, doc! { "event": id }, doc! { "lease.span": span }).await?;
    }
    let mut session = locking(&stage, doc! { "event": { "$in": ["a1", "c1", "d1"] } }).await?;

    let _running = Running::start(worker);
    log.reaches(2).await;
    assert_eq!(log.sorted(), ["b1", "e1"]);
    assert!((1..=2).contains(&errors.all().len()), "{:?}", errors.all());
    session.commit_transaction().await?;
    log.reaches(5).await;
    Ok(())
}

#[tokio::test]
async fn a_recovery_that_fails_halfway_counts_the_dead_letter_that_it_made() -> Test {
    let stage = Stage::new().await;
    let (worker, errors) = watched_recorder(&stage.victim, &Log::default()).await?;
    publish(&stage.bus, ["a1", "b1"]).await?;
    abandon_head(&stage).await?;
    set(&stage, doc! {}, doc! { "suspect": true, "crashes": 2 }).await?;

    // Its first aggregation is the look for parked followers, after the heads have become dead.
    let refusal = doc! { "failCommands": ["aggregate"], "errorCode": 8 };
    let fault = stage.fail(1, on_deliveries(refusal)).await;
    assert_eq!(worker.drain().await?.dead, 2);
    fault.reached(1).await;
    assert_eq!((errors.all().len(), states(&stage.bus).await[0].0), (1, DeliveryState::Held));
    Ok(())
}
