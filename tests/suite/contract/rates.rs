//! Rate limits. The clock stands still, so a drain makes the one start that each limit has.

use super::*;

/// A little more than the time between two starts at one a minute.
const GAP: std::time::Duration = std::time::Duration::from_secs(64);

#[tokio::test]
async fn a_limit_is_shared_by_all_processes_and_counts_followers_and_retries() -> Test {
    let (place, kit) = setup().await;
    let other = place.process(kit.clock().clone()).await;
    let log = Log::default();
    for kit in [&kit, &other] {
        let flaky = scripted(&log, async |label, cx, _| match (label.as_str(), cx.attempt()) {
            ("a2", 1) => Err(HandlerError::retry_after(MILLI, "again")),
            _ => Ok(()),
        });
        kit.subscribe(flaky.rate_limit(1, MINUTE)).await?;
    }
    publish(kit.bus(), series("a", 4)).await?;
    for starts in 1..=5 {
        let (one, two) = tokio::try_join!(kit.drain(), other.drain())?;
        assert_eq!((log.all().len(), one.deferred + two.deferred), (starts, 0));
        kit.clock().advance(MINUTE - SECOND);
        tokio::try_join!(kit.drain(), other.drain())?;
        assert_eq!(log.all().len(), starts);
        kit.clock().advance(5 * SECOND);
    }
    assert_eq!(log.all(), ["a1", "a2", "a2", "a3", "a4"]);
    Ok(())
}

#[tokio::test]
async fn a_tenant_at_its_limit_takes_nothing_from_the_others() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(scripted_tx(&place, &log, succeed).tenant_rate_limit(1, MINUTE)).await?;
    publish_for(kit.bus(), "a", spread("a", 300)).await?;
    publish_for(kit.bus(), "b", series("b", 2)).await?;
    publish(kit.bus(), series("", 100)).await?;
    assert_eq!(kit.drain().await?.completed, 102);
    let why = kit.bus().operator().why("s", "b").await?.obstacles;
    let limit = why.iter().find(|it| it.kind == ObstacleKind::RateLimited).unwrap();
    assert_eq!(limit.detail.as_deref(), Some("the tenant \"b\" may start 1/m"));
    kit.clock().advance(GAP);
    assert_eq!(kit.drain().await?.completed, 2);
    assert_eq!(log.of_key("b"), ["b1", "b2"]);
    Ok(())
}

#[tokio::test]
async fn under_a_limit_on_all_of_them_tenants_still_take_turns() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log).fair().rate_limit(1, MINUTE)).await?;
    for tenant in ["a", "b", "c"] {
        publish_for(kit.bus(), tenant, spread(tenant, 100)).await?;
    }
    for _ in 0..7 {
        kit.drain().await?;
        kit.clock().advance(GAP);
    }
    assert_eq!(String::from_iter(log.all().iter().map(|it| &it[..1])), "abcabca");
    Ok(())
}

#[tokio::test]
async fn an_operators_limit_takes_effect_at_once_and_outlasts_a_deploy() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let subscriber = || recorder("s", &log).tenant_rate_limit(1, DAY);
    kit.subscribe(subscriber()).await?;
    for tenant in ["a", "b"] {
        publish_for(kit.bus(), tenant, series(tenant, 5)).await?;
    }
    assert_eq!(kit.drain().await?.completed, 2);

    let ops = peer(&place, &kit).await.bus().operator();
    ops.set_rate_limit("s", RateScope::Tenant("a".into()), Some(Rate::UNLIMITED)).await?;
    assert_eq!(kit.drain().await?.completed, 4);
    ops.set_rate_limit("s", RateScope::EachTenant, Some(Rate::new(1, MINUTE))).await?;
    kit.clock().advance(GAP);
    assert_eq!(kit.drain().await?.completed, 1);

    drop(worker(&kit, subscriber()).await);
    ops.set_rate_limit("s", RateScope::Subscriber, Some(Rate::new(1, HOUR))).await?;
    let stats = ops.stats("s").await?;
    assert_eq!(
        (stats.rate_limit, stats.tenant_rate_limit),
        (Some(Rate::new(1, HOUR)), Some(Rate::new(1, MINUTE)))
    );
    for expected in [1, 0] {
        kit.clock().advance(GAP);
        assert_eq!(kit.drain().await?.completed, expected);
    }
    for scope in [RateScope::Subscriber, RateScope::EachTenant] {
        ops.set_rate_limit("s", scope, None).await?;
    }
    let stats = ops.stats("s").await?;
    assert_eq!((stats.rate_limit, stats.tenant_rate_limit), (None, Some(Rate::new(1, DAY))));
    Ok(())
}

#[tokio::test]
async fn a_start_that_a_stall_has_missed_is_not_made_up_for() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let stalling = scripted(&log, async |label, _, log| {
        if label.starts_with('h') {
            log.has("go").await;
        }
        Ok(())
    });
    let running =
        Running::start(worker(&kit, stalling.concurrency(1).tenant_rate_limit(1, MINUTE)).await);
    // Quick handlers make the worker claim ahead of its one slot.
    warm_up(&kit).await?;
    publish(kit.bus(), ["h1"]).await?;
    log.has("h1").await;
    publish_for(kit.bus(), "a", spread("a", 3)).await?;
    let leased = Deliveries::of("s").tenant("a").state(DeliveryState::Running);
    eventually(1, async || kit.bus().operator().list(&leased).await.unwrap().items.len()).await;
    kit.clock().advance(5 * SECOND);
    log.push("go");
    eventually(0, async || kit.bus().operator().list(&leased).await.unwrap().items.len()).await;
    assert_eq!(running.stop().await.completed, 201);
    Ok(())
}

#[tokio::test]
async fn a_bad_limit_is_refused() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    for subscriber in [
        recorder("s", &log).rate_limit(0, SECOND),
        recorder("s", &log).tenant_rate_limit(1, 2 * DAY),
    ] {
        let error = kit.bus().worker().subscribe(subscriber).register().await.unwrap_err();
        assert!(error.to_string().contains("of the rate limit"), "{error}");
    }
    Ok(())
}
