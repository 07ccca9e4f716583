//! The intake.

use std::time::{SystemTime, UNIX_EPOCH};

use mongodb::bson::oid::ObjectId;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{self, Binary, Bson, DateTime, Decimal128, Document, RawDocumentBuf, doc};
use mongodb::{ClientSession, Collection};
use relaybus::testing::TestDatabase;
use relaybus::*;
use serde::Deserialize;

use crate::support::*;

struct Dock {
    db: TestDatabase,
    bus: RelayBus,
    intake: Collection<Document>,
    log: Log,
}

impl Dock {
    async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        let (bus, intake) = (RelayBus::mongo(&db).await?, db.collection("relaybus_intake"));
        Ok(Self { db, bus, intake, log: Log::default() })
    }

    /// In a process of its own.
    async fn worker(&self) -> Result<Worker> {
        RelayBus::mongo(&self.db)
            .await?
            .worker()
            .subscribe(recorder("s", &self.log))
            .register()
            .await
    }

    async fn begin(&self) -> anyhow::Result<ClientSession> {
        let mut session = self.db.client().start_session().await?;
        session.start_transaction().await?;
        Ok(session)
    }
}

#[tokio::test]
async fn only_what_commits_is_adopted_also_if_it_appears_behind_what_has_been() -> Test {
    let dock = Dock::new().await?;
    let worker = dock.worker().await?;
    let (mut slow, mut doomed) = (dock.begin().await?, dock.begin().await?);
    dock.intake.insert_one(arrival("slow1")).session(&mut slow).await?;
    dock.intake.insert_one(arrival("doomed1")).session(&mut doomed).await?;
    dock.intake.insert_one(arrival("quick1")).await?;
    assert_eq!(dock.bus.operator().intake(Some("quick")).await?.waiting, 1);
    worker.drain().await?;
    slow.commit_transaction().await?;
    doomed.abort_transaction().await?;
    worker.drain().await?;
    assert_eq!(dock.log.all(), ["quick1", "slow1"]);
    assert_eq!(dock.bus.operator().intake(None).await?, Intake::default());
    Ok(())
}

#[tokio::test]
async fn writers_that_conflict_come_out_once_and_in_order_through_two_adopters() -> Test {
    let dock = Dock::new().await?;
    let counters = dock.db.collection::<Document>("counters");
    counters.insert_one(doc! { "_id": "a", "n": 0 }).await?;
    let workers = [Running::start(dock.worker().await?), Running::start(dock.worker().await?)];
    let tries = Log::default();
    let write = async |_| {
        for _ in 0..15 {
            let insert_first = dock.bus.transaction(async |tx| {
                tries.push("try");
                let n = counters
                    .find_one(doc! {})
                    .session(tx.session())
                    .await?
                    .unwrap()
                    .get_i32("n")?
                    + 1;
                // An id that sorts the other way round.
                let document = with(arrival(&format!("a{n}")), doc! { "_id": -n });
                dock.intake.insert_one(document).session(tx.session()).await?;
                counters
                    .update_one(doc! {}, doc! { "$set": { "n": n } })
                    .session(tx.session())
                    .await?;
                anyhow::Ok(())
            });
            insert_first.await?;
        }
        anyhow::Ok(())
    };
    futures::future::try_join_all((0..4).map(write)).await?;
    dock.log.reaches(60).await;
    futures::future::join_all(workers.map(Running::stop)).await;
    assert!(tries.all().len() > 60, "the writers never conflicted");
    assert_eq!(dock.log.all(), series("a", 60));
    Ok(())
}

#[tokio::test]
async fn a_key_that_is_locked_holds_up_no_other_and_keeps_its_order() -> Test {
    let dock = Dock::new().await?;
    let worker = dock.worker().await?;
    let mut holder = dock.begin().await?;
    dock.bus.join(&mut holder).publish(note("locked0")).await?;
    let labels = series("locked", 1100).into_iter().chain(series("free", 3));
    dock.intake.insert_many(labels.map(|label| arrival(&label))).await?;
    eventually(series("free", 3), async || worker.drain().await.map(|_| dock.log.all()).unwrap())
        .await;
    holder.abort_transaction().await?;
    worker.drain().await?;
    assert_eq!(dock.log.of_key("locked"), series("locked", 1100));
    Ok(())
}

