//! Every query about records.

mod leases;
mod outcomes;
mod patch;
mod plans;

use std::collections::HashMap;
use std::sync::Arc;

use mongodb::bson::{Bson, Document, doc};
use mongodb::{ClientSession, Collection, Database};

pub(super) use self::leases::NewLease;
pub(super) use self::outcomes::RecordSettlement;
pub(super) use self::patch::Patch;
use super::schema::{Counter, get, obstacle, parents};
use super::{Fields, Record, States, TimeFormat};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::failure;
use crate::common::session::Conn;
use crate::mongo::{self, READ_TIME, Statement, int, one_batch, readable_fields};
use crate::worker::Suspicion;
use crate::{CancellationToken, Result};

/// Names for a record's size and its due time in a scan's results.
const SIZE: &str = "_relaybusBytes";
const DUE_AT: &str = "_relaybusDueAt";

pub(super) struct Records {
    pub db: Database,
    pub collection: Collection<Document>,
    pub fields: Fields,
    pub states: States,
    pub time_format: TimeFormat,
    pub clock: Arc<dyn TimeSource>,
    /// The database through the client that renews leases.
    pub renewal_db: Database,
    /// Whether handlers move records out of the active state by themselves.
    pub handlers_own_state: bool,
}

/// A record's lease.
#[derive(Clone)]
pub(super) struct RecordLeaseId {
    pub id: Bson,
    pub token: Arc<str>,
}

/// A record as a scan returns it: its id, its size, and the top-level fields under which the
/// queue's fields lie.
pub(super) struct RecordHeader {
    pub id: Bson,
    pub bytes: usize,
    /// `None` if the record has no due time, or if that is not in the queue's time format.
    pub due_at: Option<Timestamp>,
    pub fields: Document,
}

/// A whole record, and what it decodes to.
pub(super) type DecodedRecord<R> = (Document, Result<R, String>);

/// A map key for a record's id, since `Bson` itself cannot be one.
pub(super) fn key_of(id: &Bson) -> String {
    format!("{id:?}")
}

pub(super) fn both(a: Document, b: Document) -> Document {
    doc! { "$and": [a, b] }
}

fn among<'i>(ids: impl IntoIterator<Item = &'i Bson>) -> Document {
    doc! { "_id": { "$in": Vec::from_iter(ids) } }
}

impl Records {
    /// Succeeds if the collection's server answers.
    pub async fn ping(&self) -> Result<()> {
        Ok(self.collection.find_one(doc! { "_id": Bson::MinKey }).await.map(drop)?)
    }

    pub async fn session(&self) -> Result<ClientSession> {
        mongo::causal_session(self.db.client()).await
    }

    /// A filter for the records that are queued and due, and that match `filter`.
    pub fn due(&self, now: Timestamp, filter: &Document) -> Document {
        let Fields { state, available_at, .. } = &self.fields;
        let mut conditions = vec![
            doc! { state: &self.states.queued },
            self.time_format.not_after(available_at, now),
            filter.clone(),
        ];
        // A dotted path also matches inside an array, where the queue could not write. Such records
        // are excluded.
        conditions
            .extend(parents(state).map(|parent| doc! { parent: { "$not": { "$type": "array" } } }));
        doc! { "$and": conditions }
    }

    /// Why the queue's fields in this record are unusable, if they are.
    pub fn schema_problem(&self, record: &RecordHeader) -> Option<String> {
        let Fields { available_at, attempt, crashes, .. } = &self.fields;
        let stored = &record.fields;
        if let Some(parent) = self.fields.all().into_iter().find_map(|path| obstacle(stored, path))
        {
            return Some(format!(
                "{parent}: it must be a document, to hold the queue's fields; map those elsewhere"
            ));
        }
        if record.due_at.is_none() && get(stored, available_at).is_some() {
            let form = self.time_format.description();
            return Some(format!(
                "{available_at}: it must be {form}; name another form with `time_format`"
            ));
        }
        let counter =
            [attempt, crashes].into_iter().find(|path| Counter::at(stored, path).is_none())?;
        Some(format!("{counter}: it must be a number"))
    }

