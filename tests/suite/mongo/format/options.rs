//! Unsealed mail with every field, and what only options, crashes and operators leave behind.

use mongodb::ClientSession;
use mongodb::bson::{DateTime, oid::ObjectId};
use serde::{Deserialize, Serialize};

use super::*;
use crate::mail::hello;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Odd {
    number: u64,
    id: ObjectId,
    at: DateTime,
}

impl Event for Odd {
    const NAME: &str = "odd";
}

/// The first is stored as a document, and the second as text.
fn odd_ones() -> [Odd; 2] {
    let id = ObjectId::from_bytes([9; 12]);
    let at = DateTime::from(start());
    [1, u64::MAX].map(|number| Odd { number, id, at })
}

fn full_mail() -> Mail {
    let mail = Mail::template("hi", &serde_json::json!({ "name": "Zoë" })).locale("de");
    let mail = mail.to("a@example.com").cc(("B", "b@example.com")).bcc("c@example.com");
    let mail = mail.reply_to("d@example.com").subject("full").header("X-Order", "7");
    let mail = mail.attach(Attachment::bytes("a.png", "image/png", "png").inline("logo"));
    let mail = mail.attach(Attachment::reference("b.txt", "text/plain", "fetched"));
    let mail = mail.idempotency_key("full").priority(Priority::Low);
    mail.expires_at(start() + 9 * DAY).max_attempts(7).build().unwrap()
}

struct App {
    kit: TestBus<ClientSession>,
    outbox: Outbox,
    /// Another queue, whose ids are derived with a secret.
    secret: Outbox,
    transport: MemoryTransport,
}

impl App {
    async fn on(db: &TestDatabase, time: SystemTime) -> anyhow::Result<Self> {
        let clock = ManualClock::at(time);
        let builder =
            || Outbox::builder(MongoOutbox::new(db).clock(clock.clone())).sender("s@example.com");
        Ok(Self {
            outbox: builder().await?,
            secret: builder().queue("secret").id_secret(&[6; 32]).await?,
            kit: TestBus::new(MongoEventStore::new(db), clock).await?,
            transport: MemoryTransport::new(),
        })
    }

    async fn send_mail(&self) -> anyhow::Result<Report> {
        let templates = Templates::embedded([("de/hi.txt", "Hallo {{ name }}")])?;
        let worker = self.outbox.worker(self.transport.clone()).templates(templates);
        let worker = worker.attachments(async |reference: String, _| Ok(reference.into()));
        Ok(Worker::from(worker.rate_limit(1, HOUR)).drain().await?)
    }
}

fn keyed_mail() -> Mail {
    hello("keyed").idempotency_key("k").build().unwrap()
}

async fn scene(db: &TestDatabase) -> Test {
    let app = App::on(db, start()).await?;
    let log = Log::default();
    let bus = app.kit.bus();
    let ops = app.kit.bus().operator();
    let clock = app.kit.clock();
    publish(bus, ["purged1"]).await?;
    clock.advance(MINUTE);
    assert_eq!(ops.purge(Retention::new(SECOND, SECOND)).await?.events, 1);

    let worker = || {
        let hanging = Subscriber::new("s.v2", log.clone()).on(async |log: Log, e: Note, _| {
            log.push(e.label);
            std::future::pending().await
        });
        let all = hanging.on(async |_, _: Memo, _| Ok(())).on(async |_, _: Odd, _| Ok(()));
        bus.worker().subscribe(all).without_purge()
    };
    drop(worker().subscribe(recorder("gone", &log)).register().await?);
    ops.pause_event_type("s.v2", "odd").await?;
    ops.remove("gone").await?;
    bus.transaction(async |tx| tx.publish_all(odd_ones()).await).await?;
    publish(bus, ["crashed1"]).await?;
    for calls in [1, 2] {
        let running = Running::start(worker().register().await?);
        log.reaches(calls).await;
        running.crash().await;
        clock.advance(MINUTE);
    }
    ops.pause_event_type("s.v2", "note").await?;
    worker().register().await?.drain().await?;
    ops.remove_event_type("s.v2", "memo").await?;

    drop(bus.worker().subscribe(recorder("late", &log).with_history()).register().await?);
    let has_begun = doc! { "subscribers.late.gate.plan": { "$exists": true } };
    let plans =
        async || collection(db, "subscriptions").count_documents(has_begun.clone()).await.ok();
    // So soon after a registration, a replay first waits for slow publishers.
    tokio::select! {
        () = eventually(Some(1), plans) => {}
        _ = ops.replay("late").since(UNIX_EPOCH).with_effects() => panic!("it was not cut off"),
    }

    app.secret.send(keyed_mail()).await?;
    app.secret.pause(Scope::Queue).await?;
    app.outbox.send(full_mail()).await?;
    let mut refusal = SendError::new(SendErrorKind::Temporary, "later");
    refusal.refused.push(("b@example.com".into(), SendError::new(SendErrorKind::Rejected, "no")));
    app.transport.fail_next(refusal.retry_after(HOUR));
    assert_eq!(app.send_mail().await?.retried, 1);
    Ok(())
}

