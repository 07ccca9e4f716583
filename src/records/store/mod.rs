//! Every query about records.
//!
//! Writes are pipelines, because an ordinary `$set` fails where a parent such as `queue.lease` is
//! null. A pipeline would run text that starts with `$`, so every value goes in as a `$literal`.

mod plans;

use std::collections::HashMap;
use std::sync::Arc;

use mongodb::bson::{Bson, Document, RawDocument, doc};
use mongodb::{ClientSession, Collection, Database};
use uuid::Uuid;

use super::schema::{get, parents};
use super::{Fields, Record, States};
use crate::clock::{TimeSource, Timestamp};
use crate::mongo::{self, READ_TIME, Statement, binary, int, one_batch};
use crate::session::Conn;
use crate::{Result, failure};

/// A name for a record's size in a scan's results.
const SIZE: &str = "_relaybusBytes";

pub(super) struct Records {
    pub db: Database,
    pub collection: Collection<Document>,
    pub fields: Fields,
    pub states: States,
    pub clock: Arc<dyn TimeSource>,
    /// The database through the client that renews leases.
    pub renewal_db: Database,
    /// Whether handlers move records out of the active state by themselves.
    pub handlers_own_state: bool,
}

/// A record's lease.
#[derive(Clone)]
pub(super) struct Hold {
    pub id: Bson,
    pub token: Arc<str>,
}

/// Values for paths, with `None` to remove one.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Patch(pub Vec<(String, Option<Bson>)>);

impl Patch {
    pub fn set(mut self, path: &str, value: impl Into<Bson>) -> Self {
        self.0.push((path.into(), Some(value.into())));
        self
    }

    pub fn remove<'p>(mut self, paths: impl IntoIterator<Item = &'p str>) -> Self {
        self.0.extend(paths.into_iter().map(|path| (path.into(), None)));
        self
    }

    /// Whether a record shows it.
    pub fn is_in(&self, record: &Document) -> bool {
        self.0.iter().all(|(path, value)| get(record, path) == value.as_ref())
    }

    /// The patch on those of `ids` that match `guard`.
    pub fn on<'i>(&self, ids: impl IntoIterator<Item = &'i Bson>, guard: Document) -> Statement {
        let set = self.0.iter().filter_map(|(path, value)| {
            Some((path.clone(), doc! { "$literal": value.as_ref()? }.into()))
        });
        let removed: Vec<_> =
            self.0.iter().filter(|(_, value)| value.is_none()).map(|(path, _)| path).collect();
        let mut pipeline = vec![doc! { "$set": Document::from_iter(set) }];
        pipeline.extend((!removed.is_empty()).then(|| doc! { "$unset": removed }));
        Statement::all(doc! { "$and": [among(ids), guard] }, pipeline)
    }
}

/// A record as a scan shows it: its id, its size, and the fields that hold the queue's.
pub(super) struct Glimpse {
    pub id: Bson,
    pub bytes: usize,
    pub fields: Document,
}

/// A whole record, and what it decodes to.
pub(super) type Read<R> = (Document, Result<R, String>);

/// Tells ids apart, which `Bson` cannot do in a map.
pub(super) fn key_of(id: &Bson) -> String {
    format!("{id:?}")
}

/// Field by field, so that text which is not UTF-8 costs only its own.
fn leniently(raw: &RawDocument) -> Document {
    let fields = raw.iter_elements().map_while(Result::ok).filter_map(|field| {
        Some((field.key().to_string(), Bson::try_from(field.value().ok()?).ok()?))
    });
    fields.collect()
}

pub(super) fn both(a: Document, b: Document) -> Document {
    doc! { "$and": [a, b] }
}

fn among<'i>(ids: impl IntoIterator<Item = &'i Bson>) -> Document {
    doc! { "_id": { "$in": Vec::from_iter(ids) } }
}

impl Records {
    pub async fn session(&self) -> Result<ClientSession> {
        mongo::causal_session(self.db.client()).await
    }

