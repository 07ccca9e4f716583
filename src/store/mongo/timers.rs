//! Queries about timers and schedules.

use async_trait::async_trait;
use mongodb::bson::{self, Document, doc};
use mongodb::options::{FindOptions, Hint};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use uuid::Uuid;

use super::timer_documents::{self as documents, ScheduleDocument, TimerDocument};
use super::{MongoStore, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, binary, first, first_with, one_batch, uuid_of};
use crate::store::{
    EventTemplate, FiringLease, LeaseAnswer, StoredEvent, StoredSchedule, StoredTimer, TimerId,
    TimerQueries, TimerQuery, TimersOf, Whose,
};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

/// The id of the firing lease, among the subscriptions.
const FIRING: &str = "firing";
const DUPLICATE_KEY: i32 = 11000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NextTick {
    #[serde(rename = "_id")]
    name: String,
    next_at: Timestamp,
}

#[derive(Deserialize)]
struct EarlierLease {
    session: Option<bson::Uuid>,
}

#[async_trait]
impl TimerQueries<ClientSession> for MongoStore {
    async fn put_timer(
        &self,
        conn: &mut Conn<'_>,
        timer: &StoredTimer,
        event: &EventTemplate,
    ) -> Result<()> {
        let filter = doc! { "_id": timer.id.text(), "key": &timer.id.key };
        let put = self.timers.update_one(filter, doc! { "$set": documents::timer(timer, event) });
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
        let due_by = query.due_by;
        let mut ranges = match &query.after {
            None => vec![doc! { "dueAt": { "$lte": due_by } }],
            Some((time, id)) => vec![
                doc! { "dueAt": *time, "_id": { "$gt": id } },
                doc! { "dueAt": { "$gt": *time, "$lte": due_by } },
            ],
        };
        let mut index = indexes::due_timers();
        if let Some(keys) = query.keys {
            index = indexes::timers_by_key();
            ranges.iter_mut().for_each(|range| range.extend(doc! { "key": { "$in": keys } }));
        }
        let options = first_with(query.limit, index.clone(), index, doc! { "event": 0 });
        self.readable::<TimerDocument, _>(conn, &self.timers, doc! { "$or": ranges }, options).await
    }

    async fn count_timers(&self, conn: &mut Conn<'_>, which: &TimersOf) -> Result<u64> {
        let (filter, index) = selection(which);
        let count = self.timers.count_documents(filter).hint(index).max_time(READ_TIME);
        self.schema.check_index(count.session(&mut *conn.session).await).await
    }

    async fn delete_timers_of(&self, conn: &mut Conn<'_>, which: &TimersOf) -> Result<u64> {
        let (filter, index) = selection(which);
        let delete = self.timers.delete_many(filter).hint(index).session(&mut *conn.session);
        Ok(self.schema.check_index(delete.await).await?.deleted_count)
    }

    async fn full_timers(
        &self,
        conn: &mut Conn<'_>,
        ids: &[&TimerId],
    ) -> Result<Vec<(StoredTimer, EventTemplate)>> {
        let options = FindOptions::builder().batch_size(one_batch(ids.len())).max_time(READ_TIME);
        let filter = self.only_timers(ids);
        let timers: Vec<TimerDocument> =
            self.readable::<TimerDocument, _>(conn, &self.timers, filter, options.build()).await?;
        let with_event = |mut timer: TimerDocument| {
            let event = timer.event.take()?.into();
            Some((timer.into(), event))
        };
        Ok(timers.into_iter().filter_map(with_event).collect())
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
        Ok(self.find_schedules(conn, doc! { "_id": name }, 1).await?.pop())
    }

    async fn schedules(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        self.find_schedules(conn, doc! { "_id": { "$gt": after } }, limit).await
    }

