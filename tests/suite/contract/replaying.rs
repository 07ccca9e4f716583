//! Backfills and reruns.

use std::time::SystemTime;

use super::*;

/// After this, a replay need not wait for publishers that have missed the subscriber.
fn settle_in(kit: &Kit) {
    kit.clock().advance(HOUR);
}

/// Writes each note with its generation, such as `a1.0`, and publishes a memo of it.
fn projector(place: &Place) -> TxSubscriber<Place, Session> {
    TxSubscriber::new("s", place.clone()).on(async |place, e: Note, cx, tx| {
        place.write(tx.session(), &format!("{}.{}", e.label, cx.generation())).await?;
        tx.publish(memo(e.label)).await?;
        Ok(())
    })
}

#[test]
fn a_subscriber_with_history_gets_it_in_order_beside_live_publishing() -> Test {
    rig::runtime().block_on(async {
        let (_place, kit) = setup().await;
        let log = Log::default();
        let ops = kit.bus().operator();
        let labels = series("a", 640);
        publish(kit.bus(), &labels[..600]).await?;
        publish(kit.bus(), ["1", "b1"]).await?;
        kit.bus().transaction(async |tx| tx.publish(note("b2")).id("b2").delay(DAY).await).await?;
        kit.bus().transaction(async |tx| tx.cancel("b2").await).await?;

        let running = Running::start(worker(&kit, recorder("s", &log).with_history()).await);
        publish(kit.bus(), &labels[600..601]).await?;
        settle_in(&kit);
        assert_eq!(ops.why("s", "a").await?.obstacles[0].kind, ObstacleKind::Replay);
        let purged = ops.purge(Retention::new(MILLI, MILLI)).await?;
        assert_eq!((purged.events, purged.stopped_by_replay, log.all().len()), (0, true, 0));

        let live = async {
            for label in &labels[601..] {
                publish(kit.bus(), [label]).await?;
                tokio::time::sleep(20 * MILLI).await;
            }
            Ok(())
        };
        let (replayed, ()) = tokio::try_join!(async { anyhow::Ok(ops.replay("s").await?) }, live)?;
        log.reaches(642).await;
        running.stop().await;
        assert_eq!((replayed.added, replayed.reset, replayed.generation), (602, 0, 0));
        assert_eq!(
            (log.of_key("a"), log.of_key("b"), log.all().len()),
            (labels, series("b", 1), 642)
        );

        drop(worker(&kit, recorder("s", &log).with_history()).await);
        assert!(!ops.stats("s").await?.awaits_replay, "a restart closes no gate");
        Ok(())
    })
}

#[tokio::test]
async fn a_subscriber_with_history_starts_by_itself_if_there_is_none() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.bus().transaction(async |tx| tx.publish(memo("of another type")).await).await?;
    kit.subscribe(recorder("s", &log).with_history()).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["a1"]);
    assert_eq!(kit.bus().operator().replay("s").await?.added, 0);
    Ok(())
}

#[test]
fn health_fails_while_a_replay_is_awaited_even_for_history_that_commits_late() -> Test {
    rig::runtime().block_on(async {
        let (place, kit) = setup().await;
        let log = Log::default();
        let mut session = place.session().await;
        rig::begin(&mut session).await;
        kit.bus().join(&mut session).publish(note("a1")).await?;
        let worker = worker(&kit, recorder("s", &log).with_history()).await;
        let health = worker.health();
        let running = Running::start(worker);
        let asks_for_replay =
            || health.check().is_err_and(|it| it.to_string().contains("replay s`"));
        eventually(true, async || asks_for_replay()).await;
        tokio::time::sleep(rig::QUIET + 2 * SECOND).await;
        rig::commit(&mut session).await?;
        publish(kit.bus(), ["a2"]).await?;
        tokio::time::sleep(rig::QUIET).await;
        assert!(asks_for_replay() && log.all().is_empty());

        kit.bus().operator().replay("s").await?;
        log.reaches(2).await;
        eventually(true, async || health.check().is_ok()).await;
        running.stop().await;
        assert_eq!(log.all(), ["a1", "a2"]);
        Ok(())
    })
}

