//! The hook that commits with a dead letter.

use super::*;

async fn refuse(label: String, _: Context, _: Log) -> HandlerResult {
    if label.ends_with('2') { Err(HandlerError::fatal("no").code("refused")) } else { Ok(()) }
}

async fn report(_: Log, failure: Failure, cx: Context, tx: &mut Tx<Session>) -> HandlerResult {
    tx.publish(memo(format!("{} {}", failure.code, cx.key().unwrap_or_default()))).await?;
    match cx.key() {
        Some("fails") => Err("the hook is broken".into()),
        Some("panics") => panic!("the hook is broken"),
        _ => Ok(()),
    }
}

#[tokio::test]
async fn what_it_publishes_commits_once_with_the_dead_letter() -> Test {
    let (_place, kit) = setup().await;
    kit.subscribe(scripted(&Log::default(), refuse).on_dead_letter(report)).await?;
    publish(kit.bus(), series("a", 3)).await?;
    kit.fail_next_commits(3);
    let done = kit.drain().await?;
    assert_eq!((done.completed, done.dead), (1, 1));
    assert_eq!(kit.published::<Memo>().await, [memo("refused a")]);
    let held = &deliveries(kit.bus()).await[1];
    let caused = kit.bus().operator().events(&Events::all().caused_by(&held.event_id)).await?;
    assert_eq!((held.state, caused.items.len()), (DeliveryState::Held, 1));
    Ok(())
}

#[tokio::test]
async fn a_hook_that_fails_is_rolled_back_and_the_dead_letter_is_kept() -> Test {
    let (place, kit) = setup().await;
    let subscriber = scripted_tx(&place, &Log::default(), refuse).release_key_when_dead();
    kit.subscribe(
        subscriber.on_dead_letter(async |(_, log), it, cx, tx| report(log, it, cx, tx).await),
    )
    .await?;
    publish(kit.bus(), ["fails2", "panics2", "works2", "works3"]).await?;
    let done = kit.drain_allowing_panics().await?;
    assert_eq!((done.dead, done.completed), (3, 1));
    assert_eq!(kit.published::<Memo>().await, [memo("refused works")]);
    assert_eq!(place.written().await, ["works3"]);
    Ok(())
}

#[tokio::test]
async fn a_worker_that_has_lost_its_lease_commits_nothing_of_its_hook() -> Test {
    let (place, frozen) = setup().await;
    let log = Log::default();
    let slow =
        scripted(&log, refuse).on_dead_letter(async |log: Log, it, cx, tx: &mut Tx<Session>| {
            log.push("in the hook");
            log.has("go").await;
            report(log, it, cx, tx).await
        });
    let running =
        Running::start(frozen.bus().worker().subscribe(slow).lease(HOUR).register().await?);
    publish(frozen.bus(), ["a2"]).await?;
    log.has("in the hook").await;
    let other = peer(&place, &frozen).await;
    other.clock().advance(2 * HOUR);
    other.subscribe(recorder("s", &Log::default())).await?;
    assert_eq!(other.drain().await?.completed, 1);
    log.push("go");
    assert_eq!(running.stop().await.dead, 0);
    assert_eq!(other.published::<Memo>().await, []);
    Ok(())
}

#[tokio::test]
async fn it_is_called_for_an_event_that_keeps_killing_its_worker() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let deadly = || scripted(&log, |_, _, _| std::future::pending()).on_dead_letter(report);
    for crash in 1..=4 {
        let running = Running::start(worker(&kit, deadly()).await);
        if crash == 1 {
            publish(kit.bus(), ["a1"]).await?;
        }
        log.reaches(crash).await;
        running.crash().await;
        kit.clock().advance(MINUTE);
    }
    assert_eq!(worker(&kit, deadly()).await.drain().await?.dead, 1);
    assert_eq!((log.all().len(), kit.published::<Memo>().await), (4, vec![memo("crash a")]));
    Ok(())
}