    /// Whether the record is a suspect, and how many crashes it has counted. A record is a suspect
    /// while it has a number in its field for crashes.
    pub fn suspicion(&self, record: &RecordHeader) -> (Suspicion, u32) {
        let path = &self.fields.crashes;
        let counter = get(&record.fields, path).and(Counter::at(&record.fields, path));
        let crashes = counter.as_ref().map_or(0, |counter| counter.value);
        (Suspicion::of(counter.is_some(), crashes), crashes)
    }

    pub fn expired(&self, now: Timestamp) -> Document {
        doc! { &self.fields.state: &self.states.active, &self.fields.lease_expires_at: { "$lte": now } }
    }

    /// A filter for the records that carry this lease token, in any state.
    fn marked(&self, token: &str) -> Document {
        doc! { &self.fields.lease_token: token }
    }

    /// Narrows a filter, to leave out these records, and suspects unless they are wanted.
    pub fn except(&self, mut filter: Document, ids: Vec<Bson>, with_suspects: bool) -> Document {
        if !with_suspects {
            filter.insert(&self.fields.crashes, Bson::Null);
        }
        if !ids.is_empty() {
            filter.insert("_id", doc! { "$nin": ids });
        }
        filter
    }

    /// A filter for the records that are active under this lease token.
    fn held(&self, token: &str) -> Document {
        doc! { &self.fields.state: &self.states.active, &self.fields.lease_token: token }
    }

    /// A filter for the records that still belong to the handler with this lease token. They must
    /// be active, or if handlers change the state themselves, in any state but cancelled.
    fn owned(&self, token: &str) -> Document {
        match self.handlers_own_state {
            true => {
                doc! { &self.fields.state: { "$ne": &self.states.cancelled }, &self.fields.lease_token: token }
            }
            false => self.held(token),
        }
    }

    /// A patch that ends a lease.
    fn unleased(&self, now: Timestamp) -> Patch {
        Patch::default().set(&self.fields.updated_at, now).remove(self.fields.lease())
    }

    pub fn entering(&self, state: &str, now: Timestamp) -> Patch {
        self.unleased(now).set(&self.fields.state, state)
    }

    async fn write(
        &self,
        session: &mut ClientSession,
        statements: Vec<Statement>,
    ) -> Result<usize> {
        self.write_in(&mut Conn { session, in_transaction: false }, statements).await
    }

    async fn write_in(
        &self,
        conn: &mut Conn<'_, ClientSession>,
        statements: Vec<Statement>,
    ) -> Result<usize> {
        mongo::update(conn, (self.db.name(), self.collection.name()), statements).await
    }

    pub async fn scan(
        &self,
        filter: Document,
        sort: Option<Document>,
        limit: usize,
    ) -> Result<Vec<RecordHeader>> {
        let mut projection = self.projection();
        projection.insert(SIZE, doc! { "$bsonSize": "$$ROOT" });
        projection.insert(DUE_AT, self.time_format.as_date(&self.fields.available_at));
        let find =
            self.collection.find(filter).projection(projection).sort(sort.unwrap_or_default());
        let mut cursor =
            find.limit(int(limit)).batch_size(one_batch(limit)).max_time(READ_TIME).await?;
        let mut found = Vec::new();
        while cursor.advance().await? {
            let mut fields = readable_fields(cursor.current());
            let id = fields.remove("_id").unwrap_or(Bson::Null);
            let bytes = fields.get_i32(SIZE).map_or(0, |bytes| bytes.unsigned_abs() as usize);
            let due_at =
                fields.get_datetime(DUE_AT).ok().map(|time| Timestamp(time.timestamp_millis()));
            found.push(RecordHeader { id, bytes, due_at, fields });
        }
        Ok(found)
    }