#[tokio::test]
async fn a_rerun_takes_effect_once_in_each_generation_and_is_muted() -> Test {
    let (place, kit) = setup().await;
    let ops = kit.bus().operator();
    kit.subscribe(projector(&place)).await?;
    publish(kit.bus(), ["a1"]).await?;
    settle_in(&kit);
    let since = kit.clock().now();
    publish(kit.bus(), ["a2", "a3"]).await?;
    kit.drain().await?;
    publish(kit.bus(), ["a4"]).await?;

    let replayed = ops.replay("s").since(since).rerun().await?;
    kit.drain().await?;
    assert_eq!((replayed.reset, replayed.generation), (2, 1));
    assert_eq!(place.written().await, ["a1.0", "a2.0", "a3.0", "a2.1", "a3.1", "a4.1"]);
    assert_eq!(kit.published::<Memo>().await, ["a1", "a2", "a3", "a4"].map(memo));

    // The later of two reruns decides.
    ops.replay("s").since(since).rerun().await?;
    ops.replay("s").since(since).rerun().with_effects().await?;
    assert_eq!(kit.drain().await?.completed, 3);
    assert_eq!(kit.published::<Memo>().await.len(), 7);
    Ok(())
}

#[tokio::test]
async fn a_batch_is_never_both_muted_and_live() -> Test {
    let (_place, kit) = setup().await;
    let echo = TxSubscriber::new("s", ()).on_batch(async |(), batch: Vec<(Note, Context)>, tx| {
        tx.publish_all(batch.into_iter().map(|(it, _)| memo(it.label))).await?;
        Ok(())
    });
    publish(kit.bus(), ["a1"]).await?;
    kit.subscribe(echo.with_history()).await?;
    publish(kit.bus(), ["a2"]).await?;
    settle_in(&kit);
    kit.bus().operator().replay("s").await?;
    assert_eq!(kit.drain().await?.completed, 2);
    assert_eq!(kit.published::<Memo>().await, [memo("a2")]);
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn a_rerun_sends_mail_again_only_if_asked() -> Test {
    use relaybus::mail::{Outbox, transport::MemoryTransport};

    let (place, kit) = setup().await;
    let sent = MemoryTransport::new();
    let outbox = Outbox::builder(place.outbox_store(kit.clock())).sender("a@example.com").await?;
    let mail = || crate::mail::hello("x").build();
    let directly = Subscriber::new("t", outbox.clone()).on(
        async move |outbox: Outbox<Session>, _: Note, _| {
            Ok(outbox.send(mail()?).await.map(drop)?)
        },
    );
    kit.subscribe(outbox.subscriber("s", ()).on(async move |(), _: Note, _| Ok(vec![mail()?])))
        .await?;
    kit.subscribe(directly).await?;
    kit.add(outbox.worker(sent.clone())).await;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    settle_in(&kit);

    let ops = kit.bus().operator();
    tokio::try_join!(ops.replay("s").rerun(), ops.replay("t").rerun())?;
    assert_eq!((kit.drain().await?.completed, sent.sent().len()), (2, 2));
    tokio::try_join!(
        ops.replay("s").rerun().with_effects(),
        ops.replay("t").rerun().with_effects()
    )?;
    assert_eq!((kit.drain().await?.completed, sent.sent().len()), (4, 4));
    Ok(())
}

#[tokio::test]
async fn a_replay_that_was_cut_off_goes_on_from_its_mark() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), series("a", 1100)).await?;
    kit.drain().await?;
    settle_in(&kit);

    let pages = Log::default();
    let first = ops.replay("s").rerun().on_progress(|it| pages.push(it.reset.to_string()));
    tokio::select! {
        biased;
        () = pages.has("500") => {}
        _ = first => panic!("it was not cut off"),
    }
    assert_eq!(kit.drain().await?.completed, 0, "the gate stays closed");
    let other = ops.replay("s").with_effects().await.unwrap_err();
    assert!(other.to_string().contains("resume it first"), "{other}");

    let elsewhere = peer(&place, &kit).await.bus().operator();
    let replayed = elsewhere.resume_replay("s").await?;
    assert_eq!((replayed.reset, replayed.generation), (1100, 1));
    assert_eq!(kit.drain().await?.completed, 1100);
    assert_eq!(log.all()[1100..], series("a", 1100));
    ops.resume_replay("s").await?;
    assert_eq!(kit.drain().await?.completed, 0, "what has ended does not begin again");
    Ok(())
}

