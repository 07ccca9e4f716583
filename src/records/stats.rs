//! A record queue's numbers, and why a record has not been handled.
//!
//! All of it is read from the records themselves. A worker of records stores nothing else, and so
//! has no heartbeat.

use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::{Bson, Document, doc};
use sha2::{Digest, Sha256};

use super::filter::RecordFilter;
use super::schema::{Counter, get};
use super::store::{RecordHeader, Records, both};
use super::{Fields, Record, RecordQueue};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::common::telemetry::GaugeValues;
use crate::worker::GAUGE_COUNT_LIMIT;
use crate::{Error, Obstacle, ObstacleKind, Result, limits};

/// How many due records are read to find the oldest. Under the default sort, the first is enough.
const SAMPLED_RECORDS: usize = 100;

/// A record queue's numbers. They are read one after another, not at one instant.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordStats {
    /// Queued records whose time has come.
    pub due: u64,
    /// Queued records that wait for their time or their retry.
    pub delayed: u64,
    /// Active records.
    pub running: u64,
    /// Records in the completed state.
    pub completed: u64,
    /// Records in the failed state.
    pub failed: u64,
    /// Records in the cancelled state.
    pub cancelled: u64,
    /// How long the oldest due record has been due. A record without a due time has no age, so
    /// give each one if you alert on this.
    pub oldest_due: Option<Duration>,
}

impl<R: Record> RecordQueue<R> {
    /// Counts the collection's records. Each count stops at [`limits::COUNT`].
    pub async fn stats(&self) -> Result<RecordStats> {
        self.check()?;
        let (records, all) = (self.records(None), Document::new());
        detached(2 * DATABASE_WAIT, async move {
            let (now, states) = (records.clock.synced().await?, &records.states);
            let count = |state| records.count(doc! { &records.fields.state: state }, limits::COUNT);
            let later =
                doc! { &records.fields.state: &states.queued, "$nor": [records.due(now, &all)] };
            Ok(RecordStats {
                due: records.count(records.due(now, &all), limits::COUNT).await?,
                delayed: records.count(later, limits::COUNT).await?,
                running: count(&states.active).await?,
                completed: count(&states.completed).await?,
                failed: count(&states.failed).await?,
                cancelled: count(&states.cancelled).await?,
                oldest_due: lag(&records, now, &all, doc! { &records.fields.available_at: 1 })
                    .await?,
            })
        })
        .await
    }

    /// Tells why the record with this `_id` has not been handled, since when, and what would help. A
    /// completed or cancelled one has no obstacle.
    pub async fn why(&self, id: impl Into<Bson>) -> Result<Vec<Obstacle>> {
        self.check()?;
        let (records, id) = (self.records(None), id.into());
        detached(DATABASE_WAIT, async move {
            let found = records.scan(doc! { "_id": { "$eq": id } }, None, 1).await?.pop();
            let problem =
                "no record has it; give it in the type that `_id` has, such as `ObjectId`";
            let record = found.ok_or_else(|| Error::invalid("record id", problem))?;
            Ok(Vec::from_iter(obstacle(&records, &record, records.clock.synced().await?)))
        })
        .await
    }
}

/// The gauges of one worker's records.
pub(super) async fn gauge_values(
    records: &Arc<Records>,
    filter: &RecordFilter,
) -> Result<Vec<GaugeValues>> {
    let mut name = records.collection.name().to_owned();
    if !filter.fixed.is_empty() {
        // Workers with different filters must not overwrite each other's gauges. A filter may hold
        // personal data, so the name has only its hash.
        name += &format!("#{}", hex::encode(&Sha256::digest(filter.fixed.to_string())[..4]));
    }
    let (records, filter, sort) = (records.clone(), filter.clone(), filter.sort.clone());
    detached(2 * DATABASE_WAIT, async move {
        let (now, filter) = (records.clock.synced().await?, filter.current().await?);
        let failed = both(doc! { &records.fields.state: &records.states.failed }, filter.clone());
        let tells_failures = ![&records.states.completed, &records.states.cancelled]
            .contains(&&records.states.failed);
        Ok(vec![GaugeValues {
            kind: "records",
            name,
            backlog: records.count(records.due(now, &filter), GAUGE_COUNT_LIMIT).await?,
            oldest_due: lag(&records, now, &filter, sort).await?,
            dead_letters: if tells_failures {
                records.count(failed, GAUGE_COUNT_LIMIT).await?
            } else {
                0
            },
            workers: 1,
            ..GaugeValues::default()
        }])
    })
    .await
}

/// The age of the oldest among the first due records in the order `sort`, which an index serves.
async fn lag(
    records: &Records,
    now: Timestamp,
    filter: &Document,
    sort: Document,
) -> Result<Option<Duration>> {
    let dated =
        both(records.due(now, filter), doc! { &records.fields.available_at: { "$ne": null } });
    let first = records.scan(dated, Some(sort), SAMPLED_RECORDS).await?;
    Ok(first.iter().filter_map(|record| record.due_at).min().map(|due_at| now.since(due_at)))
}

fn obstacle(records: &Records, record: &RecordHeader, now: Timestamp) -> Option<Obstacle> {
    let (Fields { state, attempt, last_error, updated_at, lease_expires_at, .. }, states) =
        (&records.fields, &records.states);
    let text = |path| get(&record.fields, path)?.as_str();
    let time = |path| Some(Timestamp(get(&record.fields, path)?.as_datetime()?.timestamp_millis()));
    let is_in = |name: &str| text(state) == Some(name);
    let has_ended_well = is_in(&states.completed) || is_in(&states.cancelled);
    let changed_at = time(updated_at).unwrap_or(now);
    let (kind, since, until) = if is_in(&states.queued) {
        let has_failed = Counter::at(&record.fields, attempt).is_some_and(|it| it.value > 0);
        match record.due_at {
            Some(due_at) if due_at > now && has_failed => {
                (ObstacleKind::RecordRetrying, changed_at, Some(due_at))
            }
            Some(due_at) if due_at > now => (ObstacleKind::RecordDelayed, changed_at, Some(due_at)),
            due_at => (ObstacleKind::RecordDue, due_at.unwrap_or(changed_at), None),
        }
    } else if is_in(&states.active) {
        match time(lease_expires_at) {
            Some(end) if end > now => (ObstacleKind::RecordRunning, changed_at, None),
            end => (ObstacleKind::RecordAbandoned, end.unwrap_or(changed_at), None),
        }
    } else if is_in(&states.failed) && (text(last_error).is_some() || !has_ended_well) {
        // The final states may share a name, and then only the error tells a failure from the others.
        (ObstacleKind::RecordFailed, changed_at, None)
    } else if has_ended_well {
        return None;
    } else {
        (ObstacleKind::RecordNotQueued, changed_at, None)
    };
    let id = record.id.as_str().map_or_else(|| record.id.to_string(), Into::into);
    let detail = records.schema_problem(record).or_else(|| text(last_error).map(Into::into));
    Some(Obstacle { detail, ..Obstacle::new(kind, &id, since, until) })
}
