//! Queries about the intake.

use async_trait::async_trait;
use mongodb::ClientSession;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::{FindOptions, Hint};

use super::due::{forms_of_all, keys_and_ids, parked_is, stored, with_ids};
use super::{Conn, MongoStore, indexes};
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, Statement, first, one_batch, readable_fields};
use crate::store::arrival::{self, HOLDS, PARKED, SET_ASIDE};
use crate::store::{
    ArrivalQuery, DocumentId, IntakeCounts, IntakeDocument, IntakeQueries, News, Origin,
    SetAsideQuery, StoredSetAside, Wake,
};
use crate::{CancellationToken, Result};

/// The largest document that MongoDB stores.
const LARGEST_DOCUMENT: usize = 16 * 1024 * 1024;
/// What the marks add to a document that is set aside, beside the text of its reason.
const MARK_BYTES: usize = 32;

const UNREADABLE: &str =
    "it cannot be read as BSON, as with a text of invalid UTF-8; write every text as UTF-8";

#[async_trait]
impl IntakeQueries<ClientSession> for MongoStore {
    async fn arrivals(
        &self,
        conn: &mut Conn<'_>,
        query: &ArrivalQuery<'_>,
    ) -> Result<Vec<IntakeDocument>> {
        let (keys, ids) = keys_and_ids(query.routes);
        let mut arrivals = Vec::new();
        if !ids.is_empty() {
            let mut filter = with_ids(&ids);
            filter.insert(SET_ASIDE, Bson::Null);
            let options = first(ids.len(), doc! { "_id": 1 }, doc! { "ts": 1 });
            arrivals = self.read_arrivals(conn, filter, options, query.bytes).await?;
        }
        let limit = query.limit.saturating_sub(arrivals.len());
        let bytes = query.bytes.saturating_sub(arrivals.iter().map(|it| it.bytes).sum());
        if !keys.is_empty() && limit > 0 && bytes > 0 {
            let filter = doc! {
                "key": { "$in": forms_of_all(&keys) },
                SET_ASIDE: null,
                // Unlike `$lte`, this also finds a document whose `ts` is missing or of another type.
                "ts": { "$not": { "$gt": stored(Origin::Intake, query.until) } },
            };
            let options = first(limit, by_key(), doc! { "ts": 1 });
            let mut keyed = self.read_arrivals(conn, filter, options, bytes).await?;
            // If a document's `key` is an array, it matches a query for any of its items. Such a
            // document counts as having no key, so it may already have been read by its id above.
            keyed.retain(|it| it.route.is_keyed() || !ids.contains(&it.id));
            arrivals.append(&mut keyed);
        }
        Ok(arrivals)
    }

    async fn first_arrivals(
        &self,
        conn: &mut Conn<'_>,
        keys: &[&str],
    ) -> Result<Vec<(String, Option<Timestamp>)>> {
        // Only with exactly this pipeline does the server read just one index entry for each key.
        // Waiting documents sort before those that are set aside.
        let pipeline = [
            doc! { "$match": { "key": { "$in": forms_of_all(keys) } } },
            doc! { "$sort": by_key() },
            doc! { "$group": { "_id": "$key", "ts": { "$first": "$ts" }, SET_ASIDE: { "$first": "$setAside" } } },
        ];
        let firsts = self.intake.aggregate(pipeline).hint(Hint::Keys(by_key())).max_time(READ_TIME);
        let firsts = firsts.batch_size(one_batch(keys.len())).session(&mut *conn.session).await;
        let mut cursor = self.schema.check_index(firsts).await?;
        let mut found = Vec::new();
        while cursor.advance(conn.session).await? {
            let first = readable_fields(cursor.current());
            let at = (first.get(SET_ASIDE) == Some(&Bson::Null))
                .then(|| arrival::moment_of(first.get("ts")).at);
            found.extend(arrival::key_of(first.get("_id")).map(|key| (key, at)));
        }
        Ok(found)
    }

