//! Promise 3.

use futures::future::try_join_all;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn racing_publishers_and_workers_keep_commit_order_one_at_a_time() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let subscriber = || {
        Subscriber::new("s", log.clone()).on(async |log: Log, _: Note, cx: Context| {
            let label = format!("{}{}", cx.key().unwrap(), cx.sequence().unwrap());
            log.push(&label);
            tokio::task::yield_now().await;
            log.push(&label);
            Ok(())
        })
    };
    let other = peer(&place, &kit).await;
    let (a, b) = tokio::join!(worker(&kit, subscriber()), worker(&other, subscriber()));
    let a = Running::start(a);
    let b = Running::start(b);
    try_join_all((0..4).map(async |_| {
        for _ in 0..10 {
            publish(kit.bus(), ["a", "b", "a", "c"]).await?;
        }
        anyhow::Ok(())
    }))
    .await?;
    log.reaches(2 * 160).await;
    assert_eq!(a.stop().await.completed + b.stop().await.completed, 160);
    for (key, count) in [("a", 80), ("b", 40), ("c", 40)] {
        let begins_and_ends =
            series(key, count).into_iter().flat_map(|label| [label.clone(), label]);
        assert_eq!(log.of_key(key), Vec::from_iter(begins_and_ends));
    }
    Ok(())
}

#[tokio::test]
async fn many_keys_run_in_order() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let keys: Vec<_> = (0..40).map(|n| format!("k{n}-")).collect();
    publish(kit.bus(), (1..=20).flat_map(|n| keys.iter().map(move |key| format!("{key}{n}"))))
        .await?;
    assert_eq!(kit.drain().await?.completed, 800);
    keys.iter().for_each(|key| assert_eq!(log.of_key(key), series(key, 20)));
    Ok(())
}

#[tokio::test]
async fn a_retrying_event_holds_its_key_and_no_other() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(scripted(&log, async |label, cx: Context, _| {
        if label == "a2" && cx.attempt() == 1 { Err("not yet".into()) } else { Ok(()) }
    }))
    .await?;
    publish(kit.bus(), ["a1", "a2", "a3", "b1", "b2"]).await?;
    kit.drain().await?;
    assert_eq!((log.of_key("a"), log.of_key("b")), (series("a", 2), series("b", 2)));
    kit.clock().advance(SECOND);
    kit.drain().await?;
    assert_eq!(log.of_key("a"), ["a1", "a2", "a2", "a3"]);
    Ok(())
}

async fn a1_dies_once(label: String, _: Context, log: Log) -> HandlerResult {
    if label == "a1" && log.count("a1") == 1 {
        return Err(HandlerError::fatal("no"));
    }
    if label == "a2" {
        log.has("go").await;
    }
    Ok(())
}

#[tokio::test]
async fn a_dead_letter_holds_its_key_by_default() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    log.push("go");
    kit.subscribe(scripted(&log, a1_dies_once)).await?;
    publish(kit.bus(), ["a1", "a2"]).await?;
    kit.drain().await?;
    kit.clock().advance(DAY);
    kit.drain().await?;
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Held, 1), (DeliveryState::Pending, 0)]);
    assert_eq!(kit.bus().operator().stats("s").await?.held, 1);
    assert_eq!(kit.bus().operator().why("s", "a").await?.obstacles[0].kind, ObstacleKind::Held);
    kit.bus().operator().requeue(&Deliveries::of("s")).await?;
    kit.drain().await?;
    assert_eq!(log.of_key("a"), ["a1", "a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_requeued_dead_letter_waits_for_what_runs_and_goes_before_the_rest() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let running =
        Running::start(worker(&kit, scripted(&log, a1_dies_once).release_key_when_dead()).await);
    publish(kit.bus(), ["a1", "a2"]).await?;
    log.has("a2").await;
    publish(kit.bus(), ["a3"]).await?;
    assert_eq!(kit.bus().operator().requeue(&Deliveries::of("s")).await?.changed, 1);

    let other = peer(&place, &kit).await;
    other.subscribe(scripted(&log, a1_dies_once)).await?;
    assert_eq!(other.drain().await?, Report::default());
    assert_eq!(log.all(), ["a1", "a2"]);

    log.push("go");
    log.has("a3").await;
    running.stop().await;
    assert_eq!(log.of_key("a"), ["a1", "a2", "a1", "a3"]);
    Ok(())
}

#[tokio::test]
async fn after_a_crash_a_key_resumes_at_its_first_unacknowledged_event() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let hang_at_a3 =
        scripted(
            &log,
            async |label, _, _| {
                if label == "a3" { std::future::pending().await } else { Ok(()) }
            },
        );
    let running = Running::start(worker(&kit, hang_at_a3).await);
    warm_up(&kit).await?;
    publish(kit.bus(), series("a", 4)).await?;
    log.has("a3").await;
    running.crash().await;

    kit.subscribe(recorder("s", &log)).await?;
    assert_eq!(kit.drain().await?.completed, 0);
    kit.clock().advance(MINUTE);
    assert_eq!(kit.drain().await?.completed, 4);
    assert_eq!(log.of_key("a"), ["a1", "a2", "a3", "a1", "a2", "a3", "a4"]);
    Ok(())
}
