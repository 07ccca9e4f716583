//! Schedules.

use std::time::{Duration, SystemTime};

use super::*;

/// A kit whose clock shows a full hour, and a log of its ticks: their labels and hours since then.
async fn on_the_hour() -> anyhow::Result<(Place, Kit, Log)> {
    let start = SystemTime::UNIX_EPOCH + 22_000 * DAY;
    let place = Place::new().await;
    let kit = place.process(ManualClock::at(start)).await;
    let log = Log::default();
    let ticks =
        Subscriber::new("s", log.clone()).on(async move |log: Log, e: Note, cx: Context| {
            let hours = cx.planned_at().unwrap().duration_since(start)?.as_secs_f64() / 3600.0;
            log.push(format!("{}@{hours}", e.label));
            Ok(())
        });
    kit.subscribe(ticks).await?;
    Ok((place, kit, log))
}

async fn pass(kit: &Kit, span: Duration) -> Test {
    kit.clock().advance(span);
    Ok(kit.drain().await.map(drop)?)
}

fn hourly(label: &str) -> Schedule {
    Schedule::cron("hourly", "0 * * * *", note(label))
}

#[tokio::test]
async fn each_tick_is_published_once_whoever_fires_it() -> Test {
    let (place, kit, log) = on_the_hour().await?;
    kit.schedule(hourly("1")).await?;
    let other = peer(&place, &kit).await;
    for _ in 0..6 {
        kit.fail_next_commits(1);
        tokio::try_join!(pass(&kit, 30 * MINUTE), pass(&other, 30 * MINUTE))?;
    }
    kit.drain().await?;
    assert_eq!(log.all(), ["1@1", "1@2", "1@3"]);
    let keys = Vec::from_iter(deliveries(kit.bus()).await.into_iter().map(|it| it.key.unwrap()));
    assert_eq!(keys, ["schedule:hourly"; 3]);
    let stored = kit.bus().operator().schedules().await?.items.remove(0);
    let now = kit.clock().now();
    assert_eq!((stored.last_tick, stored.next_tick), (Some(now), Some(now + HOUR)));
    Ok(())
}

#[tokio::test]
async fn after_downtime_the_latest_tick_fires_unless_none_or_all_are_asked_for() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    let every_hour = |name: &str| Schedule::every(name, HOUR, note(name));
    kit.schedule(every_hour("latest")).await?;
    kit.schedule(every_hour("none").missed(Missed::None)).await?;
    kit.schedule(every_hour("all").missed(Missed::All)).await?;
    pass(&kit, 3 * HOUR + 30 * MINUTE).await?;
    assert_eq!(log.sorted(), ["all@1", "all@2", "all@3", "latest@3"]);
    pass(&kit, 30 * MINUTE + 9 * SECOND).await?;
    assert_eq!(
        log.sorted(),
        ["all@1", "all@2", "all@3", "all@4", "latest@3", "latest@4", "none@4"]
    );
    Ok(())
}

#[tokio::test]
async fn more_missed_ticks_than_a_page_all_fire() -> Test {
    let (_place, kit, _) = on_the_hour().await?;
    kit.schedule(Schedule::every("often", SECOND, memo("a1")).missed(Missed::All)).await?;
    pass(&kit, 10 * MINUTE).await?;
    assert_eq!(kit.published::<Memo>().await.len(), 600);
    Ok(())
}

#[tokio::test]
async fn a_rolling_deploy_does_not_flap_and_a_rollback_takes_effect() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    let deploy = async |label| kit.bus().worker().schedule(hourly(label)).register().await;
    let old = deploy("1").await?;
    let new = deploy("2").await?;
    for _ in 0..4 {
        kit.clock().advance(MINUTE);
        drop(deploy("1").await?);
        old.drain().await?;
        new.drain().await?;
    }
    kit.bus().operator().run_schedule_now("hourly").await?;
    kit.drain().await?;
    assert!(log.all()[0].starts_with("2@"), "{:?}", log.all());

    kit.clock().advance(3 * MINUTE);
    old.drain().await?;
    pass(&kit, 53 * MINUTE).await?;
    assert_eq!(log.all()[1..], ["1@1"]);
    Ok(())
}

