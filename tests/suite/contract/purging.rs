//! Promise 7: purge removes only finished work.

use relaybus::{Event, FOREVER};

use super::*;

async fn labels(kit: &Kit) -> String {
    let mut labels =
        Vec::from_iter(kit.published::<Note>().await.into_iter().map(|note| note.label));
    labels.sort();
    labels.join(" ")
}

#[tokio::test]
async fn an_event_goes_only_when_all_its_deliveries_are_finished_and_old() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    publish(kit.bus(), ["unheard"]).await?;
    let choosy = scripted(&log, async |label: String, _, _| match label.as_str() {
        "1" | "held" => Err(HandlerError::fatal("no")),
        "waiting" => Err(HandlerError::defer(100 * DAY)),
        _ => Ok(()),
    });
    let both = kit.bus().worker().subscribe(choosy).subscribe(recorder("t", &log));
    kit.add(both.register().await?).await;
    publish(kit.bus(), ["1", "held", "waiting", "done"]).await?;
    kit.drain().await?;

    let purge = async |days: u32| {
        kit.clock().advance(days * DAY);
        let purged = kit.bus().operator().purge(Retention::default().batch_size(3)).await.unwrap();
        (purged.events, purged.deliveries, labels(&kit).await)
    };
    assert_eq!(purge(6).await, (0, 0, "1 done held unheard waiting".into()));
    assert_eq!(purge(1).await, (2, 2, "1 held waiting".into()));
    assert_eq!(purge(60).await, (0, 0, "1 held waiting".into()), "nobody has decided them");
    kit.bus().operator().set_retention(Retention::new(7 * DAY, 80 * DAY)).await?;
    assert_eq!(purge(12).await, (0, 0, "1 held waiting".into()));
    assert_eq!(purge(7).await, (1, 2, "held waiting".into()));

    // The key's counter has stayed, so its numbers are not used twice.
    publish(kit.bus(), ["done"]).await?;
    assert_eq!(deliveries(kit.bus()).await[0].sequence, Some(2));
    Ok(())
}

#[tokio::test]
async fn a_worker_purges_on_a_schedule() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let builder = kit.bus().worker().subscribe(recorder("s", &log)).purge_interval(50 * MILLI);
    let running = Running::start(builder.retention(Retention::new(HOUR, HOUR)).register().await?);
    publish(kit.bus(), ["a1"]).await?;
    eventually(vec![(DeliveryState::Completed, 1)], async || states(kit.bus()).await).await;
    kit.clock().advance(HOUR);
    eventually(String::new(), async || labels(&kit).await).await;
    assert_eq!(states(kit.bus()).await, []);
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn the_longest_stored_retention_holds_for_every_process() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let service = |id: &str| kit.bus().worker().subscribe(recorder(id, &log)).program(id);
    let long = service("books").retention(Retention::of(90 * DAY)).without_purge();
    let short = service("cache").retention(Retention::new(DAY, DAY));
    kit.add(long.register().await?.and(short.register().await?)).await;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;

    kit.clock().advance(89 * DAY);
    let other = peer(&place, &kit).await;
    let ops = other.bus().operator();
    drop(other.bus().worker().subscribe(recorder("books", &log)).register().await?);
    for asked in [Retention::default(), Retention::of(SECOND)] {
        assert_eq!(ops.purge(asked).await?.events, 0);
    }
    let stored = ops.retention().await?;
    assert_eq!((stored.finished, stored.dead), (Some(90 * DAY), None));
    assert_eq!(stored.set_by, ["books", "cache"]);

    drop(service("books").retention(Retention::of(80 * DAY)).register().await?);
    assert_eq!(ops.purge(Retention::of(90 * DAY)).await?.events, 0, "a purge may keep more");
    assert_eq!(ops.purge(Retention::default()).await?.events, 1, "a service changes its own");
    ops.set_retention(Retention::of(HOUR)).await?;
    assert_eq!(ops.retention().await?.finished, Some(HOUR), "an operator changes everybody's");
    Ok(())
}

#[tokio::test]
async fn one_service_does_not_shorten_the_default_of_another() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let short = kit.bus().worker().subscribe(recorder("cache", &log)).program("cache");
    kit.add(short.retention(Retention::new(DAY, DAY)).register().await?).await;
    kit.subscribe(recorder("books", &log)).await?;
    let ops = kit.bus().operator();
    let stored = ops.retention().await?;
    assert_eq!((stored.finished, stored.dead), (Some(7 * DAY), None));
    assert_eq!(stored.set_by, ["cache", "the default of `books`"]);

    // Workers without subscribers speak for the whole store, and not for each other.
    for (program, days) in [("archive", 3), ("janitor", 2)] {
        let worker = kit.bus().worker().program(program).retention(Retention::of(days * DAY));
        drop(worker.register().await?);
    }
    assert_eq!(ops.retention().await?.finished, Some(3 * DAY));
    Ok(())
}

