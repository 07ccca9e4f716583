//! Faults of the database around the checkpoint.

use mongodb::event::EventHandler;
use mongodb::event::command::CommandEvent;
use mongodb::options::ClientOptions;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::{JobState, Jobs, Outbox, Scope, Smtp};
use relaybus::testing::ManualClock;

use super::commits::unconfirmed;
use super::*;
use crate::mail::{Gated, hello, script};

#[tokio::test]
async fn a_checkpoint_that_is_not_confirmed_hangs_up_and_leaves_no_doubt() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let outbox = Outbox::mongo(&stage.victims_db).sender("shop@example.com").await?;
    let id = outbox.send(hello("x").build()?).await?.id;
    let running = Running::start(outbox.worker(Gated { log: log.clone(), waits_at: "prepare" }));
    log.has("prepare").await;
    let fault = stage.fail(1, unconfirmed("update")).await;
    log.push("go");
    fault.reached(1).await;
    log.has("hand over").await;
    running.stop().await;
    assert_eq!(log.all(), ["prepare", "go", "hung up", "prepare", "hand over", "hung up"]);
    let job = outbox.get(&id).await?.unwrap();
    assert_eq!((job.state(), job.progress.attempts), (JobState::Accepted, 1));
    Ok(())
}

#[tokio::test]
async fn a_claim_costs_the_same_beside_any_backlog_and_a_mangled_job_fails_alone() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let outbox = Outbox::mongo(&stage.victims_db).sender("shop@example.com").await?;
    let later = hello("x").scheduled_at(std::time::SystemTime::now() + DAY).build()?;
    // In small batches, since a busy test server needs more than a write's time limit for a full one.
    for _ in 0..5 {
        outbox.send_all(vec![later.clone(); 100]).await?;
        outbox.send_all(vec![hello("x").tenant("paused").build()?; 100]).await?;
    }
    outbox.pause(Scope::Tenant("paused".into())).await?;
    let jobs = stage.db.collection::<Document>("relaybus_mail");
    for damage in [
        doc! { "attempts": "many", "bytes": "few" },
        doc! { "dueAt": null },
        doc! { "dueAt": "soon" },
        doc! { "lane": 7 },
    ] {
        let id = outbox.send(hello("x").build()?).await?.id;
        jobs.update_one(doc! { "_id": id.as_str() }, doc! { "$set": damage }).await?;
    }
    outbox.send_all(vec![hello("x").build()?; 2]).await?;

    let worker = Worker::from(outbox.worker(Gated { log: log.clone(), waits_at: "" }));
    let (examined, _) =
        cost::profile(&stage, async { Ok(worker.drain().await.map(drop)?) }).await?;
    assert!(examined < 100, "{examined} examined for three mails");
    assert_eq!(log.count("hand over"), 2);
    let failed = outbox.list(JobState::Failed).await?.items.remove(0);
    assert_eq!(failed.progress.failures[0].message, "these fields cannot be read: attempts");
    Ok(())
}

#[tokio::test]
async fn an_outage_costs_the_same_beside_any_backlog() -> Test {
    let stage = Stage::new().await;
    let server = script::Server::start().await;
    let clock = ManualClock::new();
    let mut costs = Vec::new();
    for (queue, batches, size) in [("few", 1, 5), ("many", 10, 100)] {
        let store = MongoOutbox::new(&stage.victims_db).clock(clock.clone());
        let outbox = Outbox::builder(store).queue(queue).sender("shop@example.com").await?;
        for _ in 0..batches {
            outbox.send_all(vec![hello("x").build()?; size]).await?;
        }
        let worker = Worker::from(outbox.worker(Smtp::from_url(&server.url("wrong"))?));
        let connections = server.log.count("connect");
        worker.drain().await?;
        let probes = async {
            for _ in 0..5 {
                clock.advance(30 * SECOND);
                worker.drain().await?;
            }
            Ok(())
        };
        let (examined, _) = cost::profile(&stage, probes).await?;
        assert!(examined < 100, "{examined} examined for five probes");
        let writes = doc! { "appName": "victim", "op": "update" };
        let writes =
            stage.db.collection::<Document>("system.profile").count_documents(writes).await?;
        costs.push((server.log.count("connect") - connections, writes));

        let filter = Jobs::in_state(JobState::Queued);
        let pages = async {
            let first = outbox.list(&filter).limit(2).await?;
            Ok(outbox.list(&filter).limit(2).after(first.next).await.map(drop)?)
        };
        let (examined, _) = cost::profile(&stage, pages).await?;
        assert!(examined < 20, "{examined} examined for two pages");
    }
    assert_eq!(costs, [(6, 10); 2]);
    Ok(())
}

#[tokio::test]
async fn the_clock_is_measured_again_after_a_claim_has_failed() -> Test {
    let stage = Stage::new().await;
    let commands = Log::default();
    let mut options =
        ClientOptions::parse(format!("{}&appName=victim", stage.server.uri())).await?;
    let hook = commands.clone();
    options.command_event_handler = Some(EventHandler::callback(move |event| {
        if let CommandEvent::Started(started) = event {
            hook.push(started.command_name);
        }
    }));
    let outbox = Outbox::mongo(&Client::with_options(options)?.database("stage")).await?;
    let worker = Worker::from(outbox.worker(Gated { log: Log::default(), waits_at: "" }));
    worker.drain().await?;

    // The driver does not repeat a read after this code.
    let fault = stage.fail(1, doc! { "failCommands": ["aggregate"], "errorCode": 8 }).await;
    let measured = commands.count("hello");
    assert!(worker.drain().await.is_err());
    fault.reached(1).await;
    worker.drain().await?;
    assert!(commands.count("hello") > measured);
    Ok(())
}

#[tokio::test]
async fn a_pause_is_stored_through_a_failover() -> Test {
    let stage = Stage::new().await;
    let outbox = Outbox::mongo(&stage.victims_db).await?;
    let not_primary = doc! { "failCommands": ["update"], "errorCode": 10107 };
    let fault = stage.fail(1, not_primary).await;
    outbox.pause(relaybus::mail::Scope::Queue).await?;
    fault.reached(1).await;
    assert_eq!(outbox.stats().await?.pauses.len(), 1);
    Ok(())
}