#[tokio::test]
async fn what_an_operator_does_outlasts_a_restart() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    let ops = kit.bus().operator();
    kit.schedule(hourly("1")).await?;
    ops.set_schedule(hourly("2")).await?;
    kit.schedule(hourly("1")).await?;
    pass(&kit, HOUR).await?;

    ops.pause_schedule("hourly").await?;
    kit.schedule(hourly("1")).await?;
    pass(&kit, 2 * HOUR + 30 * MINUTE).await?;
    assert_eq!(ops.run_schedule_now("hourly").await?.next_tick, None);
    ops.resume_schedule("hourly").await?;
    pass(&kit, 30 * MINUTE).await?;

    ops.remove_schedule("hourly").await?;
    pass(&kit, DAY).await?;
    assert_eq!(log.all(), ["2@1", "2@3.5", "2@4"]);
    let error = ops.pause_schedule("hourly").await.unwrap_err().to_string();
    assert!(error.contains("there is no schedule `hourly`"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_bad_schedule_is_refused_before_anything_is_registered() -> Test {
    let (_place, kit) = setup().await;
    for (bad, cause) in [
        (hourly("1"), "declared twice"),
        (Schedule::cron("b", "0 25 * * *", note("1")), "cron expression"),
        (Schedule::cron("b", "@daily", note("1")).zone("CEST"), "time zone"),
        (Schedule::every("b", MILLI, note("1")), "interval"),
        (Schedule::every("b", HOUR, note("1")).zone("UTC"), "an interval has none"),
    ] {
        let worker = kit.bus().worker().subscribe(recorder("s", &Log::default()));
        let error = worker.schedule(hourly("1")).schedule(bad).register().await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    let ops = kit.bus().operator();
    assert!(ops.schedules().await?.items.is_empty() && ops.subscribers().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn only_the_ticks_that_are_late_are_left_out() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    kit.schedule(Schedule::every("often", 2 * SECOND, note("1")).missed(Missed::None)).await?;
    pass(&kit, MINUTE).await?;
    assert_eq!(log.all().len(), 5);
    Ok(())
}

#[tokio::test]
async fn a_tick_that_workers_were_there_for_is_not_missed_however_late_it_is() -> Test {
    let (place, kit, log) = on_the_hour().await?;
    kit.schedule(Schedule::every("report", HOUR, note("a1")).missed(Missed::None)).await?;
    let mut session = place.session().await;
    rig::begin(&mut session).await;
    kit.bus().join(&mut session).publish(memo("a0")).await?;
    for span in [HOUR, 9 * SECOND, 9 * SECOND] {
        pass(&kit, span).await?;
    }
    assert_eq!(log.all(), [""; 0]);
    rig::commit(&mut session).await?;
    // No worker is there for the next tick, and that changes nothing about this one.
    pass(&kit, HOUR).await?;
    assert_eq!(log.all(), ["a1@1"]);
    Ok(())
}

#[tokio::test]
async fn a_change_of_zone_leaves_one_tick_for_each_local_time() -> Test {
    let at =
        |time: &str| SystemTime::from(mongodb::bson::DateTime::parse_rfc3339_str(time).unwrap());
    let (tokyo, los_angeles) = ("Asia/Tokyo", "America/Los_Angeles");
    for (zones, february, march) in [
        (&[tokyo, los_angeles][..], "2031-01-31T15:00:00Z", "2031-03-01T08:00:00Z"),
        (
            &[tokyo, los_angeles, los_angeles, "America/New_York"],
            "2031-01-31T15:00:00Z",
            "2031-03-01T05:00:00Z",
        ),
        (&[los_angeles, tokyo], "2031-01-31T15:00:00Z", "2031-02-28T15:00:00Z"),
    ] {
        let place = Place::new().await;
        let kit = place.process(ManualClock::at(at("2031-01-15T00:00:00Z"))).await;
        let ops = kit.bus().operator();
        let monthly = |zone| {
            Schedule::cron("monthly", "0 0 1 * *", note("a1")).zone(zone).missed(Missed::None)
        };
        ops.set_schedule(monthly(zones[0])).await?;
        // It is the first of February in Tokyo, and five hours later the zone changes.
        pass(&kit, at("2031-01-31T15:00:00Z").duration_since(kit.clock().now())?).await?;
        pass(&kit, 5 * HOUR).await?;
        for zone in &zones[1..] {
            ops.set_schedule(monthly(zone)).await?;
        }
        for _ in 0..13 {
            kit.drain().await?;
            kit.clock().advance(HOUR);
        }
        let stored = ops.schedules().await?.items.remove(0);
        assert_eq!(
            (stored.last_tick, stored.next_tick),
            (Some(at(february)), Some(at(march))),
            "{zones:?}"
        );
        assert_eq!(kit.published::<Note>().await.len(), 1, "{zones:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_schedule_that_follows_the_real_hours_goes_on_in_a_new_zone() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    for zone in ["Asia/Tokyo", "America/Los_Angeles", "Asia/Tokyo"] {
        kit.bus().operator().set_schedule(hourly("1").zone(zone).missed(Missed::All)).await?;
        pass(&kit, HOUR).await?;
    }
    assert_eq!(log.all(), ["1@1", "1@2", "1@3"]);
    Ok(())
}

#[tokio::test]
async fn a_customers_schedule_is_set_and_removed_with_the_transaction() -> Test {
    let (_place, kit, log) = on_the_hour().await?;
    let (bus, ops) = (kit.bus(), kit.bus().operator());
    let name = "invoice/Zoë Müller <7>";
    let invoice = |label| Schedule::every(name, HOUR, note(label));
    let undone = bus.transaction(async |tx| {
        tx.set_schedule(invoice("a0")).await?;
        anyhow::bail!("undone") as Test
    });
    assert_eq!(undone.await.unwrap_err().to_string(), "undone");
    assert!(ops.schedules().await?.items.is_empty());

    bus.transaction(async |tx| tx.set_schedule(invoice("a1")).await).await?;
    let refused = bus.transaction(async |tx| {
        assert!(tx.remove_schedule(name).await? && !tx.remove_schedule(name).await?);
        let error = ops.set_schedule(invoice("a2")).await.unwrap_err().to_string();
        assert!(error.contains("call `tx.set_schedule`"), "{error}");
        ops.remove_schedule(name).await
    });
    assert!(refused.await.unwrap_err().to_string().contains("call `tx.remove_schedule`"));
    assert_eq!(ops.schedules_of("a").await?.items[0].name, name);
    assert!(ops.schedules_of("b").await?.items.is_empty());
    pass(&kit, HOUR).await?;
    assert!(bus.transaction(async |tx| tx.remove_schedule(name).await).await?);
    pass(&kit, HOUR).await?;
    assert_eq!(log.all(), ["a1@1"]);
    Ok(())
}

#[tokio::test]
async fn a_replay_brings_back_no_schedule() -> Test {
    let (_place, kit) = setup().await;
    let (ops, refusals) = (kit.bus().operator(), Log::default());
    let weekly = |name| Schedule::every(name, 7 * DAY, memo("a9"));
    let in_transaction =
        TxSubscriber::new("s", ()).on(async move |(), _: Note, _, tx: &mut Tx<Session>| {
            Ok(tx.set_schedule(weekly("ours")).await?)
        });
    let plain = Subscriber::new("plain", (ops.clone(), refusals.clone())).on(
        async move |(ops, refusals): (Operator<Session>, Log), _: Note, _| {
            ops.set_schedule(weekly("plain"))
                .await
                .err()
                .inspect(|error| refusals.push(error.to_string()));
            Ok(())
        },
    );
    kit.subscribe(in_transaction).await?;
    kit.subscribe(plain).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    kit.clock().advance(HOUR);
    for (subscriber, name) in [("s", "ours"), ("plain", "plain")] {
        ops.remove_schedule(name).await?;
        ops.replay(subscriber).rerun().await?;
    }
    assert_eq!(kit.drain().await?.completed, 2);
    assert!(ops.schedules().await?.items.is_empty());
    assert!(matches!(&refusals.all()[..], [only] if only.contains("repeated by the replay")));
    Ok(())
}