#[tokio::test]
async fn a_replay_that_wakes_after_its_end_resets_nothing() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let pages = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), series("", 1100)).await?;
    kit.drain().await?;
    settle_in(&kit);

    let mut frozen =
        ops.replay("s").rerun().on_progress(|it| pages.push(it.reset.to_string())).into_future();
    tokio::select! {
        biased;
        () = pages.has("500") => {}
        _ = &mut frozen => panic!("it did not freeze"),
    }
    ops.resume_replay("s").await?;
    assert_eq!(kit.drain().await?.completed, 1100);
    assert_eq!((frozen.await?.reset, kit.drain().await?.completed), (1100, 0));
    Ok(())
}

#[test]
fn a_replay_waits_for_a_transaction_that_missed_the_subscriber() -> Test {
    rig::runtime().block_on(async {
        let (place, kit) = setup().await;
        let log = Log::default();
        let ops = kit.bus().operator();
        let mut session = place.session().await;
        rig::begin(&mut session).await;
        kit.bus().join(&mut session).publish(note("a1")).await?;
        kit.subscribe(recorder("s", &log).with_history()).await?;

        let commit = async {
            tokio::time::sleep(6 * rig::QUIET + 2 * SECOND).await;
            rig::commit(&mut session).await
        };
        assert_eq!(tokio::try_join!(ops.replay("s"), commit)?.0.added, 1);
        kit.drain().await?;
        assert_eq!(log.all(), ["a1"]);
        Ok(())
    })
}

#[test]
fn a_rerun_waits_for_a_live_lease_and_takes_back_an_expired_one() -> Test {
    rig::runtime().block_on(async {
        let (place, kit) = setup().await;
        let log = Log::default();
        let slow = |log: &Log| {
            scripted(log, async |label, cx: Context, log: Log| {
                log.has(&format!("go {label}")).await;
                log.push(format!("{label}.{}", cx.generation()));
                Ok(())
            })
        };
        let process = peer(&place, &kit).await;
        let running = Running::start(worker(&process, slow(&log)).await);
        [&kit, &process].into_iter().for_each(settle_in);
        let ops = kit.bus().operator();
        publish(kit.bus(), ["a1"]).await?;
        log.has("a1").await;
        let release = async {
            tokio::time::sleep(5 * rig::QUIET + SECOND).await;
            log.push("go a1");
        };
        assert_eq!(tokio::join!(ops.replay("s").rerun(), release).0?.reset, 1);
        log.has("a1.1").await;

        // The worker's own clock stands still, so it takes its lease for live.
        publish(kit.bus(), ["b1"]).await?;
        log.has("b1").await;
        kit.clock().advance(HOUR);
        ops.replay("s").since(kit.clock().now()).rerun().await?;
        log.push("go b1");
        log.has("b1.2").await;
        running.stop().await;
        Ok(())
    })
}

#[tokio::test]
async fn a_rerun_from_a_time_takes_the_whole_rest_of_a_key() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let behind = peer(&place, &kit).await;
    kit.subscribe(recorder("s", &log)).await?;
    settle_in(&kit);
    publish(kit.bus(), ["a1"]).await?;
    publish(behind.bus(), ["a2"]).await?;
    kit.drain().await?;
    kit.bus().operator().replay("s").since(kit.clock().now()).rerun().await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["a1", "a2", "a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_replay_first_tells_how_far_back_events_are_retained() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let mut times = Vec::<SystemTime>::new();
    for label in ["1", "2"] {
        publish(kit.bus(), [label]).await?;
        times.push(ops.events(&Events::all()).await?.items[0].published_at);
        kit.clock().advance(5 * DAY);
    }
    assert_eq!(ops.purge(Retention::default()).await?.events, 1);
    kit.subscribe(recorder("s", &log)).await?;
    settle_in(&kit);

    let mut told = Vec::new();
    ops.replay("s").on_progress(|it| told.push(it.clone())).await?;
    let Retained { oldest, purged_through, .. } = told[0].retained;
    assert_eq!((purged_through, oldest, told[0].added), (Some(times[0]), Some(times[1]), 0));
    assert!(matches!(ops.replay("typo").await, Err(Error::UnknownSubscriber { .. })));
    Ok(())
}

#[tokio::test]
async fn a_muted_handler_cancels_nothing() -> Test {
    let (_place, kit) = setup().await;
    publish(kit.bus(), ["a1"]).await?;
    kit.bus().transaction(async |tx| tx.publish(memo("1")).id("timer").delay(DAY).await).await?;
    kit.subscribe(
        TxSubscriber::new("s", ())
            .on(async |(), _: Note, _, tx| Ok(tx.cancel("timer").await.map(drop)?)),
    )
    .await?;
    settle_in(&kit);
    kit.bus().operator().replay("s").await?;
    assert_eq!((kit.drain().await?.completed, kit.published::<Memo>().await.len()), (1, 1));
    Ok(())
}

