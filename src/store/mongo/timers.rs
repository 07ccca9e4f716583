//! Queries about timers and schedules.

use std::collections::BTreeMap;

use async_trait::async_trait;
use mongodb::bson::{Document, doc};
use mongodb::options::FindOptions;
use mongodb::{ClientSession, Collection};
use serde::de::DeserializeOwned;

use super::timer_documents::{self as documents, TimerWithEvent};
use super::{Conn, MongoStore, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, Statement, first, first_with, one_batch};
use crate::store::{
    EventTemplate, Origin, StoredEvent, StoredSchedule, StoredTimer, TickTimes, TimerId,
    TimerQueries, TimerQuery,
};

#[async_trait]
impl TimerQueries<ClientSession> for MongoStore {
    async fn put_timer(
        &self,
        conn: &mut Conn<'_>,
        timer: &StoredTimer,
        event: &EventTemplate,
    ) -> Result<()> {
        let filter = doc! { "_id": timer.id.text(), "key": &timer.id.key };
        let fields = documents::timer(timer, event, self.sealer.seal_template(event).await?);
        let put = self.timers.update_one(filter, doc! { "$set": fields });
        Ok(put.upsert(true).session(&mut *conn.session).await.map(drop)?)
    }

    async fn delete_timers(&self, conn: &mut Conn<'_>, ids: &[&TimerId]) -> Result<usize> {
        let deleted = self.timers.delete_many(self.only_timers(ids)).session(&mut *conn.session);
        Ok(deleted.await?.deleted_count.try_into().unwrap_or(usize::MAX))
    }

    async fn timers(
        &self,
        conn: &mut Conn<'_>,
        query: &TimerQuery<'_>,
    ) -> Result<Vec<StoredTimer>> {
        if let Some(keys) = query.keys {
            let index = indexes::due_by_key(Origin::Timers);
            return self.find_timers(conn, query, doc! { "key": { "$in": keys } }, index).await;
        }
        let mut timers = Vec::new();
        for parked in [None, Some(true)] {
            let (lane, index) = (doc! { "parked": parked }, indexes::due(Origin::Timers));
            timers.append(&mut self.find_timers(conn, query, lane, index).await?);
        }
        timers.sort_by_cached_key(StoredTimer::place);
        // A timer that was parked between the two reads appears twice.
        timers.dedup_by_key(|timer| timer.place());
        timers.truncate(query.limit);
        Ok(timers)
    }

    async fn full_timers(
        &self,
        conn: &mut Conn<'_>,
        ids: &[&TimerId],
    ) -> Result<Vec<(StoredTimer, EventTemplate)>> {
        let options = FindOptions::builder().batch_size(one_batch(ids.len())).max_time(READ_TIME);
        let filter = self.only_timers(ids);
        let timers = self.readable(conn, &self.timers, filter, options.build()).await?;
        Ok(timers.into_iter().map(|it: TimerWithEvent| (it.timer, it.event)).collect())
    }

    async fn fired(
        &self,
        conn: &mut Conn<'_>,
        id: &TimerId,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let filter = doc! { "key": &id.key, "timer": { "$exists": true, "$eq": &id.name } };
        self.find_envelopes(conn, filter, first(limit, indexes::fired(), doc! { "sequence": -1 }))
            .await
    }

    async fn schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<Option<StoredSchedule>> {
        let options = first(1, doc! { "_id": 1 }, doc! { "_id": 1 });
        Ok(self.readable(conn, &self.schedules, doc! { "_id": name }, options).await?.pop())
    }

    async fn schedules(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let (mut filter, mut index) = (doc! { "_id": { "$gt": after } }, doc! { "_id": 1 });
        if let Some(key) = key {
            filter.insert("event.key", key);
            index = indexes::due_by_key(Origin::Schedules);
        }
        self.readable(conn, &self.schedules, filter, first(limit, index, doc! { "_id": 1 })).await
    }

