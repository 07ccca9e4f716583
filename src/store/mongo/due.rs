//! The queries that timers, schedules and the intake share, and the firing leases.

use async_trait::async_trait;
use mongodb::bson::{self, Bson, Document, doc};
use mongodb::options::{FindOptions, Hint, ReturnDocument, WriteConcern};
use mongodb::{ClientSession, Collection};
use uuid::Uuid;

use super::{Conn, MongoStore, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, binary, first, int, readable_fields};
use crate::store::arrival::{self, PARKED, SET_ASIDE};
use crate::store::{
    DocumentId, DueItem, DueOrder, DueQueries, DueQuery, FiringLeases, Gap, LeaseRequest, Moment,
    Origin, Route,
};

/// The id of the document with the firing leases, among the subscriptions.
const FIRING: &str = "firing";

/// What an origin calls its fields.
pub(super) struct OriginFields {
    time: &'static str,
    pub key: &'static str,
    pub tenant: &'static str,
    event_type: &'static str,
    parked: &'static str,
}

pub(super) fn fields_of(origin: Origin) -> OriginFields {
    let (time, key, tenant, event_type, parked) = match origin {
        Origin::Timers => ("dueAt", "key", "event.tenant", "type", "parked"),
        Origin::Schedules => ("nextAt", "event.key", "event.tenant", "event.type", "parked"),
        Origin::Intake => ("ts", "key", "tenant", "type", PARKED),
    };
    OriginFields { time, key, tenant, event_type, parked }
}

#[async_trait]
impl DueQueries<ClientSession> for MongoStore {
    async fn due(&self, conn: &mut Conn<'_>, query: &DueQuery<'_>) -> Result<Vec<DueItem>> {
        let (origin, fields) = (query.origin, fields_of(query.origin));
        let is_parked = matches!(query.order, DueOrder::Parked { .. });
        let mut conditions =
            vec![is_due(origin, query.due_by), doc! { fields.parked: parked_is(is_parked) }];
        let (index, sorted_by, after) = match &query.order {
            DueOrder::Oldest { from } => {
                conditions
                    .extend(from.map(|it| doc! { fields.time: { "$gte": stored(origin, it) } }));
                (indexes::due(origin), fields.tenant, &None)
            }
            DueOrder::ByTenant { after } => (indexes::due_by_tenant(origin), fields.tenant, after),
            DueOrder::Parked { after } => (indexes::parked_by_key(origin), fields.key, after),
        };
        // A plain `$gt` would match only values of the cursor's own type. `$expr` matches all later types too. It
        // uses the index as well, unless some document has had a list in that field.
        let is_later =
            |it| doc! { "$expr": { "$gt": [format!("${sorted_by}"), { "$literal": it }] } };
        conditions.extend(after.as_ref().map(is_later));
        let (keys, ids) = keys_and_ids(query.except);
        if !keys.is_empty() {
            conditions.push(doc! { fields.key: { "$nin": forms_of_all(&keys) } });
        }
        if !ids.is_empty() {
            conditions.push(doc! { "$nor": [with_ids(&ids)] });
        }
        let projection = doc! {
            "key": format!("${}", fields.key),
            "type": format!("${}", fields.event_type),
            "time": format!("${}", fields.time),
            "cursor": { "$ifNull": [format!("${sorted_by}"), null] },
            "bytes": { "$bsonSize": "$$ROOT" },
        };
        let filter = doc! { "$and": conditions };
        let options = first(query.limit, index.clone(), index);
        let envelopes = self.envelopes(conn, origin, filter, options, projection).await?;
        let item = |(id, mut envelope): (DocumentId, Document)| DueItem {
            route: arrival::route_of(envelope.get("key"), &id),
            id,
            event_type: envelope.get_str("type").unwrap_or_default().into(),
            bytes: envelope.get_i32("bytes").unwrap_or(0).unsigned_abs() as usize,
            moment: arrival::moment_of(envelope.get("time")),
            is_parked,
            cursor: envelope.remove("cursor"),
        };
        Ok(envelopes.into_iter().map(item).collect())
    }

    async fn park(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        ids: &[&DocumentId],
        now: Timestamp,
    ) -> Result<usize> {
        if ids.is_empty() {
            return Ok(0);
        }
        let filter = doc! { "$and": [with_ids(ids), is_due(origin, now)] };
        let park = doc! { "$set": { fields_of(origin).parked: true } };
        let update = self.collection_of(origin).update_many(filter, park).hint(by_id());
        let parked = update.session(&mut *conn.session).await?.modified_count;
        Ok(parked.try_into().unwrap_or(usize::MAX))
    }

