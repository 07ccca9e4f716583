//! An audit trail in MongoDB.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use mongodb::bson::{Bson, Document, doc};
use mongodb::{ClientSession, Collection, Database};
use serde::Deserialize;

use super::retention::TrailRetention;
use super::{About, AuditSink, Entry, Stage};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::failure::ERASED;
use crate::common::lineage::Lineage;
use crate::common::retention::Period;
use crate::common::session::Conn;
use crate::mail::JobId;
use crate::mongo::{self, CollectionSchema, FailureDocument, READ_TIME, Schema, index, int};

/// Keeps entries in a collection, and writes a job's first one in the transaction that enqueues it.
#[derive(Clone)]
#[must_use]
pub struct MongoAudit {
    db: Database,
    prefix: String,
    retention: Option<Period>,
    stored_retention: Arc<TrailRetention>,
    manual_schema: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EntryDocument {
    #[serde(rename = "_id")]
    id: String,
    job: JobId,
    correlation_id: String,
    event: Option<String>,
    #[serde(default)]
    lineage: Lineage,
    stage: Stage,
    attempt: u32,
    at: Timestamp,
    failure: Option<FailureDocument>,
    provider_id: Option<String>,
    #[serde(default)]
    by_operator: bool,
}

impl MongoAudit {
    /// A trail in `db`, which must be reached through the outbox's client.
    pub fn new(db: &Database) -> Self {
        Self {
            db: mongo::majority(db.client(), db.name()),
            prefix: mongo::DEFAULT_PREFIX.into(),
            retention: None,
            stored_retention: TrailRetention::new(),
            manual_schema: false,
        }
    }

    /// What the name of the collection begins with. The default is `relaybus_`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), stored_retention: TrailRetention::new(), ..self }
    }

    /// How long new entries are kept, which may be [`FOREVER`](crate::FOREVER). The default is 30 days.
    ///
    /// The setting is stored with the trail, and applies to every process within a minute. If
    /// programs have different settings, the longest counts. Once no running program has a setting
    /// any more, it lapses after as long as the retention that it sets. So `FOREVER` never lapses; to
    /// undo it, delete the document `retention` from the trail's collection.
    pub fn retention(self, retention: Duration) -> Self {
        Self {
            retention: Some(Period::new(retention)),
            stored_retention: TrailRetention::new(),
            ..self
        }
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
        let sparse = |field: &str| {
            index(field, doc! { field: 1 }, Some(doc! { field: { "$exists": true } }))
        };
        let (job, correlation) = (by("job", "job"), by("correlation", "correlationId"));
        let indexes = vec![job, correlation, sparse("event"), sparse("lineage"), expiry];
        vec![CollectionSchema {
            name: self.entries().name().into(),
            indexes,
            shard_key: Some("_id"),
            validator: None,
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

    /// An entry as it is stored, without the fields that have no value.
    fn document(entry: &Entry, retention: Duration) -> Document {
        let at = Timestamp::from(entry.at);
        let fields = doc! {
            "_id": &entry.id,
            "job": entry.job.as_str(),
            "correlationId": &entry.correlation_id,
            "stage": entry.stage.as_str(),
            "attempt": i64::from(entry.attempt),
            "at": at,
            "expiresAt": (at + retention).min(Timestamp::NEVER),
            "event": entry.event_id.as_deref(),
            "failure": entry.failure.as_ref().map(mongo::failure_document),
            "lineage": entry.failure.as_ref().map(|_| Vec::from_iter(&entry.lineage)),
            "providerId": entry.provider_id.as_deref(),
            "byOperator": entry.by_operator.then_some(true),
        };
        fields.into_iter().filter(|(_, value)| *value != Bson::Null).collect()
    }
}

#[async_trait]
impl AuditSink<ClientSession> for MongoAudit {
    async fn connect(&self) -> Result<()> {
        if let Some(retention) = self.retention {
            retention.check("audit retention", Duration::from_secs(1))?;
        }
        self.managed(!self.manual_schema)?.ensure().await?;
        match self.retention {
            Some(own) => self.stored_retention.set(self.entries().clone_with_type(), own).await,
            None => Ok(()),
        }
    }

    async fn record(&self, session: Option<&mut ClientSession>, entries: &[Entry]) -> Result<()> {
        let in_transaction = session.is_some();
        let mut own = None;
        let session = match session {
            Some(session) => session,
            None => own.insert(self.db.client().start_session().await?),
        };
        let collection = self.entries().clone_with_type();
        let retention = self.stored_retention.get(&collection, session).await?;
        let conn = &mut Conn { session, in_transaction };
        let documents = entries.iter().map(|entry| Self::document(entry, retention)).collect();
        mongo::insert_absent(conn, (&self.db, collection.name()), documents).await.map(drop)
    }

    async fn erase(&self, trails: &[About]) -> Result<()> {
        let filter = doc! { "$or": Vec::from_iter(trails.iter().map(filter_of)), "failure": { "$exists": true } };
        self.entries().update_many(filter, doc! { "$set": { "failure.message": ERASED } }).await?;
        Ok(())
    }

    async fn trail(&self, about: &About, limit: usize) -> Result<Vec<Entry>> {
        let entries = self.entries();
        let latest =
            entries.find(filter_of(about)).sort(doc! { "at": -1, "_id": -1 }).limit(int(limit));
        let latest: Vec<_> = latest.max_time(READ_TIME).await?.try_collect().await?;
        let entry = |entry: EntryDocument| Entry {
            id: entry.id,
            job: entry.job,
            correlation_id: entry.correlation_id,
            event_id: entry.event,
            lineage: entry.lineage,
            stage: entry.stage,
            attempt: entry.attempt,
            at: entry.at.into(),
            failure: entry.failure.map(Into::into),
            provider_id: entry.provider_id,
            by_operator: entry.by_operator,
        };
        Ok(latest.into_iter().rev().map(entry).collect())
    }
}

fn filter_of(about: &About) -> Document {
    match about {
        About::Job(job) => doc! { "job": job.as_str() },
        About::Correlation(id) => doc! { "correlationId": id },
        About::Event(id) => doc! { "event": id },
        About::Lineage(label) => doc! { "lineage": label },
    }
}

opaque_debug!(MongoAudit);
