//! Queries for operators about what has been published: searches, replays and purges.

use std::collections::HashSet;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::{Document, doc};
use mongodb::options::{FindOptions, Hint, ReadConcern, ReadPreference};

use serde::de::DeserializeOwned;

use super::documents::{Grouped, Projected, between};
use super::{Conn, MongoStore, documents, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::mongo::{
    self, READ_TIME, Statement, binary, collect, first, first_with, is_not_offered, one_batch,
};
use crate::store::{EventPlace, EventQuery, HistoryQueries, KeyCounter, ReplayCursor, StoredEvent};

/// The server merges at most 200 sorted ranges, and each type takes two.
const TYPES_PER_QUERY: usize = 64;

#[async_trait]
impl HistoryQueries<ClientSession> for MongoStore {
    async fn search(&self, conn: &mut Conn<'_>, query: &EventQuery) -> Result<Vec<StoredEvent>> {
        let (beyond, direction) = if query.oldest_first { ("$gt", 1) } else { ("$lt", -1) };
        let by_time = doc! { "at": direction, "_id": direction };
        let mut common = Document::new();
        query.causes.as_ref().map(|ids| common.insert("causationId", doc! { "$in": ids }));
        let labels = query.labels.as_ref();
        labels.map(|it| common.insert("lineage", doc! { "$exists": true, "$in": it }));
        query.correlation.as_ref().map(|id| common.insert("correlationId", id));
        query.tenant.as_ref().map(|tenant| common.insert("tenant", tenant));
        let mut types = query.types.clone();
        // Patterns are replaced by the names of the retained types that they cover.
        if let Some(asked) = types.take_if(|asked| asked.iter().any(|it| pattern::is_pattern(it))) {
            let all = self.event_types(conn).await?.into_iter();
            types = Some(all.filter(|name| pattern::any_covers(&asked, name)).collect());
        }
        types.as_ref().map(|types| common.insert("type", doc! { "$in": types }));

        if let Some(key) = &query.key {
            common.extend(doc! { "key": key, "at": between(query.since, query.until) });
            query.after.as_ref().map(|at| common.insert("sequence", doc! { beyond: at.sequence }));
            let options = first(query.limit, indexes::key(), doc! { "sequence": direction });
            return self.find_envelopes(conn, common, options).await;
        }
        let narrowest = (query.causes.as_ref().map(|_| indexes::cause()))
            .or_else(|| query.labels.as_ref().map(|_| indexes::lineage()))
            .or_else(|| query.correlation.as_ref().map(|_| indexes::correlation()))
            .or_else(|| query.tenant.as_ref().map(|_| indexes::tenant()));
        if let Some(index) = narrowest {
            let filter = doc! { "$or": ranges(&common, query) };
            return self.find_envelopes(conn, filter, first(query.limit, index, by_time)).await;
        }
        let types = match types {
            Some(types) => types,
            None => self.event_types(conn).await?,
        };
        let mut events = Vec::new();
        for types in types.chunks(TYPES_PER_QUERY) {
            let ranges = types.iter().flat_map(|name| ranges(&doc! { "type": name }, query));
            let options = first(query.limit, indexes::event_type(), by_time.clone());
            let filter = doc! { "$or": Vec::from_iter(ranges) };
            events.append(&mut self.find_envelopes(conn, filter, options).await?);
            query.keep_first(&mut events);
        }
        Ok(events)
    }

    async fn add_subscriber(
        &self,
        conn: &mut Conn<'_>,
        events: &[&str],
        subscriber: &str,
    ) -> Result<()> {
        let add = doc! { "$addToSet": { "subscribers": subscriber } };
        let statement = Statement::all(doc! { "_id": { "$in": events } }, add);
        mongo::update(conn, self.namespace(&self.events), vec![statement]).await.map(drop)
    }

    async fn replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Option<ReplayCursor>> {
        self.note(conn, &format!("replay/{subscriber}")).await
    }

    async fn set_replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        mark: &ReplayCursor,
    ) -> Result<()> {
        let count = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
        let fields = doc! {
            "plan": &mark.plan,
            "types": &mark.types,
            "at": mark.at,
            "event": &mark.event,
            "added": count(mark.added),
            "reset": count(mark.reset),
            "erased": count(mark.erased),
            "done": mark.done,
            "session": mark.session.map(binary),
        };
        self.set_note(conn, &format!("replay/{subscriber}"), doc! { "$set": fields }).await
    }

    async fn has_transaction_older_than(&self, age: Duration) -> Result<Option<bool>> {
        let micros = i64::try_from(age.as_micros()).unwrap_or(i64::MAX);
        let pipeline = [
            doc! { "$currentOp": { "allUsers": true, "idleSessions": true } },
            doc! { "$match": { "transaction.timeOpenMicros": { "$gte": micros } } },
            doc! { "$limit": 1 },
        ];
        let admin = crate::mongo::majority(self.events.client(), "admin");
        let query = admin.aggregate(pipeline).read_concern(ReadConcern::local());
        match query.selection_criteria(ReadPreference::Primary.into()).await {
            Ok(mut found) => Ok(Some(found.try_next().await?.is_some())),
            Err(error) if is_not_offered(&error) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn event_types(&self, conn: &mut Conn<'_>) -> Result<Vec<String>> {
        if !self.is_sharded {
            return self.distinct(conn, "type", doc! { "$gte": "" }, indexes::event_type()).await;
        }
        // A shard cannot skip from one index value to the next within a query, so each type takes a
        // query.
        let mut types = Vec::<String>::new();
        loop {
            let next = doc! { "type": { "$gt": types.last().map_or("", String::as_str) } };
            let options = first(1, indexes::event_type(), doc! { "type": 1 });
            match self.find_envelopes(conn, next, options).await?.pop() {
                Some(event) => types.push(event.event_type),
                None => return Ok(types),
            }
        }
    }

    async fn purged_through(&self, conn: &mut Conn<'_>) -> Result<Vec<(String, Timestamp)>> {
        // `0` follows `/` in ASCII, so this range holds `purge` and all that begins with `purge/`.
        let filter = doc! { "_id": { "$gte": "purge", "$lt": "purge0" } };
        let options =
            FindOptions::builder().projection(doc! { "value": "$through" }).max_time(READ_TIME);
        let found = self.read(conn, &self.subscriptions, filter, options.build()).await?;
        let by_type = |it: Projected<Timestamp>| {
            (it.id.strip_prefix("purge/").unwrap_or("*").into(), it.value)
        };
        Ok(found.into_iter().map(by_type).collect())
    }

    async fn note_purged(
        &self,
        conn: &mut Conn<'_>,
        event_type: &str,
        through: Timestamp,
    ) -> Result<()> {
        self.set_note(conn, &format!("purge/{event_type}"), doc! { "$max": { "through": through } })
            .await
    }

    async fn event_ids(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let options =
            first_with(limit, doc! { "_id": 1 }, doc! { "_id": 1 }, doc! { "value": "$_id" });
        let found = self.read(conn, &self.events, doc! { "_id": { "$gt": after } }, options);
        Ok(found.await?.into_iter().map(|id: Grouped<String>| id.value).collect())
    }

    async fn key_cursor(&self, conn: &mut Conn<'_>) -> Result<String> {
        let note = self.note::<Document>(conn, "idleKeys").await?.unwrap_or_default();
        Ok(note.get_str("after").unwrap_or_default().into())
    }

    async fn set_key_cursor(&self, conn: &mut Conn<'_>, after: &str) -> Result<()> {
        self.set_note(conn, "idleKeys", doc! { "$set": { "after": after } }).await
    }

    async fn counters(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<KeyCounter>> {
        let options = first(limit, doc! { "_id": 1 }, doc! { "_id": 1 });
        self.read(conn, &self.keys, doc! { "_id": { "$gt": after } }, options).await
    }

    async fn counters_of(&self, conn: &mut Conn<'_>, keys: &[&str]) -> Result<Vec<KeyCounter>> {
        let options = FindOptions::builder().batch_size(one_batch(keys.len())).build();
        self.read(conn, &self.keys, doc! { "_id": { "$in": keys } }, options).await
    }

    async fn keyed_events(
        &self,
        conn: &mut Conn<'_>,
        (key, sequence): (&str, i64),
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let filter = doc! { "$or": [
            { "key": { "$exists": true, "$eq": key }, "sequence": { "$gte": sequence } },
            { "key": { "$exists": true, "$gt": key } },
        ] };
        self.find_envelopes(conn, filter, first(limit, indexes::key(), indexes::key())).await
    }

    async fn renumber(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        let set = |event: &StoredEvent| {
            doc! { "$set": { "sequence": event.sequence }, "$unset": { "fresh": "" } }
        };
        let of_event = |event: &StoredEvent| Statement::one(doc! { "_id": &event.id }, set(event));
        let of_rows = |event: &StoredEvent| {
            let targets = Vec::from_iter(event.targets());
            Statement::all(documents::only(&targets, self.is_sharded), set(event))
        };
        let (own, rows) = events.iter().map(|event| (of_event(event), of_rows(event))).unzip();
        mongo::update(conn, self.namespace(&self.events), own).await?;
        mongo::update(conn, self.namespace(&self.deliveries), rows).await.map(drop)
    }

    async fn delete_unused(&self, conn: &mut Conn<'_>, counters: &[KeyCounter]) -> Result<u64> {
        let keys =
            doc! { "$exists": true, "$in": Vec::from_iter(counters.iter().map(|it| &it.key)) };
        let used = self.distinct(conn, "key", keys, indexes::key()).await?;
        let used: HashSet<_> = used.into_iter().collect();
        let unchanged =
            |it: &KeyCounter| doc! { "_id": &it.key, "sequence": it.sequence, "at": it.at };
        let unused =
            Vec::from_iter(counters.iter().filter(|it| !used.contains(&it.key)).map(unchanged));
        if unused.is_empty() {
            return Ok(0);
        }
        let delete = self.keys.delete_many(doc! { "$or": unused });
        Ok(delete.session(&mut *conn.session).await?.deleted_count)
    }
}

impl MongoStore {
    /// The distinct values of `field` that meet `condition`. `field` must come first in `index`, an
    /// index of events. The `distinct` command is not part of the Stable API, and with exactly this
    /// pipeline the server skips through the index just as that command does.
    async fn distinct(
        &self,
        conn: &mut Conn<'_>,
        field: &str,
        condition: Document,
        index: Document,
    ) -> Result<Vec<String>> {
        let value = format!("${field}");
        let pipeline = [
            doc! { "$match": { field: condition } },
            doc! { "$sort": { field: 1 } },
            doc! { "$group": { "_id": &value, "value": { "$first": &value } } },
        ];
        let query = self.events.aggregate(pipeline).hint(Hint::Keys(index)).max_time(READ_TIME);
        let cursor = query.with_type().session(&mut *conn.session).await;
        let cursor = self.schema.check_index(cursor).await?;
        let found = collect::<Grouped<String>, Grouped<_>>(cursor, conn.session);
        Ok(found.await?.into_iter().map(|group| group.value).collect())
    }

    /// One of the small documents that lie beside the subscriptions.
    async fn note<T: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        id: &str,
    ) -> Result<Option<T>> {
        let notes = self.subscriptions.clone_with_type::<T>();
        Ok(notes.find_one(doc! { "_id": id }).session(&mut *conn.session).await?)
    }

    async fn set_note(&self, conn: &mut Conn<'_>, id: &str, change: Document) -> Result<()> {
        let upsert = Statement::upsert(doc! { "_id": id }, change);
        mongo::update(conn, self.namespace(&self.subscriptions), vec![upsert]).await.map(drop)
    }
}

/// Sorted ranges of an index that ends in `at` and `_id`, which the server merges.
fn ranges(prefix: &Document, query: &EventQuery) -> Vec<Document> {
    let since = query.since;
    let until = query.until;
    let milli = Duration::from_millis(1);
    let ranges = match &query.after {
        None => vec![doc! { "at": between(since, until) }],
        Some(EventPlace { at, id, .. }) if query.oldest_first => vec![
            doc! { "at": *at, "_id": { "$gt": id } },
            doc! { "at": between(since.max(*at + milli), until) },
        ],
        Some(EventPlace { at, id, .. }) => vec![
            doc! { "at": *at, "_id": { "$lt": id } },
            doc! { "at": between(since, until.min(*at)) },
        ],
    };
    ranges.into_iter().map(|range| prefix.clone().into_iter().chain(range).collect()).collect()
}
