//! A handler says that what it depends on is away.

use super::*;

async fn away_until_back(_: String, _: Context, log: Log) -> HandlerResult {
    match log.count("back") {
        0 => Err(HandlerError::unavailable("no route to the warehouse").code("warehouse")),
        _ => Ok(()),
    }
}

#[tokio::test]
async fn deliveries_wait_uncharged_behind_one_probe() -> Test {
    for is_transactional in [false, true] {
        let (place, kit) = setup().await;
        let log = Log::default();
        let once = Retry::fixed(SECOND).attempts(1);
        let subscriber: AnySubscriber<Session> = match is_transactional {
            true => scripted_tx(&place, &log, away_until_back).retry(once).into(),
            false => scripted(&log, away_until_back).retry(once).into(),
        };
        kit.subscribe(subscriber).await?;
        publish(kit.bus(), [series("", 50), series("a", 50)].concat()).await?;
        kit.drain().await?;
        let at_first = log.all().len();
        assert!((1..=16).contains(&at_first), "{at_first} calls");
        for probes in 1..=8 {
            kit.drain().await?;
            kit.clock().advance(MINUTE);
            kit.drain().await?;
            assert_eq!(log.all().len(), at_first + probes);
        }
        assert_eq!(states(kit.bus()).await, [(DeliveryState::Pending, 0); 100]);

        log.push("back");
        kit.clock().advance(MINUTE);
        assert_eq!(kit.drain().await?.completed, 100);
        assert!(log.of_key("a").ends_with(&series("a", 50)));
        assert_eq!(place.written().await.len(), if is_transactional { 100 } else { 0 });
    }
    Ok(())
}

#[tokio::test]
async fn why_tells_of_the_outage_for_as_long_as_it_lasts() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let builder = kit.bus().worker().subscribe(scripted(&log, away_until_back).concurrency(1));
    let worker = builder.poll_interval(50 * MILLI).lease(3 * SECOND).register().await?;
    let _running = Running::start(worker);
    publish(kit.bus(), ["a1"]).await?;
    log.has("a1").await;
    publish(kit.bus(), ["b1"]).await?;
    let reasons = async || {
        let obstacles = kit.bus().operator().why("s", "b").await.unwrap().obstacles;
        Vec::from_iter(obstacles.into_iter().map(|it| (it.kind, it.detail)))
    };
    let cause = "warehouse: no route to the warehouse";
    eventually(vec![(ObstacleKind::Unavailable, Some(cause.into()))], reasons).await;
    log.push("back");
    kit.clock().advance(2 * SECOND);
    eventually(vec![(DeliveryState::Completed, 1); 2], async || states(kit.bus()).await).await;
    Ok(())
}

#[tokio::test]
async fn one_event_that_always_says_so_does_not_stop_the_others_for_good() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let picky = scripted(&log, async |label: String, _, _| match label.as_str() {
        "a1" => Err(HandlerError::unavailable("this one's shop is away")),
        _ => Ok(()),
    });
    kit.subscribe(picky.concurrency(1)).await?;
    publish(kit.bus(), series("a", 5)).await?;
    kit.drain().await?;
    publish(kit.bus(), ["b1"]).await?;
    eventually(1, async || {
        kit.clock().advance(MINUTE);
        kit.drain().await.unwrap();
        log.count("b1")
    })
    .await;
    Ok(())
}

#[tokio::test]
async fn work_that_is_put_off_again_and_again_shows_its_whole_wait_and_its_cause() -> Test {
    type Answer = fn() -> HandlerError;
    let answers: [(Answer, _, _); 4] = [
        (|| HandlerError::unavailable("no route"), ObstacleKind::Unavailable, "no route"),
        (|| HandlerError::defer(30 * SECOND), ObstacleKind::Deferred, "come back later"),
        (|| HandlerError::pause_tenant(30 * SECOND), ObstacleKind::Deferred, "paused the tenant"),
        (|| HandlerError::retry_after(30 * SECOND, "busy"), ObstacleKind::Retrying, "busy"),
    ];
    for (answer, kind, cause) in answers {
        let (_place, kit) = setup().await;
        let (log, ops) = (Log::default(), kit.bus().operator());
        let script = move |_, _, log: Log| async move {
            if log.count("back") == 0 { Err(answer()) } else { Ok(()) }
        };
        kit.subscribe(scripted(&log, script)).await?;
        publish_for(kit.bus(), "t", ["a1"]).await?;
        let began = kit.clock().now();
        for _ in 0..3 {
            kit.clock().advance(4 * MINUTE);
            kit.drain().await?;
        }
        assert_eq!(log.count("a1"), 3);
        let stats = ops.stats("s").await?;
        for waits in [stats.waits, ops.why("s", "a").await?.obstacles] {
            let wait = waits.iter().find(|it| it.kind == kind).unwrap();
            assert!(
                wait.since == began && wait.detail.as_ref().unwrap().contains(cause),
                "{wait:?}"
            );
        }
        assert_eq!(stats.oldest_due, (kind != ObstacleKind::Retrying).then_some(12 * MINUTE));

        log.push("back");
        kit.clock().advance(MINUTE);
        assert_eq!(kit.drain().await?.completed, 1);
        let stats = ops.stats("s").await?;
        assert_eq!((stats.waits, stats.oldest_due), (vec![], None));
    }
    Ok(())
}

#[tokio::test]
async fn pauses_and_limits_show_as_waits_only_while_they_hold_work_back() -> Test {
    let (_place, kit) = setup().await;
    let ops = kit.bus().operator();
    let waits =
        async || Vec::from_iter(ops.stats("s").await.unwrap().waits.iter().map(|it| it.kind));
    kit.subscribe(recorder("s", &Log::default()).rate_limit(1, HOUR)).await?;
    ops.pause_tenant("s", "t").await?;
    ops.pause("s").await?;
    assert_eq!(waits().await, []);
    publish_for(kit.bus(), "t", ["a1", "b1"]).await?;
    assert_eq!(waits().await, [ObstacleKind::Paused, ObstacleKind::TenantPaused]);
    ops.resume("s").await?;
    assert_eq!(kit.drain().await?.completed, 1);
    assert_eq!(waits().await, [ObstacleKind::RateLimited]);
    Ok(())
}
