//! Sealed events, judged by all that the database holds.

use relaybus::mail::AesGcm;
use relaybus::testing::{ManualClock, TestBus};
use serde_json::json;

use super::*;

const SECRET: &str = "Lovelace";

/// It seals with the first of these keys.
fn keys(keys: &[u8]) -> AesGcm {
    let first = AesGcm::new(&[keys[0]; 32]).unwrap();
    keys[1..].iter().fold(first, |all, key| all.or_open_with(&[*key; 32]).unwrap())
}

fn sealed(db: &TestDatabase, with: &[u8]) -> MongoEventStore {
    MongoEventStore::new(db).codec(keys(with))
}

fn secret(key: &str) -> Draft {
    Draft::json("note", json!({ "label": SECRET, "cents": 5 })).key(key).header("name", SECRET)
}

async fn send(bus: &RelayBus, draft: Draft) -> Result<Published> {
    bus.transaction(async |tx| tx.publish(draft).await).await
}

/// Writes down what it gets. It fails the key `dead` and defers the key `later`, with texts that quote the payload.
fn reader(log: &Log) -> AnySubscriber {
    let subscriber =
        Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, cx: Context| {
            let key = cx.key().unwrap_or_default();
            log.push(format!("{key} {} {}", e.label, cx.headers()["name"]));
            match key {
                "dead" => Err(HandlerError::fatal(e.label)),
                "later" => Err(HandlerError::unavailable(e.label)),
                _ => Ok(()),
            }
        });
    let log = log.clone();
    subscriber.on_dead_letter(async move |_, failure: Failure, _, _: &mut Tx| {
        log.push(format!("hook {}", failure.message));
        Ok(())
    })
}

/// Stores an event, a dead letter, a timer and a schedule.
async fn store_each_kind(kit: &TestBus<mongodb::ClientSession>) -> Test {
    kit.bus()
        .transaction(async |tx| {
            tx.publish_all([secret("event").id("1"), secret("dead").id("2")]).await?;
            tx.set_timer("t", HOUR, secret("timer")).await?;
            tx.set_schedule(Schedule::every("s", HOUR, secret("tick"))).await
        })
        .await?;
    Ok(kit.drain().await.map(drop)?)
}

async fn in_clear(db: &TestDatabase) -> usize {
    stored_text(db).await.unwrap().matches(SECRET).count()
}

fn heard(keys: &[&str]) -> Vec<String> {
    let entry = |key: &&str| {
        if *key == "hook" { format!("hook {SECRET}") } else { format!("{key} {SECRET} {SECRET}") }
    };
    keys.iter().map(entry).collect()
}

