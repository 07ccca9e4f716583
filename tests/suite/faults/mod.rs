//! Faults of the server and the network. Each test has a server of its own.

mod blame;
mod claims;
mod commits;
mod cost;
mod deadlines;
mod expiries;
mod firing_cost;
mod groups;
mod live;
mod load;
#[cfg(feature = "mail")]
mod mail;
mod outages;
mod parking;
mod pool;
mod proxy;
mod races;
mod rates;
mod records;
mod replays;
mod scale;
mod store_model;
mod timers;

use mongodb::bson::{Bson, Document, doc};
use mongodb::{Client, ClientSession, Collection, Database};
use relaybus::testing::MongoServer;
use relaybus::*;

use crate::support::*;

/// A server, and two clients: fail points hit only the victim's.
pub struct Stage {
    pub server: MongoServer,
    pub db: Database,
    pub victims_db: Database,
    /// On `db`.
    pub bus: RelayBus,
    /// On `victims_db`.
    pub victim: RelayBus,
}

impl Stage {
    pub async fn new() -> Self {
        let server = MongoServer::start_in_memory().await.unwrap();
        let db = server.client().await.unwrap().database("stage");
        let victims_db = connect(&format!("{}&appName=victim", server.uri())).await;
        let bus = RelayBus::mongo(&db).await.unwrap();
        Self { victim: RelayBus::mongo(&victims_db).await.unwrap(), server, db, victims_db, bus }
    }

    fn deliveries(&self) -> Collection<Document> {
        self.db.collection("relaybus_deliveries")
    }

    async fn open_transaction(&self) -> anyhow::Result<ClientSession> {
        let mut session = self.db.client().start_session().await?;
        session.start_transaction().await?;
        Ok(session)
    }

    /// Makes the victim's next `times` matching commands misbehave.
    pub async fn fail(&self, times: i32, data: Document) -> FailPoint {
        self.fail_in_mode(doc! { "times": times }, data).await
    }

    pub async fn fail_in_mode(&self, mode: Document, mut data: Document) -> FailPoint {
        data.insert("appName", "victim");
        let admin = self.db.client().database("admin");
        let command = doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data };
        let before = cost::number(&admin.run_command(command).await.unwrap(), "count");
        FailPoint { admin, before }
    }
}

pub struct FailPoint {
    admin: Database,
    before: i64,
}

impl FailPoint {
    /// Waits until the fault has been reached this often.
    pub async fn reached(&self, times: i64) {
        let wait = doc! { "waitForFailPoint": "failCommand", "timesEntered": self.before + times, "maxTimeMS": 60_000 };
        self.admin.run_command(wait).await.expect("the fault was not reached");
    }
}

fn block(command: &str, millis: i32) -> Document {
    doc! { "failCommands": [command], "blockConnection": true, "blockTimeMS": millis }
}

/// Lets an update land, and then says that no majority has confirmed it in time.
fn slow_majority() -> Document {
    let error = doc! { "code": 50, "errmsg": "operation exceeded time limit" };
    doc! { "failCommands": ["update"], "writeConcernError": error }
}

fn on_deliveries(mut fault: Document) -> Document {
    fault.insert("namespace", "stage.relaybus_deliveries");
    fault
}

async fn set(stage: &Stage, filter: Document, fields: Document) -> Test {
    assert!(
        stage.deliveries().update_many(filter, doc! { "$set": fields }).await?.matched_count > 0
    );
    Ok(())
}

/// An open transaction that has written the matching deliveries.
async fn locking(stage: &Stage, filter: Document) -> anyhow::Result<ClientSession> {
    let mut session = stage.open_transaction().await?;
    let write = doc! { "$set": { "written": true } };
    stage.deliveries().update_many(filter, write).session(&mut session).await?;
    Ok(session)
}

/// Makes the first delivery of a key look as if its worker had died long ago, in a run of eight.
async fn abandon_head(stage: &Stage) -> Test {
    let id = mongodb::bson::Uuid::new();
    let long_ago = mongodb::bson::DateTime::from_millis(0);
    let lease = doc! { "token": id, "worker": id, "session": id, "since": long_ago, "until": long_ago, "span": 8 };
    set(stage, doc! { "sequence": 1 }, doc! { "state": "running", "lane": null, "lease": lease })
        .await
}

async fn connect(uri: &str) -> Database {
    Client::with_uri_str(uri).await.unwrap().database("stage")
}

/// The worker, with its errors written to a log.
fn watched(worker: Worker) -> (Worker, Log) {
    let errors = Log::default();
    let hook = errors.clone();
    (worker.on_error(move |error| hook.push(error.to_string())), errors)
}

/// The same for a worker that only records what the subscriber `s` gets.
async fn watched_recorder(bus: &RelayBus, log: &Log) -> anyhow::Result<(Worker, Log)> {
    Ok(watched(bus.worker().subscribe(recorder("s", log)).without_purge().register().await?))
}

#[tokio::test]
async fn a_standalone_server_is_refused_with_the_remedy() -> Test {
    let server = MongoServer::start_standalone().await?;
    let error = RelayBus::mongo(&connect(server.uri()).await).await.unwrap_err();
    assert!(
        matches!(error, Error::Standalone) && error.to_string().contains("--replSet"),
        "{error}"
    );
    Ok(())
}