#[tokio::test]
async fn a_type_that_is_added_during_a_replay_gets_its_whole_history() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let pages = Log::default();
    let ops = kit.bus().operator();
    kit.bus().transaction(async |tx| tx.publish(memo("a1")).await).await?;
    kit.clock().advance(SECOND);
    publish(kit.bus(), series("", 1100)).await?;
    drop(worker(&kit, recorder("s", &log).with_history()).await);
    settle_in(&kit);

    let mut first =
        ops.replay("s").on_progress(|it| pages.push(it.added.to_string())).into_future();
    tokio::select! {
    biased;
    () = pages.has("500") => {}
    _ = &mut first => panic!("it took one page"),
    }
    drop(worker(&kit, recorder("s", &log).on(async |_, _: Memo, _| Ok(()))).await);
    assert!(first.await.unwrap_err().to_string().contains("resume it"));
    settle_in(&kit);
    assert_eq!(ops.resume_replay("s").await?.added, 1101);
    Ok(())
}

#[tokio::test]
async fn nothing_is_rebuilt_from_purged_history_unless_its_start_is_named() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    kit.subscribe(recorder("s", &log)).await?;
    publish(kit.bus(), ["invoice1"]).await?;
    kit.drain().await?;
    kit.clock().advance(8 * DAY);
    assert_eq!(ops.purge(Retention::default()).await?.events, 1);
    publish(kit.bus(), ["payment1"]).await?;
    kit.subscribe(recorder("new", &Log::default()).with_history()).await?;
    kit.drain().await?;
    settle_in(&kit);

    for replay in [ops.replay("s").rerun(), ops.replay("new")] {
        let error = replay.await.unwrap_err().to_string();
        assert!(error.contains("have been purged") && error.contains("--since"), "{error}");
    }
    let stats = ops.stats("s").await?;
    assert_eq!((stats.generation, stats.awaits_replay, stats.pending), (0, false, 0));
    assert_eq!(ops.replay("s").rerun().since(kit.clock().now() - DAY).await?.reset, 1);
    assert_eq!(ops.replay("new").since(kit.clock().now() - DAY).await?.added, 1);
    Ok(())
}

#[tokio::test]
async fn muting_goes_along_with_a_transaction_that_is_lent_to_another_thread() -> Test {
    #[cfg_attr(not(feature = "mail"), expect(unused_variables))]
    let (place, kit) = setup().await;
    let log = Log::default();
    #[cfg(feature = "mail")]
    let outbox = relaybus::mail::Outbox::builder(place.outbox_store(kit.clock()));
    #[cfg(feature = "mail")]
    let outbox = outbox.sender("shop@example.com").await?;
    let lending = TxSubscriber::new("s", log.clone()).on(async move |log: Log, e: Note, _, tx| {
        let lent = async {
            #[cfg(feature = "mail")]
            outbox.enqueue(tx.session(), crate::mail::hello("again").build()?).await?;
            log.push(format!("muted: {}", tx.publish(memo(e.label)).await?.muted));
            Ok(())
        };
        on_other_threads(lent).await
    });
    kit.subscribe(lending).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    settle_in(&kit);
    kit.bus().operator().replay("s").rerun().await?;
    assert_eq!(kit.drain().await?.completed, 1);
    assert_eq!(log.all(), ["muted: false", "muted: true"]);
    assert_eq!(kit.published::<Memo>().await.len(), 1);
    #[cfg(feature = "mail")]
    {
        let outbox = relaybus::mail::Outbox::builder(place.outbox_store(kit.clock())).await?;
        assert_eq!(outbox.stats().await?.due, 1);
    }
    Ok(())
}

/// Does each step of `work` on a thread of its own, where the marks on the caller's task are not.
async fn on_other_threads<T: Send>(work: impl Future<Output = T> + Send) -> T {
    let mut work = std::pin::pin!(work);
    let runtime = tokio::runtime::Handle::current();
    let poll = |cx: &mut std::task::Context<'_>| {
        let waker = cx.waker();
        let step = || {
            let _runtime = runtime.enter();
            work.as_mut().poll(&mut std::task::Context::from_waker(waker))
        };
        std::thread::scope(|threads| threads.spawn(step).join().unwrap())
    };
    std::future::poll_fn(poll).await
}
