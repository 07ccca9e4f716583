//! A failure of the database costs a transactional handler no attempt.

use super::proxy::{Link, Proxy};
use super::*;
use crate::records::{pending, queue};

/// What the handlers of a subscriber and of a record queue share. Each has one attempt, of a second.
#[derive(Clone)]
struct Writer {
    writes: Collection<Note>,
    log: Log,
}

impl Writer {
    async fn write(self, note: Note, tx: &mut Tx) -> HandlerResult {
        self.log.push(&note.label);
        self.log.has("go").await;
        self.writes.insert_one(note).session(tx.session()).await?;
        Ok(())
    }
}

/// Starts a worker on `db`, and waits until the handlers of one event and one record have begun.
async fn start(stage: &Stage, db: &Database) -> anyhow::Result<(Running, Log, Log)> {
    let log = Log::default();
    let writer = Writer { writes: db.collection("writes"), log: log.clone() };
    let (bus, once) = (RelayBus::mongo(db).await?, || Retry::fixed(MILLI).attempts(1));
    let events = TxSubscriber::new("s", writer.clone())
        .on(async |writer: Writer, note, _, tx| writer.write(note, tx).await)
        .retry(once())
        .timeout(SECOND);
    let records = queue(&db.collection("notes"))
        .tx_worker(&bus, writer, async |writer: Writer, note, _, tx| writer.write(note, tx).await)
        .retry(once())
        .timeout(SECOND);
    let (worker, errors) = watched(bus.worker().subscribe(events).register().await?.and(records));
    stage.db.create_collection("writes").await?;
    stage.db.collection("notes").insert_one(pending("record")).await?;
    publish(&stage.bus, ["event"]).await?;
    let running = Running::start(worker);
    log.reaches(2).await;
    Ok((running, log, errors))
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
    let (running, log, errors) = start(&stage, &stage.victims_db).await?;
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
    let (running, log, _) = start(&stage, &db).await?;
    proxy.set(Link::Silent);
    log.push("go");
    tokio::time::sleep(2500 * MILLI).await;
    proxy.set(Link::Down);
    tokio::time::sleep(100 * MILLI).await;
    proxy.set(Link::Up);
    assert_both_take_effect_once(&stage, running).await;
    assert!(log.count("event") > 1 && log.count("record") > 1, "{:?}", log.all());
    Ok(())
}

#[tokio::test]
async fn a_connection_that_drops_after_the_handler_costs_no_attempt() -> Test {
    let stage = Stage::new().await;
    let (running, log, _) = start(&stage, &stage.victims_db).await?;
    let dropping = on_deliveries(doc! { "failCommands": ["find"], "closeConnection": true });
    let fault = stage.fail(6, dropping).await;
    log.push("go");
    fault.reached(6).await;
    assert_both_take_effect_once(&stage, running).await;
    assert!(log.count("event") > 1, "{:?}", log.all());
    Ok(())
}
