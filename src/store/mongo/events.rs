//! Queries about events.

use std::collections::HashMap;

use async_trait::async_trait;
use futures::future::try_join_all;
use mongodb::bson::{Document, doc};
use mongodb::options::{FindOptions, InsertOneModel, ReturnDocument};
use mongodb::{ClientSession, Collection};
use serde::de::DeserializeOwned;

use super::documents::{self, EventDocument};
use super::{Conn, MongoStore, indexes};
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, Statement, first, one_batch};
use crate::store::{EventQueries, HistoryQueries, KeyCounter, Row, StoredEvent, Target};
use crate::{Error, Result};

#[async_trait]
impl EventQueries<ClientSession> for MongoStore {
    async fn advance_keys(
        &self,
        conn: &mut Conn<'_>,
        counts: &[(&str, i64)],
        now: Timestamp,
    ) -> Result<Vec<KeyCounter>> {
        let keys = self.keys.clone_with_type::<KeyCounter>();
        let advance = |count: i64| doc! { "$inc": { "sequence": count }, "$max": { "at": now } };
        let counters: Vec<KeyCounter> = if let [(key, count)] = counts {
            let update = keys.find_one_and_update(doc! { "_id": key }, advance(*count));
            let update = update.upsert(true).return_document(ReturnDocument::After);
            update.session(&mut *conn.session).await?.into_iter().collect()
        } else {
            let upserts = (counts.iter())
                .map(|(key, count)| Statement::upsert(doc! { "_id": key }, advance(*count)));
            mongo::update(conn, self.namespace(&self.keys), Vec::from_iter(upserts)).await?;
            let names: Vec<_> = counts.iter().map(|(key, _)| *key).collect();
            self.counters_of(conn, &names).await?
        };
        let mut last: HashMap<_, _> = counters.into_iter().map(|it| (it.key.clone(), it)).collect();
        let in_order = counts.iter().map(|(key, _)| last.remove(*key));
        in_order.collect::<Option<_>>().ok_or_else(|| Error::Schema {
            problem: format!("`{}` confuses keys; create it without a collation", keys.name()),
        })
    }

    async fn touch_key(&self, conn: &mut Conn<'_>, key: &str) -> Result<()> {
        let touch = self.keys.update_one(doc! { "_id": key }, doc! { "$inc": { "touches": 1 } });
        Ok(touch.session(&mut *conn.session).await.map(drop)?)
    }

    async fn insert(
        &self,
        conn: &mut Conn<'_>,
        events: &[StoredEvent],
        rows: &[Row],
    ) -> Result<()> {
        let events = self.sealing(events, documents::new_event).await?;
        // A subscriber's rows are claimed together, so they are inserted next to each other, to
        // share the storage engine's pages.
        let mut rows = Vec::from_iter(rows);
        rows.sort_by_key(|row| &row.subscriber);
        let rows: Vec<_> = rows.into_iter().map(documents::new_row).collect();
        if self.has_bulk_write && !rows.is_empty() {
            let mut models = inserts(&self.events, events);
            models.append(&mut inserts(&self.deliveries, rows));
            self.events.client().bulk_write(models).session(&mut *conn.session).await?;
            return Ok(());
        }
        if !events.is_empty() {
            self.events.insert_many(events).session(&mut *conn.session).await?;
        }
        if !rows.is_empty() {
            self.deliveries.insert_many(rows).session(&mut *conn.session).await?;
        }
        Ok(())
    }

    async fn events(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        self.find_by_id::<Vec<String>>(conn, ids, None).await
    }

    async fn contents(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        self.find_by_id::<Option<Vec<String>>>(conn, ids, Some(doc! { "subscribers": 0 })).await
    }

    async fn envelopes_of(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        let left_out =
            documents::CONTENTS.into_iter().chain(["subscribers"]).map(|it| (it.into(), 0.into()));
        self.find_by_id::<Option<Vec<String>>>(conn, ids, Some(left_out.collect())).await
    }

