//! Timers.

use std::time::Duration;

use super::*;

/// Sets a timer whose event is a memo.
async fn set(kit: &Kit, name: &str, when: impl Into<When>, label: &str) -> Test {
    let when = when.into();
    Ok(kit.bus().transaction(async |tx| tx.set_timer(name, when, memo(label)).await).await?)
}

async fn cancel(kit: &Kit, name: &str, key: &str) -> Result<CancelOutcome> {
    kit.bus().transaction(async |tx| tx.cancel_timer(name, key).await).await
}

async fn pass(kit: &Kit, span: Duration) -> Result<Report> {
    kit.clock().advance(span);
    kit.drain().await
}

async fn waiting(kit: &Kit) -> Vec<String> {
    let timers = kit.bus().operator().timers(None).await.unwrap().items;
    timers.iter().map(|timer| format!("{} {}", timer.name, timer.key)).collect()
}

/// Writes down notes and memos.
fn reader(id: &str, log: &Log) -> Subscriber<Log> {
    recorder(id, log).on(async |log: Log, e: Memo, _| {
        log.push(e.label);
        Ok(())
    })
}

/// The first note of a key sets its timer for an hour, the second cancels it, and any other does nothing.
fn saga(log: &Log) -> TxSubscriber<Log, Session> {
    TxSubscriber::new("s", log.clone())
        .on(async |_: Log, e: Note, cx: Context, tx: &mut Tx<Session>| {
            let key = cx.key().unwrap();
            match &e.label[key.len()..] {
                "1" => tx.set_timer("reminder", HOUR, memo(format!("{key}9"))).await?,
                "2" => drop(tx.cancel_timer("reminder", key).await?),
                _ => {}
            }
            Ok(())
        })
        .on(async |log: Log, e: Memo, _, _: &mut Tx<Session>| {
            log.push(e.label);
            Ok(())
        })
}

