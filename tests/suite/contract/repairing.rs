//! Running now, cancelling, dry runs, and taking things from a subscriber.

use super::*;

fn both(log: &Log) -> Subscriber<Log> {
    recorder("s", log).on(async |log: Log, e: Memo, _| {
        log.push(e.label);
        Ok(())
    })
}

#[tokio::test]
async fn running_now_ends_delays_and_retries_and_keeps_the_order() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let once = async |label, cx: Context, _| match label == "b1" && cx.attempt() == 1 {
        true => Err(HandlerError::retry_after(DAY, "later")),
        false => Ok(()),
    };
    kit.subscribe(scripted(&log, once)).await?;
    let delayed = || ["a1", "a2"].map(|label| Draft::from(note(label)).id(label).delay(DAY));
    kit.bus().transaction(async |tx| tx.publish_all(delayed()).await).await?;
    publish(kit.bus(), ["a3", "b1"]).await?;
    kit.drain().await?;

    assert_eq!(ops.run_now(&Deliveries::all().event("a2")).await?.changed, 1);
    assert_eq!(kit.drain().await?.completed, 0, "it still waits for the first");
    assert_eq!(ops.run_now(&Deliveries::all()).await?.changed, 2);
    assert_eq!((kit.drain().await?.completed, log.of_key("a")), (4, series("a", 3)));
    assert_eq!(
        kit.bus().transaction(async |tx| tx.cancel("a1").await).await?,
        CancelOutcome::TooLate
    );
    Ok(())
}

#[tokio::test]
async fn a_dry_run_counts_what_the_repair_then_changes() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let all = Deliveries::all();
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), series("a", 600)).await?;
    ops.bury(&all.clone().event(&deliveries(kit.bus()).await[0].event_id)).await?;

    let mut totals = Vec::new();
    let dry = ops.cancel(&all).dry_run().on_progress(|it| totals.push(it.changed)).await?;
    assert_eq!((totals, ops.stats("s").await?.pending), (vec![499, 599], 599));
    assert_eq!(ops.cancel(&all).await?, dry);
    assert_eq!(ops.stats("s").await?.dead, 1, "a dead letter must be asked for");
    assert_eq!(ops.cancel(&all.clone().dead()).await?.changed, 1);
    assert_eq!((ops.requeue(&all).await?.changed, kit.drain().await?.completed), (0, 0));
    Ok(())
}

#[tokio::test]
async fn a_paused_type_holds_its_keys_and_no_other() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    kit.subscribe(both(&log)).await?;
    let typo = ops.pause_event_type("s", "nemo").await.unwrap_err();
    assert!(typo.to_string().contains("memo"), "{typo}");
    for _ in 0..2 {
        ops.pause_event_type("s", Memo::NAME).await?;
    }
    let drafts =
        || [note("a1").into(), Draft::from(memo("a2")), note("a3").into(), note("b1").into()];
    kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
    kit.drain().await?;
    assert_eq!(
        (log.sorted(), ops.stats("s").await?.paused_types),
        (vec!["a1".into(), "b1".into()], vec!["memo".into()])
    );

    ops.resume_event_type("s", Memo::NAME).await?;
    kit.drain().await?;
    assert_eq!(log.of_key("a"), series("a", 3));
    Ok(())
}

#[tokio::test]
async fn a_removed_subscriber_gets_nothing_more_and_strands_nothing() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let mut session = place.session().await;
    drop(worker(&kit, both(&log)).await);
    publish(kit.bus(), ["a1"]).await?;
    rig::begin(&mut session).await;
    kit.bus().join(&mut session).publish(note("straggler1")).await?;
    assert_eq!(ops.remove("s").await?.changed, 1);
    rig::commit(&mut session).await?;
    publish(kit.bus(), ["a2"]).await?;
    assert_eq!(ops.subscribers().await?, [""; 0]);
    assert!(matches!(ops.pause("s").await, Err(Error::UnknownSubscriber { .. })));

    ops.purge(Retention::default()).await?;
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Cancelled, 0); 2]);
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), ["a3"]).await?;
    kit.drain().await?;
    assert_eq!(
        (log.all(), ops.stats("s").await?.event_types),
        (vec!["a3".into()], vec!["note".into()])
    );
    Ok(())
}

