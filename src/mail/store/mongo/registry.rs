//! A queue's policy and its workers' heartbeats, in MongoDB.
//!
//! They share a collection with the pauses, whose ids begin with a queue's name. The ids here begin
//! with a slash, which no queue's name does, so the two cannot collide.

use std::time::SystemTime;

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;

use super::documents::date;
use crate::common::clock::Timestamp;
use crate::mail::store::{Heartbeat, Outage, QueuePolicy};
use crate::mongo::{self, FailureDocument, READ_TIME, failure_document, int};
use crate::{Error, Rate, Result, limits};

pub(super) struct QueueRegistry(pub Collection<Document>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HeartbeatDocument {
    worker: String,
    program: String,
    until: Timestamp,
    rate_limit: Option<Rate>,
    outages: Vec<OutageDocument>,
    blocked: bool,
    #[serde(default)]
    has_metrics: bool,
}

#[derive(Deserialize)]
struct OutageDocument {
    transport: u32,
    since: Timestamp,
    failure: FailureDocument,
}

impl QueueRegistry {
    pub async fn policy(
        &self,
        queue: &str,
        session: Option<&mut ClientSession>,
    ) -> Result<QueuePolicy> {
        let query = self.0.find_one(policy_of(queue));
        let stored = match session {
            Some(session) => query.session(session).await?,
            None => query.max_time(READ_TIME).await?,
        };
        mongo::decode(stored.unwrap_or_default()).map_err(|problem| Error::Schema {
            problem: format!(
                "the document `/policy/{queue}` in `{}` cannot be read ({problem}); correct it",
                self.0.name()
            ),
        })
    }

    pub async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool> {
        let QueuePolicy { revision, retentions, ids, sealed, signing_keys } = policy;
        let retentions = retentions.iter().map(|it| {
            doc! {
                "program": &it.program,
                "acceptedMillis": it.accepted_millis,
                "failedMillis": it.failed_millis,
                "keepData": it.keep_data.as_str(),
                "declaredAtMillis": it.declared_at_millis,
            }
        });
        let signing_keys =
            signing_keys.iter().map(|key| doc! { "id": &key.id, "fingerprint": &key.fingerprint });
        let change = doc! { "$set": {
            "revision": revision,
            "retentions": Vec::from_iter(retentions),
            "ids": ids,
            "sealed": sealed,
            "signingKeys": Vec::from_iter(signing_keys),
        } };
        let blank = doc! { "$setOnInsert": { "revision": 0_i64 } };
        self.0.update_one(policy_of(queue), blank).upsert(true).await?;
        let mut unchanged = policy_of(queue);
        unchanged.insert("revision", revision - 1);
        Ok(self.0.update_one(unchanged, change).await?.matched_count == 1)
    }

    pub async fn beat(&self, queue: &str, heartbeat: &Heartbeat) -> Result<()> {
        let Heartbeat { worker, program, until, rate_limit, outages, is_blocked, has_metrics } =
            heartbeat;
        let outages = outages.iter().map(|Outage { transport, since, failure }| {
            doc! {
                "transport": i64::from(*transport),
                "since": date(*since),
                "failure": failure_document(failure),
            }
        });
        let change = doc! { "$set": {
            "worker": worker,
            "program": program,
            "until": date(*until),
            "rateLimit": rate_limit,
            "outages": Vec::from_iter(outages),
            "blocked": is_blocked,
            "hasMetrics": has_metrics,
        } };
        // Use `find_one_and_update`, because `update_one` takes no time limit.
        let beat =
            self.0.find_one_and_update(doc! { "_id": format!("/worker/{queue}/{worker}") }, change);
        beat.upsert(true).max_time(READ_TIME).await?;
        Ok(())
    }

    pub async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<Heartbeat>> {
        let live = doc! { "_id": workers_of(queue), "until": { "$gt": date(time) } };
        let found = self.0.find(live).limit(int(limits::PAGE_ITEMS)).max_time(READ_TIME).await?;
        let found: Vec<Document> = found.try_collect().await?;
        // Skip a malformed heartbeat, so that it cannot make claims fail. Its worker will overwrite
        // it.
        let readable =
            found.into_iter().filter_map(|it| mongo::decode::<HeartbeatDocument>(it).ok());
        Ok(readable.map(Heartbeat::from).collect())
    }

    pub async fn purge_heartbeats(&self, queue: &str, cutoff: SystemTime) -> Result<()> {
        self.0
            .delete_many(doc! { "_id": workers_of(queue), "until": { "$lte": date(cutoff) } })
            .await?;
        Ok(())
    }
}

fn policy_of(queue: &str) -> Document {
    doc! { "_id": format!("/policy/{queue}") }
}

/// The range of ids that begin with `/worker/{queue}/`. `0` follows `/` in ASCII.
fn workers_of(queue: &str) -> Document {
    doc! { "$gt": format!("/worker/{queue}/"), "$lt": format!("/worker/{queue}0") }
}

impl From<HeartbeatDocument> for Heartbeat {
    fn from(stored: HeartbeatDocument) -> Self {
        let outage = |it: OutageDocument| Outage {
            transport: it.transport,
            since: it.since.into(),
            failure: it.failure.into(),
        };
        Self {
            worker: stored.worker,
            program: stored.program,
            until: stored.until.into(),
            rate_limit: stored.rate_limit,
            outages: stored.outages.into_iter().map(outage).collect(),
            is_blocked: stored.blocked,
            has_metrics: stored.has_metrics,
        }
    }
}