    async fn due_schedules(
        &self,
        conn: &mut Conn<'_>,
        due_by: Timestamp,
        limit: usize,
    ) -> Result<Vec<(String, Timestamp)>> {
        let index = indexes::next_tick;
        let options = first_with(limit, index(), index(), index());
        let filter = doc! { "nextAt": { "$lte": due_by } };
        let due: Vec<NextTick> =
            self.readable::<NextTick, _>(conn, &self.schedules, filter, options).await?;
        Ok(due.into_iter().map(|it| (it.name, it.next_at)).collect())
    }

    async fn put_schedule(&self, conn: &mut Conn<'_>, schedule: &StoredSchedule) -> Result<()> {
        let fields = doc! { "$set": documents::schedule(schedule) };
        let put = self.schedules.update_one(doc! { "_id": &schedule.terms.name }, fields);
        Ok(put.upsert(true).session(&mut *conn.session).await.map(drop)?)
    }

    async fn delete_schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<bool> {
        let deleted = self.schedules.delete_one(doc! { "_id": name }).session(&mut *conn.session);
        Ok(deleted.await?.deleted_count > 0)
    }

    async fn take_firing_lease(&self, lease: FiringLease, now: Timestamp) -> Result<LeaseAnswer> {
        let free = doc! { "_id": FIRING, "until": { "$not": { "$gt": now } } };
        let fields = doc! {
            "token": binary(lease.token),
            "until": lease.until,
            "session": lease.session.map(binary),
        };
        let take = self.subscriptions.find_one_and_update(free, doc! { "$set": fields });
        match take.upsert(true).max_time(READ_TIME).await {
            Ok(earlier) => {
                let earlier = earlier.and_then(|it| mongo::decode::<EarlierLease>(it).ok());
                Ok(LeaseAnswer::Taken { abandoned: earlier.and_then(|it| it.session).map(uuid_of) })
            }
            Err(error) if mongo::code_of(&error) == Some(DUPLICATE_KEY) => Ok(LeaseAnswer::Busy),
            Err(error) => Err(error.into()),
        }
    }

    async fn end_firing_lease(&self, token: Uuid) -> Result<()> {
        let ours = doc! { "_id": FIRING, "token": binary(token) };
        Ok(self.subscriptions.delete_one(ours).await.map(drop)?)
    }
}

fn selection(which: &TimersOf) -> (Document, Hint) {
    let (filter, index) = match which {
        TimersOf::Owner(Whose::Key(key)) => (doc! { "key": key }, indexes::timers_by_key()),
        TimersOf::Owner(Whose::Tenant(tenant)) => (
            doc! { "event.tenant": { "$gt": "", "$eq": tenant } },
            indexes::timers_by("event.tenant"),
        ),
        TimersOf::Causes(ids, owner) => {
            let (field, name) = match owner {
                Whose::Key(key) => ("key", key),
                Whose::Tenant(tenant) => ("event.tenant", tenant),
            };
            let filter =
                doc! { "event.causationId": { "$gt": "", "$in": ids }, field: { "$ne": name } };
            (filter, indexes::timers_by("event.causationId"))
        }
    };
    (filter, Hint::Keys(index))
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

    async fn find_schedules(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let options = first(limit, doc! { "_id": 1 }, doc! { "_id": 1 });
        self.readable::<ScheduleDocument, _>(conn, &self.schedules, filter, options).await
    }

    /// The matching documents that decode, so that a mangled one holds up no other.
    async fn readable<D: DeserializeOwned + Send + Sync, T: From<D>>(
        &self,
        conn: &mut Conn<'_>,
        collection: &Collection<Document>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<T>> {
        let typed = collection.clone_with_type::<D>();
        let cursor = typed.find(filter).with_options(options).session(&mut *conn.session).await;
        let mut cursor = self.schema.check_index(cursor).await?;
        let mut items = Vec::new();
        while cursor.advance(conn.session).await? {
            match cursor.deserialize_current() {
                Ok(decoded) => items.push(decoded.into()),
                Err(_) => tracing::error!(
                    collection = collection.name(),
                    "a mangled document is passed over; set that timer or schedule again"
                ),
            }
        }
        Ok(items)
    }
}
