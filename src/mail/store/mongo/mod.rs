//! The outbox in MongoDB: its settings and its schema.

mod claims;
mod documents;
mod jobs;

use std::sync::{Arc, Mutex, OnceLock};

use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection, Database};

use super::gates::GateRecords;
use crate::common::clock::TimeSource;
use crate::common::skipped::SkippedIds;
use crate::mongo::{
    self, CollectionSchema, Format, FormatWatch, Heartbeats, Schema, Topology, VersionedDocument,
    index,
};
use crate::store::mongo::LimitCollection;
use crate::{Clock, Result};

/// Says where and how an outbox keeps its jobs in MongoDB. Queues share its collections.
#[derive(Clone)]
#[must_use]
pub struct MongoOutbox {
    db: Database,
    prefix: String,
    manual_schema: bool,
    clock: Arc<dyn TimeSource>,
    format_watch: FormatWatch,
    /// Known after set-up.
    topology: OnceLock<Topology>,
    /// The ids of the jobs that claims pass over, each with the time until which they do.
    locked: Arc<Mutex<SkippedIds<String>>>,
}

/// The index of waiting jobs. `waiting` is a key field as well as the partial filter, or else
/// MongoDB 6 would fetch every job to test that field.
fn claim_index() -> Document {
    doc! { "queue": 1, "waiting": 1, "lane": 1, "dueAt": 1 }
}

/// Leased jobs.
fn lease_index() -> Document {
    doc! { "queue": 1, "leaseUntil": 1 }
}

/// Every job, for lists, counts and purge.
fn state_index() -> Document {
    doc! { "queue": 1, "state": 1, "finishedAt": 1, "_id": 1 }
}

/// Unfinished jobs that a worker has put off.
fn put_off_index() -> Document {
    doc! { "queue": 1, "putOffBy": 1, "queuedAt": 1 }
}

/// Jobs that answer an event.
fn event_index() -> Document {
    doc! { "event": 1 }
}

/// Jobs by their correlation id, which a stub does not have.
fn correlation_index() -> Document {
    doc! { "correlationId": 1 }
}

/// Jobs by each label of their lineage.
fn lineage_index() -> Document {
    doc! { "lineage": 1, "_id": 1 }
}

impl MongoOutbox {
    /// An outbox in `db`, reached through that database's client.
    pub fn new(db: &Database) -> Self {
        let db = mongo::majority(db.client(), db.name());
        let clock = mongo::clock(None, &db);
        Self {
            db,
            prefix: mongo::DEFAULT_PREFIX.into(),
            manual_schema: false,
            clock,
            format_watch: FormatWatch::default(),
            topology: OnceLock::new(),
            locked: Arc::default(),
        }
    }

    /// What the names of the collections begin with. The default is `relaybus_`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), format_watch: FormatWatch::default(), ..self }
    }

    /// Leaves the [schema](Self::schema) to you. Connecting checks it, and neither creates a
    /// collection or an index nor migrates.
    pub fn manual_schema(self) -> Self {
        Self { manual_schema: true, ..self }
    }

    /// Follows `clock` instead of the server's. For tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: mongo::clock(Some(Arc::new(clock)), &self.db), ..self }
    }

    /// The collections and indexes that the outbox needs.
    pub fn schema(&self) -> Vec<CollectionSchema> {
        let having = |field: &str| Some(doc! { field: { "$exists": true } });
        let indexes = vec![
            index("claim", claim_index(), Some(doc! { "waiting": true })),
            index("lease", lease_index(), having("leaseUntil")),
            index("state", state_index(), None),
            index("put_off", put_off_index(), having("putOffBy")),
            index("lineage", lineage_index(), having("lineage")),
            index("event", event_index(), having("event")),
            index("correlation", correlation_index(), having("correlationId")),
        ];
        vec![
            CollectionSchema {
                name: self.jobs::<()>().name().into(),
                indexes,
                shard_key: Some("_id"),
                validator: None,
            },
            CollectionSchema {
                name: self.gates_collection().name().into(),
                indexes: Vec::new(),
                shard_key: None,
                validator: None,
            },
        ]
    }

    /// Creates what is missing of the [schema](Self::schema). See [`MongoEventStore::setup`](crate::MongoEventStore::setup).
    pub async fn setup(&self) -> Result<()> {
        self.managed(true)?.ensure().await
    }

    /// Spreads the jobs over the shards of a cluster. See [`MongoEventStore::shard`](crate::MongoEventStore::shard).
    pub async fn shard(&self) -> Result<()> {
        self.managed(true)?.shard().await
    }

    fn managed(&self, create: bool) -> Result<Schema> {
        mongo::check_prefix(&self.prefix)?;
        let format = Some(self.format());
        Ok(Schema { db: self.db.clone(), collections: self.schema(), create, format })
    }

    fn format(&self) -> Format {
        Format::of_outbox(&self.db, &self.prefix)
    }

    fn jobs<T: Send + Sync>(&self) -> Collection<T> {
        self.db.collection(&format!("{}mail", self.prefix))
    }

    /// It holds the limit records, whose ids begin with a queue's name, and the policies and
    /// heartbeats, whose ids begin with a slash. No queue's name does.
    fn gates_collection(&self) -> Collection<Document> {
        self.db.collection(&format!("{}mail_gates", self.prefix))
    }

    async fn gate_records(&self) -> Result<GateRecords<LimitCollection, ClientSession>> {
        Ok(GateRecords(LimitCollection(self.gates_collection()), self.session().await?))
    }

    fn policy_document(&self, queue: &str) -> VersionedDocument {
        VersionedDocument { collection: self.gates_collection(), id: format!("/policy/{queue}") }
    }

    fn heartbeats_of(&self, queue: &str) -> Heartbeats {
        Heartbeats { collection: self.gates_collection(), prefix: format!("/worker/{queue}/") }
    }
}

opaque_debug!(MongoOutbox);
