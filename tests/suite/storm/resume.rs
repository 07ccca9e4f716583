//! A killed worker's work goes on, although its transactions are open. A scene of the simulation judges how soon.

use std::process::Stdio;
use std::time::{Duration, Instant};

use mongodb::bson::{Document, doc};
use mongodb::{Collection, Database};
use relaybus::mail::Outbox;
use relaybus::testing::MongoServer;
use relaybus::*;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::app;
use crate::mail::{Gated, hello};
use crate::records::{pending, queue};
use crate::support::*;

const LEASE: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Work {
    counters: Collection<Document>,
    log: Log,
    hangs: bool,
}

impl Work {
    async fn count(self, name: &str, tx: Option<&mut Tx>) -> HandlerResult {
        if let Some(tx) = tx {
            let count = self.counters.update_one(doc! { "_id": name }, doc! { "$inc": { "n": 1 } });
            count.session(tx.session()).await?;
        }
        self.log.push(name);
        if self.hangs { std::future::pending().await } else { Ok(()) }
    }
}

async fn worker(db: &Database, log: &Log, hangs: bool) -> Result<Worker> {
    let bus = RelayBus::mongo(db).await?;
    let work = Work { counters: db.collection("counters"), log: log.clone(), hangs };
    let plain = Subscriber::new("plain", work.clone())
        .on(async |work: Work, _: Note, _| work.count("plain", None).await);
    let transactional = TxSubscriber::new("transactional", work.clone())
        .on(async |work: Work, _: Note, _, tx| work.count("event", Some(tx)).await);
    let records =
        queue(&db.collection("chores")).tx_worker(&bus, work, async |work: Work, _, _, tx| {
            work.count("record", Some(tx)).await
        });
    let transport = Gated { log: log.clone(), waits_at: if hangs { "prepare" } else { "" } };
    let mail = Outbox::mongo(db).await?.worker(transport);
    let events = bus.worker().subscribe(plain).subscribe(transactional).lease(LEASE).register();
    Ok(events.await?.and(records.lease(LEASE)).and(mail.lease(LEASE)))
}

#[tokio::test]
async fn work_resumes_after_a_kill_in_an_open_transaction() -> Test {
    let log = Log::default();
    if let Some(uri) = child_role() {
        let _running = Running::start(worker(&app::connect(&uri).await, &log, true).await?);
        log.reaches(4).await;
        eprintln!("hanging");
        tokio::time::sleep(PATIENCE).await;
        return Ok(());
    }
    let server = MongoServer::start_in_memory().await?;
    let db = app::connect(server.uri()).await;
    // So only the survivor can end those transactions.
    let patient = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 3600 };
    db.client().database("admin").run_command(patient).await?;
    let counters = db.collection::<Document>("counters");
    counters.insert_many([doc! { "_id": "event" }, doc! { "_id": "record" }]).await?;
    db.collection("chores").insert_one(pending("1")).await?;
    let survivor = worker(&db, &log, false).await?;
    publish(&RelayBus::mongo(&db).await?, ["a1"]).await?;
    app::outbox(&db).await?.send(hello("x").build()?).await?;

    let mut victim = child_process(server.uri()).stderr(Stdio::piped()).spawn()?;
    let said = BufReader::new(victim.stderr.take().unwrap()).lines().next_line().await?;
    victim.kill().await?;
    let killed = Instant::now();
    assert_eq!(said.as_deref(), Some("hanging"));
    // Beside those of its two handlers, the victim may have died in one of its own.
    let status = db.run_command(doc! { "serverStatus": 1 }).await?;
    assert!(status.get_document("transactions")?.get_i64("currentOpen")? >= 2);
    let running = Running::start(survivor);

    for step in ["plain", "event", "record", "hand over"] {
        log.has(step).await;
    }
    let pause = killed.elapsed();
    println!("all four kinds of work resumed after {pause:.1?}, at a lease of {LEASE:?}");
    assert_eq!(running.stop().await.completed, 4);
    assert_eq!(counters.count_documents(doc! { "n": 1 }).await?, 2);
    Ok(())
}
