//! An audit trail in MongoDB.

use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection, Database};
use serde::Deserialize;

use super::{About, AuditSink, Entry, Stage};
use crate::clock::Timestamp;
use crate::mail::JobId;
use crate::mongo::{self, CollectionSchema, FailureDocument, READ_TIME, Schema, index, int};
use crate::session::Conn;
use crate::{Result, limits};

/// Keeps entries in a collection, and writes a job's first one in the transaction that enqueues it.
#[derive(Clone)]
#[must_use]
pub struct MongoAudit {
    db: Database,
    prefix: String,
    retention: Duration,
    manual_schema: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EntryDocument {
    #[serde(rename = "_id")]
    id: String,
    job: JobId,
    correlation_id: String,
    stage: Stage,
    attempt: u32,
    at: Timestamp,
    failure: Option<FailureDocument>,
    provider_id: Option<String>,
}

impl MongoAudit {
    /// A trail in `db`, which must be reached through the outbox's client.
    pub fn new(db: &Database) -> Self {
        let (db, retention) =
            (mongo::majority(db.client(), db.name()), Duration::from_secs(30 * 24 * 3600));
        Self { db, prefix: mongo::DEFAULT_PREFIX.into(), retention, manual_schema: false }
    }

    /// What the name of the collection begins with. The default is `relaybus_`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// How long new entries are kept. The default is 30 days.
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    /// Leaves the [schema](Self::schema) to you. Connecting checks it, and creates nothing.
    pub fn manual_schema(self) -> Self {
        Self { manual_schema: true, ..self }
    }

    /// The collection and the indexes that the trail needs.
    pub fn schema(&self) -> Vec<CollectionSchema> {
        let mut expiry = index("expiry", doc! { "expiresAt": 1 }, None);
        expiry.options.get_or_insert_default().expire_after = Some(Duration::ZERO);
        let by = |name, field: &str| index(name, doc! { field: 1, "at": 1, "_id": 1 }, None);
        let indexes = vec![by("job", "job"), by("correlation", "correlationId"), expiry];
        vec![CollectionSchema {
            name: self.entries().name().into(),
            indexes,
            shard_key: Some("_id"),
        }]
    }

    /// Creates what is missing of the [schema](Self::schema). See [`MongoEventStore::setup`](crate::MongoEventStore::setup).
    pub async fn setup(&self) -> Result<()> {
        self.managed(true)?.ensure().await
    }

    /// Spreads the entries over the shards of a cluster. See [`MongoEventStore::shard`](crate::MongoEventStore::shard).
    pub async fn shard(&self) -> Result<()> {
        self.managed(true)?.shard().await
    }

    fn managed(&self, create: bool) -> Result<Schema> {
        mongo::check_prefix(&self.prefix)?;
        Ok(Schema { db: self.db.clone(), collections: self.schema(), create, format: None })
    }

    fn entries(&self) -> Collection<EntryDocument> {
        self.db.collection(&format!("{}mail_audit", self.prefix))
    }

    fn document(&self, entry: &Entry) -> Document {
        let at = Timestamp::from(entry.at);
        let mut document = doc! {
            "_id": &entry.id,
            "job": entry.job.as_str(),
            "correlationId": &entry.correlation_id,
            "stage": entry.stage.as_str(),
            "attempt": i64::from(entry.attempt),
            "at": at,
            "expiresAt": at + self.retention,
        };
        entry.failure.as_ref().map(|it| document.insert("failure", mongo::failure_document(it)));
        entry.provider_id.as_ref().map(|id| document.insert("providerId", id));
        document
    }
}

#[async_trait]
impl AuditSink<ClientSession> for MongoAudit {
    async fn connect(&self) -> Result<()> {
        limits::check_range(
            "audit retention",
            self.retention,
            Duration::from_secs(1)..=limits::DELAY,
        )?;
        self.managed(!self.manual_schema)?.ensure().await
    }

    async fn record(&self, session: Option<&mut ClientSession>, entries: &[Entry]) -> Result<()> {
        let (mut own, in_transaction) = (None, session.is_some());
        let session = match session {
            Some(session) => session,
            None => own.insert(self.db.client().start_session().await?),
        };
        let (conn, collection) = (&mut Conn { session, in_transaction }, self.entries());
        let documents = entries.iter().map(|entry| self.document(entry)).collect();
        mongo::insert_absent(conn, (self.db.name(), collection.name()), documents).await.map(drop)
    }

    async fn trail(&self, about: &About, limit: usize) -> Result<Vec<Entry>> {
        let filter = match about {
            About::Job(job) => doc! { "job": job.as_str() },
            About::Correlation(id) => doc! { "correlationId": id },
        };
        let entries = self.entries();
        let latest = entries.find(filter).sort(doc! { "at": -1, "_id": -1 }).limit(int(limit));
        let latest: Vec<_> = latest.max_time(READ_TIME).await?.try_collect().await?;
        let entry = |entry: EntryDocument| Entry {
            id: entry.id,
            job: entry.job,
            correlation_id: entry.correlation_id,
            stage: entry.stage,
            attempt: entry.attempt,
            at: entry.at.into(),
            failure: entry.failure.map(Into::into),
            provider_id: entry.provider_id,
        };
        Ok(latest.into_iter().rev().map(entry).collect())
    }
}

opaque_debug!(MongoAudit);