#[tokio::test]
async fn only_an_idle_key_with_no_retained_event_loses_its_counter() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    kit.subscribe(recorder("s", &log)).await?;
    let unheard =
        async |label| kit.bus().transaction(async |tx| tx.publish(memo(label)).await).await;
    publish(kit.bus(), ["pending1"]).await?;
    unheard("idle1").await?;
    kit.clock().advance(20 * DAY);
    unheard("recent1").await?;
    kit.clock().advance(10 * DAY);

    let purged = ops.purge(Retention::default()).idle_keys(15 * DAY).await?;
    assert_eq!((purged.events, purged.keys), (2, 1));
    publish(kit.bus(), ["idle2", "pending2", "recent2"]).await?;
    let sequences = Vec::from_iter(deliveries(kit.bus()).await.iter().filter_map(|it| it.sequence));
    assert_eq!(sequences, [1, 1, 2, 2]);
    Ok(())
}

#[tokio::test]
async fn cancelling_a_long_key_lets_none_of_it_run() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let pages = Log::default();
    let ops = kit.bus().operator();
    kit.subscribe(recorder("s", &log)).await?;
    kit.bus().transaction(async |tx| tx.publish(note("a0")).delay(DAY).await).await?;
    publish(kit.bus(), series("a", 1099)).await?;

    let mut cancel =
        ops.cancel(&Deliveries::of("s")).on_progress(|_| pages.push("page")).into_future();
    tokio::select! {
    biased;
    () = pages.has("page") => {}
    _ = &mut cancel => panic!("it took one page"),
    }
    assert_eq!(kit.drain().await?.completed, 0);
    assert_eq!(cancel.await?.changed, 1100);
    Ok(())
}

#[tokio::test]
async fn what_a_removal_cancelled_can_be_requeued_and_keeps_its_delay() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    drop(worker(&kit, recorder("s", &log)).await);
    let reminders = || ["a1", "b1"].map(|it| Draft::from(note(it)).id(it).delay(DAY));
    kit.bus().transaction(async |tx| tx.publish_all(reminders()).await).await?;
    kit.bus().transaction(async |tx| tx.cancel("b1").await).await?;
    assert_eq!(ops.remove("s").await?.changed, 1);

    let cancelled = Deliveries::of("s").state(DeliveryState::Cancelled);
    let too_soon = ops.requeue(&cancelled).await.unwrap_err().to_string();
    assert!(too_soon.contains("start a worker"), "{too_soon}");
    kit.subscribe(recorder("s", &log)).await?;
    assert_eq!(ops.requeue(&Deliveries::of("s")).await?.changed, 0, "the state must be named");
    assert_eq!(ops.requeue(&cancelled).await?.changed, 1, "its publisher cancelled the other");
    assert_eq!(kit.drain().await?.completed, 0);
    kit.clock().advance(DAY);
    kit.drain().await?;
    assert_eq!(log.all(), ["a1"]);

    let again = kit.bus().transaction(async |tx| tx.publish_all(reminders()).await).await?;
    let answers = Vec::from_iter(again.iter().map(|it| (it.duplicate, it.cancelled, it.muted)));
    assert_eq!(answers, [(true, false, false), (true, true, false)]);
    Ok(())
}

#[tokio::test]
async fn a_repair_changes_no_more_than_was_confirmed() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let all = Deliveries::of("s");
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), ["1", "2"]).await?;
    let confirmed = ops.cancel(&all).dry_run().await?.changed;
    publish(kit.bus(), ["3"]).await?;
    let refused = ops.cancel(&all).at_most(confirmed).await;
    assert!(matches!(refused, Err(Error::Changed { confirmed: 2, found: 3, .. })), "{refused:?}");
    assert_eq!(ops.cancel(&all).at_most(3).await?.changed, 3);
    Ok(())
}