    /// Queued and due. The negation takes in a due time that is missing or null, in one index range.
    pub fn due(&self, now: Timestamp, filter: &Document) -> Document {
        let Fields { state, available_at, .. } = &self.fields;
        let mut conditions = vec![
            doc! { state: &self.states.queued, available_at: { "$not": { "$gt": now } } },
            filter.clone(),
        ];
        // A path matches inside an array too, where the queue could not write.
        conditions
            .extend(parents(state).map(|parent| doc! { parent: { "$not": { "$type": "array" } } }));
        doc! { "$and": conditions }
    }

    pub fn expired(&self, now: Timestamp) -> Document {
        doc! { &self.fields.state: &self.states.active, &self.fields.lease_expires_at: { "$lte": now } }
    }

    /// Expired, and under the same lease as when it was read.
    pub fn expired_as_in(&self, record: &Document, now: Timestamp) -> Document {
        let token = &self.fields.lease_token;
        both(self.expired(now), doc! { token: { "$eq": get(record, token) } })
    }

    /// With this token, in whatever state.
    pub fn marked(&self, token: &str) -> Document {
        doc! { &self.fields.lease_token: token }
    }

    /// Narrows a filter, to leave out these records, and suspects unless they are wanted.
    pub fn except(&self, mut filter: Document, ids: Vec<Bson>, with_suspects: bool) -> Document {
        (!with_suspects).then(|| filter.insert(&self.fields.crashes, Bson::Null));
        (!ids.is_empty()).then(|| filter.insert("_id", doc! { "$nin": ids }));
        filter
    }

    /// Active under this token.
    pub fn held(&self, token: &str) -> Document {
        doc! { &self.fields.state: &self.states.active, &self.fields.lease_token: token }
    }

    /// Under this token, and in no state that takes the record from its handler.
    pub fn owned(&self, token: &str) -> Document {
        match self.handlers_own_state {
            true => {
                doc! { &self.fields.state: { "$ne": &self.states.cancelled }, &self.fields.lease_token: token }
            }
            false => self.held(token),
        }
    }

    /// A patch that ends a lease.
    pub fn unleased(&self, now: Timestamp) -> Patch {
        Patch::default().set(&self.fields.updated_at, now).remove(self.fields.lease())
    }

    pub fn entering(&self, state: &str, now: Timestamp) -> Patch {
        self.unleased(now).set(&self.fields.state, state)
    }

    pub async fn write(
        &self,
        session: &mut ClientSession,
        statements: Vec<Statement>,
    ) -> Result<usize> {
        self.write_in(&mut Conn { session, in_transaction: false }, statements).await
    }

    pub async fn write_in(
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
    ) -> Result<Vec<Glimpse>> {
        let mut projection = self.projection();
        projection.insert(SIZE, doc! { "$bsonSize": "$$ROOT" });
        let find =
            self.collection.find(filter).projection(projection).sort(sort.unwrap_or_default());
        let mut cursor =
            find.limit(int(limit)).batch_size(one_batch(limit)).max_time(READ_TIME).await?;
        let mut found = Vec::new();
        while cursor.advance().await? {
            let mut fields = leniently(cursor.current());
            let id = fields.remove("_id").unwrap_or(Bson::Null);
            let bytes = fields.get_i32(SIZE).map_or(0, |bytes| bytes.unsigned_abs() as usize);
            found.push(Glimpse { id, bytes, fields });
        }
        Ok(found)
    }

    fn projection(&self) -> Document {
        self.fields.roots().into_iter().map(|root| (root.into(), 1.into())).collect()
    }

    /// The queue's fields of those of `ids` that match `guard`, by [`key_of`] their id.
    pub async fn glance<'i>(
        &self,
        session: &mut ClientSession,
        ids: impl IntoIterator<Item = &'i Bson>,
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