    /// Counts the records that match, and stops at `limit`.
    pub async fn count(&self, filter: Document, limit: u64) -> Result<u64> {
        Ok(self.collection.count_documents(filter).limit(limit).max_time(READ_TIME).await?)
    }

    fn projection(&self) -> Document {
        self.fields.roots().into_iter().map(|root| (root.into(), 1.into())).collect()
    }

    /// Reads the queue's fields of the records in `ids` that match `guard`, keyed by the [`key_of`]
    /// of their ids.
    async fn queue_fields_of(
        &self,
        session: &mut ClientSession,
        ids: Vec<&Bson>,
        guard: Document,
    ) -> Result<HashMap<String, Document>> {
        let collection = mongo::majority(&session.client(), self.db.name())
            .collection::<Document>(self.collection.name());
        let find =
            collection.find(doc! { "$and": [among(ids), guard] }).projection(self.projection());
        let found: Vec<Document> =
            mongo::collect(find.max_time(READ_TIME).session(&mut *session).await?, session).await?;
        Ok(found
            .into_iter()
            .filter_map(|record| Some((key_of(record.get("_id")?), record)))
            .collect())
    }

    /// Reads the records in `ids` that are active under `token`. Each is decoded separately, so one
    /// that does not decode fails no other.
    pub async fn read<R: Record>(
        &self,
        session: &mut ClientSession,
        ids: &[&Bson],
        token: &str,
    ) -> Result<Vec<DecodedRecord<R>>> {
        let typed = self.collection.clone_with_type::<R>();
        let find = typed.find(doc! { "$and": [among(ids.iter().copied()), self.held(token)] });
        let mut cursor = find
            .batch_size(one_batch(ids.len()))
            .max_time(READ_TIME)
            .session(&mut *session)
            .await?;
        let mut records = Vec::new();
        while cursor.advance(session).await? {
            let document = readable_fields(cursor.current());
            // The driver decodes the record, as it does for the user's own reads. Its error names
            // no field, so a failed record is decoded again for a better message.
            let record = cursor.deserialize_current().map_err(|error| {
                mongo::decode::<R>(document.clone())
                    .err()
                    .unwrap_or_else(|| failure::clip(error.kind))
            });
            records.push((document, record));
        }
        Ok(records)
    }

    /// Calls `wake` after the changes that may make a record due.
    pub async fn watch(&self, wake: &(dyn Fn() + Sync), stop: CancellationToken) -> Result<()> {
        mongo::watch_if_possible(self.collection.clone(), self.changes(), wake, stop).await
    }

    fn changes(&self) -> Document {
        let names =
            doc! { "$objectToArray": { "$ifNull": ["$updateDescription.updatedFields", {}] } };
        // An update may set a field, or any document around it.
        let watched = [&self.fields.state, &self.fields.available_at]
            .into_iter()
            .flat_map(|path| parents(path).chain([path.as_str()]));
        let others = [&self.states.active, &self.states.completed, &self.states.failed];
        let state = self.fields.state.as_str();
        let ends_the_wait = parents(state).chain([state]).map(|path| {
            let new_state = format!("$$this.v{}", &state[path.len()..]);
            let is_other = doc! { "$in": [new_state, { "$literal": Vec::from(others) }] };
            doc! { "$and": [{ "$eq": ["$$this.k", path] }, is_other] }
        });
        let matters = doc! { "$and": [
            { "$in": ["$$this.k", Vec::from_iter(watched)] },
            { "$not": [{ "$or": Vec::from_iter(ends_the_wait) }] },
        ] };
        let is_touched =
            doc! { "$anyElementTrue": [{ "$map": { "input": names, "in": matters } }] };
        let is_queued = doc! { format!("fullDocument.{}", self.fields.state): &self.states.queued };
        doc! { "$or": [is_queued, { "$expr": is_touched }] }
    }
}
