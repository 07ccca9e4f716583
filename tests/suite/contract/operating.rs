//! Lists, statistics and repairs.

use super::*;

async fn always_fatal(_: String, _: Context, _: Log) -> HandlerResult {
    Err(HandlerError::fatal("no"))
}

#[tokio::test]
async fn lists_filter_and_page_across_subscribers() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let both = kit
        .bus()
        .worker()
        .subscribe(scripted(&log, always_fatal).release_key_when_dead())
        .subscribe(recorder("t.x", &log));
    kit.add(both.register().await?).await;
    let labels = ["1", "$ne1", "a1", "a2", "a3"];
    let drafts = || labels.map(|label| Draft::from(note(label)).id(label));
    kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
    kit.drain().await?;

    let ops = kit.bus().operator();
    let all = async |filter: Deliveries| {
        let mut found = Vec::new();
        let mut after = None;
        loop {
            let page = ops.list(&filter).limit(2).after(after).await.unwrap();
            assert!(page.items.len() == 2 || page.next.is_none());
            found.extend(page.items.iter().map(|d| format!("{}:{}", d.subscriber, d.event_id)));
            after = serde_json::from_str(&serde_json::to_string(&page.next).unwrap()).unwrap();
            if page.next.is_none() {
                return found.join(" ");
            }
        }
    };
    assert_eq!(
        all(Deliveries::all()).await,
        "s:1 s:$ne1 s:a1 s:a2 s:a3 t.x:1 t.x:$ne1 t.x:a1 t.x:a2 t.x:a3"
    );
    assert_eq!(all(Deliveries::all().dead().key("a")).await, "s:a1 s:a2 s:a3");
    assert_eq!(all(Deliveries::of("t.x").key("$ne")).await, "t.x:$ne1");
    assert_eq!(all(Deliveries::all().event("1").event_type("note")).await, "s:1 t.x:1");
    assert_eq!(all(Deliveries::all().event_type("memo")).await, "");
    assert_eq!(all(Deliveries::all().dead().state(DeliveryState::Pending)).await, "");
    assert!(matches!(
        ops.list(&Deliveries::of("typo")).await,
        Err(Error::UnknownSubscriber { .. })
    ));
    assert!(matches!(ops.list(&Deliveries::all()).limit(0).await, Err(Error::Invalid { .. })));
    Ok(())
}

#[tokio::test]
async fn statistics_count_states_and_lag() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let held = scripted(
        &log,
        async |label, _, _| if label == "a1" { Err(HandlerError::fatal("no")) } else { Ok(()) },
    );
    kit.subscribe(held.hold_key_when_dead()).await?;
    publish(kit.bus(), [series("a", 101), series("b", 2)].concat()).await?;
    kit.bus().transaction(async |tx| tx.publish(note("c1")).delay(DAY).await).await?;
    kit.drain().await?;
    kit.clock().advance(MINUTE);
    // Parking may outlast the drain, and a row that moves between two counts is in both.
    eventually((101, 100, 1, 2, 0, Some(MINUTE)), async || {
        let it = ops.stats("s").await.unwrap();
        (it.pending, it.due, it.held, it.completed, it.dead, it.oldest_due)
    })
    .await;

    // Burying the held letter frees its key, parked though the followers are.
    assert_eq!(ops.bury(&Deliveries::of("s").state(DeliveryState::Held)).await?.changed, 1);
    assert_eq!(kit.drain().await?.completed, 100);
    let stats = ops.stats("s").await?;
    assert_eq!((stats.dead, stats.held, stats.oldest_due), (1, 0, None));
    Ok(())
}

#[tokio::test]
async fn a_key_under_a_live_lease_cannot_be_buried() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let running =
        Running::start(worker(&kit, scripted(&log, |_, _, _| std::future::pending())).await);
    publish(kit.bus(), ["a1", "a2"]).await?;
    kit.bus().transaction(async |tx| tx.publish(note("b1")).delay(DAY).await).await?;
    log.has("a1").await;
    let bury =
        async || kit.bus().operator().bury(&Deliveries::all()).await.map(|c| (c.changed, c.busy));
    assert_eq!(bury().await?, (1, 2));

    running.crash().await;
    kit.clock().advance(MINUTE);
    assert_eq!(bury().await?, (2, 0));
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Dead, 0); 3]);
    Ok(())
}

#[tokio::test]
async fn a_bulk_requeue_keeps_the_order_of_a_key() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let idle = worker(&kit, recorder("s", &log)).await;
    // Ids in the opposite order, so that nothing is right by accident.
    let drafts = || {
        Vec::from_iter(
            (1..=1100).map(|n| Draft::from(note(format!("a{n}"))).id((9999 - n).to_string())),
        )
    };
    kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
    assert_eq!(ops.bury(&Deliveries::of("s")).await?.changed, 1100);
    let running = Running::start(idle);
    assert_eq!(ops.requeue(&Deliveries::of("s")).await?.changed, 1100);
    log.reaches(1100).await;
    running.stop().await;
    assert_eq!(log.all(), series("a", 1100));
    Ok(())
}

#[tokio::test]
async fn a_pause_holds_for_every_process_and_outlasts_a_deploy() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let ops = peer(&place, &kit).await.bus().operator();
    assert!(matches!(ops.pause("s").await, Err(Error::UnknownSubscriber { .. })));
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), ["a1"]).await?;
    ops.pause("s").await?;
    assert_eq!(kit.drain().await?.completed, 0);
    assert_eq!(worker(&kit, recorder("s", &log)).await.drain().await?.completed, 0);
    assert!(ops.stats("s").await?.paused);
    ops.resume("s").await?;
    assert_eq!(kit.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn a_buried_event_that_is_then_cancelled_cannot_be_requeued() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    kit.bus().transaction(async |tx| tx.publish(note("a1")).id("a1").delay(HOUR).await).await?;
    kit.bus().operator().bury(&Deliveries::all()).await?;
    let cancelled = kit.bus().transaction(async |tx| tx.cancel("a1").await).await?;
    let requeued = kit.bus().operator().requeue(&Deliveries::all()).await?;
    assert_eq!(
        (cancelled, requeued.changed, kit.drain().await?.completed),
        (CancelOutcome::Cancelled, 0, 0)
    );
    Ok(())
}

#[tokio::test]
async fn a_letter_that_is_held_after_its_types_removal_is_cancelled() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let failing = scripted(&log, async |_, _, log: Log| {
        log.has("go").await;
        Err(HandlerError::fatal("no"))
    });
    kit.subscribe(failing.hold_key_when_dead()).await?;
    publish(kit.bus(), ["a1"]).await?;
    let remove = async {
        log.has("a1").await;
        kit.bus().operator().remove_event_type("s", Note::NAME).await.inspect(|_| log.push("go"))
    };
    assert_eq!(tokio::try_join!(kit.drain(), remove)?.1.busy, 1);
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Cancelled, 1)]);
    Ok(())
}