    async fn delete_arrivals(&self, conn: &mut Conn<'_>, ids: &[&DocumentId]) -> Result<usize> {
        if ids.is_empty() {
            return Ok(0);
        }
        let deleted = self.intake.delete_many(with_ids(ids)).session(&mut *conn.session).await?;
        Ok(deleted.deleted_count.try_into().unwrap_or(usize::MAX))
    }

    async fn set_aside(
        &self,
        conn: &mut Conn<'_>,
        reasons: &[(&IntakeDocument, &str)],
    ) -> Result<usize> {
        let mark = |(arrival, reason): &(&IntakeDocument, &str)| {
            let room = LARGEST_DOCUMENT.saturating_sub(arrival.bytes);
            let change = if room >= reason.len() + MARK_BYTES {
                doc! { "$set": { SET_ASIDE: *reason, HOLDS: true }, "$unset": { PARKED: "" } }
            } else if room >= MARK_BYTES {
                doc! { "$set": { SET_ASIDE: true }, "$unset": { PARKED: "" } }
            } else {
                // Even the mark does not fit, so `ts` is removed to make room. The document is the
                // first of its key, and still sorts first without `ts`.
                doc! { "$set": { SET_ASIDE: true }, "$unset": { PARKED: "", "ts": "" } }
            };
            Statement::one(with_ids(&[&arrival.id]), change)
        };
        mongo::update(conn, self.namespace(&self.intake), reasons.iter().map(mark).collect()).await
    }

    async fn holding(&self, conn: &mut Conn<'_>, keys: &[&str]) -> Result<Vec<StoredSetAside>> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let filter = doc! {
            "key": { "$in": forms_of_all(keys) },
            SET_ASIDE: { "$ne": null },
            "$or": [{ HOLDS: true }, { SET_ASIDE: true }],
        };
        // Only a key's first document is set aside, and the others wait behind it.
        let options = FindOptions::builder().hint(Hint::Keys(by_key())).max_time(READ_TIME);
        self.find_set_aside(conn, filter, options.batch_size(one_batch(keys.len())).build()).await
    }

    async fn list_set_aside(
        &self,
        conn: &mut Conn<'_>,
        which: &SetAsideQuery,
        skip: usize,
        limit: usize,
    ) -> Result<Vec<StoredSetAside>> {
        let (filter, index) = set_aside_selection(which);
        let mut options = first(limit, index.clone(), index);
        options.skip = Some(skip as u64);
        self.find_set_aside(conn, filter, options).await
    }

    async fn retry_set_aside(&self, conn: &mut Conn<'_>, which: &SetAsideQuery) -> Result<u64> {
        let (filter, index) = set_aside_selection(which);
        // `HOLDS` stays as a mark, because the validator exempts marked documents from its size
        // limit. Otherwise it would reject this update of a document that is still too large.
        let retry = doc! { "$unset": { SET_ASIDE: "" }, "$set": { HOLDS: false } };
        let retry = self.intake.update_many(filter, retry).hint(Hint::Keys(index));
        Ok(self.schema.check_index(retry.session(&mut *conn.session).await).await?.modified_count)
    }

    async fn delete_set_aside(&self, conn: &mut Conn<'_>, which: &SetAsideQuery) -> Result<u64> {
        let (filter, index) = set_aside_selection(which);
        let delete = self.intake.delete_many(filter).hint(Hint::Keys(index));
        Ok(self.schema.check_index(delete.session(&mut *conn.session).await).await?.deleted_count)
    }

    async fn count_intake(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts> {
        let index = if key.is_some() { by_key() } else { indexes::due(Origin::Intake) };
        let only = |mut filter: Document| {
            key.map(|key| filter.insert("key", doc! { "$in": arrival::forms_of(key) }));
            (filter, index.clone())
        };
        let set_aside = only(doc! { SET_ASIDE: { "$ne": null } });
        let set_aside = self.count_up_to(conn, &self.intake, set_aside, limit);
        let mut counts = IntakeCounts { set_aside: set_aside.await?, ..IntakeCounts::default() };
        for is_parked in [false, true] {
            let (filter, index) = only(doc! { SET_ASIDE: null, PARKED: parked_is(is_parked) });
            let count = self
                .count_up_to(conn, &self.intake, (filter.clone(), index.clone()), limit)
                .await?;
            if count == 0 {
                continue;
            }
            counts.waiting = limit.min(counts.waiting + count);
            counts.parked = if is_parked { count } else { 0 };
            let order = key.map_or_else(|| index.clone(), |_| doc! { "ts": 1 });
            let options = first(1, index, order);
            let oldest =
                self.envelopes(conn, Origin::Intake, filter, options, doc! { "ts": 1 }).await?;
            let stamps = oldest.iter().map(|(_, it)| arrival::moment_of(it.get("ts")).at);
            counts.oldest = stamps.filter(|at| at.0 > 0).chain(counts.oldest).min();
        }
        Ok(counts)
    }

    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        let inserts = doc! { "operationType": "insert" };
        mongo::watch(self.intake.clone(), inserts, &["_id"], &|_| wake(News::Intake), stop).await
    }
}

