//! Promise 7: purge removes only finished work.

use super::*;

async fn labels(kit: &Kit) -> String {
    let mut labels =
        Vec::from_iter(kit.published::<Note>().await.into_iter().map(|note| note.label));
    labels.sort();
    labels.join(" ")
}

#[tokio::test]
async fn an_event_goes_only_when_all_its_deliveries_are_finished_and_old() -> Test {
    let ((_place, kit), log) = (setup().await, Log::default());
    publish(kit.bus(), ["unheard"]).await?;
    let choosy = scripted(&log, async |label: String, _, _| match label.as_str() {
        "1" | "held" => Err(HandlerError::fatal("no")),
        "waiting" => Err(HandlerError::defer(100 * DAY)),
        _ => Ok(()),
    });
    let both =
        kit.bus().worker().subscribe(choosy.hold_key_when_dead()).subscribe(recorder("t", &log));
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
    assert_eq!(purge(22).await, (0, 0, "1 held waiting".into()));
    assert_eq!(purge(1).await, (1, 2, "held waiting".into()));
    assert_eq!(purge(60).await, (0, 0, "held waiting".into()));

    // The key's counter has stayed, so its numbers are not used twice.
    publish(kit.bus(), ["done"]).await?;
    assert_eq!(deliveries(kit.bus()).await[0].sequence, Some(2));
    Ok(())
}

#[tokio::test]
async fn a_worker_purges_on_a_schedule() -> Test {
    let ((_place, kit), log) = (setup().await, Log::default());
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
