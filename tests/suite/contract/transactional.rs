//! Promise 4, and group commit.

use super::*;

/// As [`scripted_tx`], but the warm-up writes nothing, so that groups are large however slow the server is.
fn grouping<Fut: Future<Output = HandlerResult> + Send + 'static>(
    place: &Place,
    log: &Log,
    script: impl Fn(String) -> Fut + Clone + Send + Sync + 'static,
) -> TxSubscriber<(Place, Log), Session> {
    TxSubscriber::new("s", (place.clone(), log.clone())).on(
        async move |(place, log), e: Note, _, tx| {
            if key_of(&e.label).is_some() {
                place.write(tx.session(), &e.label).await?;
            }
            log.push(&e.label);
            script(e.label).await
        },
    )
}

#[tokio::test]
async fn a_failed_attempt_leaves_neither_writes_nor_events() -> Test {
    let (place, kit) = setup().await;
    let subscriber =
        TxSubscriber::new("s", place.clone()).on(async |place: Place, e: Note, cx: Context, tx| {
            place.write(tx.session(), &e.label).await?;
            tx.publish(memo(e.label)).await?;
            match cx.attempt() {
                1 => Err("after both writes".into()),
                2 => panic!("after both writes"),
                _ => Ok(()),
            }
        });
    kit.subscribe(subscriber).await?;
    publish(kit.bus(), ["a1"]).await?;
    for _ in 0..2 {
        assert_eq!(kit.drain_allowing_panics().await?.retried, 1);
        assert_eq!((place.written().await, kit.published::<Memo>().await), (vec![], vec![]));
        kit.clock().advance(HOUR);
    }
    kit.fail_next_commits(5);
    assert_eq!(kit.drain().await?.completed, 1);
    assert_eq!((place.written().await, kit.published().await), (series("a", 1), vec![memo("a1")]));
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Completed, 3)]);
    Ok(())
}

#[test]
fn only_the_member_that_fails_is_charged_and_its_key_stops_there() -> Test {
    rig::runtime().block_on(until_reached(async || {
        let (place, kit) = setup().await;
        let log = Log::default();
        let failing = grouping(
            &place,
            &log,
            async |label| {
                if label == "a3" { Err("no".into()) } else { Ok(()) }
            },
        );
        let running = Running::start(worker(&kit, failing.concurrency(1)).await);
        warm_up(&kit).await?;
        publish(kit.bus(), [series("a", 4), series("b", 2)].concat()).await?;
        let keyed = async || states(kit.bus()).await.split_off(200);
        let done = (DeliveryState::Completed, 1);
        let failed = (DeliveryState::Pending, 1);
        let waiting = (DeliveryState::Pending, 0);
        eventually(vec![done, done, failed, waiting, done, done], keyed).await;
        running.stop().await;
        assert_eq!(written_of_key(&place, "a").await, series("a", 2));
        assert_eq!(written_of_key(&place, "b").await, series("b", 2));
        // It failed in a group first, and then alone.
        Ok(log.count("a3") == 2)
    }))
}

#[test]
fn a_member_that_a_failure_rolled_back_is_not_undone_by_the_next() -> Test {
    rig::runtime().block_on(until_reached(async || {
        let (_place, kit) = setup().await;
        let log = Log::default();
        let failing =
            TxSubscriber::new("s", log.clone()).on(async |log: Log, Note { label }, _, _| {
                log.push(&label);
                if ["b1", "d1"].contains(&label.as_str()) { Err("no".into()) } else { Ok(()) }
            });
        let running = Running::start(worker(&kit, failing.concurrency(1)).await);
        warm_up(&kit).await?;
        let labels = ["a1", "b1", "c1", "d1", "e1"];
        publish(kit.bus(), labels).await?;
        let (done, failed) = ((DeliveryState::Completed, 1), (DeliveryState::Pending, 1));
        let keyed = async || states(kit.bus()).await.split_off(200);
        eventually(vec![done, failed, done, failed, done], keyed).await;
        running.stop().await;
        let calls = labels.map(|label| log.count(label));
        assert!(calls.iter().all(|calls| *calls <= 2), "{calls:?}");
        Ok(calls == [2, 2, 2, 2, 1])
    }))
}

#[test]
fn transient_errors_in_a_group_charge_nobody() -> Test {
    rig::runtime().block_on(until_reached(async || {
        let (place, kit) = setup().await;
        let log = Log::default();
        let running = Running::start(
            worker(&kit, grouping(&place, &log, async |_| Ok(())).concurrency(1)).await,
        );
        warm_up(&kit).await?;
        kit.bus().operator().pause("s").await?;
        publish(kit.bus(), series("a", 40)).await?;
        kit.fail_next_commits(6);
        kit.bus().operator().resume("s").await?;
        eventually(vec![(DeliveryState::Completed, 1); 240], async || states(kit.bus()).await)
            .await;
        running.stop().await;
        assert_eq!(written_of_key(&place, "a").await, series("a", 40));
        // Three tries as a group, and then singly.
        Ok((log.count("a1"), log.count("a2")) == (7, 4))
    }))
}

#[tokio::test]
async fn a_delivery_that_conflicts_past_its_deadline_is_charged() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(scripted_tx(&place, &log, succeed).timeout(SECOND)).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.fail_next_commits(u32::MAX);
    assert_eq!(kit.drain().await?.retried, 1);
    assert_eq!(deliveries(kit.bus()).await[0].failures[0].code, "transaction");
    assert_eq!(place.written().await, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn without_group_commit_a_neighbours_failure_reruns_nothing() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let failing = scripted_tx(&place, &log, async |label, _, _| {
        if label == "a30" { Err(HandlerError::fatal("no")) } else { Ok(()) }
    });
    kit.subscribe(failing.without_group_commit().release_key_when_dead()).await?;
    publish(kit.bus(), series("a", 40)).await?;
    let report = kit.drain().await?;
    assert_eq!((report.completed, report.dead), (39, 1));
    assert_eq!(log.all(), series("a", 40));
    Ok(())
}

#[test]
fn a_handler_that_hangs_is_rolled_back_and_charged() -> Test {
    rig::runtime().block_on(async {
        let (place, kit) = setup().await;
        let log = Log::default();
        let hanging = scripted_tx(&place, &log, async |_, cx: Context, _| {
            if cx.attempt() == 1 { std::future::pending().await } else { Ok(()) }
        });
        kit.subscribe(hanging.timeout(SECOND)).await?;
        publish(kit.bus(), ["a1"]).await?;
        assert_eq!(kit.drain().await?.retried, 1);
        assert_eq!(deliveries(kit.bus()).await[0].failures[0].code, "timeout");
        kit.clock().advance(HOUR);
        kit.drain().await?;
        assert_eq!(place.written().await, ["a1"]);
        Ok(())
    })
}

#[test]
fn a_slow_member_is_taken_out_of_its_group_and_called_only_once_more() -> Test {
    rig::runtime().block_on(until_reached(async || {
        let (place, kit) = setup().await;
        let log = Log::default();
        let slow_once = grouping(&place, &log, async |label| {
            if label == "a3" {
                tokio::time::sleep(1100 * MILLI).await;
            }
            Ok(())
        });
        let running = Running::start(worker(&kit, slow_once.concurrency(1)).await);
        warm_up(&kit).await?;
        publish(kit.bus(), series("a", 6)).await?;
        eventually(vec![(DeliveryState::Completed, 1); 206], async || states(kit.bus()).await)
            .await;
        running.stop().await;
        assert_eq!(written_of_key(&place, "a").await, series("a", 6));
        Ok(log.of_key("a") == [series("a", 3), series("a", 6)].concat())
    }))
}