fn by_key() -> Document {
    indexes::due_by_key(Origin::Intake)
}

/// A filter, and the index that it needs.
fn set_aside_selection(which: &SetAsideQuery) -> (Document, Document) {
    let (mut filter, index) = match which {
        SetAsideQuery::All => (Document::new(), indexes::due(Origin::Intake)),
        SetAsideQuery::Key(key) => (doc! { "key": { "$in": arrival::forms_of(key) } }, by_key()),
        SetAsideQuery::Ids(ids) => (with_ids(ids), doc! { "_id": 1 }),
    };
    filter.insert(SET_ASIDE, doc! { "$ne": null });
    (filter, index)
}

impl MongoStore {
    /// Reads whole documents, and stops once their total size reaches `bytes`.
    async fn read_arrivals(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        options: FindOptions,
        mut bytes: usize,
    ) -> Result<Vec<IntakeDocument>> {
        let find = self.intake.find(filter.clone()).with_options(options.clone());
        let mut cursor = self.schema.check_index(find.session(&mut *conn.session).await).await?;
        let mut documents = Vec::new();
        while bytes > 0 && cursor.advance(conn.session).await? {
            let raw = cursor.current();
            bytes = bytes.saturating_sub(raw.as_bytes().len());
            let document = Document::try_from(raw).ok();
            let is_unreadable = document.is_none();
            let document = document.unwrap_or_else(|| readable_fields(raw));
            documents.push((document, is_unreadable, raw.as_bytes().len()));
        }
        let ids = documents.iter().map(|(document, ..)| DocumentId::of(document.get("_id")?));
        let ids = match ids.collect::<Option<Vec<_>>>() {
            Some(ids) => ids,
            // Some `_id` is unreadable or too long, so query again for the server's hashes of the
            // ids. The transaction's snapshot returns the same documents.
            None => {
                let again = self.envelopes(conn, Origin::Intake, filter, options, Document::new());
                again.await?.into_iter().map(|(id, _)| id).collect()
            }
        };
        let arrivals =
            ids.into_iter().zip(documents).map(|(id, (document, is_unreadable, bytes))| {
                let arrival = arrival::read(id, document, bytes);
                let event = if is_unreadable { Err(UNREADABLE.into()) } else { arrival.event };
                IntakeDocument { is_unreadable, event, ..arrival }
            });
        Ok(arrivals.collect())
    }

    async fn find_set_aside(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<StoredSetAside>> {
        let projection = doc! { "key": 1, "type": 1, "ts": 1, SET_ASIDE: 1, HOLDS: 1 };
        let envelopes = self.envelopes(conn, Origin::Intake, filter, options, projection).await?;
        Ok(envelopes.into_iter().map(|(id, it)| arrival::read_set_aside(id, &it)).collect())
    }
}
