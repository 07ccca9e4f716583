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
