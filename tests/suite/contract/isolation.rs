//! Promises 6 and 10.

use super::*;

async fn leased(kit: &Kit) -> usize {
    let running = Deliveries::of("s").state(DeliveryState::Running);
    kit.bus().operator().list(&running).limit(1000).await.unwrap().items.len()
}

#[tokio::test]
async fn a_long_backlog_behind_a_blocked_head_hides_no_other_key() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let keys: Vec<_> = (0..150).map(|n| format!("k{n}-")).collect();
    let heads = || keys.iter().map(|key| format!("{key}1")).chain(["a1".into()]);
    let delayed = || Vec::from_iter(heads().map(|label| Draft::from(note(label)).delay(HOUR)));
    kit.bus().transaction(async |tx| tx.publish_all(delayed()).await).await?;
    publish_backlog(kit.bus(), notes(series("a", 1200).split_off(1))).await?;
    publish(kit.bus(), keys.iter().map(|key| format!("{key}2"))).await?;
    kit.clock().advance(SECOND);
    publish(kit.bus(), ["free1"]).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["free1"]);

    kit.clock().advance(HOUR);
    assert_eq!(kit.drain().await?.completed, 1500);
    assert_eq!(log.of_key("a"), series("a", 1200));
    keys.iter().for_each(|key| assert_eq!(log.of_key(key), series(key, 2)));
    Ok(())
}

#[tokio::test]
async fn a_backlog_behind_an_open_transaction_hides_no_other_key() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let waiting = TxSubscriber::new("s", (place.clone(), log.clone())).on(
        async |(place, log): (Place, Log), Note { label }, _, tx| {
            // One in a hundred, since each write is a round trip.
            if label == "a1" || label.starts_with('a') && label.ends_with("01") {
                place.write(tx.session(), &label).await?;
            }
            log.push(&label);
            if label == "a1" {
                log.has("free1").await;
            }
            Ok(())
        },
    );
    let running = Running::start(worker(&kit, waiting).await);
    warm_up(&kit).await?;
    publish(kit.bus(), series("a", 1500)).await?;
    log.has("a1").await;
    kit.clock().advance(SECOND);
    publish(kit.bus(), ["free1"]).await?;
    // In steps, since a busy cluster may take long over the whole.
    for reached in (100..=1500).step_by(100) {
        log.has(&format!("a{reached}")).await;
    }
    eventually(1701, async || kit.bus().operator().stats("s").await.unwrap().completed).await;
    assert_eq!(running.stop().await.retried, 0);
    assert_eq!(place.written().await, Vec::from_iter(series("a", 1500).into_iter().step_by(100)));
    Ok(())
}

#[test]
fn handlers_that_never_return_are_charged_and_give_their_slots_back() -> Test {
    rig::runtime().block_on(async {
        let (_place, kit) = setup().await;
        let log = Log::default();
        let others_log = Log::default();
        let stuck =
            scripted(
                &log,
                async |label, _, _| {
                    if label == "5" { Ok(()) } else { std::future::pending().await }
                },
            );
        let both = kit.bus().worker().subscribe(stuck.concurrency(4).timeout(3 * SECOND));
        let running =
            Running::start(both.subscribe(recorder("other", &others_log)).register().await?);
        publish(kit.bus(), series("", 4)).await?;
        log.reaches(4).await;
        publish(kit.bus(), ["5"]).await?;
        others_log.reaches(5).await;
        assert_eq!(log.count("5"), 0);

        log.has("5").await;
        assert_eq!(running.stop().await.retried, 4);
        for delivery in &deliveries(kit.bus()).await[..4] {
            assert_eq!((delivery.attempts, delivery.failures[0].code.as_str()), (1, "timeout"));
        }
        Ok(())
    })
}

