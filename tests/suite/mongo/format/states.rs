//! Deliveries, sealed mail and audit entries in every state.

use mongodb::ClientSession;
use relaybus::mail::audit::{About, MongoAudit};

use super::*;
use crate::mail::{Gated, hello};

struct App {
    kit: TestBus<ClientSession>,
    outbox: Outbox,
    log: Log,
}

impl App {
    async fn on(db: &TestDatabase, time: SystemTime) -> anyhow::Result<Self> {
        let clock = ManualClock::at(time);
        let outbox =
            Outbox::builder(MongoOutbox::new(db).clock(clock.clone())).sender("shop@example.com");
        let outbox =
            outbox.codec(AesGcm::new(&[7; 32])?).signing_key(SigningKey::new("k", &[8; 32])?);
        let outbox = outbox.audit(MongoAudit::new(db)).await?;
        Ok(Self {
            kit: TestBus::new(MongoEventStore::new(db), clock).await?,
            outbox,
            log: Log::default(),
        })
    }

    fn mail(subject: &str) -> MailBuilder {
        hello(subject).idempotency_key(subject).correlation_id("all").tenant("t")
    }
}

/// Leaves deliveries, jobs and audit entries in every state.
async fn scene(db: &TestDatabase) -> Test {
    let App { kit, outbox, log } = App::on(db, start()).await?;
    let bus = kit.bus();
    let ops = kit.bus().operator();
    let moody = || {
        Subscriber::new("s", log.clone()).hold_key_when_dead().on(async |log: Log, e: Note, _| {
            match e.label.as_str() {
                "held1" | "1" => Err(HandlerError::fatal("no")),
                "retry1" => Err(HandlerError::retry_after(HOUR, "later")),
                "running1" => {
                    log.push("running");
                    std::future::pending().await
                }
                _ => Ok(()),
            }
        })
    };
    let trace =
        TraceContext::new("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", Some("a=b"))?;
    let drafts = || {
        let plain =
            ["held1", "held2", "1", "retry1", "done1"].map(|it| Draft::from(note(it)).id(it));
        let delayed = ["late1", "cancelled1"].map(|it| Draft::from(note(it)).id(it).delay(HOUR));
        let rich = Draft::from(memo("m1"))
            .id("m1")
            .header("h", "v")
            .trace(trace.clone())
            .causation_id("done1");
        Vec::from_iter(plain.into_iter().chain(delayed).chain([rich]))
    };
    kit.subscribe(moody()).await?;
    kit.subscribe(
        outbox
            .subscriber("mailer", ())
            .on(async |(), _: Memo, _| Ok(vec![App::mail("of m1").build()?])),
    )
    .await?;
    bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    bus.transaction(async |tx| tx.cancel("cancelled1").await).await?;
    kit.drain().await?;
    let park = doc! { "$set": { "lane": "parked" } };
    collection(db, "deliveries").update_one(doc! { "_id": "held2/s" }, park).await?;

    let transport = MemoryTransport::new();
    let mail = Worker::from(outbox.worker(transport.clone()));
    mail.drain().await?;
    for (subject, kind) in [
        ("failed", SendErrorKind::Rejected),
        ("unknown", SendErrorKind::Unknown),
        ("retried", SendErrorKind::Temporary),
    ] {
        transport.fail_next(SendError::new(kind, "no").retry_after(HOUR));
        outbox.send(App::mail(subject).build()?).await?;
        mail.drain().await?;
    }
    outbox.send(App::mail("sending").build()?).await?;
    publish(bus, ["running1"]).await?;
    let stuck = outbox.worker(Gated { log: log.clone(), waits_at: "hand over" });
    let running = Running::start(bus.worker().subscribe(moody()).register().await?.and(stuck));
    tokio::join!(log.has("running"), log.has("hand over"));
    running.crash().await;

    let attached = Attachment::bytes("a.txt", "text/plain", "attached");
    outbox.send(App::mail("queued").attach(attached).priority(Priority::High).build()?).await?;
    outbox.send(App::mail("scheduled").scheduled_at(start() + HOUR).build()?).await?;
    outbox.pause_for(Scope::Tenant("t".into()), MINUTE).await?;
    kit.clock().advance(MINUTE);
    ops.replay("mailer").rerun().await?;
    ops.pause("mailer").await?;
    drop(bus.worker().subscribe(recorder("gated", &log).with_history()).register().await?);
    Ok(())
}

/// Asserts that everything in the scene can be read, and worked off.
async fn finish(db: &TestDatabase) -> Test {
    let App { kit, outbox, log } = App::on(db, start() + DAY).await?;
    let ops = kit.bus().operator();
    let sent = MemoryTransport::new();
    let states = Vec::from_iter(deliveries(kit.bus()).await.iter().map(|it| it.state.as_str()));
    assert_eq!(
        states,
        ["dead", "cancelled", "completed", "held", "pending", "pending", "pending", "running"]
    );
    let event = ops.event("m1").await?.unwrap();
    assert_eq!(
        (event.headers["h"].as_str(), event.trace.unwrap().tracestate()),
        ("v", Some("a=b"))
    );
    assert_eq!(ops.event("retry1").await?.unwrap().deliveries[0].failures[0].message, "later");
    let trail = outbox.trail(About::Correlation("all".into())).await?;
    assert_eq!(BTreeSet::from_iter(trail.iter().map(|it| it.stage.as_str())).len(), 6);
    assert!(
        outbox.send(App::mail("failed").build()?).await?.duplicate,
        "ids and digests are the same"
    );

    let others = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    kit.subscribe(recorder("gated", &others)).await?;
    kit.subscribe(
        outbox
            .subscriber("mailer", ())
            .on(async |(), _: Memo, _| Ok(vec![hello("muted").build()?])),
    )
    .await?;
    kit.add(outbox.worker(sent.clone())).await;
    kit.drain().await?;
    assert_eq!((log.sorted().join(" "), others.all().len()), ("late1 retry1 running1".into(), 0));
    let subjects = || BTreeSet::from_iter(sent.sent().into_iter().map(|it| it.subject));
    assert_eq!(subjects(), ["queued", "retried", "scheduled"].map(String::from).into());

    kit.clock().advance(HOUR);
    ops.requeue(&Deliveries::all()).await?;
    ops.resume("mailer").await?;
    ops.replay("gated").await?;
    for state in [JobState::Failed, JobState::DeliveryUnknown] {
        for job in outbox.list(state).await?.items {
            outbox.resolve(job.id, Resolution::SendAgain).await?;
        }
    }
    kit.drain().await?;
    publish(kit.bus(), ["held3"]).await?;
    kit.drain().await?;
    assert_eq!((log.of_key("held"), others.of_key("held")), (series("held", 3), series("held", 3)));
    assert_eq!((sent.sent().len(), subjects().contains("muted")), (6, false));
    assert_eq!((ops.stats("mailer").await?.completed, ops.stats("s").await?.completed), (1, 8));
    Ok(())
}

#[tokio::test]
async fn format_1_opens_whole_and_drains() -> Test {
    finish(&load(include_str!("../../fixtures/format-1/states.json")).await?).await
}

#[tokio::test]
async fn format_2_opens_whole_and_drains() -> Test {
    finish(&load(include_str!("../../fixtures/format-2/states.json")).await?).await
}

#[tokio::test]
async fn what_is_stored_today_does_the_same() -> Test {
    finish(&play(scene, "states.json").await?).await
}