async fn finish(db: &TestDatabase) -> Test {
    let app = App::on(db, start() + DAY).await?;
    finish_events(&app.kit).await?;
    finish_mail(&app).await
}

async fn finish_events(kit: &TestBus<ClientSession>) -> Test {
    let ops = kit.bus().operator();
    let log = Log::default();
    let late = Log::default();
    assert_eq!(ops.subscribers().await?, ["late", "s.v2"]);
    assert_eq!(ops.retained().await?.purged_through, Some(start()));
    let crashed = ops.list(&Deliveries::of("s.v2").key("crashed")).await?.items.remove(0);
    assert_eq!((crashed.crashes, crashed.failures[0].code.as_str()), (1, "crash"));

    let odd = async |log: Log, e: Odd, _| {
        log.push(format!("{e:?}"));
        Ok(())
    };
    kit.subscribe(recorder("s.v2", &log).on(odd)).await?;
    kit.subscribe(recorder("late", &late)).await?;
    kit.bus().transaction(async |tx| tx.publish(memo("removed1")).await).await?;
    assert_eq!(kit.drain().await?.completed, 0, "the pauses and the gate hold");

    kit.clock().advance(HOUR);
    ops.resume("s.v2").await?;
    assert_eq!(ops.resume_replay("late").await?.added, 1);
    kit.drain().await?;
    let expected = odd_ones().map(|it| format!("{it:?}"));
    assert_eq!(BTreeSet::from_iter(log.all()), expected.into_iter().chain(late.all()).collect());
    assert_eq!((late.all(), ops.stats("s.v2").await?.pending), (series("crashed", 1), 0));
    Ok(())
}

async fn finish_mail(app: &App) -> Test {
    assert!(app.secret.send(keyed_mail()).await?.duplicate);
    let paused = Worker::from(app.secret.worker(app.transport.clone()));
    assert_eq!(paused.drain().await?.completed, 0);

    let again = app.outbox.send(full_mail()).await?;
    let job = app.outbox.get(again.id).await?.unwrap();
    assert_eq!(
        (again.duplicate, job.priority, job.expires_at, job.max_attempts),
        (true, Priority::Low, Some(start() + 9 * DAY), Some(7))
    );
    assert_eq!(app.send_mail().await?.completed, 1);
    let sent = app.transport.sent().remove(0);
    assert_eq!(sent.recipients, ["a@example.com", "c@example.com"]);
    assert_eq!(sent.text.as_deref(), Some("Hallo Zoë"));
    assert_eq!(sent.attachments[1].bytes, b"fetched");
    let mime = String::from_utf8(sent.to_mime())?;
    for part in ["Subject: full", "X-Order: 7", "b@example.com", "d@example.com", "<logo>"] {
        assert!(mime.contains(part), "{part}");
    }
    Ok(())
}

#[tokio::test]
async fn format_1_opens_whole_and_drains() -> Test {
    finish(&load(include_str!("../../fixtures/format-1/options.json")).await?).await
}

#[tokio::test]
async fn format_2_opens_whole_and_drains() -> Test {
    finish(&load(include_str!("../../fixtures/format-2/options.json")).await?).await
}

#[tokio::test]
async fn what_is_stored_today_does_the_same() -> Test {
    finish(&play(scene, "options.json").await?).await
}