#[tokio::test]
async fn a_timer_holds_nothing_back_and_then_fires_once_to_those_who_subscribe_then() -> Test {
    let (_place, kit) = setup().await;
    let (log, late) = (Log::default(), Log::default());
    kit.subscribe(reader("s", &log)).await?;
    let due = kit.clock().now() + HOUR;
    set(&kit, "timeout", HOUR, "a9").await?;
    publish(kit.bus(), ["a1"]).await?;
    pass(&kit, HOUR - MILLI).await?;
    assert_eq!((log.all(), waiting(&kit).await), (series("a", 1), vec!["timeout a".into()]));

    let on_time = async move |late: Log, _: Memo, cx: Context| {
        late.push(format!("{:?} {}", cx.sequence(), cx.planned_at() == Some(due)));
        Ok(())
    };
    kit.subscribe(Subscriber::new("late", late.clone()).on(on_time)).await?;
    kit.fail_next_commits(2);
    pass(&kit, MINUTE).await?;
    pass(&kit, DAY).await?;
    assert_eq!(
        (log.all(), late.all()),
        (vec!["a1".into(), "a9".into()], vec!["Some(2) true".into()])
    );
    assert_eq!(waiting(&kit).await, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn setting_replaces_cancelling_removes_and_a_rollback_does_neither() -> Test {
    let (_place, kit) = setup().await;
    for label in series("a", 3) {
        set(&kit, "quiet", 10 * MINUTE, &label).await?;
        pass(&kit, 6 * MINUTE).await?;
    }
    set(&kit, "quiet", MINUTE, "b1").await?;
    assert_eq!(cancel(&kit, "quiet", "b").await?, CancelOutcome::Cancelled);
    assert_eq!(cancel(&kit, "quiet", "b").await?, CancelOutcome::NotFound);
    let undone = kit.bus().transaction(async |tx| {
        tx.cancel_timer("quiet", "a").await?;
        tx.set_timer("quiet", MINUTE, memo("c1")).await?;
        anyhow::bail!("undone") as Test
    });
    assert_eq!(undone.await.unwrap_err().to_string(), "undone");
    pass(&kit, HOUR).await?;
    assert_eq!(kit.published::<Memo>().await, [memo("a3")]);
    Ok(())
}

#[tokio::test]
async fn a_fired_timer_is_withdrawn_from_whoever_has_not_started_it() -> Test {
    let (_place, kit) = setup().await;
    let (quick, slow) = (Log::default(), Log::default());
    let ops = kit.bus().operator();
    kit.subscribe(reader("quick", &quick)).await?;
    kit.subscribe(reader("slow", &slow)).await?;
    ops.pause("slow").await?;
    set(&kit, "timeout", MINUTE, "a1").await?;
    pass(&kit, MINUTE).await?;
    ops.pause("quick").await?;
    for label in ["b1", "c1"] {
        set(&kit, "timeout", Duration::ZERO, label).await?;
    }
    kit.drain().await?;
    assert_eq!(kit.published::<Memo>().await.len(), 3);
    publish(kit.bus(), ["a2", "b2"]).await?;

    assert_eq!(cancel(&kit, "timeout", "a").await?, CancelOutcome::TooLate);
    assert_eq!(cancel(&kit, "timeout", "b").await?, CancelOutcome::Cancelled);
    set(&kit, "timeout", MINUTE, "c2").await?;
    ops.resume("quick").await?;
    ops.resume("slow").await?;
    pass(&kit, MINUTE).await?;
    assert_eq!(quick.sorted(), ["a1", "a2", "b2", "c2"]);
    assert_eq!(slow.sorted(), ["a2", "b2", "c2"]);
    Ok(())
}

#[tokio::test]
async fn a_payment_that_came_while_the_workers_were_down_cancels_its_reminder_for_all() -> Test {
    let (_place, kit) = setup().await;
    let (log, mailed) = (Log::default(), Log::default());
    kit.subscribe(saga(&log)).await?;
    kit.subscribe(reader("mailer", &mailed)).await?;
    publish(kit.bus(), ["a1", "b1"]).await?;
    kit.drain().await?;
    kit.clock().advance(2 * HOUR);
    publish(kit.bus(), ["a2", "b3"]).await?;
    // These are later than the reminder of their key, and so wait behind it.
    set(&kit, "last", Duration::ZERO, "b10").await?;
    set(&kit, "other", Duration::ZERO, "c10").await?;

    kit.bus().operator().pause("s").await?;
    kit.drain().await?;
    assert_eq!(waiting(&kit).await, ["reminder a", "reminder b", "last b"]);
    kit.bus().operator().resume("s").await?;
    kit.drain().await?;
    assert_eq!((log.of_key("a").len(), log.of_key("b")), (0, vec!["b9".into(), "b10".into()]));
    assert_eq!(mailed.of_key("a"), ["a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn a_plain_handlers_timer_waits_for_its_subscriber_too() -> Test {
    let (_place, kit) = setup().await;
    let setting =
        Subscriber::new("s", kit.bus().clone()).on(async |bus: RelayBus<Session>, _: Note, _| {
            bus.transaction(async |tx| tx.set_timer("now", Duration::ZERO, memo("a9")).await)
                .await?;
            Err(HandlerError::defer(HOUR))
        });
    kit.subscribe(setting).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    let ops = kit.bus().operator();
    assert_eq!(ops.timer("now", "a").await?.unwrap().set_by.as_deref(), Some("s"));
    assert_eq!(
        (ops.fire_timer("now", "a").await?, ops.fire_timer("now", "a").await?),
        (true, false)
    );
    assert_eq!(kit.published::<Memo>().await, [memo("a9")]);
    Ok(())
}

#[tokio::test]
async fn a_timer_that_sets_itself_again_reaches_a_subscriber_that_is_behind() -> Test {
    let (_place, kit) = setup().await;
    let behind = Log::default();
    let again = TxSubscriber::new("s", ())
        .on(async |(), e: Memo, _, tx: &mut Tx<Session>| Ok(tx.set_timer("daily", DAY, e).await?));
    kit.subscribe(again).await?;
    kit.subscribe(reader("behind", &behind)).await?;
    let ops = kit.bus().operator();
    set(&kit, "daily", DAY, "a1").await?;
    for (is_cancelled, expected) in [(false, 2), (true, 2)] {
        ops.pause("behind").await?;
        pass(&kit, DAY).await?;
        pass(&kit, DAY).await?;
        if is_cancelled {
            assert_eq!(ops.cancel_timer("daily", "a").await?, CancelOutcome::Cancelled);
        }
        ops.resume("behind").await?;
        kit.drain().await?;
        assert_eq!(behind.count("a1"), expected);
    }
    Ok(())
}

#[tokio::test]
async fn racing_workers_fire_many_timers_once_and_each_keys_in_order() -> Test {
    let (place, kit) = setup().await;
    let keys = Vec::from_iter((0..200).map(|n| format!("k{n}-")));
    let start = kit.clock().now();
    for keys in keys.chunks(50) {
        let set_all = kit.bus().transaction(async |tx| {
            for key in keys {
                // The names sort against the times.
                for (name, n) in [("c", 1), ("a", 3), ("b", 2)] {
                    tx.set_timer(name, start + n * MINUTE, memo(format!("{key}{n}"))).await?;
                }
            }
            Ok::<_, Error>(())
        });
        set_all.await?;
    }
    let ops = kit.bus().operator();
    let first = ops.timers(None).limit(300).await?;
    let rest = ops.timers(None).limit(300).after(first.next).await?;
    let names = String::from_iter(first.items.iter().chain(&rest.items).map(|it| it.name.as_str()));
    assert_eq!((names, rest.next), (["c", "b", "a"].map(|it| it.repeat(200)).concat(), None));

    kit.clock().advance(HOUR);
    let other = peer(&place, &kit).await;
    tokio::try_join!(kit.drain(), other.drain())?;
    let fired = Vec::from_iter(kit.published::<Memo>().await.into_iter().map(|it| it.label));
    for key in &keys {
        assert!(fired.iter().filter(|label| label.starts_with(key)).eq(&series(key, 3)), "{key}");
    }
    Ok(())
}

#[tokio::test]
async fn more_blocked_timers_than_a_page_hide_no_other() -> Test {
    let (_place, kit) = setup().await;
    kit.subscribe(saga(&Log::default())).await?;
    let labels = |n| (0..520).map(move |key| format!("k{key}-{n}"));
    publish(kit.bus(), labels(1)).await?;
    kit.drain().await?;
    kit.bus().operator().pause("s").await?;
    publish(kit.bus(), labels(3)).await?;
    set(&kit, "later", 2 * HOUR, "z1").await?;
    pass(&kit, DAY).await?;
    assert_eq!(kit.published::<Memo>().await, [memo("z1")]);
    Ok(())
}

#[tokio::test]
async fn a_running_worker_fires_a_timer_without_waiting_for_its_poll() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let builder = kit.bus().worker().subscribe(reader("s", &log)).poll_interval(HOUR);
    let _running = Running::start(builder.register().await?);
    for label in ["a1", "b1"] {
        set(&kit, "now", Duration::ZERO, label).await?;
        log.has(label).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_bad_timer_is_refused_with_its_cause_and_spoils_nothing() -> Test {
    let (_place, kit) = setup().await;
    let attempts = kit.bus().transaction(async |tx| {
        for (name, delay, event, cause) in [
            ("t", HOUR, Draft::from(memo("7")), "a timer belongs to a key"),
            ("t", HOUR, Draft::from(memo("a1")).delay(HOUR), "drop `id` and `delay`"),
            ("pay/now", HOUR, Draft::from(memo("a1")), "timer name"),
            ("t", Duration::MAX, Draft::from(memo("a1")), "timer's delay"),
        ] {
            let error = tx.set_timer(name, delay, event).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        tx.set_timer("t", std::time::UNIX_EPOCH, memo("a1")).await
    });
    attempts.await?;
    kit.drain().await?;
    assert_eq!(kit.published::<Memo>().await, [memo("a1")]);
    Ok(())
}

#[tokio::test]
async fn a_firing_that_a_replay_runs_again_is_not_withdrawn() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(reader("s", &log)).await?;
    set(&kit, "quiet", MINUTE, "a1").await?;
    pass(&kit, MINUTE).await?;
    kit.clock().advance(HOUR);
    kit.bus().operator().replay("s").rerun().await?;
    assert_eq!(cancel(&kit, "quiet", "a").await?, CancelOutcome::TooLate);
    kit.drain().await?;
    assert_eq!(log.all(), ["a1", "a1"]);
    Ok(())
}

#[tokio::test]
async fn the_handler_of_an_earlier_firing_withdraws_a_later_one() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let cancelling = TxSubscriber::new("s", log.clone()).on(
        async |log: Log, e: Memo, cx: Context, tx: &mut Tx<Session>| {
            if cx.attempt() == 1 {
                return Err(HandlerError::retry_after(HOUR, "not yet"));
            }
            log.push(format!("{} {:?}", e.label, tx.cancel_timer("t", "a").await?));
            Ok(())
        },
    );
    kit.subscribe(cancelling).await?;
    for label in ["a1", "a2"] {
        set(&kit, "t", MINUTE, label).await?;
        pass(&kit, MINUTE).await?;
    }
    pass(&kit, HOUR).await?;
    assert_eq!((log.all(), kit.published().await), (vec!["a1 Cancelled".into()], vec![memo("a1")]));
    Ok(())
}
