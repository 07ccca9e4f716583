//! A database that is away, silent or out of connections.

use super::proxy::{Link, Proxy};
use super::*;

async fn behind_proxy(stage: &Stage) -> (Proxy, RelayBus) {
    let proxy = Proxy::to(stage.server.port().unwrap()).await;
    let uri = format!(
        "mongodb://127.0.0.1:{}/?directConnection=true&serverSelectionTimeoutMS=5",
        proxy.port
    );
    let db = connect(&uri).await;
    eventually(true, async || db.run_command(doc! { "ping": 1 }).await.is_ok()).await;
    (proxy, RelayBus::mongo(&db).await.unwrap())
}

#[tokio::test]
async fn a_worker_backs_off_through_an_outage_and_then_clears_the_backlog() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (proxy, bus) = behind_proxy(&stage).await;
    let poll = 10 * MILLI;
    let (worker, errors) =
        watched(bus.worker().subscribe(recorder("s", &log)).poll_interval(poll).register().await?);
    let running = Running::start(worker);
    publish(&stage.bus, ["a1"]).await?;
    eventually(vec![(DeliveryState::Completed, 1)], async || states(&stage.bus).await).await;

    proxy.set(Link::Down);
    let (since, before) = (std::time::Instant::now(), errors.all().len());
    publish(&stage.bus, series("a", 50).split_off(1)).await?;
    errors.reaches(before + 28).await;
    // A slow machine only makes this longer.
    assert!(since.elapsed() > 16 * 4 * poll, "{:?} for {:#?}", since.elapsed(), errors.all());
    proxy.set(Link::Up);
    log.reaches(50).await;
    running.stop().await;
    assert_eq!(log.all(), series("a", 50));
    Ok(())
}

#[tokio::test]
async fn a_worker_starts_although_its_writes_go_unconfirmed_for_seconds() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let fault = stage.fail(12, commits::unconfirmed("update")).await;
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    fault.reached(12).await;
    publish(&stage.bus, ["a1"]).await?;
    assert_eq!(worker.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn shutdown_keeps_its_deadline_when_the_database_falls_silent() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (proxy, bus) = behind_proxy(&stage).await;
    let waiting = Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(e.label);
        log.has("go").await;
        Ok(())
    });
    let running = Running::start(
        bus.worker().subscribe(waiting).lease(3 * SECOND).register().await?.grace(SECOND),
    );
    publish(&stage.bus, ["a1", "b1"]).await?;
    log.reaches(2).await;
    proxy.set(Link::Silent);
    log.push("go");
    let report = running.stop().await;
    assert_eq!((report.completed, report.abandoned), (0, 2));

    let again = Log::default();
    let other = Running::start(
        stage.bus.worker().subscribe(recorder("s", &again)).lease(3 * SECOND).register().await?,
    );
    again.reaches(2).await;
    assert_eq!(other.stop().await.completed, 2);
    Ok(())
}

#[tokio::test]
async fn a_change_stream_that_lost_its_history_is_opened_afresh() -> Test {
    const CHANGE_STREAM_HISTORY_LOST: i32 = 286;
    let stage = Stage::new().await;
    let log = Log::default();
    // With no polling to fall back on, only a fresh stream can bring the events.
    let (worker, errors) = watched(
        stage.victim.worker().subscribe(recorder("s", &log)).poll_interval(HOUR).register().await?,
    );
    let running = Running::start(worker);
    let fault = doc! { "failCommands": ["getMore"], "errorCode": CHANGE_STREAM_HISTORY_LOST };
    let fault = stage.fail(4, fault).await;
    errors.reaches(1).await;
    publish(&stage.bus, ["gap1"]).await?;
    log.has("gap1").await;
    fault.reached(4).await;
    tokio::time::sleep(SECOND).await;
    publish(&stage.bus, ["later1"]).await?;
    log.has("later1").await;
    assert_eq!(running.stop().await.completed, 2);
    Ok(())
}

#[tokio::test]
async fn handlers_that_take_every_connection_do_not_starve_a_renewal_client() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let db = connect(&format!("{}&appName=victim&maxPoolSize=1", stage.server.uri())).await;
    let bus = RelayBus::new(MongoEventStore::new(&db).renewal_client(stage.server.client().await?))
        .await?;
    let hog = Subscriber::new("s", (db, log.clone())).on(
        async |(db, log): (Database, Log), e: Note, _| {
            log.push(e.label);
            db.run_command(doc! { "ping": 1 }).await?;
            Ok(())
        },
    );
    let worker =
        bus.worker().subscribe(hog).without_change_stream().lease(2 * SECOND).register().await?;
    let fault = stage
        .fail(1, doc! { "failCommands": ["ping"], "blockConnection": true, "blockTimeMS": 4000 })
        .await;
    let running = Running::start(worker);
    publish(&stage.bus, ["a1"]).await?;
    fault.reached(1).await;
    eventually(vec![(DeliveryState::Completed, 1)], async || states(&stage.bus).await).await;
    running.stop().await;
    assert_eq!(log.all(), ["a1"]);
    Ok(())
}

#[tokio::test]
async fn a_worker_is_ready_only_while_it_gets_through() -> Test {
    let stage = Stage::new().await;
    let worker = stage.victim.worker().subscribe(recorder("s", &Log::default())).lease(SECOND);
    let worker = worker.poll_interval(50 * MILLI).register().await?;
    let health = worker.health();
    let all = stage.bus.worker().register().await?.and(worker);
    let says = async |text: &str| {
        let told =
            || health.check().map_or_else(|error| error.to_string(), |()| "all is well".into());
        eventually(true, async || told().contains(text)).await;
    };
    says("not running").await;
    let running = Running::start(all);
    says("all is well").await;

    let refusal = doc! { "failCommands": ["find", "findAndModify"], "errorCode": 13 };
    stage.fail(i32::MAX, refusal.clone()).await;
    says("the step `claim` of `s` failed").await;
    eventually(true, async || stage.victim.ping().await.is_err()).await;
    stage.fail(0, refusal).await;
    says("all is well").await;
    stage.victim.ping().await?;
    running.stop().await;
    assert!(health.check().is_err());
    Ok(())
}

#[tokio::test]
async fn a_frozen_database_fails_readiness_although_no_claim_is_due() -> Test {
    let stage = Stage::new().await;
    let (proxy, bus) = behind_proxy(&stage).await;
    let worker = bus.worker().subscribe(recorder("s", &Log::default())).poll_interval(HOUR);
    let worker = worker.register().await?;
    let health = worker.health();
    let _running = Running::start(worker);
    eventually(true, async || health.check().is_ok()).await;
    proxy.set(Link::Silent);
    eventually(true, async || health.check().is_err()).await;
    let why = health.check().unwrap_err().to_string();
    assert!(why.contains("`ping`") && why.contains("within 3s"), "{why}");
    proxy.set(Link::Down);
    tokio::time::sleep(100 * MILLI).await;
    proxy.set(Link::Up);
    eventually(true, async || health.check().is_ok()).await;
    Ok(())
}
