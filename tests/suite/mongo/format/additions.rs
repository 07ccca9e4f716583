//! Every form that format 2 has added.

use mongodb::ClientSession;
use relaybus::mail::audit::{About, MongoAudit};

use super::*;
use crate::mail::hello;

async fn open(
    db: &TestDatabase,
    time: SystemTime,
) -> anyhow::Result<(TestBus<ClientSession>, Outbox)> {
    let clock = ManualClock::at(time);
    let outbox =
        Outbox::builder(MongoOutbox::new(db).clock(clock.clone())).sender("shop@example.com");
    let outbox = outbox.audit(MongoAudit::new(db).retention(90 * DAY)).id_secret(&[9; 32]);
    let outbox = outbox.retention(MailRetention::new(MINUTE, 9 * DAY)).await?;
    Ok((TestBus::new(MongoEventStore::new(db), clock).await?, outbox))
}

fn by_pattern(log: &Log) -> Subscriber<Log> {
    let subscriber = Subscriber::new("s", log.clone()).fair().tenant_rate_limit(1000, SECOND);
    subscriber.on_matching("no*", async |log: Log, e: Note, _| {
        log.push(e.label);
        Ok(())
    })
}

async fn scene(db: &TestDatabase) -> Test {
    let (kit, outbox) = open(db, start()).await?;
    let (bus, ops, transport) = (kit.bus(), kit.bus().operator(), MemoryTransport::new());
    let worker =
        bus.worker().subscribe(by_pattern(&Log::default())).retention(Retention::of(9 * DAY));
    kit.add(worker.register().await?.and(outbox.worker(transport.clone()))).await;
    kit.schedule(Schedule::cron("yearly", "0 0 1 1 *", note("cron1")).zone("Europe/Berlin"))
        .await?;
    kit.schedule(Schedule::every("often", 20 * HOUR, note("tick1"))).await?;
    publish_for(bus, "t", ["whole1", "fields1"]).await?;
    bus.transaction(async |tx| {
        tx.set_timer("fired", SECOND, note("fired1")).await?;
        tx.set_timer("waits", HOUR, Draft::from(note("timer1")).tenant("t").header("h", "v")).await
    })
    .await?;
    let mut malformed = arrival("aside1");
    malformed.insert("key", 0.5);
    db.collection("relaybus_intake").insert_one(malformed).await?;
    outbox.send(hello("stub").idempotency_key("stub").build()?).await?;
    for _ in 0..3 {
        kit.drain().await?;
        kit.clock().advance(MINUTE);
    }
    outbox.purge().await?;
    outbox.send(Mail::template("missing", &note("")).to("ada@example.com").build()?).await?;
    kit.drain().await?;
    let cancelled = outbox.send(hello("cancelled").correlation_id("c").build()?).await?;
    outbox.cancel(cancelled.id).await?;
    outbox.pause(Scope::Tenant("t".into())).await?;

    ops.erase_key("whole").await?;
    ops.erase_key("fields").field("label").await?;
    ops.replay("s").rerun().await?;
    ops.pause_tenant("s", "paused").await?;
    ops.set_rate_limit("s", RateScope::Tenant("t".into()), Some(Rate::new(500, SECOND))).await?;
    publish_for(bus, "paused", ["paused1"]).await?;
    db.collection("relaybus_intake").insert_one(arrival("intake1")).await?;
    Ok(())
}

async fn finish(db: &TestDatabase) -> Test {
    let (kit, outbox) = open(db, start() + DAY).await?;
    let (ops, log) = (kit.bus().operator(), Log::default());
    assert_eq!(ops.retention().await?.finished, Some(9 * DAY));
    assert_eq!(ops.schedules().await?.items.len(), 2);
    let intake = ops.intake(None).await?;
    assert_eq!((intake.waiting, intake.set_aside), (1, 1));
    let tenants = ops.stats("s").await?.tenants;
    assert!(
        tenants.iter().any(|it| it.paused)
            && tenants.iter().any(|it| it.rate_limit == Some(Rate::new(500, SECOND)))
    );
    assert!(ops.events(&Events::all().key("whole")).await?.items[0].erased);

    kit.subscribe(by_pattern(&log)).await?;
    let work_off = async || {
        for _ in 0..3 {
            kit.drain().await?;
            kit.clock().advance(SECOND);
        }
        anyhow::Ok(log.sorted())
    };
    assert_eq!(work_off().await?, ["", "fired1", "intake1", "tick1", "timer1"]);
    ops.resume("s").await?;
    assert!(work_off().await?.contains(&"paused1".into()));

    assert!(outbox.send(hello("stub").idempotency_key("stub").build()?).await?.duplicate);
    let stats = outbox.stats().await?;
    assert_eq!((stats.cancelled, stats.pauses[0].since), (1, Some(start() + 3 * MINUTE)));
    assert!(outbox.trail(About::Correlation("c".into())).await?[1].by_operator);
    let waiting = &outbox.list(JobState::Queued).await?.items[0];
    assert_eq!(outbox.why(waiting).await?[0].kind, ObstacleKind::MailNeedsWorker);
    Ok(())
}

#[tokio::test]
async fn format_2_opens_whole_and_drains() -> Test {
    finish(&load(include_str!("../../fixtures/format-2/additions.json")).await?).await
}

#[tokio::test]
async fn what_is_stored_today_does_the_same() -> Test {
    finish(&play(scene, "additions.json").await?).await
}