    async fn mark_cancelled(&self, conn: &mut Conn<'_>, id: &str, now: Timestamp) -> Result<()> {
        let mark = doc! { "$set": { "cancelledAt": now, "quietSince": now } };
        self.events.update_one(doc! { "_id": id }, mark).session(&mut *conn.session).await?;
        Ok(())
    }

    async fn store_contents(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        let replace = |it: &StoredEvent, sealed| {
            Statement::one(doc! { "_id": &it.id }, documents::new_contents(it, sealed))
        };
        let statements = self.sealing(events, replace).await?;
        mongo::update(conn, self.namespace(&self.events), statements).await.map(drop)
    }

    async fn quiet_events(
        &self,
        conn: &mut Conn<'_>,
        event_type: &str,
        cutoff: Timestamp,
        after: Option<(Timestamp, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let filter = match after {
            None => doc! { "type": event_type, "quietSince": { "$lte": cutoff } },
            Some((time, id)) => doc! { "$or": [
                { "type": event_type, "quietSince": time, "_id": { "$gt": id } },
                { "type": event_type, "quietSince": { "$gt": time, "$lte": cutoff } },
            ] },
        };
        let order = doc! { "quietSince": 1, "_id": 1 };
        self.find_envelopes(conn, filter, first(limit, indexes::quiet(), order)).await
    }

    async fn set_quiet_since(
        &self,
        conn: &mut Conn<'_>,
        times: &[(&str, Timestamp)],
    ) -> Result<()> {
        let set = |(id, time): &(&str, Timestamp)| {
            Statement::one(doc! { "_id": id }, doc! { "$set": { "quietSince": *time } })
        };
        let statements: Vec<_> = times.iter().map(set).collect();
        mongo::update(conn, self.namespace(&self.events), statements).await.map(drop)
    }

    async fn delete(&self, conn: &mut Conn<'_>, events: &[&str], rows: &[Target]) -> Result<()> {
        let rows = self.deliveries.delete_many(documents::only(rows, self.is_sharded));
        rows.session(&mut *conn.session).await?;
        let events = self.events.delete_many(doc! { "_id": { "$in": events } });
        Ok(events.session(&mut *conn.session).await.map(drop)?)
    }
}

impl MongoStore {
    /// Seals the events, and calls `make` with each event and its sealed contents. They are sealed
    /// concurrently, since a codec may have to call a server.
    async fn sealing<T>(
        &self,
        events: &[StoredEvent],
        make: impl Fn(&StoredEvent, Option<Vec<u8>>) -> T,
    ) -> Result<Vec<T>> {
        let sealed = try_join_all(events.iter().map(|event| self.sealer.seal_event(event))).await?;
        Ok(events.iter().zip(sealed).map(|(event, sealed)| make(event, sealed)).collect())
    }

    async fn find_by_id<L: DeserializeOwned + Into<Option<Vec<String>>> + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        ids: &[&str],
        projection: Option<Document>,
    ) -> Result<Vec<StoredEvent>> {
        let events = self.events.clone_with_type::<EventDocument<L>>();
        let options =
            FindOptions::builder().projection(projection).batch_size(one_batch(ids.len()));
        let find = events.find(doc! { "_id": { "$in": ids } }).with_options(options.build());
        let cursor = find.max_time(READ_TIME).session(&mut *conn.session).await?;
        mongo::collect_salvaging(cursor, conn.session, documents::salvage_event).await
    }

    /// Events without their payloads and headers.
    pub(super) async fn find_envelopes(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        mut options: FindOptions,
    ) -> Result<Vec<StoredEvent>> {
        options.projection =
            Some(documents::CONTENTS.into_iter().map(|it| (it.into(), 0.into())).collect());
        let events = self.read::<EventDocument>(conn, &self.events, filter, options).await?;
        Ok(events.into_iter().map(Into::into).collect())
    }
}

fn inserts(collection: &Collection<Document>, documents: Vec<Document>) -> Vec<InsertOneModel> {
    let model = || InsertOneModel::builder().namespace(collection.namespace());
    documents.into_iter().map(|document| model().document(document).build()).collect()
}
