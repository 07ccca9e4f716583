//! Queries about events.

use std::collections::HashMap;

use async_trait::async_trait;
use mongodb::bson::{Document, doc};
use mongodb::options::{Hint, InsertOneModel, ReturnDocument};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;

use super::documents::{self, EventDocument};
use super::{MongoStore, indexes};
use crate::clock::Timestamp;
use crate::mongo::{self, READ_TIME, Statement, collect, int, one_batch};
use crate::store::{Events, Row, StoredEvent, Target};
use crate::{Error, Result};

type Conn<'s> = crate::session::Conn<'s, ClientSession>;

#[derive(Deserialize)]
struct Counter {
    #[serde(rename = "_id")]
    key: String,
    sequence: i64,
}

#[async_trait]
impl Events<ClientSession> for MongoStore {
    async fn advance_keys(&self, conn: &mut Conn<'_>, counts: &[(&str, i64)]) -> Result<Vec<i64>> {
        let keys = self.keys.clone_with_type::<Counter>();
        let advance = |count: i64| doc! { "$inc": { "sequence": count } };
        let counters: Vec<Counter> = if let [(key, count)] = counts {
            let update = keys.find_one_and_update(doc! { "_id": key }, advance(*count));
            let update = update.upsert(true).return_document(ReturnDocument::After);
            update.session(&mut *conn.session).await?.into_iter().collect()
        } else {
            let upserts = (counts.iter())
                .map(|(key, count)| Statement::upsert(doc! { "_id": key }, advance(*count)));
            mongo::update(conn, self.namespace(&self.keys), Vec::from_iter(upserts)).await?;
            let names: Vec<_> = counts.iter().map(|(key, _)| *key).collect();
            let find =
                keys.find(doc! { "_id": { "$in": names } }).batch_size(one_batch(counts.len()));
            collect(find.session(&mut *conn.session).await?, conn.session).await?
        };
        let last: HashMap<_, _> = counters.iter().map(|c| (c.key.as_str(), c.sequence)).collect();
        let sequences = counts.iter().map(|(key, _)| last.get(key).copied());
        sequences.collect::<Option<_>>().ok_or_else(|| Error::Schema {
            problem: format!("`{}` confuses keys; create it without a collation", keys.name()),
        })
    }

    async fn insert(
        &self,
        conn: &mut Conn<'_>,
        events: &[StoredEvent],
        rows: &[Row],
    ) -> Result<()> {
        let events: Vec<_> = events.iter().map(documents::new_event).collect();
        let rows: Vec<_> = rows.iter().map(documents::new_row).collect();
        if self.has_bulk_write && !rows.is_empty() {
            let mut models = inserts(&self.events, events);
            models.append(&mut inserts(&self.deliveries, rows));
            self.events.client().bulk_write(models).session(&mut *conn.session).await?;
            return Ok(());
        }
        self.events.insert_many(events).session(&mut *conn.session).await?;
        if !rows.is_empty() {
            self.deliveries.insert_many(rows).session(&mut *conn.session).await?;
        }
        Ok(())
    }

    async fn events(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        let events = self.events.clone_with_type::<EventDocument>();
        let find = events.find(doc! { "_id": { "$in": ids } }).batch_size(one_batch(ids.len()));
        collect(find.max_time(READ_TIME).session(&mut *conn.session).await?, conn.session).await
    }

    async fn mark_cancelled(&self, conn: &mut Conn<'_>, id: &str, now: Timestamp) -> Result<()> {
        let mark = doc! { "$set": { "cancelledAt": now, "quietSince": now } };
        self.events.update_one(doc! { "_id": id }, mark).session(&mut *conn.session).await?;
        Ok(())
    }

    async fn quiet_events(
        &self,
        conn: &mut Conn<'_>,
        cutoff: Timestamp,
        after: Option<(Timestamp, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let filter = match after {
            None => doc! { "quietSince": { "$lte": cutoff } },
            Some((time, id)) => doc! { "$or": [
                { "quietSince": time, "_id": { "$gt": id } },
                { "quietSince": { "$gt": time, "$lte": cutoff } },
            ] },
        };
        let events = self.events.clone_with_type::<EventDocument>();
        let find = (events.find(filter).hint(Hint::Keys(indexes::purge())).sort(indexes::purge()))
            .projection(doc! { "payload": 0, "payloadJson": 0, "headers": 0 })
            .limit(int(limit))
            .batch_size(one_batch(limit))
            .max_time(READ_TIME);
        collect(self.schema.mend(find.session(&mut *conn.session).await).await?, conn.session).await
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
        self.deliveries.delete_many(documents::only(rows)).session(&mut *conn.session).await?;
        self.events
            .delete_many(doc! { "_id": { "$in": events } })
            .session(&mut *conn.session)
            .await?;
        Ok(())
    }
}

fn inserts(collection: &Collection<Document>, documents: Vec<Document>) -> Vec<InsertOneModel> {
    let model = || InsertOneModel::builder().namespace(collection.namespace());
    documents.into_iter().map(|document| model().document(document).build()).collect()
}