#[tokio::test]
async fn a_worker_does_not_shorten_the_retention_of_another_with_its_name() -> Test {
    let (_place, kit) = setup().await;
    let server = |days| kit.bus().worker().program("server").retention(Retention::of(days * DAY));
    let days = async || kit.bus().operator().retention().await.unwrap().finished.unwrap();
    let long = server(90).register().await?;
    kit.add(server(1).register().await?).await;
    assert_eq!(days().await, 90 * DAY);

    kit.clock().advance(89 * DAY);
    long.drain().await?;
    for (wait, expected) in [(89, 90), (2, 1)] {
        kit.clock().advance(wait * DAY);
        kit.drain().await?;
        assert_eq!(days().await, expected * DAY, "it lapses 90 days after its worker last ran");
    }
    Ok(())
}

#[tokio::test]
async fn a_worker_purges_the_counters_of_idle_keys_if_the_retention_says_so() -> Test {
    let (_place, kit) = setup().await;
    let (ops, log) = (kit.bus().operator(), Log::default());
    let builder = kit.bus().worker().subscribe(recorder("s", &log)).purge_interval(50 * MILLI);
    let running =
        Running::start(builder.retention(Retention::of(HOUR).idle_keys(DAY)).register().await?);
    publish(kit.bus(), ["once1"]).await?;
    kit.bus()
        .transaction(async |tx| tx.publish(Draft::from(note("held1")).delay(9 * DAY)).await)
        .await?;
    eventually(1, async || ops.stats("s").await.unwrap().completed).await;
    assert_eq!(ops.retention().await?.idle_keys, Some(DAY));
    kit.clock().advance(2 * DAY);
    eventually("held1".into(), async || labels(&kit).await).await;
    // Once a later purge has taken an event, the earlier one has ended.
    publish(kit.bus(), ["1"]).await?;
    eventually(1, async || ops.stats("s").await.unwrap().completed).await;
    kit.clock().advance(HOUR);
    eventually("held1".into(), async || labels(&kit).await).await;
    publish(kit.bus(), ["once2", "held2"]).await?;
    for (key, sequence) in [("once", 1), ("held", 2)] {
        let events = ops.events(&Events::all().key(key)).await?.items;
        assert_eq!(events.iter().filter_map(|it| it.sequence).max(), Some(sequence));
    }
    running.stop().await;
    Ok(())
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Order;

impl Event for Order {
    const NAME: &str = "order.placed";
}

#[tokio::test]
async fn an_event_type_can_be_kept_for_ever_and_replayed_after_the_rest_has_gone() -> Test {
    let (_place, kit) = setup().await;
    let (ops, log) = (kit.bus().operator(), Log::default());
    let books = Subscriber::new("books", ()).on(async |(), _: Order, _| Ok(()));
    let keeps_orders = Retention::of(DAY).event::<Order>(FOREVER);
    let worker = kit.bus().worker().subscribe(books).subscribe(recorder("s", &log));
    kit.add(worker.retention(keeps_orders).register().await?).await;
    publish(kit.bus(), ["a1"]).await?;
    kit.bus().transaction(async |tx| tx.publish(Order).await).await?;
    kit.drain().await?;

    kit.clock().advance(9000 * DAY);
    let asked = Retention::of(DAY).event_type("order.*", DAY);
    assert_eq!(ops.purge(asked).await?.events, 1, "no purge undercuts a type's period");
    assert_eq!((labels(&kit).await, kit.published::<Order>().await.len()), (String::new(), 1));
    assert_eq!(ops.replay("books").rerun().await?.reset, 1);
    let refusal = ops.replay("s").rerun().await.unwrap_err();
    assert!(refusal.to_string().contains("have been purged"), "{refusal}");

    kit.drain().await?;
    ops.set_retention(Retention::of(FOREVER).event_type("order.*", 2 * DAY)).await?;
    for purged in [0, 1] {
        kit.clock().advance(DAY);
        assert_eq!(ops.purge(Retention::default()).await?.events, purged);
    }
    Ok(())
}

#[tokio::test]
async fn each_event_type_gets_the_longest_period_that_any_service_gives_it() -> Test {
    let (_place, kit) = setup().await;
    let days = |days: u32| days * DAY;
    let billing =
        Retention::of(days(5)).event_type("order.*", days(90)).event_type("ping", days(1));
    let shop =
        Retention::of(days(2)).event_type("order.seen", days(3)).event_type("order.paid", FOREVER);
    for (program, retention) in [("billing", billing), ("shop", shop)] {
        drop(kit.bus().worker().program(program).retention(retention).register().await?);
    }
    let expected = [
        ("order.*", days(90)),
        ("order.paid", FOREVER),
        ("order.seen", days(90)),
        ("ping", days(2)),
    ];
    let stored = kit.bus().operator().retention().await?;
    assert_eq!(stored.by_type, expected.map(|(name, period)| (name.into(), period)).into());

    let mistyped = Retention::of(DAY).event_type("order.*.paid", FOREVER);
    let refusal = kit.bus().operator().set_retention(mistyped).await.unwrap_err();
    assert!(refusal.to_string().contains("only at its end"), "{refusal}");
    Ok(())
}
