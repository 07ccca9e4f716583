//! Promise 5. A process whose clock stands still plays one that is frozen and does not know it.

use super::*;

/// Only its own bus wakes it, so it does not compete for the work that is taken from it.
async fn frozen_worker(kit: &Kit, subscriber: impl Into<AnySubscriber<Session>>) -> Worker {
    let deaf = kit.bus().worker().without_change_stream().poll_interval(HOUR);
    deaf.subscribe(subscriber).register().await.unwrap()
}

async fn wait_at_a2(label: String, _: Context, log: Log) -> HandlerResult {
    if label == "a2" {
        log.has("go").await;
    }
    Ok(())
}

/// Waits until the handler has `a2`, and the completion of `a1` has been stored beside it.
async fn reach_a2(kit: &Kit, log: &Log) {
    log.has("a2").await;
    eventually(DeliveryState::Completed, async || states(kit.bus()).await[200].0).await;
}

#[tokio::test]
async fn a_worker_that_lost_its_lease_settles_nothing() -> Test {
    let (place, frozen) = setup().await;
    let log = Log::default();
    let stubborn = scripted(&log, async |label, cx: Context, log: Log| {
        if label == "a3" {
            cx.cancellation().cancelled().await;
            log.push("asked to stop");
        }
        wait_at_a2(label, cx, log).await
    });
    let running = Running::start(frozen_worker(&frozen, stubborn).await);
    warm_up(&frozen).await?;
    publish(frozen.bus(), series("a", 5)).await?;
    reach_a2(&frozen, &log).await;

    // The other worker holds the key's lease when the frozen one wakes.
    let other = peer(&place, &frozen).await;
    let others_log = Log::default();
    other.clock().advance(MINUTE);
    let other_running = Running::start(
        worker(&other, scripted(&others_log, |_, _, _| std::future::pending())).await,
    );
    others_log.has("a2").await;
    log.push("go");
    // It learns of the loss when it stores its progress.
    log.has("asked to stop").await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.lost), (201, 2));
    assert_eq!(log.of_key("a"), series("a", 3));
    let waiting = (DeliveryState::Pending, 0);
    let expected = [(DeliveryState::Running, 0), waiting, waiting, waiting];
    assert_eq!(states(other.bus()).await[201..], expected);
    other_running.crash().await;
    Ok(())
}

#[tokio::test]
async fn a_worker_that_lost_its_lease_commits_nothing() -> Test {
    let (place, frozen) = setup().await;
    let log = Log::default();
    let running =
        Running::start(frozen_worker(&frozen, scripted_tx(&place, &log, wait_at_a2)).await);
    publish(frozen.bus(), ["a2"]).await?;
    log.has("a2").await;

    // The frozen worker's transaction is open, and blocks the row until its session is killed.
    let other = peer(&place, &frozen).await;
    other.clock().advance(MINUTE);
    other.subscribe(scripted_tx(&place, &Log::default(), succeed)).await?;
    place.end_what_cannot_be_killed().await;
    assert_eq!(other.drain().await?.completed, 1);
    log.push("go");
    assert_eq!(running.stop().await.completed, 0);
    assert_eq!(place.written().await, ["a2"]);
    assert_eq!(states(other.bus()).await, [(DeliveryState::Completed, 1)]);
    Ok(())
}

#[tokio::test]
async fn a_host_that_slept_is_asked_to_stop_and_starts_nothing_further() -> Test {
    let (place, sleeper) = setup().await;
    let log = Log::default();
    let cooperative = scripted(&log, async |label, cx: Context, log: Log| {
        if label == "a2" {
            cx.cancellation().cancelled().await;
            log.push("asked to stop");
        }
        Ok(())
    });
    let running = Running::start(frozen_worker(&sleeper, cooperative).await);
    warm_up(&sleeper).await?;
    publish(sleeper.bus(), series("a", 4)).await?;
    reach_a2(&sleeper, &log).await;

    let other = peer(&place, &sleeper).await;
    let others_log = Log::default();
    other.clock().advance(5 * MINUTE);
    other.subscribe(recorder("s", &others_log)).await?;
    other.drain().await?;
    assert_eq!(others_log.all(), ["a2", "a3", "a4"]);

    sleeper.clock().advance(5 * MINUTE);
    log.has("asked to stop").await;
    publish(sleeper.bus(), ["b1"]).await?;
    log.has("b1").await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.lost), (202, 1));
    assert_eq!(log.of_key("a"), series("a", 2));
    assert_eq!(states(other.bus()).await[200..], [(DeliveryState::Completed, 1); 5]);
    Ok(())
}

#[tokio::test]
async fn a_handler_is_asked_to_stop_while_its_lease_still_holds() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    // A transactional handler's lease is not renewed, so it is sure to run down.
    let cooperative = scripted_tx(&place, &log, async |_, cx: Context, _| {
        cx.cancellation().cancelled().await;
        Err(HandlerError::defer(HOUR))
    });
    let running = Running::start(worker(&kit, cooperative).await);
    publish(kit.bus(), ["a1"]).await?;
    log.has("a1").await;
    kit.clock().advance(28 * SECOND);
    eventually(vec![(DeliveryState::Pending, 0)], async || states(kit.bus()).await).await;
    assert_eq!(running.stop().await.deferred, 1);
    Ok(())
}