    /// Those of `ids` that are active under `token`. Each decodes, or fails to, by itself.
    pub async fn read<R: Record>(
        &self,
        session: &mut ClientSession,
        ids: &[&Bson],
        token: &str,
    ) -> Result<Vec<Read<R>>> {
        let typed = self.collection.clone_with_type::<R>();
        let find = typed.find(doc! { "$and": [among(ids.iter().copied()), self.held(token)] });
        let mut cursor = find
            .batch_size(one_batch(ids.len()))
            .max_time(READ_TIME)
            .session(&mut *session)
            .await?;
        let mut records = Vec::new();
        while cursor.advance(session).await? {
            let document = leniently(cursor.current());
            // The driver decodes as it does for the user's own reads. Its error names no field.
            let record = cursor.deserialize_current().map_err(|error| {
                mongo::decode::<R>(document.clone())
                    .err()
                    .unwrap_or_else(|| failure::clip(error.kind))
            });
            records.push((document, record));
        }
        Ok(records)
    }

    /// Says of each lease whether it is still its holder's, and lasts at least until `until`.
    pub async fn confirm(
        &self,
        session: &mut ClientSession,
        holds: &[Hold],
        until: Timestamp,
    ) -> Result<Vec<bool>> {
        let guards = Vec::from_iter(by_token(holds).into_keys().map(|token| self.owned(token)));
        let guard = doc! { "$or": guards, &self.fields.lease_expires_at: { "$gte": until } };
        let found =
            self.glance(session, Vec::from_iter(holds.iter().map(|hold| &hold.id)), guard).await?;
        let token_of =
            |hold: &Hold| get(found.get(&key_of(&hold.id))?, &self.fields.lease_token)?.as_str();
        Ok(holds.iter().map(|hold| token_of(hold) == Some(&hold.token)).collect())
    }

    /// Moves the end of live leases, and says of each whether it is still held.
    pub async fn extend(
        &self,
        holds: &[Hold],
        until: Timestamp,
        session_id: Option<Uuid>,
    ) -> Result<Vec<bool>> {
        let Fields { lease_expires_at, lease_session, .. } = &self.fields;
        let mut change = doc! { "$max": { lease_expires_at: until } };
        session_id.map(|id| change.insert("$set", doc! { lease_session: binary(id) }));
        let extend = |(token, ids): (&str, Vec<&Bson>)| {
            let is_live = doc! { lease_expires_at: { "$gt": self.clock.now() } };
            Statement::all(
                doc! { "$and": [among(ids), self.owned(token), is_live] },
                change.clone(),
            )
        };
        let statements = by_token(holds).into_iter().map(extend).collect();
        let session = &mut mongo::causal_session(self.renewal_db.client()).await?;
        if self.write(session, statements).await? == holds.len() {
            return Ok(vec![true; holds.len()]);
        }
        self.confirm(session, holds, until).await
    }

    /// Queues leased records again as they were.
    pub async fn give_back(&self, holds: &[Hold]) -> Result<()> {
        let queued = self.entering(&self.states.queued, self.clock.now());
        let statements = by_token(holds)
            .into_iter()
            .map(|(token, ids)| queued.on(ids, self.held(token)))
            .collect();
        self.write(&mut self.session().await?, statements).await.map(drop)
    }

    /// Matches the changes that may make a record due.
    pub fn changes(&self) -> Document {
        let names =
            doc! { "$objectToArray": { "$ifNull": ["$updateDescription.updatedFields", {}] } };
        // An update may set a field, or any document around it.
        let watched = [&self.fields.state, &self.fields.available_at]
            .into_iter()
            .flat_map(|path| parents(path).chain([path.as_str()]));
        let others = [&self.states.active, &self.states.completed, &self.states.failed];
        let matters = doc! { "$and": [
            { "$in": ["$$this.k", Vec::from_iter(watched)] },
            { "$not": [{ "$in": ["$$this.v", { "$literal": Vec::from(others) }] }] },
        ] };
        let is_touched =
            doc! { "$anyElementTrue": [{ "$map": { "input": names, "in": matters } }] };
        let is_queued = doc! { format!("fullDocument.{}", self.fields.state): &self.states.queued };
        doc! { "$or": [is_queued, { "$expr": is_touched }] }
    }
}

fn by_token(holds: &[Hold]) -> HashMap<&str, Vec<&Bson>> {
    let mut by_token = HashMap::<_, Vec<_>>::new();
    holds.iter().for_each(|hold| by_token.entry(&*hold.token).or_default().push(&hold.id));
    by_token
}
