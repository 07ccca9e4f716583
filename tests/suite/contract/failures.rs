//! What a handler's answers do.

use super::*;

#[tokio::test]
async fn each_answer_has_its_effect() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let answers = scripted(&log, async |label: String, _, _| match label.as_str() {
        "a" => Err(anyhow::anyhow!("inner").context("outer").into()),
        "b" => Err(HandlerError::fatal("gone").code("http")),
        "c" => Err(HandlerError::retry_after(HOUR, "throttled")),
        "d" => Err(HandlerError::defer(MINUTE)),
        "e" => panic!("boom"),
        _ => Ok(()),
    });
    kit.subscribe(answers.retry(Retry::fixed(SECOND).jitter(0.0))).await?;
    publish(kit.bus(), ["a", "b", "c", "d", "e", "f"]).await?;
    let report = kit.drain_allowing_panics().await?;
    assert_eq!((report.retried, report.dead, report.deferred, report.completed), (3, 1, 1, 1));

    let summary = deliveries(kit.bus()).await.into_iter().map(|d| {
        let wait = d.due_at.duration_since(kit.clock().now()).unwrap().as_secs();
        format!(
            "{} {} {wait} {}",
            d.state,
            d.attempts,
            d.failure().map_or("-".into(), Failure::to_string)
        )
    });
    let expected = [
        "pending 1 1 error: outer: inner",
        "held 1 0 http: gone",
        "pending 1 3600 error: throttled",
        "pending 0 60 -",
        "pending 1 1 panic: boom",
        "completed 1 0 -",
    ];
    assert_eq!(Vec::from_iter(summary), expected);
    Ok(())
}

#[tokio::test]
async fn attempts_run_out_and_a_requeue_brings_fresh_ones() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let failing = scripted(&log, async |_, cx: Context, _| {
        Err(format!("{} {}", cx.attempt(), cx.is_last_attempt()).into())
    });
    kit.subscribe(failing.retry(Retry::default().attempts(5))).await?;
    publish(kit.bus(), ["a1"]).await?;
    for _ in 0..7 {
        kit.drain().await?;
        kit.clock().advance(HOUR);
    }
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Held, 5)]);

    kit.bus().operator().requeue(&Deliveries::of("s").dead()).await?;
    assert_eq!(kit.drain().await?.retried, 1);
    let delivery = deliveries(kit.bus()).await.remove(0);
    assert_eq!(
        (delivery.state, delivery.attempts, delivery.finished_at),
        (DeliveryState::Pending, 1, None)
    );
    let messages = Vec::from_iter(delivery.failures.into_iter().map(|failure| failure.message));
    assert_eq!(messages, ["2 false", "3 false", "4 false", "5 true", "1 false"]);
    Ok(())
}

#[tokio::test]
async fn a_huge_error_text_is_cut_cleanly() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(scripted(&log, async |_, cx: Context, _| match cx.attempt() {
        1 => {
            Err(format!("$a\0{}{}", "x".repeat(limits::ERROR_BYTES - 7), "😀".repeat(1 << 18))
                .into())
        }
        _ => Ok(()),
    }))
    .await?;
    publish(kit.bus(), ["1"]).await?;
    kit.drain().await?;
    kit.clock().advance(SECOND);
    assert_eq!(kit.drain().await?.completed, 1);
    let expected = format!("$a\u{fffd}{}", "x".repeat(limits::ERROR_BYTES - 7));
    assert_eq!(deliveries(kit.bus()).await[0].failures[0].message, expected);
    Ok(())
}

#[tokio::test]
async fn an_event_that_kills_its_process_dies_alone() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let poisoned = || {
        scripted(
            &log,
            async |label, _, _| if label == "a2" { std::future::pending().await } else { Ok(()) },
        )
        .release_key_when_dead()
    };
    let mut running = Running::start(worker(&kit, poisoned()).await);
    warm_up(&kit).await?;
    publish(kit.bus(), series("a", 4)).await?;
    for crash in 1..=4 {
        log.until(|log| log.iter().filter(|label| *label == "a2").count() == crash).await;
        running.crash().await;
        kit.clock().advance(MINUTE);
        running = Running::start(worker(&kit, poisoned()).await);
    }
    log.has("a4").await;
    running.stop().await;
    assert_eq!(log.of_key("a"), ["a1", "a2", "a1", "a2", "a2", "a2", "a3", "a4"]);
    let key = kit.bus().operator().list(&Deliveries::of("s").key("a")).await?.items;
    let summary =
        Vec::from_iter(key.iter().map(|d| (d.state, d.attempts, d.crashes, d.failures.len())));
    let passed = (DeliveryState::Completed, 1, 0, 0);
    assert_eq!(summary, [passed, (DeliveryState::Dead, 0, 3, 3), passed, passed]);
    Ok(())
}

#[test]
fn suspects_run_together_and_after_another_crash_one_at_a_time() -> Test {
    rig::runtime().block_on(async {
        let (_place, kit) = setup().await;
        let log = Log::default();
        for crash in 1..=2 {
            let hanging = worker(&kit, scripted(&log, |_, _, _| std::future::pending())).await;
            publish(kit.bus(), series("", if crash == 1 { 4 } else { 0 })).await?;
            let running = Running::start(hanging);
            log.reaches(4 * crash).await;
            running.crash().await;
            kit.clock().advance(MINUTE);
            // By a worker that cannot claim them, since a claim beside the recovery may see only some.
            let of_memos = Subscriber::new("s", ()).on(async |(), _: Memo, _| Ok(()));
            worker(&kit, of_memos).await.drain().await?;
        }

        let again = Log::default();
        kit.subscribe(scripted(&again, async |_, _, log: Log| {
            tokio::time::sleep(50 * MILLI).await;
            log.push("end");
            Ok(())
        }))
        .await?;
        assert_eq!(kit.drain().await?.completed, 4);
        assert!(
            again.all().chunks(2).all(|pair| pair[0] != "end" && pair[1] == "end"),
            "{:?}",
            again.all()
        );
        Ok(())
    })
}

#[tokio::test]
async fn late_attempts_are_due_within_the_cap_and_never_in_the_past() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let policy = Retry::exponential(SECOND, MINUTE).attempts(2000);
    kit.subscribe(scripted(&log, async |_, _, _| Err("no".into())).retry(policy)).await?;
    publish(kit.bus(), ["1"]).await?;
    for _ in 0..66 {
        assert_eq!(kit.drain().await?.retried, 1);
        let wait = deliveries(kit.bus()).await[0].due_at.duration_since(kit.clock().now())?;
        assert!((MILLI..=MINUTE).contains(&wait), "{wait:?}");
        kit.clock().advance(wait);
    }
    Ok(())
}
