//! Searching events, grouping dead letters, and telling why a key waits.

use super::*;

async fn why(kit: &Kit, key: &str) -> String {
    let obstacles = kit.bus().operator().why("s", key).await.unwrap().obstacles;
    Vec::from_iter(obstacles.iter().map(|it| it.kind.as_str())).join(" ")
}

#[tokio::test]
async fn why_names_each_obstacle_and_its_time() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let moody = scripted(&log, async |label, _, _| match label.as_str() {
        "held1" => Err(HandlerError::fatal("no")),
        "retry1" => Err(HandlerError::retry_after(HOUR, "later")),
        "slow1" => std::future::pending().await,
        _ => Ok(()),
    });
    drop(worker(&kit, recorder("s", &log).on(async |_, _: Memo, _| Ok(()))).await);
    let ops = kit.bus().operator();
    let idle = worker(&kit, moody.hold_key_when_dead()).await;
    publish(kit.bus(), ["held1", "held2", "retry1", "slow1", "done1"]).await?;
    let others = || [Draft::from(note("late1")).delay(DAY), memo("new1").into()];
    kit.bus().transaction(async |tx| tx.publish_all(others()).await).await?;
    assert_eq!(
        [why(&kit, "held").await, why(&kit, "late").await],
        ["no_worker", "delayed no_worker"]
    );

    let running = Running::start(idle);
    for (key, obstacles) in [
        ("held", "held"),
        ("retry", "retrying"),
        ("slow", "running"),
        ("late", "delayed"),
        ("new", "unknown_type"),
        ("done", ""),
        ("never", ""),
    ] {
        eventually(obstacles.to_owned(), async || why(&kit, key).await).await;
    }
    let retry = ops.why("s", "retry").await?;
    let obstacle = &retry.obstacles[0];
    let next = retry.head.unwrap();
    assert_eq!(
        (obstacle.since, obstacle.until),
        (next.failure().unwrap().at, Some(obstacle.since + HOUR))
    );
    assert_eq!(obstacle.id, next.event_id);

    running.crash().await;
    ops.bury(&Deliveries::of("s").state(DeliveryState::Held)).await?;
    let held = ops.why("s", "held").await?;
    assert_eq!((why(&kit, "held").await.as_str(), held.dead_letters.len()), ("backlog", 1));
    kit.clock().advance(MINUTE);
    peer(&place, &kit).await.bus().operator().pause("s").await?;
    assert_eq!(why(&kit, "slow").await, "lease_expired paused no_worker");
    assert_eq!(ops.why("s", "held").await?.obstacles[0].since, obstacle.since + MINUTE);
    Ok(())
}

#[tokio::test]
async fn events_are_found_by_key_type_time_and_cause() -> Test {
    let (_place, kit) = setup().await;
    let ops = kit.bus().operator();
    kit.subscribe(TxSubscriber::new("s", ()).on(async |(), e: Note, _, tx| {
        for n in 1..=3 {
            tx.publish(memo(&e.label)).id(format!("{}.{n}", e.label)).unkeyed().await?;
        }
        Ok(())
    }))
    .await?;
    let mut times = Vec::new();
    for labels in [["a9", "a8"], ["b1", "a7"]] {
        let drafts = || labels.map(|label| Draft::from(note(label)).id(label).header("h", label));
        kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
        times.push(ops.event(labels[0]).await?.unwrap().published_at);
        kit.clock().advance(MINUTE);
    }
    kit.drain().await?;

    let all = async |filter: Events| {
        let mut found = Vec::new();
        let mut after = None;
        loop {
            let page = ops.events(&filter).limit(2).after(after).await.unwrap();
            found.extend(page.items.into_iter().map(|event| event.id));
            let Some(next) = page.next else { return found.join(" ") };
            after = Some(next);
        }
    };
    assert_eq!(all(Events::all()).await.split(' ').count(), 16);
    assert_eq!(all(Events::all().key("a")).await, "a7 a8 a9");
    assert_eq!(all(Events::all().key("a").until(times[1])).await, "a8 a9");
    assert_eq!(all(Events::all().event_type("note")).await, "b1 a7 a9 a8");
    assert_eq!(all(Events::all().since(times[1]).until(times[1] + SECOND)).await, "b1 a7");
    assert_eq!(all(Events::all().caused_by("b1")).await, "b1.3 b1.2 b1.1");
    assert_eq!(all(Events::all().caused_by("b1").event_type("note")).await, "");
    let no_type = ops.events(&Events::all().caused_by("b1").event_type("$note")).await;
    assert!(matches!(no_type, Err(Error::Invalid { .. })));
    assert_eq!(ops.list(&Deliveries::all().since(times[1])).await?.items.len(), 2);

    let event = ops.event("b1").await?.unwrap();
    assert_eq!(
        (event.payload.unwrap().as_str(), event.headers["h"].as_str()),
        (r#"{"label":"b1"}"#, "b1")
    );
    assert_eq!(
        (event.deliveries[0].state, ops.event("none").await?.is_none()),
        (DeliveryState::Completed, true)
    );
    let backwards = Events::all().since(times[1]).until(times[0]);
    for list in
        [ops.events(&backwards), ops.events(&Events::all()).after(Cursor::from("é1".to_owned()))]
    {
        assert!(matches!(list.await, Err(Error::Invalid { .. })));
    }
    Ok(())
}

#[tokio::test]
async fn dead_letters_are_grouped_and_requeued_by_their_error() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    let failing = async |label: String, _, _| {
        Err(HandlerError::fatal(label.clone()).code(if label == "1" { "$rare" } else { "common" }))
    };
    kit.subscribe(scripted(&log, failing)).await?;
    for label in series("", 3) {
        publish(kit.bus(), [label]).await?;
        kit.drain().await?;
        kit.clock().advance(SECOND);
    }
    let groups = ops.dead_letters(&Deliveries::all()).await?;
    let told = Vec::from_iter(
        groups.iter().map(|it| format!("{} {}", it.count, it.latest.failure().unwrap())),
    );
    assert_eq!(told, ["2 common: 3", "1 $rare: 1"]);

    assert_eq!(ops.requeue(&Deliveries::all().failure_code("$rare")).await?.changed, 1);
    kit.drain().await?;
    assert_eq!(log.all(), ["1", "2", "3", "1"]);
    Ok(())
}

#[tokio::test]
async fn counts_stop_at_their_limit_and_workers_tell_their_rate() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator().count_up_to(5);
    let idle = worker(&kit, recorder("s", &log)).await;
    publish(kit.bus(), series("", 8)).await?;
    let stats = ops.stats("s").await?;
    assert_eq!((stats.pending, stats.due, stats.completed_per_second), (5, 5, 0.0));

    let running = Running::start(idle);
    eventually(true, async || ops.stats("s").await.unwrap().completed_per_second > 0.0).await;
    eventually(0.0, async || ops.stats("s").await.unwrap().completed_per_second).await;
    running.stop().await;
    Ok(())
}
