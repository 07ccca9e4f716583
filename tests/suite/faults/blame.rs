//! A failure of the database costs a transactional handler no attempt.

use std::time::Duration;

use futures::TryStreamExt;

use super::proxy::{Link, Proxy};
use super::*;
use crate::records::{pending, queue};

const TIMEOUT: Duration = Duration::from_secs(3);

/// What the handlers of a subscriber and of a record queue share. Each has one attempt, and
/// writes its note after the log says `go`, unless that says `write first`.
#[derive(Clone)]
struct Writer {
    writes: Collection<Note>,
    log: Log,
}

impl Writer {
    async fn write(self, note: Note, tx: &mut Tx) -> HandlerResult {
        let writes_first = self.log.count("write first") > 0;
        if writes_first {
            self.writes.insert_one(&note).session(tx.session()).await?;
        }
        self.log.push(&note.label);
        self.log.has("go").await;
        if !writes_first {
            self.writes.insert_one(&note).session(tx.session()).await?;
        }
        Ok(())
    }
}

/// Starts a worker on `db`, and waits until the handlers of one event and one record have begun.
async fn start(stage: &Stage, db: &Database, log: &Log) -> anyhow::Result<(Running, Log)> {
    let writer = Writer { writes: db.collection("writes"), log: log.clone() };
    let (bus, once) = (RelayBus::mongo(db).await?, || Retry::fixed(MILLI).attempts(1));
    let events = TxSubscriber::new("s", writer.clone())
        .on(async |writer: Writer, note, _, tx| writer.write(note, tx).await)
        .retry(once())
        .timeout(TIMEOUT);
    let records = queue(&db.collection("notes"))
        .tx_worker(&bus, writer, async |writer: Writer, note, _, tx| writer.write(note, tx).await)
        .retry(once())
        .timeout(TIMEOUT);
    let (worker, errors) = watched(bus.worker().subscribe(events).register().await?.and(records));
    stage.db.create_collection("writes").await?;
    stage.db.collection("notes").insert_one(pending("record")).await?;
    publish(&stage.bus, ["event"]).await?;
    let running = Running::start(worker);
    log.has("event").await;
    log.has("record").await;
    Ok((running, errors))
}

async fn assert_both_take_effect_once(stage: &Stage, running: Running) {
    let writes = stage.db.collection::<Document>("writes");
    eventually(2, async || writes.count_documents(doc! {}).await.unwrap()).await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.retried, report.dead), (2, 0, 0));
    assert_eq!(states(&stage.bus).await, [(DeliveryState::Completed, 1)]);
}

#[tokio::test]
async fn connections_that_drop_past_the_deadline_cost_no_attempt() -> Test {
    let stage = Stage::new().await;
    let dropping = doc! { "failCommands": ["insert"], "closeConnection": true };
    stage.fail(i32::MAX, dropping.clone()).await;
    let log = Log::default();
    let (running, errors) = start(&stage, &stage.victims_db, &log).await?;
    log.push("go");
    let deadlines = |all: &[String]| all.iter().filter(|it| it.contains("did not commit")).count();
    errors.until(|all| deadlines(all) >= 4).await;
    stage.fail(0, dropping).await;
    assert_both_take_effect_once(&stage, running).await;
    Ok(())
}

#[tokio::test]
async fn a_handler_that_waits_in_vain_for_a_silent_database_spends_no_attempt() -> Test {
    let stage = Stage::new().await;
    let proxy = Proxy::to(stage.server.port().unwrap()).await;
    let db = connect(&format!("mongodb://127.0.0.1:{}/?directConnection=true", proxy.port)).await;
    let log = Log::default();
    let (running, errors) = start(&stage, &db, &log).await?;
    proxy.set(Link::Silent);
    log.push("go");
    tokio::time::sleep(TIMEOUT + 2 * SECOND).await;
    proxy.set(Link::Down);
    tokio::time::sleep(100 * MILLI).await;
    proxy.set(Link::Up);
    assert_both_take_effect_once(&stage, running).await;
    assert!(log.count("event") > 1 && log.count("record") > 1, "{:?}", log.all());
    assert!(
        errors.all().iter().any(|it| it.contains("not answer within 1s")),
        "{:?}",
        errors.all()
    );
    Ok(())
}

#[tokio::test]
async fn a_connection_that_drops_after_the_handler_costs_no_attempt() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (running, _) = start(&stage, &stage.victims_db, &log).await?;
    let dropping = on_deliveries(doc! { "failCommands": ["find"], "closeConnection": true });
    let fault = stage.fail(6, dropping).await;
    log.push("go");
    fault.reached(6).await;
    assert_both_take_effect_once(&stage, running).await;
    assert!(log.count("event") > 1, "{:?}", log.all());
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_the_server_ends_after_the_handler_is_run_again() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    log.push("write first");
    let (running, _) = start(&stage, &stage.victims_db, &log).await?;
    let (admin, mut ids) = (stage.db.client().database("admin"), Vec::new());
    let open_transactions = async || {
        let open = doc! { "$match": { "transaction": { "$exists": true } } };
        let open = admin.aggregate([doc! { "$currentOp": { "idleSessions": true } }, open]).await;
        let id = |it: Document| doc! { "id": it.get_document("lsid").unwrap().get("id") };
        ids = open.unwrap().map_ok(id).try_collect().await.unwrap();
        ids.len()
    };
    // A worker that has just started has a short one of its own.
    eventually(2, open_transactions).await;
    admin.run_command(doc! { "killSessions": ids }).await?;
    log.push("go");
    assert_both_take_effect_once(&stage, running).await;
    assert_eq!(log.count("event"), 2);
    Ok(())
}

#[tokio::test]
async fn a_query_that_is_killed_on_every_try_is_charged() -> Test {
    let stage = Stage::new().await;
    let killing = doc! { "failCommands": ["insert"], "errorCode": 11601 };
    stage.fail(i32::MAX, killing).await;
    let log = Log::default();
    let (running, _) = start(&stage, &stage.victims_db, &log).await?;
    log.push("go");
    eventually(vec![(DeliveryState::Held, 1)], async || states(&stage.bus).await).await;
    let notes = stage.db.collection::<Document>("notes");
    let failed = || notes.count_documents(doc! { "status": "failed" });
    eventually(1, async || failed().await.unwrap()).await;
    assert_eq!(running.stop().await.dead, 2);
    Ok(())
}
