//! Shutdown has a deadline, and costs no attempt.

use super::*;

#[tokio::test]
async fn what_has_started_is_stored_and_the_rest_is_given_back() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let waiting = scripted(&log, async |label: String, _, log: Log| {
        if label.ends_with('2') && key_of(&label).is_some() {
            log.has("go").await;
        }
        Ok(())
    });
    let running = Running::start(worker(&kit, waiting.concurrency(1)).await);
    warm_up(&kit).await?;
    publish(kit.bus(), [series("a", 3), series("b", 3)].concat()).await?;
    log.reaches(202).await;
    running.begin_shutdown().await;
    eventually(1, async || kit.bus().operator().stats("s").await.unwrap().running).await;
    log.push("go");
    let report = running.stop().await;
    assert_eq!((report.completed, report.abandoned), (202, 0));
    let left =
        states(kit.bus()).await.into_iter().filter(|state| *state != (DeliveryState::Completed, 1));
    assert_eq!(Vec::from_iter(left), [(DeliveryState::Pending, 0); 4]);
    assert_eq!(kit.bus().operator().stats("s").await?.workers, 0);
    Ok(())
}

#[tokio::test]
async fn handlers_are_asked_to_stop_and_then_cut_off() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let mixed = scripted(&log, async |label: String, cx: Context, _| {
        cx.cancellation().cancelled().await;
        match label.as_str() {
            "deaf" => std::future::pending().await,
            "polite" => Err(HandlerError::defer(HOUR)),
            _ => Err("interrupted".into()),
        }
    });
    let running = Running::start(worker(&kit, mixed).await.grace(4 * SECOND));
    publish(kit.bus(), ["deaf", "polite", "blunt"]).await?;
    log.reaches(3).await;
    let report = running.stop().await;
    assert_eq!((report.deferred, report.abandoned), (1, 1));
    eventually(vec![(DeliveryState::Pending, 0); 3], async || states(kit.bus()).await).await;
    Ok(())
}