    async fn take_firing_lease(&self, request: &LeaseRequest<'_>) -> Result<FiringLeases> {
        let LeaseRequest { lease, replaces, now, gap_before } = *request;
        let texts = |routes: &[Route]| Bson::from_iter(routes.iter().map(Route::as_str));
        let others = doc! { "$filter": {
            "input": { "$ifNull": ["$leases", []] },
            "cond": { "$not": { "$in": ["$$this.token", binaries(replaces)] } },
        } };
        let is_rival = doc! { "$and": [
            { "$eq": ["$$this.origin", lease.origin.as_str()] },
            { "$gt": ["$$this.until", now] },
        ] };
        let taken = doc! { "$reduce": {
            "input": { "$filter": { "input": &others, "cond": is_rival } },
            "initialValue": [],
            "in": { "$concatArrays": ["$$value", "$$this.routes"] },
        } };
        let own = doc! {
            "token": binary(lease.token),
            "until": lease.until,
            "sessions": binaries(&lease.sessions),
            "origin": lease.origin.as_str(),
            "routes": { "$setDifference": [{ "$literal": texts(&lease.routes) }, taken] },
            "locked": { "$literal": texts(&lease.locked) },
        };
        let gap = doc! { "from": { "$ifNull": ["$takenAt", Timestamp(0)] }, "until": now };
        let new_gap = doc! { "$cond": [{ "$gt": ["$takenAt", gap_before] }, [], [gap]] };
        let gaps = doc! { "$concatArrays": [{ "$ifNull": ["$gaps", []] }, new_gap] };
        let take = doc! { "$set": {
            "leases": { "$concatArrays": [others, [own]] },
            "gaps": { "$slice": [gaps, -int(Gap::KEPT)] },
            "takenAt": now,
        } };
        let take = self.subscriptions.find_one_and_update(doc! { "_id": FIRING }, vec![take]);
        let take = take.upsert(true).return_document(ReturnDocument::After).max_time(READ_TIME);
        Ok(read_leases(take.write_concern(primary_only()).await?))
    }

    async fn end_firing_leases(&self, tokens: &[Uuid]) -> Result<()> {
        let end = doc! { "$pull": { "leases": { "token": { "$in": binaries(tokens) } } } };
        let end = self.subscriptions.update_one(doc! { "_id": FIRING }, end);
        Ok(end.write_concern(primary_only()).await.map(drop)?)
    }

    async fn firing_leases(&self) -> Result<FiringLeases> {
        let find = self.subscriptions.find_one(doc! { "_id": FIRING });
        Ok(read_leases(find.max_time(READ_TIME).await?))
    }
}

impl MongoStore {
    pub(super) fn collection_of(&self, origin: Origin) -> &Collection<Document> {
        match origin {
            Origin::Timers => &self.timers,
            Origin::Schedules => &self.schedules,
            Origin::Intake => &self.intake,
        }
    }

    /// The id of each matching document, and those of the projected fields that can be read.
    /// Another program may have written the documents, so no malformed content makes this fail.
    pub(super) async fn envelopes(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        filter: Document,
        options: FindOptions,
        mut projection: Document,
    ) -> Result<Vec<(DocumentId, Document)>> {
        projection.insert("hash", hash_of_id());
        let find = self.collection_of(origin).find(filter).with_options(options);
        let cursor = find.projection(projection).session(&mut *conn.session).await;
        let mut cursor = self.schema.check_index(cursor).await?;
        let mut envelopes = Vec::new();
        while cursor.advance(conn.session).await? {
            let envelope = readable_fields(cursor.current());
            let hashed = || DocumentId::of_hash(envelope.get_i64("hash").unwrap_or(0));
            let id = envelope.get("_id").and_then(DocumentId::of).unwrap_or_else(hashed);
            envelopes.push((id, envelope));
        }
        Ok(envelopes)
    }
}

/// The condition on the parked flag. Any value other than `true` counts as not parked, so that
/// every document matches one of the two conditions.
pub(super) fn parked_is(is_parked: bool) -> Bson {
    if is_parked { true.into() } else { doc! { "$ne": true }.into() }
}

fn is_due(origin: Origin, due_by: Timestamp) -> Document {
    match origin {
        Origin::Intake => doc! { SET_ASIDE: null },
        _ => doc! { fields_of(origin).time: { "$lte": due_by } },
    }
}

/// Converts a moment to the BSON type that the origin's documents use.
pub(super) fn stored(origin: Origin, Moment { at, increment }: Moment) -> Bson {
    match origin {
        Origin::Intake => {
            let time = u32::try_from(at.0.max(0) / 1000).unwrap_or(u32::MAX);
            bson::Timestamp { time, increment }.into()
        }
        _ => at.into(),
    }
}

pub(super) fn keys_and_ids<'r>(routes: &[&'r Route]) -> (Vec<&'r str>, Vec<DocumentId>) {
    let ids = routes.iter().filter_map(|route| route.id().map(DocumentId::as_written));
    (routes.iter().filter_map(|route| route.key()).collect(), ids.collect())
}

/// Every BSON value under which one of these keys may be stored.
pub(super) fn forms_of_all(keys: &[&str]) -> Vec<Bson> {
    keys.iter().flat_map(|key| arrival::forms_of(key)).collect()
}

/// A filter for these ids. An id that is known only by its hash makes the query scan, since no
/// index has the hash.
pub(super) fn with_ids(ids: &[impl std::borrow::Borrow<DocumentId>]) -> Document {
    let values =
        doc! { "_id": { "$in": Vec::from_iter(ids.iter().filter_map(|id| id.borrow().value())) } };
    let hashes = Vec::from_iter(ids.iter().filter_map(|id| id.borrow().hash()));
    if hashes.is_empty() {
        return values;
    }
    doc! { "$or": [values, { "$expr": { "$in": [hash_of_id(), hashes] } }] }
}

pub(super) fn by_id() -> Hint {
    Hint::Keys(doc! { "_id": 1 })
}

fn hash_of_id() -> Document {
    doc! { "$toHashedIndexKey": "$_id" }
}

fn binaries(tokens: &[Uuid]) -> Vec<Bson> {
    tokens.iter().copied().map(binary).collect()
}

/// The write concern for firing leases. A failover ends the transactions that a lease names, so the
/// lease need not survive a failover.
fn primary_only() -> WriteConcern {
    WriteConcern::nodes(1)
}

/// A document that does not decode, such as one left by format 2, counts as having no leases.
fn read_leases(document: Option<Document>) -> FiringLeases {
    document.and_then(|it| mongo::decode(it).ok()).unwrap_or_default()
}
