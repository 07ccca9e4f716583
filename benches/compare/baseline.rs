//! The usual design on the bare driver: one `findOneAndUpdate` to lease a job, and one guarded
//! update to complete it, both to a majority.

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use mongodb::bson::{DateTime, Document, doc, oid::ObjectId};
use mongodb::options::{ClientOptions, ReadConcern, ReturnDocument, WriteConcern};
use mongodb::{Client, ClientSession, Database, IndexModel};
use relaybus::testing::{MongoServer, TestDatabase};
use tokio::task::JoinSet;

use crate::tick::Tick;

const BACKLOG: u32 = 3000;
const CONCURRENCIES: [usize; 6] = [1, 2, 4, 8, 16, 32];

/// Tries each concurrency on a short backlog.
pub async fn best_concurrency(is_transactional: bool) -> Result<usize> {
    let mut best = (0.0, 1);
    for concurrency in CONCURRENCIES {
        let rate = drain(BACKLOG / 4, concurrency, is_transactional).await?;
        best = if rate > best.0 { (rate, concurrency) } else { best };
    }
    Ok(best.1)
}

pub async fn rate(concurrency: usize, is_transactional: bool) -> Result<f64> {
    drain(BACKLOG, concurrency, is_transactional).await
}

/// The database through a client that writes to a majority, with a connection for every task.
pub async fn by_majority(db: &Database) -> Result<Database> {
    let mut options = ClientOptions::parse(MongoServer::shared().await?.uri()).await?;
    options.write_concern = Some(WriteConcern::majority());
    options.max_pool_size = Some(64);
    Ok(Client::with_options(options)?.database(db.name()))
}

/// Begins a transaction as relaybus does.
pub async fn begin(session: &mut ClientSession) -> Result<()> {
    Ok(session.start_transaction().read_concern(ReadConcern::snapshot()).await?)
}

async fn drain(backlog: u32, concurrency: usize, is_transactional: bool) -> Result<f64> {
    let owner = TestDatabase::new().await?;
    let db = by_majority(&owner).await?;
    let jobs = db.collection::<Document>("jobs");
    db.create_collection("rows").await?;
    jobs.create_index(IndexModel::builder().keys(doc! { "state": 1, "runAt": 1 }).build()).await?;
    let job = |n| {
        let payload = doc! { "n": n, "padding": Tick::new(n, None).padding };
        doc! { "state": "pending", "runAt": DateTime::now(), "payload": payload }
    };
    jobs.insert_many((0..backlog).map(job)).await?;

    let started = Instant::now();
    let workers = JoinSet::from_iter((0..concurrency).map(|_| work(db.clone(), is_transactional)));
    let handled = workers.join_all().await;
    let elapsed = started.elapsed();
    let mut handled = handled.into_iter().collect::<Result<Vec<_>>>()?.concat();
    handled.sort_unstable();
    ensure!(handled.into_iter().eq(0..backlog.cast_signed()), "a job was lost or doubled");
    Ok(f64::from(backlog) / elapsed.as_secs_f64())
}

async fn work(db: Database, is_transactional: bool) -> Result<Vec<i32>> {
    let jobs = db.collection::<Document>("jobs");
    let rows = db.collection("rows");
    let mut session = db.client().start_session().await?;
    let mut handled = Vec::new();
    loop {
        let token = ObjectId::new();
        let until = SystemTime::now() + Duration::from_secs(30);
        let due = doc! { "state": "pending", "runAt": { "$lte": DateTime::now() } };
        let lease =
            doc! { "$set": { "state": "running", "token": token, "runAt": DateTime::from(until) } };
        let claim = jobs.find_one_and_update(due, lease).sort(doc! { "runAt": 1 });
        let Some(job) = claim.return_document(ReturnDocument::After).await? else {
            return Ok(handled);
        };
        let n = job.get_document("payload")?.get_i32("n")?;
        if is_transactional {
            begin(&mut session).await?;
            rows.insert_one(doc! { "_id": n }).session(&mut session).await?;
        }
        let ours = doc! { "_id": job.get("_id"), "token": token };
        let done =
            jobs.update_one(ours, doc! { "$set": { "state": "done" } }).session(&mut session);
        ensure!(done.await?.matched_count == 1, "a lease was lost");
        if is_transactional {
            session.commit_transaction().await?;
        }
        handled.push(n);
    }
}
