//! Works an existing collection in place: `uploads`, in the database of `MONGODB_URI` or on a
//! throwaway server. It is seeded only if it is empty.

use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use mongodb::Collection;
use mongodb::bson::{DateTime, Document, doc};
use relaybus::HandlerResult;
use relaybus::records::{Fields, RecordContext, RecordQueue, States};
use relaybus::testing::MongoServer;
use serde::Deserialize;

#[derive(Deserialize)]
struct Upload {
    name: String,
}

async fn process(
    uploads: Collection<Document>,
    upload: Upload,
    cx: RecordContext,
) -> HandlerResult {
    uploads.update_one(doc! { "_id": cx.id() }, doc! { "$inc": { "processed": 1 } }).await?;
    println!("processed {:?}", upload.name);
    Ok(())
}

async fn seed(uploads: &Collection<Document>) -> Result<()> {
    let tomorrow = DateTime::from(SystemTime::now() + Duration::from_secs(24 * 3600));
    let records = [
        doc! { "name": "cat.png", "status": "pending", "runAfter": DateTime::now(), "attempts": 0 },
        doc! { "_id": 7, "name": "notes.txt", "status": "pending", "attempts": 1.0 },
        doc! { "name": "report.pdf", "status": "pending", "runAfter": null },
        doc! { "name": "later.zip", "status": "pending", "runAfter": tomorrow },
        doc! { "name": 404, "status": "pending" },
    ];
    Ok(uploads.insert_many(records).await.map(drop)?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = MongoServer::shared().await?.client().await?;
    let db = client.default_database().unwrap_or_else(|| client.database("files"));
    let uploads = db.collection::<Document>("uploads");
    let is_seeded = uploads.find_one(doc! {}).await?.is_none();
    if is_seeded {
        seed(&uploads).await?;
    }

    let worker = RecordQueue::new(uploads.clone_with_type::<Upload>())
        .fields(
            Fields::default()
                .state("status")
                .available_at("runAfter")
                .attempt("attempts")
                .last_error("error"),
        )
        .states(
            States::default()
                .queued("pending")
                .active("processing")
                .completed("done")
                .failed("failed"),
        )
        .worker(uploads.clone(), process)
        .concurrency(8)
        .lease(Duration::from_secs(10))
        .on_fail(|cx, failure| println!("gave up on {}: {failure}", cx.id()));
    worker.create_indexes().await?;
    let worker = worker.build()?;

    // A service would call `worker.run_until(shutdown_signal)` instead. This also waits for the
    // records of other workers, and takes them over if those have died.
    let running = doc! { "status": "processing", "queue.lease.expiresAt": { "$type": "date" } };
    let mut completed = 0;
    let mut failed = 0;
    loop {
        let others_are_running = uploads.find_one(running.clone()).await?.is_some();
        let report = worker.drain().await?;
        completed += report.completed;
        failed += report.dead;
        if !others_are_running && uploads.find_one(running.clone()).await?.is_none() {
            break;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }

    println!("{completed} completed, {failed} failed");
    let processed =
        uploads.count_documents(doc! { "status": "done", "processed": { "$gte": 1 } }).await?;
    ensure!(processed >= completed, "a record is done and was not processed");
    ensure!(!is_seeded || (completed, failed) == (3, 1), "expected 3 completed and 1 failed");
    Ok(())
}
