//! Plumbing that every user of MongoDB in this crate shares.

#[cfg(feature = "cli")]
pub(crate) mod checkup;
mod clock;
mod collection;
mod format;
mod heartbeats;
pub(crate) mod outboxes;
mod pool;
mod schema;
mod transactor;
mod validator;
mod values;
mod versioned;
mod watch;
mod write;

use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::error::ErrorKind;
use mongodb::options::{
    DatabaseOptions, FindOptions, Hint, ReadConcern, ReadPreference, WriteConcern,
};
use mongodb::{Client, ClientSession, Database, SessionCursor};
use serde::de::DeserializeOwned;

pub(crate) use self::clock::clock;
pub use self::collection::CollectionSchema;
pub(crate) use self::collection::{has_same_keys, index};
pub(crate) use self::format::{Format, FormatWatch};
pub(crate) use self::heartbeats::Heartbeats;
pub(crate) use self::schema::{SETUP_WAIT, Schema};
pub(crate) use self::transactor::{MongoTransactor, kill_sessions};
pub(crate) use self::values::{
    FailureDocument, binary, decode, decode_readable, encode, failure_document, integer,
    optional_failure, optional_uuid, push_failure, readable_fields, stored_uuid, uuid_list,
    uuid_of,
};
pub(crate) use self::versioned::VersionedDocument;
pub(crate) use self::watch::{Heard, watch, watch_if_possible};
#[cfg(feature = "testing")]
pub(crate) use self::write::WRITE_TIME;
pub(crate) use self::write::{Statement, update};
#[cfg(feature = "mail")]
pub(crate) use self::{transactor::in_transaction, write::insert_absent};
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::{Error, Result, limits};

pub(crate) const DEFAULT_PREFIX: &str = "relaybus_";

pub(crate) const UNAUTHORIZED: i32 = 13;

/// How long the server may work on one read.
pub(crate) const READ_TIME: Duration = Duration::from_secs(10);

/// The named database with primary reads and majority read and write concerns, whatever the
/// client's defaults are.
pub(crate) fn majority(client: &Client, name: &str) -> Database {
    let options = DatabaseOptions::builder()
        .selection_criteria(Some(ReadPreference::Primary.into()))
        .read_concern(ReadConcern::majority())
        .write_concern(WriteConcern::majority())
        .build();
    client.database_with_options(name, options)
}

/// A session that reads its own writes, on any shard.
pub(crate) async fn causal_session(client: &Client) -> Result<ClientSession> {
    Ok(client.start_session().causal_consistency(true).await?)
}

pub(crate) fn check_prefix(prefix: &str) -> Result<()> {
    limits::check_name("collection prefix", prefix)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Topology {
    Standalone,
    ReplicaSet,
    Sharded,
}

impl Topology {
    pub async fn of(db: &Database) -> Result<Self> {
        Ok(Self::told_by(&retry_idempotent(DATABASE_WAIT, || hello(db.clone())).await?))
    }

    fn told_by(hello: &Document) -> Self {
        match hello.get_str("msg") {
            Ok("isdbgrid") => Self::Sharded,
            _ if hello.contains_key("setName") => Self::ReplicaSet,
            _ => Self::Standalone,
        }
    }
}

/// Refuses a server that has no transactions.
pub(crate) async fn require_transactions(db: &Database) -> Result<Topology> {
    Some(Topology::of(db).await?).filter(|it| *it != Topology::Standalone).ok_or(Error::Standalone)
}

async fn hello(db: Database) -> Result<Document> {
    let primary = ReadPreference::Primary.into();
    Ok(db.run_command(doc! { "hello": 1 }).selection_criteria(primary).await?)
}

/// The server's code for a failed command.
pub(crate) fn code_of(error: &mongodb::error::Error) -> Option<i32> {
    match &*error.kind {
        ErrorKind::Command(error) => Some(error.code),
        _ => None,
    }
}

/// Whether a write failed because the database user has only read access.
pub(crate) fn is_read_only(error: &Error) -> bool {
    matches!(error, Error::Database(error) if code_of(error) == Some(UNAUTHORIZED))
}

/// Whether the server does not offer a command to this client, and never will.
pub(crate) fn is_not_offered(error: &mongodb::error::Error) -> bool {
    const COMMAND_NOT_FOUND: i32 = 59;
    const NOT_SUPPORTED: i32 = 115;
    const OUTSIDE_STABLE_API: i32 = 323;
    const ATLAS_SHARED_TIER: i32 = 8000;
    matches!(
        code_of(error),
        Some(
            UNAUTHORIZED
                | COMMAND_NOT_FOUND
                | NOT_SUPPORTED
                | OUTSIDE_STABLE_API
                | ATLAS_SHARED_TIER
        )
    )
}

/// Everything that a cursor yields. The query's own limit bounds it.
pub(crate) async fn collect<D: DeserializeOwned, T: From<D>>(
    cursor: SessionCursor<D>,
    session: &mut ClientSession,
) -> Result<Vec<T>> {
    collect_salvaging(cursor, session, |_| None).await
}

/// Like [`collect`], but a document that does not decode is passed to `salvage`, which recovers
/// what it can.
pub(crate) async fn collect_salvaging<D: DeserializeOwned, T: From<D>>(
    mut cursor: SessionCursor<D>,
    session: &mut ClientSession,
    salvage: fn(Document) -> Option<T>,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while cursor.advance(session).await? {
        items.push(match cursor.deserialize_current() {
            Ok(decoded) => decoded.into(),
            Err(error) => {
                Document::try_from(cursor.current()).ok().and_then(salvage).ok_or(error)?
            }
        });
    }
    Ok(items)
}

/// How many documents to read in one query in order to find `values` distinct index values. A
/// sharded query cannot skip from one index value to the next, so the caller reads a batch, and
/// queries again from where that batch ended.
pub(crate) fn probe_size(values: usize) -> usize {
    values.saturating_mul(4).max(32)
}

/// Options that read the first `limit` documents in the given order, with a hint for `index`.
pub(crate) fn first(limit: usize, index: Document, order: Document) -> FindOptions {
    let options = FindOptions::builder().hint(Hint::Keys(index)).sort(order).max_time(READ_TIME);
    options.limit(int(limit)).batch_size(one_batch(limit)).build()
}

/// Like [`first`], with a projection.
pub(crate) fn first_with(
    limit: usize,
    index: Document,
    order: Document,
    projection: Document,
) -> FindOptions {
    let mut options = first(limit, index, order);
    options.projection = Some(projection);
    options
}

/// A count as the driver's limits take it.
pub(crate) fn int(count: usize) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// A batch size that brings `count` results and closes the cursor in one round trip.
pub(crate) fn one_batch(count: usize) -> u32 {
    count.saturating_add(1).try_into().unwrap_or(1 << 30)
}
