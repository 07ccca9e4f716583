//! The hook that commits once for each dead letter.

use super::*;

async fn refuse(label: String, _: Context, _: Log) -> HandlerResult {
    if label.ends_with('2') { Err(HandlerError::fatal("no").code("refused")) } else { Ok(()) }
}

async fn report(log: Log, failure: Failure, cx: Context, tx: &mut Tx<Session>) -> HandlerResult {
    tx.publish(memo(format!("{} {}", failure.code, cx.key().unwrap_or_default()))).await?;
    match cx.key() {
        _ if log.count("mended") > 0 => Ok(()),
        Some("fails") => Err("the hook is broken".into()),
        Some("panics") => panic!("the hook is broken"),
        _ => Ok(()),
    }
}

/// Its hook waits for the word `go`.
fn slow(log: &Log) -> AnySubscriber<Session> {
    scripted(log, refuse).on_dead_letter(async |log: Log, it, cx, tx: &mut Tx<Session>| {
        report(log.clone(), it, cx, tx).await?;
        log.push("in the hook");
        log.has("go").await;
        Ok(())
    })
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
async fn a_hook_that_fails_is_called_again_and_holds_its_key_until_it_has_committed() -> Test {
    let (place, kit) = setup().await;
    let (log, ops) = (Log::default(), kit.bus().operator());
    // A setting counts even if it follows the hook.
    let subscriber = scripted_tx(&place, &log, refuse)
        .on_dead_letter(async |(_, log), it, cx, tx| report(log, it, cx, tx).await)
        .release_key_when_dead();
    kit.subscribe(subscriber).await?;
    publish(kit.bus(), ["fails2", "fails3", "panics2", "works2", "works3"]).await?;
    let began = kit.clock().now();
    let done = kit.drain_allowing_panics().await?;
    assert_eq!((done.dead, done.completed), (3, 1));
    kit.clock().advance(HOUR);
    kit.drain_allowing_panics().await?;
    assert_eq!(kit.published::<Memo>().await, [memo("refused works")]);
    assert_eq!(place.written().await, ["works3"]);
    let told = ops.why("s", "fails").await?.obstacles.remove(0);
    assert_eq!((told.kind, told.since), (ObstacleKind::HookFailing, began));
    assert_eq!(told.detail.unwrap(), "error: the hook is broken");
    assert_eq!(ops.stats("s").await?.waits[0].kind, ObstacleKind::HookFailing);

    log.push("mended");
    for _ in 0..2 {
        kit.clock().advance(MINUTE);
        kit.drain().await?;
    }
    let mut reports = Vec::from_iter(kit.published::<Memo>().await.into_iter().map(|it| it.label));
    reports.sort();
    assert_eq!(reports, ["refused fails", "refused panics", "refused works"]);
    assert_eq!(place.written().await, ["works3", "fails3"]);
    let stats = ops.stats("s").await?;
    assert_eq!((stats.dead, stats.held, stats.waits), (3, 0, vec![]));
    Ok(())
}

#[tokio::test]
async fn a_requeue_a_cancel_or_a_burial_voids_a_hook_also_while_it_runs() -> Test {
    for repair in ["requeue", "cancel", "bury"] {
        let (place, kit) = setup().await;
        let (log, ops, all) = (Log::default(), kit.bus().operator(), Deliveries::of("s"));
        let running = Running::start(worker(&kit, slow(&log)).await);
        publish(kit.bus(), ["a2"]).await?;
        log.has("in the hook").await;
        running.begin_shutdown().await;
        let repaired = match repair {
            "requeue" => ops.requeue(&all).await?,
            "cancel" => ops.cancel(&all).await?,
            _ => ops.bury(&all).await?,
        };
        assert_eq!(repaired.changed, 1);
        log.push("go");
        running.stop().await;
        let other = peer(&place, &kit).await;
        other.subscribe(scripted(&log, succeed).on_dead_letter(report)).await?;
        other.clock().advance(HOUR);
        other.drain().await?;
        assert_eq!(other.published::<Memo>().await, [], "after a {repair}");
    }
    Ok(())
}

#[tokio::test]
async fn another_worker_takes_over_from_one_that_froze_in_the_hook() -> Test {
    let (place, frozen) = setup().await;
    let log = Log::default();
    let running =
        Running::start(frozen.bus().worker().subscribe(slow(&log)).lease(HOUR).register().await?);
    publish(frozen.bus(), ["a2"]).await?;
    log.has("in the hook").await;
    let other = peer(&place, &frozen).await;
    let by_other = async |_: Log, _: Failure, _: Context, tx: &mut Tx<Session>| {
        Ok(tx.publish(memo("1")).await.map(drop)?)
    };
    other.subscribe(scripted(&log, refuse).on_dead_letter(by_other)).await?;
    other.drain().await?;
    assert_eq!(other.published::<Memo>().await, []);
    other.clock().advance(2 * HOUR);
    other.drain().await?;
    log.push("go");
    running.stop().await;
    assert_eq!(other.published::<Memo>().await, [memo("1")]);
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
