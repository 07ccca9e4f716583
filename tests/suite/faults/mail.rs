//! Faults of the database around the checkpoint.

use relaybus::mail::{JobState, Outbox, Scope};

use super::commits::unconfirmed;
use super::*;
use crate::mail::{Gated, hello};

#[tokio::test]
async fn a_checkpoint_that_is_not_confirmed_hangs_up_and_leaves_no_doubt() -> Test {
    let (stage, log) = (Stage::new().await, Log::default());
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
    let (stage, log) = (Stage::new().await, Log::default());
    let outbox = Outbox::mongo(&stage.victims_db).sender("shop@example.com").await?;
    let later = hello("x").scheduled_at(std::time::SystemTime::now() + DAY);
    outbox.send_all(vec![later.build()?; 1000]).await?;
    outbox.send_all(vec![hello("x").tenant("paused").build()?; 1000]).await?;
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