#[tokio::test]
async fn what_drivers_write_arrives_as_a_typed_handler_expects_it() -> Test {
    #[derive(Debug, PartialEq, Deserialize)]
    struct Line {
        at: DateTime,
        price: Decimal128,
    }

    #[derive(Debug, PartialEq, Deserialize)]
    struct Rich {
        cents: i64,
        count: u8,
        ratio: f64,
        id: ObjectId,
        id_as_text: String,
        uuid: bson::Uuid,
        at: DateTime,
        at_as_text: String,
        at_as_time: SystemTime,
        total_as_text: String,
        lines: Vec<Line>,
    }

    let dock = Dock::new().await?;
    let (id, uuid, at) = (ObjectId::new(), bson::Uuid::new(), DateTime::from_millis(1_500));
    let price: Decimal128 = "12.50".parse()?;
    let payload = doc! {
        "cents": 5e9, "count": 7_i64, "ratio": 2.0, "id": id, "id_as_text": id, "uuid": uuid,
        "at": at, "at_as_text": at, "at_as_time": at, "total_as_text": price,
        "lines": vec![doc! { "at": at, "price": price }; 100],
    };
    let expected = Rich {
        cents: 5_000_000_000,
        count: 7,
        ratio: 2.0,
        id,
        id_as_text: id.to_hex(),
        uuid,
        at,
        at_as_text: "1970-01-01T00:00:01.5Z".into(),
        at_as_time: UNIX_EPOCH + 1500 * MILLI,
        total_as_text: "12.50".into(),
        lines: (0..100).map(|_| Line { at, price }).collect(),
    };
    let typed = Subscriber::new("s", dock.log.clone()).on_matching(
        "note",
        async |log: Log, e: Rich, cx: Context| {
            log.push(format!("{e:?}"));
            log.push(format!(
                "{} {:?} {:?} {:?}",
                cx.event_id(),
                cx.key(),
                cx.tenant(),
                cx.headers()
            ));
            Ok(())
        },
    );
    let worker = dock.bus.worker().subscribe(typed).register().await?;
    let envelope = doc! { "payload": payload, "id": id, "key": 5e9, "tenant": uuid, "headers": { "via": "py" }, "__v": 0 };
    dock.intake.insert_one(with(arrival("1"), envelope)).await?;
    assert_eq!(dock.bus.operator().intake(Some("5000000000")).await?.waiting, 1);
    worker.drain().await?;
    let envelope = format!(r#"{id} Some("5000000000") Some("{uuid}") {{"via": "py"}}"#);
    assert_eq!(
        dock.log.all(),
        [format!("{expected:?}"), envelope],
        "{:?}",
        deliveries(&dock.bus).await
    );
    Ok(())
}

#[tokio::test]
async fn a_malformed_document_is_refused_or_set_aside_and_can_be_repaired() -> Test {
    let dock = Dock::new().await?;
    let worker = dock.worker().await?;
    let refused = [
        (doc! { "Key": "a" }, "\"Key\" is unknown"),
        (doc! { "type": "order placed" }, "only ASCII"),
        (doc! { "type": 7 }, "`type` is no text"),
        (doc! { "ts": DateTime::now() }, "Timestamp(0, 0)"),
        (doc! { "key": "" }, "invalid key"),
        (doc! { "key": ["a"] }, "`key` is no text"),
        (doc! { "headers": { "n": 1 } }, "`headers`"),
        (doc! { "payload": "x".repeat(2 * limits::PAYLOAD_BYTES) }, "store the bulk elsewhere"),
        (doc! { "_own": "x".repeat(2 * limits::PAYLOAD_BYTES) }, "store the bulk elsewhere"),
        (doc! { "key": DateTime::now() }, "`key` is no text"),
        (doc! { "tenant": "7".parse::<Decimal128>()? }, "`tenant` is no text"),
    ];
    let let_in = [
        (doc! { "payload": f64::NAN }, "NaN"),
        (doc! { "payload": Bson::MaxKey }, "MaxKey"),
        (doc! { "key": 1.5 }, "`key` is no text"),
        (doc! { "id": "taken" }, "other content"),
        (
            doc! { "key": Binary { subtype: BinarySubtype::UuidOld, bytes: vec![7; 16] } },
            "`uuidRepresentation`",
        ),
    ];
    let taken = with(arrival("1"), doc! { "id": "taken" });
    dock.intake.insert_many([&taken, &taken]).await?;
    for (n, (fault, _)) in (10..).zip(refused.iter().chain(&let_in)) {
        let document = with(with(arrival("2"), doc! { "_id": n }), fault.clone());
        let is_refused = dock.intake.insert_one(&document).await.is_err();
        assert_eq!(is_refused, n < 21, "{fault:.100}");
        if is_refused {
            dock.intake.insert_one(&document).bypass_document_validation(true).await?;
        }
    }
    dock.intake.insert_one(arrival("3")).await?;
    worker.drain().await?;
    assert_eq!(dock.log.sorted(), ["1", "3"]);
    let intake = dock.bus.operator().intake(None).await?;
    assert_eq!((intake.waiting, intake.set_aside), (0, 16));
    for (n, (_, cause)) in (10..).zip(refused.iter().chain(&let_in)) {
        let found = intake.examples.iter().find(|it| it.id == n.to_string()).unwrap();
        assert!(found.reason.contains(cause), "{found:?}");
    }

    dock.intake
        .update_one(doc! { "_id": 10 }, doc! { "$unset": { "Key": "", "setAside": "" } })
        .await?;
    assert_eq!(worker.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn an_insert_before_any_set_up_is_kept_and_later_ones_are_checked() -> Test {
    let db = test_database().await?;
    let (intake, log) = (db.collection("relaybus_intake"), Log::default());
    intake.insert_one(arrival("1")).await?;
    RelayBus::mongo(&db)
        .await?
        .worker()
        .subscribe(recorder("s", &log))
        .register()
        .await?
        .drain()
        .await?;
    assert_eq!(log.all(), ["1"]);
    assert!(intake.insert_one(doc! { "type": "note" }).await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_payment_that_waits_in_the_intake_still_cancels_its_timer() -> Test {
    let dock = Dock::new().await?;
    let saga = TxSubscriber::new("s", dock.log.clone())
        .on(async |_, e: Note, _, tx: &mut Tx| match e.label.as_str() {
            "a1" => Ok(tx.set_timer("overdue", 2 * SECOND, memo("a")).await?),
            _ => Ok(tx.cancel_timer("overdue", "a").await.map(drop)?),
        })
        .on(async |log: Log, _: Memo, _, _: &mut Tx| {
            log.push("overdue");
            Ok(())
        });
    let worker = dock.bus.worker().subscribe(saga).register().await?;
    publish(&dock.bus, ["a1"]).await?;
    worker.drain().await?;
    dock.intake.insert_one(arrival("a2")).await?;
    tokio::time::sleep(2 * SECOND).await;
    worker.drain().await?;
    let memos = dock.bus.operator().events(&Events::all().event_type(Memo::NAME)).await?.items;
    assert!(dock.log.all().is_empty() && memos.is_empty());
    Ok(())
}

#[tokio::test]
async fn the_largest_document_can_be_set_aside_and_set_up_adds_a_missing_validator() -> Test {
    let dock = Dock::new().await?;
    let worker = dock.worker().await?;
    let padded = |bytes| with(arrival("a1"), doc! { "_id": 1, "payload": "x".repeat(bytes) });
    let mut empty = Vec::new();
    padded(0).to_writer(&mut empty)?;
    let room = limits::PAYLOAD_BYTES + 2 * limits::HEADER_BYTES - empty.len();
    assert!(dock.intake.insert_one(padded(room + 1)).await.is_err());
    dock.intake.insert_many([padded(room), arrival("b2")]).await?;
    worker.drain().await?;
    assert_eq!(dock.log.all(), ["b2"]);
    assert_eq!(dock.bus.operator().retry_set_aside(SetAsideFilter::All).await?, 1);

    dock.db.run_command(doc! { "collMod": "relaybus_intake", "validator": {} }).await?;
    dock.intake.insert_one(doc! {}).await?;
    MongoEventStore::new(&dock.db).setup().await?;
    assert!(dock.intake.insert_one(doc! {}).await.is_err());
    Ok(())
}

#[tokio::test]
async fn many_locked_keys_hold_up_no_other() -> Test {
    let dock = Dock::new().await?;
    let locked = spread("z", 12);
    let worker = dock.bus.worker().subscribe(recorder("s", &dock.log)).lease(SECOND);
    let worker = worker.register().await?;
    let mut session = dock.begin().await?;
    dock.bus.join(&mut session).publish_all(locked.iter().map(note)).await?;
    dock.intake.insert_many(locked.iter().map(|it| arrival(it)).chain([arrival("a1")])).await?;
    let _running = Running::start(worker);
    dock.log.reaches(1).await;
    session.commit_transaction().await?;
    dock.log.reaches(25).await;
    assert_eq!(dock.log.all()[0], "a1");
    Ok(())
}

fn bytes_of(document: &Document) -> Vec<u8> {
    let mut bytes = Vec::new();
    document.to_writer(&mut bytes).unwrap();
    bytes
}

#[tokio::test]
async fn a_repaired_document_takes_its_place_before_those_that_it_held_back() -> Test {
    let dock = Dock::new().await?;
    let (worker, ops) = (dock.worker().await?, dock.bus.operator());
    let placed = with(arrival("a1"), doc! { "payload": { "label": "a1", "total": f64::NAN } });
    let id = dock.intake.insert_one(placed).await?.inserted_id;
    dock.intake.insert_one(arrival("a2")).await?;
    worker.drain().await?;
    assert_eq!(dock.log.all(), [""; 0]);
    dock.intake.update_one(doc! { "_id": &id }, doc! { "$set": { "payload.total": 12 } }).await?;
    let bare = format!(" {} ", id.as_object_id().unwrap());
    assert_eq!(ops.retry_set_aside(SetAsideFilter::Id(bare)).await?, 1);
    worker.drain().await?;
    assert_eq!(dock.log.all(), ["a1", "a2"]);
    Ok(())
}

#[tokio::test]
async fn what_release_2_has_set_aside_holds_nothing_back() -> Test {
    let dock = Dock::new().await?;
    let worker = dock.worker().await?;
    dock.intake
        .insert_many([with(arrival("a1"), doc! { "setAside": "it holds NaN" }), arrival("a2")])
        .await?;
    dock.bus.transaction(async |tx| tx.set_timer("t", SystemTime::now(), note("a3")).await).await?;
    eventually(["a2", "a3"].map(String::from).to_vec(), async || {
        worker.drain().await.map(|_| dock.log.sorted()).unwrap()
    })
    .await;
    let intake = dock.bus.operator().intake(Some("a")).await?;
    assert!(intake.obstacles.is_empty() && !intake.examples[0].holds_key, "{intake:?}");
    Ok(())
}

#[tokio::test]
async fn a_document_that_cannot_be_read_or_cannot_grow_is_set_aside_like_any_other() -> Test {
    const LARGEST: usize = 16 * 1024 * 1024;
    let dock = Dock::new().await?;
    let (worker, ops) = (dock.worker().await?, dock.bus.operator());
    let broken = |fields| {
        let mut bytes = bytes_of(&with(with(doc! { "_id": 1 }, arrival("a1")), fields));
        let at = bytes.windows(4).position(|it| it == b"????").unwrap();
        bytes[at] = 0xff;
        RawDocumentBuf::from_bytes(bytes).unwrap()
    };
    let unreadable = [broken(doc! { "_id": "????" }), broken(doc! { "key": "????" })];
    let mut insert = mongodb::bson::rawdoc! { "insert": "relaybus_intake" };
    insert.append("documents", mongodb::bson::RawArrayBuf::from_iter(unreadable));
    assert_eq!(dock.db.run_raw_command(insert).await?.get_i32("n"), Ok(2));
    let padded = |bytes| with(arrival("b1"), doc! { "_id": 2, "payload": "x".repeat(bytes) });
    let largest = padded(LARGEST - bytes_of(&padded(0)).len());
    let admin = doc! { "collMod": "relaybus_intake", "validator": {} };
    dock.db.run_command(admin).await?;
    dock.intake.insert_one(largest).await?;
    dock.intake.insert_many(["a2", "b2", "c1"].map(arrival)).await?;
    worker.drain().await?;
    assert_eq!(dock.log.all(), ["c1"]);

    let intake = ops.intake(None).await?;
    assert_eq!((intake.held, intake.set_aside), (2, 3));
    for document in intake.examples {
        let cause = if document.id == "2" { "too large" } else { "UTF-8" };
        assert!(document.reason.contains(cause), "{document:?}");
        assert_eq!(ops.discard_set_aside(SetAsideFilter::Id(document.id)).await?, 1);
    }
    worker.drain().await?;
    assert_eq!(dock.log.sorted(), ["a2", "b2", "c1"]);
    Ok(())
}

#[tokio::test]
async fn an_upsert_is_refused_and_what_mongoose_inserts_is_an_event() -> Test {
    let dock = Dock::new().await?;
    let upsert =
        || dock.intake.update_one(doc! { "_id": 1 }, doc! { "$set": arrival("a1") }).upsert(true);
    let refusal = upsert().await.unwrap_err();
    assert!(format!("{refusal:?}").contains("an upsert does not get"), "{refusal:?}");
    upsert().bypass_document_validation(true).await?;

    let now = DateTime::now();
    let mut of_mongoose =
        with(arrival("b1"), doc! { "id": "m", "createdAt": now, "updatedAt": now, "__v": 0 });
    of_mongoose.remove("payload");
    dock.intake.insert_one(of_mongoose).await?;
    dock.bus.worker().register().await?.drain().await?;
    let ops = dock.bus.operator();
    assert_eq!(ops.event("m").await?.unwrap().payload.as_deref(), Some("{}"));
    assert!(ops.intake(None).await?.examples[0].reason.contains("as an upsert leaves it"));
    Ok(())
}