#[tokio::test]
async fn nothing_is_stored_in_clear_and_every_feature_works_as_before() -> Test {
    let (db, log) = (test_database().await?, Log::default());
    let kit = TestBus::new(sealed(&db, &[1]), ManualClock::new()).await?;
    let (bus, ops) = (kit.bus(), kit.bus().operator());
    kit.schedule(Schedule::every("declared", 3000 * DAY, secret("declared"))).await?;
    kit.subscribe(reader(&log)).await?;
    let fields =
        doc! { "key": "intake", "payload": { "label": SECRET }, "headers": { "name": SECRET } };
    collection(&db, "intake").insert_one(with(arrival("1"), fields)).await?;
    store_each_kind(&kit).await?;
    assert_eq!(in_clear(&db).await, 0);
    kit.clock().advance(HOUR);
    kit.drain().await?;
    assert_eq!(log.sorted(), heard(&["dead", "event", "hook", "intake", "tick", "timer"]));

    assert!(send(bus, secret("event").id("1")).await?.duplicate);
    let other = Draft::json("note", json!({ "label": "other" })).key("event").id("1");
    assert!(matches!(send(bus, other).await, Err(Error::IdReused { .. })));
    assert_eq!(ops.event("2").await?.unwrap().deliveries[0].failures[0].message, SECRET);
    assert!(ops.erase_key("dead").export().await?.matches(SECRET).count() == 3);

    assert_eq!(ops.erase_key("event").field("label").await?.events, 1);
    assert_eq!(ops.event("1").await?.unwrap().payload.unwrap(), r#"{"label":"","cents":5}"#);
    ops.replay("s").rerun().await?;
    kit.clock().advance(MINUTE);
    kit.drain().await?;
    assert_eq!(log.count(&format!("event  {SECRET}")), 1);
    send(bus, secret("later")).await?;
    kit.drain().await?;
    assert_eq!((log.count(&heard(&["later"])[0]), in_clear(&db).await), (1, 0));
    Ok(())
}

#[tokio::test]
async fn a_process_without_the_key_stores_nothing_and_fails_nothing() -> Test {
    let (db, earlier) = setup().await;
    let log = Log::default();
    let unaware = earlier.worker().subscribe(reader(&log)).register().await?;
    let standby = RelayBus::new(MongoEventStore::new(&db).standby_codec(keys(&[1]))).await?;
    let mistaken = RelayBus::new(MongoEventStore::new(&db).standby_codec(keys(&[2]))).await?;
    let bus = RelayBus::new(sealed(&db, &[1]).standby_codec(keys(&[2]))).await?;
    for store in [MongoEventStore::new(&db), sealed(&db, &[2])] {
        assert!(matches!(RelayBus::new(store).await, Err(Error::Sealed { .. })));
    }
    let keyless = RelayBus::new(MongoEventStore::new(&db).without_key()).await?;
    assert!(matches!(
        keyless.worker().subscribe(reader(&log)).register().await,
        Err(Error::Sealed { .. })
    ));
    for bus in [&earlier, &mistaken, &keyless] {
        assert!(matches!(send(bus, secret("a")).await, Err(Error::Sealed { .. })));
        let timer = bus.transaction(async |tx| tx.set_timer("t", HOUR, secret("a")).await);
        assert!(matches!(timer.await, Err(Error::Sealed { .. })));
    }
    send(&standby, secret("a").id("1")).await?;
    assert!(matches!(unaware.drain().await, Err(Error::Sealed { .. })));
    let record = keyless.operator().event("1").await?.unwrap();
    assert_eq!((record.sealed, record.payload, record.deliveries[0].attempts), (true, None, 0));

    // A worker that has only the old key leaves to others what the new one has sealed.
    let rotated = RelayBus::new(sealed(&db, &[2, 1])).await?;
    send(&rotated, secret("b").id("2")).await?;
    let report = bus.worker().subscribe(reader(&log)).register().await?.drain().await?;
    let waiting = bus.operator().event("2").await?.unwrap().deliveries.remove(0);
    assert_eq!((report.completed, waiting.state, waiting.attempts), (1, DeliveryState::Pending, 0));
    let running = Running::start(rotated.worker().subscribe(reader(&log)).register().await?);
    log.reaches(2).await;
    running.stop().await;
    assert_eq!((log.all(), in_clear(&db).await), (heard(&["a", "b"]), 0));

    let erase = || keyless.operator();
    assert!(
        erase()
            .erase_key("a")
            .field("label")
            .await
            .unwrap_err()
            .to_string()
            .contains("sealing keys")
    );
    assert_eq!(erase().erase_key("a").await?.events, 1);
    assert_eq!(
        collection(&db, "events").count_documents(doc! { "sealed": { "$exists": true } }).await?,
        1
    );
    Ok(())
}

/// Fails once it has sealed so many texts.
struct Failing(AesGcm, std::sync::atomic::AtomicI32);

#[async_trait::async_trait]
impl mail::Codec for Failing {
    async fn seal(&self, id: &mail::JobId, plain: &[u8]) -> Result<Vec<u8>, mail::CodecError> {
        if self.1.fetch_sub(1, std::sync::atomic::Ordering::Relaxed) <= 0 {
            return Err(mail::CodecError::Unavailable("the key server is away".into()));
        }
        self.0.seal(id, plain).await
    }

    async fn open(&self, id: &mail::JobId, sealed: &[u8]) -> Result<Vec<u8>, mail::CodecError> {
        self.0.open(id, sealed).await
    }
}

#[tokio::test]
async fn resealing_can_be_cut_off_and_retires_the_old_key() -> Test {
    let (db, log, clock) = (test_database().await?, Log::default(), ManualClock::new());
    let open = async |store| TestBus::new(store, clock.clone()).await;
    let clear = open(MongoEventStore::new(&db)).await?;
    clear.subscribe(reader(&log)).await?;
    store_each_kind(&clear).await?;
    publish_backlog(clear.bus(), series("", 150).into_iter().map(memo)).await?;
    let written = open(sealed(&db, &[1])).await?.bus().operator().reseal().await?;
    assert_eq!(
        ([written.events, written.timers, written.schedules], in_clear(&db).await),
        ([152, 1, 1], 0)
    );

    let cut_off = open(MongoEventStore::new(&db).codec(Failing(keys(&[2, 1]), 100.into()))).await?;
    assert!(cut_off.bus().operator().reseal().await.unwrap_err().to_string().contains("codec"));
    assert!(open(sealed(&db, &[2])).await.is_err(), "some events still have the old key");
    open(sealed(&db, &[2, 1])).await?.bus().operator().reseal().await?;
    assert!(open(sealed(&db, &[1])).await.is_err());

    let (kit, log) = (open(sealed(&db, &[2])).await?, Log::default());
    kit.subscribe(reader(&log)).await?;
    clock.advance(HOUR);
    kit.drain().await?;
    assert_eq!(
        (log.sorted(), kit.published::<Memo>().await.len()),
        (heard(&["tick", "timer"]), 150)
    );
    assert_eq!(
        kit.bus().operator().event("2").await?.unwrap().deliveries[0].failures[0].message,
        SECRET
    );
    Ok(())
}

#[tokio::test]
async fn a_failure_is_settled_without_its_text_while_the_codec_cannot_seal() -> Test {
    let (db, log) = (test_database().await?, Log::default());
    let publisher = RelayBus::new(sealed(&db, &[1])).await?;
    let bus = RelayBus::new(MongoEventStore::new(&db).codec(Failing(keys(&[1]), 0.into()))).await?;
    let worker = bus.worker().subscribe(reader(&log)).register().await?;
    send(&publisher, secret("dead").id("1")).await?;
    worker.drain().await?;
    let dead = bus.operator().event("1").await?.unwrap().deliveries.remove(0);
    assert_eq!(
        (dead.state, &dead.failures[0].message[..], in_clear(&db).await),
        (DeliveryState::Held, "sealed", 0)
    );
    Ok(())
}

#[tokio::test]
async fn a_standby_process_leaves_nothing_in_clear_that_it_began_before_the_sealing() -> Test {
    let db = test_database().await?;
    let standby = RelayBus::new(MongoEventStore::new(&db).standby_codec(keys(&[1]))).await?;
    let idle = RelayBus::new(MongoEventStore::new(&db).standby_codec(keys(&[1]))).await?;
    let mut session = db.client().start_session().await?;
    session.start_transaction().await?;
    standby.join(&mut session).publish(secret("a")).await?;
    let ops = RelayBus::new(sealed(&db, &[1])).await?.operator();
    let mut reseal = std::pin::pin!(ops.reseal());
    let early = tokio::time::timeout(std::time::Duration::from_secs(1), &mut reseal).await;
    assert!(early.is_err(), "it has not waited for the open transaction");
    session.commit_transaction().await?;
    assert_eq!((reseal.await?.events, in_clear(&db).await), (1, 0));
    assert_eq!(
        (idle.operator().erase_key("a").field("cents").await?.events, in_clear(&db).await),
        (1, 0)
    );

    collection(&db, "events").update_one(doc! {}, doc! { "$set": { "headers": SECRET } }).await?;
    assert!(ops.reseal().await.unwrap_err().to_string().contains("malformed"));
    ops.erase_key("a").await?;
    assert_eq!((ops.reseal().await?.events, in_clear(&db).await), (0, 0));
    Ok(())
}

#[tokio::test]
async fn sealed_contents_do_not_open_as_another_events() -> Test {
    let (db, log) = (test_database().await?, Log::default());
    let bus = RelayBus::new(sealed(&db, &[1])).await?;
    let worker = bus.worker().subscribe(reader(&log)).register().await?;
    for id in ["a", "b"] {
        send(&bus, secret(id).id(id)).await?;
    }
    let events = collection(&db, "events");
    let first = events.find_one(doc! { "_id": "a" }).await?.unwrap();
    events
        .update_one(doc! { "_id": "b" }, doc! { "$set": { "sealed": first.get("sealed") } })
        .await?;
    worker.drain().await?;
    assert_eq!(log.all(), heard(&["a"]));
    let why = format!("{:?}", bus.operator().why("s", "b").await?);
    assert!(why.contains("give every worker the key"), "{why}");
    Ok(())
}

#[cfg(feature = "dashboard")]
#[tokio::test]
async fn the_dashboard_opens_nothing_unless_it_is_told_to() -> Test {
    use tower::ServiceExt;

    let db = test_database().await?;
    let kit = TestBus::new(sealed(&db, &[1]), ManualClock::new()).await?;
    kit.subscribe(reader(&Log::default())).await?;
    store_each_kind(&kit).await?;
    let closed = || Dashboard::new(kit.bus()).behind_own_login();
    for (dashboard, opens) in [(closed(), false), (closed().open_sealed(), true)] {
        let router = dashboard.router();
        let mut shown = Vec::new();
        for path in [
            "event?id=1",
            "event?id=2",
            "why?key=dead",
            "dead",
            "deliveries?subscriber=s",
            "timers",
            "schedules",
            "stats",
        ] {
            let request =
                axum::http::Request::get(format!("/api/{path}")).header("host", "localhost");
            let answer = router.clone().oneshot(request.body(axum::body::Body::empty())?).await?;
            assert_eq!(answer.status(), 200, "{path}");
            let body = axum::body::to_bytes(answer.into_body(), usize::MAX).await?;
            shown.extend(String::from_utf8_lossy(&body).contains(SECRET).then_some(path));
        }
        assert!(if opens { shown.len() >= 4 } else { shown.is_empty() }, "{shown:?}");
    }
    Ok(())
}
