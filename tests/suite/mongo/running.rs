//! Waking up, and leases on the server's clock.

use super::*;

/// Publishes twice, so that the second event finds the worker idle.
async fn assert_woken(publisher: &RelayBus, worker: Worker, log: &Log) -> Test {
    let running = Running::start(worker);
    for label in ["a1", "a2"] {
        tokio::time::sleep(300 * MILLI).await;
        publish(publisher, [label]).await?;
        log.has(label).await;
    }
    assert_eq!(running.stop().await.completed, 2);
    Ok(())
}

#[tokio::test]
async fn a_local_publish_wakes_the_worker() -> Test {
    let (_db, bus) = setup().await;
    let log = Log::default();
    let worker =
        bus.worker().subscribe(recorder("s", &log)).without_change_stream().poll_interval(HOUR);
    assert_woken(&bus, worker.register().await?, &log).await
}

#[tokio::test]
async fn the_change_stream_wakes_the_worker() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s.1", &log)).poll_interval(HOUR);
    assert_woken(&RelayBus::mongo(&db).await?, worker.register().await?, &log).await
}

#[tokio::test]
async fn polling_finds_what_nothing_announced() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).without_change_stream();
    assert_woken(&RelayBus::mongo(&db).await?, worker.register().await?, &log).await
}

#[tokio::test]
async fn a_retry_does_not_wait_for_the_next_poll() -> Test {
    let (_db, bus) = setup().await;
    let flaky = Subscriber::new("s", ()).retry(Retry::fixed(200 * MILLI));
    let flaky = flaky.on(
        async |(), _: Note, cx: Context| if cx.attempt() < 3 { Err("no".into()) } else { Ok(()) },
    );
    let running =
        Running::start(bus.worker().subscribe(flaky).poll_interval(HOUR).register().await?);
    publish(&bus, ["a1"]).await?;
    eventually(vec![(DeliveryState::Completed, 3)], async || states(&bus).await).await;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn a_collection_that_is_dropped_and_made_again_is_watched_again() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let errors = Log::default();
    let publisher = RelayBus::mongo(&db).await?;
    let worker = bus.worker().subscribe(recorder("s", &log)).poll_interval(HOUR).register().await?;
    let hook = errors.clone();
    let running = Running::start(worker.on_error(move |error| hook.push(error.to_string())));
    publish(&publisher, ["a1"]).await?;
    eventually(vec![(DeliveryState::Completed, 1)], async || states(&bus).await).await;

    // It comes back bare, without its indexes.
    collection(&db, "deliveries").drop().await?;
    for label in ["a2", "a3"] {
        publish(&publisher, [label]).await?;
        log.has(label).await;
        tokio::time::sleep(500 * MILLI).await;
    }
    running.stop().await;
    assert!(errors.all().len() < 10, "{:#?}", errors.all());
    Ok(())
}

#[tokio::test]
async fn a_missing_index_that_is_not_ours_to_make_stops_the_worker() -> Test {
    let (db, _) = setup().await;
    let log = Log::default();
    let bus = RelayBus::new(MongoEventStore::new(&db).manual_schema()).await?;
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    let (other_db, other_bus) = setup().await;
    let healthy = other_bus.worker().subscribe(recorder("s", &log)).register().await?;
    collection(&db, "deliveries").drop_index("claim").await?;
    let error = healthy.and(worker).run_until(tokio::time::sleep(PATIENCE)).await.unwrap_err();
    assert!(error.to_string().contains("the index `claim`"), "{error}");
    drop(other_db);
    Ok(())
}

#[tokio::test]
async fn renewal_goes_on_through_shutdown() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let slow = || {
        Subscriber::new("s", log.clone()).on(async |log: Log, _: Note, cx: Context| {
            log.push("began");
            cx.cancellation()
                .run_until_cancelled(tokio::time::sleep(5 * SECOND))
                .await
                .ok_or("cancelled")?;
            Ok(())
        })
    };
    let rival =
        RelayBus::mongo(&db).await?.worker().subscribe(slow()).lease(2 * SECOND).register().await?;
    let leaving = bus.worker().subscribe(slow()).lease(2 * SECOND).register().await?;
    let leaving = Running::start(leaving.grace(10 * SECOND));
    publish(&bus, ["a1"]).await?;
    log.has("began").await;
    let rival = Running::start(rival);
    let report = leaving.stop().await;
    assert_eq!((report.completed, report.abandoned), (1, 0));
    assert_eq!(rival.stop().await, Report::default());
    assert_eq!((log.count("began"), states(&bus).await), (1, vec![(DeliveryState::Completed, 1)]));
    Ok(())
}

#[tokio::test]
async fn the_transaction_of_a_frozen_hook_is_killed_by_the_worker_that_takes_over() -> Test {
    use relaybus::testing::{ManualClock, TestBus};

    let (db, log) = (test_database().await?, Log::default());
    let process = || TestBus::new(MongoEventStore::new(&db), ManualClock::new());
    let subscriber = |freezes: bool| {
        let refusing = Subscriber::new("s", log.clone());
        let refusing = refusing.on(async |_, _: Note, _| Err(HandlerError::fatal("no")));
        refusing.on_dead_letter(async move |log: Log, _, _, tx: &mut Tx| {
            // Both calls take the counter of this key.
            tx.publish(memo("report1")).await?;
            log.push("published");
            if freezes {
                std::future::pending::<()>().await;
            }
            Ok(())
        })
    };
    let (frozen, other) = (process().await?, process().await?);
    let worker = frozen.bus().worker().subscribe(subscriber(true)).lease(HOUR).register().await?;
    let _running = Running::start(worker);
    publish(frozen.bus(), ["a1"]).await?;
    log.has("published").await;
    other.subscribe(subscriber(false)).await?;
    other.clock().advance(2 * HOUR);
    other.drain().await?;
    assert_eq!(other.published::<Memo>().await, [memo("report1")]);
    Ok(())
}
