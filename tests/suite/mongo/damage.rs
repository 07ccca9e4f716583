//! Collections that are dropped, or restored from another time than the rest.

use super::*;

/// Publishes from a process that has read the subscriptions only just now.
async fn publish_afresh(db: &TestDatabase, labels: &[&str]) -> Test {
    publish(&RelayBus::mongo(db).await?, labels.iter().copied()).await
}

/// Tells the log of each note, and of any that is marked as replayed.
fn witness(log: &Log) -> Subscriber<Log> {
    Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, cx: Context| {
        log.push(if cx.is_replayed() { "replayed".into() } else { e.label });
        Ok(())
    })
}

#[tokio::test]
async fn a_running_worker_restores_its_subscription_and_catches_up_in_order() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let errors = Log::default();
    publish(&bus, ["before1"]).await?;
    let subscriber = witness(&log).on(async |_, _: Memo, _| Ok(()));
    let worker = bus.worker().subscribe(subscriber).retention(Retention::of(90 * DAY));
    let worker = worker.register().await?;
    let hook = errors.clone();
    bus.operator().pause_event_type("s", "memo").await?;
    let worker = worker.on_error(move |error| hook.push(error.to_string()));
    publish(&bus, ["a1"]).await?;
    worker.drain().await?;

    collection(&db, "subscriptions").drop().await?;
    publish_afresh(&db, &["a2", "b1"]).await?;
    assert_eq!(
        collection(&db, "deliveries").count_documents(doc! {}).await?,
        1,
        "they reach nobody"
    );
    let running = Running::start(worker);
    errors.reaches(1).await;
    publish_afresh(&db, &["a3"]).await?;
    log.reaches(4).await;
    running.stop().await;

    assert_eq!((log.of_key("a"), log.of_key("b")), (series("a", 3), series("b", 1)));
    assert!(errors.all()[0].contains("`s` had gone missing"), "{:?}", errors.all());
    assert_eq!(bus.operator().stats("s").await?.paused_types, ["memo"]);
    assert_eq!(bus.operator().retention().await?.finished, Some(90 * DAY));
    Ok(())
}

#[tokio::test]
async fn a_subscription_that_was_lost_while_no_worker_ran_catches_up_too() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    publish(&bus, ["before1"]).await?;
    drop(bus.worker().subscribe(witness(&log)).register().await?);
    publish(&bus, ["a1"]).await?;
    collection(&db, "subscriptions").delete_one(doc! { "_id": "subscriptions" }).await?;
    publish_afresh(&db, &["a2"]).await?;
    assert_eq!(Vec::from_iter(bus.operator().find_damage().await?.unregistered), ["s"]);

    let worker = bus.worker().subscribe(witness(&log)).register().await?;
    publish_afresh(&db, &["a3"]).await?;
    worker.drain().await?;
    assert_eq!(log.all(), series("a", 3));
    assert_eq!(bus.operator().find_damage().await?, Damage::default());
    Ok(())
}

#[tokio::test]
async fn the_lost_delivery_of_an_erased_event_is_rebuilt_as_cancelled() -> Test {
    let (db, bus) = setup().await;
    let worker = bus.worker().subscribe(witness(&Log::default())).register().await?;
    publish(&bus, ["a1"]).await?;
    worker.drain().await?;
    assert_eq!(bus.operator().erase_key("a").await?.events, 1);
    collection(&db, "deliveries").delete_many(doc! {}).await?;
    assert_eq!(bus.operator().rebuild().await?.deliveries, 1);
    assert_eq!(states(&bus).await, [(DeliveryState::Cancelled, 0)]);
    Ok(())
}

#[tokio::test]
async fn lost_deliveries_are_found_kept_from_purges_and_rebuilt() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(witness(&log)).register().await?;
    let ops = bus.operator();
    publish(&bus, ["a1", "a2", "3"]).await?;
    let later = || ["b1", "c1"].map(|it| Draft::from(note(it)).id(it).delay(DAY));
    bus.transaction(async |tx| tx.publish_all(later()).await).await?;
    bus.transaction(async |tx| tx.cancel("c1").await).await?;
    collection(&db, "deliveries").delete_many(doc! {}).await?;
    publish(&bus, ["a3"]).await?;

    assert_eq!(ops.purge(Retention::of(std::time::Duration::ZERO)).await?.events, 0);
    assert_eq!(ops.find_damage().await?.deliveries, 5);
    assert_eq!(ops.rebuild().await?.deliveries, 5);
    assert_eq!(ops.rebuild().await?, Damage::default());
    let states = Vec::from_iter(deliveries(&bus).await.iter().map(|it| it.state.as_str()));
    assert_eq!(states, ["dead", "held", "held", "pending", "pending", "cancelled"]);
    assert_eq!(worker.drain().await?.completed, 0, "nothing runs twice unasked");
    ops.requeue(&Deliveries::of("s").failure_code("lost")).await?;
    assert_eq!(worker.drain().await?.completed, 4);
    assert_eq!(log.of_key("a"), series("a", 3));
    Ok(())
}

#[tokio::test]
async fn counters_that_went_back_are_found_and_their_keys_put_in_order() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(witness(&log)).register().await?;
    let ops = bus.operator();
    let long = series("a", 1100);
    publish_backlog(&bus, notes(&long[..550])).await?;
    publish(&bus, ["b1", "b2", "c1", "sound1"]).await?;
    assert_eq!(ops.find_damage().await?, Damage::default());

    // The counter of `a` will overtake its old value, that of `b` stays behind, and `c` has none.
    let keys = collection(&db, "keys");
    keys.update_one(doc! { "_id": "a" }, doc! { "$set": { "sequence": 9_i64 } }).await?;
    keys.delete_many(doc! { "_id": { "$in": ["b", "c"] } }).await?;
    publish_backlog(&bus, notes(&long[550..])).await?;
    publish(&bus, ["b3"]).await?;
    assert_eq!(ops.find_damage().await?.keys, 3);
    assert_eq!(ops.rebuild().await?.keys, 3);
    publish(&bus, ["a1101", "b4", "c2"]).await?;
    assert_eq!(ops.find_damage().await?, Damage::default());
    worker.drain().await?;
    for (key, count) in [("a", 1101), ("b", 4), ("c", 2)] {
        assert_eq!(log.of_key(key), series(key, count));
    }
    Ok(())
}