    async fn due_schedules(
        &self,
        conn: &mut Conn<'_>,
        keys: &[&str],
        due_by: Timestamp,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let filter = doc! { "event.key": { "$in": keys }, "nextAt": { "$lte": due_by } };
        let index = indexes::due_by_key(Origin::Schedules);
        self.readable(conn, &self.schedules, filter, first(limit, index.clone(), index)).await
    }

    async fn advance_schedules(
        &self,
        conn: &mut Conn<'_>,
        times: &[(&str, TickTimes)],
    ) -> Result<()> {
        // Schedules that tick together usually get the same new times, so they can share a
        // statement.
        let mut names = BTreeMap::<TickTimes, Vec<&str>>::new();
        times.iter().for_each(|(name, times)| names.entry(*times).or_default().push(name));
        let statements = names.into_iter().map(|(TickTimes { next_at, last_at }, names)| {
            let mut fields = doc! { "nextAt": next_at, "parked": null };
            last_at.map(|at| fields.insert("lastAt", at));
            Statement::all(doc! { "_id": { "$in": names } }, doc! { "$set": fields })
        });
        mongo::update(conn, self.namespace(&self.schedules), statements.collect()).await.map(drop)
    }

    async fn put_schedule(&self, conn: &mut Conn<'_>, schedule: &StoredSchedule) -> Result<()> {
        let sealed = self.sealer.seal_template(&schedule.terms.event).await?;
        let fields = doc! { "$set": documents::schedule(schedule, sealed) };
        let put = self.schedules.update_one(doc! { "_id": &schedule.terms.name }, fields);
        Ok(put.upsert(true).session(&mut *conn.session).await.map(drop)?)
    }

    async fn delete_schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<bool> {
        let deleted = self.schedules.delete_one(doc! { "_id": name }).session(&mut *conn.session);
        Ok(deleted.await?.deleted_count > 0)
    }
}

impl MongoStore {
    /// On shards the filter names the keys too, which are the shard key.
    fn only_timers(&self, ids: &[&TimerId]) -> Document {
        let mut filter = doc! { "_id": { "$in": Vec::from_iter(ids.iter().map(|id| id.text())) } };
        if self.is_sharded {
            filter.insert("key", doc! { "$in": Vec::from_iter(ids.iter().map(|id| &id.key)) });
        }
        filter
    }

    /// The timers that match `prefix` in the leading fields of `index`, in the order of that index.
    async fn find_timers(
        &self,
        conn: &mut Conn<'_>,
        query: &TimerQuery<'_>,
        prefix: Document,
        index: Document,
    ) -> Result<Vec<StoredTimer>> {
        let due_by = query.due_by;
        let mut ranges = match &query.after {
            None => vec![doc! { "dueAt": { "$lte": due_by } }],
            Some((time, id)) => vec![
                doc! { "dueAt": *time, "_id": { "$gt": id } },
                doc! { "dueAt": { "$gt": *time, "$lte": due_by } },
            ],
        };
        ranges.iter_mut().for_each(|range| range.extend(prefix.clone()));
        let options = first_with(query.limit, index.clone(), index, doc! { "event": 0 });
        self.readable(conn, &self.timers, doc! { "$or": ranges }, options).await
    }

    /// The matching documents that decode, so that a mangled one holds up no other.
    async fn readable<T: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        collection: &Collection<Document>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<T>> {
        let typed = collection.clone_with_type::<T>();
        let cursor = typed.find(filter).with_options(options).session(&mut *conn.session).await;
        let mut cursor = self.schema.check_index(cursor).await?;
        let mut items = Vec::new();
        while cursor.advance(conn.session).await? {
            match cursor.deserialize_current() {
                Ok(decoded) => items.push(decoded),
                Err(_) => tracing::error!(
                    collection = collection.name(),
                    "a mangled document is passed over; set that timer or schedule again"
                ),
            }
        }
        Ok(items)
    }
}