#[tokio::test]
async fn a_worker_whose_handlers_turn_slow_gives_back_what_it_claimed_ahead() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let turning =
        scripted(
            &log,
            async |label: String, _, _| {
                if label.ends_with('-') { std::future::pending().await } else { Ok(()) }
            },
        );
    let running = Running::start(worker(&kit, turning.concurrency(1)).await);
    warm_up(&kit).await?;
    publish(kit.bus(), (0..50).map(|n| format!("{n}-"))).await?;
    eventually(true, async || leased(&kit).await > 1).await;
    eventually(1, async || leased(&kit).await).await;

    let other = peer(&place, &kit).await;
    other.subscribe(recorder("s", &Log::default())).await?;
    // The stuck worker may have claimed ahead once more, and then gives that back too.
    let completed = std::cell::Cell::new(0);
    eventually(49, async || {
        completed.set(completed.get() + other.drain().await.unwrap().completed);
        completed.get()
    })
    .await;
    running.crash().await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_grew_on_tiny_events_stays_bounded_on_huge_ones() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let sizes = Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(e.label.len().to_string());
        Ok(())
    });
    let running = Running::start(worker(&kit, sizes).await);
    warm_up(&kit).await?;
    let ops = kit.bus().operator();
    ops.pause("s").await?;
    let label = "x".repeat(limits::PAYLOAD_BYTES - r#"{"label":""}"#.len());
    let huge = Draft::from(note(&label)).unkeyed();
    // Half as many bytes again as the bound below.
    for _ in 0..12 {
        let drafts = || vec![huge.clone(); 16];
        kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).deadline(PATIENCE).await?;
    }
    ops.resume("s").await?;

    let mut most_leased = 0;
    let mut handled = 0;
    while handled < 192 {
        log.reaches(200 + handled + 1).await;
        most_leased = most_leased.max(leased(&kit).await);
        handled = log.count(&label.len().to_string());
    }
    running.stop().await;
    let most_bytes = most_leased * limits::PAYLOAD_BYTES;
    assert!((1..=32 << 20).contains(&most_bytes), "{most_bytes} bytes were held at once");
    Ok(())
}

#[test]
fn a_requeued_head_that_has_to_wait_starves_no_other_key() -> Test {
    rig::runtime().block_on(async {
        let (_place, kit) = setup().await;
        let log = Log::default();
        let slow = scripted(&log, async |label: String, _, log: Log| match label.as_str() {
            "a1" if log.count("a1") == 1 => {
                tokio::time::sleep(SECOND).await;
                Err(HandlerError::fatal("no"))
            }
            "a2" => std::future::pending().await,
            _ => Ok(()),
        });
        let running = Running::start(
            worker(&kit, slow.release_key_when_dead().concurrency(2).timeout(HOUR)).await,
        );
        publish(kit.bus(), ["a1", "a2"]).await?;
        log.has("a2").await;
        kit.bus().operator().requeue(&Deliveries::all()).await?;
        kit.clock().advance(SECOND);
        publish(kit.bus(), ["b1"]).await?;
        log.has("b1").await;
        assert_eq!(log.all(), ["a1", "a2", "b1"]);
        running.crash().await;
        Ok(())
    })
}

#[tokio::test]
async fn a_row_in_somebodys_open_transaction_delays_no_other_key() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let idle = worker(&kit, recorder("s", &log)).await;
    kit.bus().transaction(async |tx| tx.publish(note("a1")).id("a1").delay(MINUTE).await).await?;
    let mut session = place.session().await;
    rig::begin(&mut session).await;
    assert_eq!(kit.bus().join(&mut session).cancel("a1").await?, CancelOutcome::Cancelled);
    kit.clock().advance(HOUR);
    publish(kit.bus(), series("", 40)).await?;

    let running = Running::start(idle);
    log.reaches(40).await;
    // It is still open, which it would not be had the claims waited out its minute.
    rig::commit(&mut session).await?;
    running.stop().await;
    assert_eq!(log.count("a1"), 0);
    Ok(())
}
