//! What the contract needs of MongoDB.

use std::sync::Arc;

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::options::{ReadConcern, TransactionOptions, WriteConcern};
use mongodb::{ClientSession, Collection};
use relaybus::MongoEventStore;
use relaybus::testing::{ManualClock, TestBus};

use super::topology::Deployment;

pub type Session = ClientSession;

/// How many random histories the property test tries.
pub const HISTORIES: u32 = 3;

/// A store, and somewhere for a transaction's own writes.
#[derive(Clone)]
pub struct Place {
    pub db: Arc<Deployment>,
}

impl Place {
    pub async fn new() -> Self {
        let db = Deployment::new().await;
        db.create_collection("writes").await.unwrap();
        Self { db: Arc::new(db) }
    }

    /// A bus of its own, as another process would have.
    pub async fn process(&self, clock: ManualClock) -> TestBus<Session> {
        TestBus::new(MongoEventStore::new(&self.db), clock).await.unwrap()
    }

    pub async fn end_what_cannot_be_killed(&self) {
        self.db.reach_transaction_limit_if_strict().await;
    }

    pub fn collection(&self, name: &str) -> Collection<Document> {
        self.db.collection(name)
    }

    pub async fn write(&self, session: &mut Session, label: &str) -> relaybus::Result<()> {
        self.collection("writes").insert_one(doc! { "label": label }).session(session).await?;
        Ok(())
    }

    pub async fn put(&self, session: &mut Session, id: &str, value: &str) -> relaybus::Result<()> {
        let writes = self.collection("writes");
        let put = writes.update_one(doc! { "_id": id }, doc! { "$set": { "label": value } });
        Ok(put.upsert(true).session(session).await.map(drop)?)
    }

    pub async fn get(&self, session: &mut Session, id: &str) -> relaybus::Result<Option<String>> {
        let found = self.collection("writes").find_one(doc! { "_id": id }).session(session).await?;
        Ok(found.map(|write| write.get_str("label").unwrap().into()))
    }

    pub async fn insert_arrival(
        &self,
        session: &mut Session,
        document: Document,
    ) -> relaybus::Result<()> {
        Ok(self
            .collection("relaybus_intake")
            .insert_one(document)
            .session(session)
            .await
            .map(drop)?)
    }

    pub async fn kill(&self, session: &Session) {
        let kill = doc! { "killSessions": [session.id()] };
        self.db.unrestricted_client().database("admin").run_command(kill).await.unwrap();
    }

    pub async fn written(&self) -> Vec<String> {
        let found = self.collection("writes").find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap();
        found
            .map_ok(|write| write.get_str("label").unwrap().to_owned())
            .try_collect()
            .await
            .unwrap()
    }

    pub async fn session(&self) -> Session {
        self.db.client().start_session().await.unwrap()
    }
}

pub async fn begin(session: &mut Session) {
    session.start_transaction().await.unwrap();
}

/// As the crate begins its own.
pub async fn begin_at_snapshot(session: &mut Session) {
    session.start_transaction().read_concern(ReadConcern::snapshot()).await.unwrap();
}

/// Begins one if that is possible, perhaps with options of its own.
pub async fn try_begin(session: &mut Session, with_options: bool) {
    let options = TransactionOptions::builder()
        .write_concern(WriteConcern::majority())
        .max_commit_time(super::SECOND * 10)
        .build();
    let _ = session.start_transaction().with_options(with_options.then_some(options)).await;
}

pub async fn commit(session: &mut Session) -> relaybus::Result<()> {
    Ok(session.commit_transaction().await?)
}

pub async fn abort(session: &mut Session) {
    session.abort_transaction().await.unwrap();
}

/// How long writes that are on their way may take to land.
pub const QUIET: std::time::Duration = std::time::Duration::from_millis(200);

pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

#[cfg(feature = "mail")]
impl Place {
    pub fn outbox_store(&self, clock: &ManualClock) -> relaybus::mail::store::MongoOutbox {
        relaybus::mail::store::MongoOutbox::new(&self.db).clock(clock.clone())
    }

    pub fn audit_sink(&self) -> relaybus::mail::audit::MongoAudit {
        relaybus::mail::audit::MongoAudit::new(&self.db)
    }
}
