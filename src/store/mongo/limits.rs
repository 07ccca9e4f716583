//! Queries about rate limits and the pauses of tenants.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use mongodb::bson::{self, Document, doc};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;
use uuid::Uuid;

use super::Conn;
use crate::common::clock::Timestamp;
use crate::mongo::{self, Statement, binary, collect, first, uuid_of};
use crate::store::{LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause, WHOLE};
use crate::{Error, Rate, Result};

const DUPLICATE_KEY: i64 = 11000;

pub(crate) struct LimitCollection(pub Collection<Document>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LimitDocument {
    #[serde(rename = "_id")]
    id: String,
    last_start_micros: Option<u64>,
    booked_by: Option<bson::Uuid>,
    /// A pause of mail from format 1 lacks this.
    paused_at: Option<Timestamp>,
    paused_until: Option<Timestamp>,
    rate: Option<Rate>,
}

impl From<LimitDocument> for LimitRecord {
    fn from(it: LimitDocument) -> Self {
        let since_1970 = it.last_start_micros.map(Duration::from_micros);
        Self {
            tenant: it.id.split_once('/').unwrap_or_default().1.into(),
            last_start: since_1970.and_then(|span| UNIX_EPOCH.checked_add(span)),
            booked_by: it.booked_by.map(uuid_of),
            pause: it
                .paused_until
                .map(|until| TenantPause { at: it.paused_at.unwrap_or_default(), until }),
            rate: it.rate,
        }
    }
}

/// A record's id. It is unambiguous, because an owner's name cannot contain a slash.
fn id(owner: &str, tenant: &str) -> String {
    format!("{owner}/{tenant}")
}

/// The ids of an owner's records. `0` is the character after the slash.
fn ids_of(owner: &str) -> Document {
    doc! { "$gte": id(owner, ""), "$lt": format!("{owner}0") }
}

fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().try_into().unwrap_or(i64::MAX)
}

fn resumption() -> Document {
    doc! { "$unset": { "pausedAt": "", "pausedUntil": "" } }
}

#[async_trait]
impl LimitQueries<ClientSession> for LimitCollection {
    async fn limits(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        tenants: &[&str],
    ) -> Result<Vec<LimitRecord>> {
        let ids = Vec::from_iter(tenants.iter().map(|tenant| id(owner, tenant)));
        self.find_limits(conn, doc! { "_id": { "$in": ids } }, tenants.len()).await
    }

    async fn special_limits(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let special = [
            doc! { "_id": id(owner, WHOLE) },
            doc! { "pausedUntil": { "$gt": now } },
            doc! { "rate": { "$ne": null } },
        ];
        let filter = doc! { "_id": ids_of(owner), "$or": special.as_slice() };
        self.find_limits(conn, filter, limit).await
    }

    async fn book_starts(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        bookings: &[StartBooking<'_>],
        token: Uuid,
    ) -> Result<bool> {
        let book = |it: &StartBooking<'_>| {
            let unchanged =
                doc! { "_id": id(owner, it.tenant), "lastStartMicros": it.seen.map(micros) };
            let booked =
                doc! { "lastStartMicros": micros(it.last_start), "bookedBy": binary(token) };
            Statement::upsert(unchanged, doc! { "$set": booked })
        };
        let statements = bookings.iter().map(book).collect();
        match self.update(conn, statements).await {
            Ok(()) => Ok(true),
            // Another worker has changed the record, so the filter did not match, and the upsert
            // tried to insert a duplicate.
            Err(Error::Write { code: DUPLICATE_KEY, .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn change_tenants(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        changes: &[(&str, TenantChange)],
    ) -> Result<()> {
        let statement = |(tenant, change): &(&str, TenantChange)| {
            let record = doc! { "_id": id(owner, tenant) };
            match *change {
                TenantChange::Pause(TenantPause { at, until }) => {
                    let pause = doc! {
                        "pausedAt": { "$cond": [{ "$gt": ["$pausedUntil", at] }, "$pausedAt", at] },
                        "pausedUntil": { "$max": ["$pausedUntil", until] },
                    };
                    Statement::upsert(record, vec![doc! { "$set": pause }])
                }
                TenantChange::Resume => Statement::one(record, resumption()),
                TenantChange::SetRate(rate) => {
                    Statement::upsert(record, doc! { "$set": { "rate": rate } })
                }
            }
        };
        let statements = changes.iter().map(statement).collect();
        self.update(conn, statements).await
    }

    async fn resume_tenants(&self, conn: &mut Conn<'_>, owner: &str) -> Result<()> {
        let paused = doc! { "_id": ids_of(owner), "pausedUntil": { "$exists": true } };
        let statements = vec![Statement::all(paused, resumption())];
        self.update(conn, statements).await
    }

    async fn delete_idle_limits(&self, conn: &mut Conn<'_>, cutoff: Timestamp) -> Result<()> {
        let idle = doc! {
            "rate": null,
            "pausedUntil": { "$not": { "$gte": cutoff } },
            "lastStartMicros": { "$not": { "$gte": micros(cutoff.into()) } },
        };
        Ok(self.0.delete_many(idle).session(&mut *conn.session).await.map(drop)?)
    }
}

impl LimitCollection {
    async fn update(&self, conn: &mut Conn<'_>, statements: Vec<Statement>) -> Result<()> {
        let namespace = self.0.namespace();
        mongo::update(conn, (&namespace.db, &namespace.coll), statements).await.map(drop)
    }

    async fn find_limits(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let limits = self.0.clone_with_type::<LimitDocument>();
        let find =
            limits.find(filter).with_options(first(limit, doc! { "_id": 1 }, doc! { "_id": 1 }));
        collect(find.session(&mut *conn.session).await?, conn.session).await
    }
}
