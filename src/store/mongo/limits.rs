//! Queries about rate limits and the pauses of tenants.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use async_trait::async_trait;
use mongodb::ClientSession;
use mongodb::bson::{self, Document, doc};
use serde::Deserialize;
use uuid::Uuid;

use super::deliveries::in_state;
use super::{MongoStore, indexes};
use crate::common::clock::Timestamp;
use crate::mongo::{self, Statement, binary, collect, first, int, uuid_of};
use crate::store::{
    DeliveryState, LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause,
};
use crate::{Error, Rate, Result};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

const DUPLICATE_KEY: i64 = 11000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LimitDocument {
    #[serde(rename = "_id")]
    id: String,
    last_start_micros: Option<u64>,
    booked_by: Option<bson::Uuid>,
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
            pause: it.paused_at.zip(it.paused_until).map(|(at, until)| TenantPause { at, until }),
            rate: it.rate,
        }
    }
}

#[derive(Deserialize)]
struct BacklogDocument {
    #[serde(rename = "_id")]
    tenant: String,
    rows: u64,
}

/// A record's id. It is unambiguous, because a subscriber's id cannot contain a slash.
fn id(subscriber: &str, tenant: &str) -> String {
    format!("{subscriber}/{tenant}")
}

/// The ids of a subscriber's records. `0` is the character after the slash.
fn ids_of(subscriber: &str) -> Document {
    doc! { "$gte": id(subscriber, ""), "$lt": format!("{subscriber}0") }
}

fn micros(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().try_into().unwrap_or(i64::MAX)
}

fn resumption() -> Document {
    doc! { "$unset": { "pausedAt": "", "pausedUntil": "" } }
}

#[async_trait]
impl LimitQueries<ClientSession> for MongoStore {
    async fn limits(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        tenants: &[&str],
    ) -> Result<Vec<LimitRecord>> {
        let ids = Vec::from_iter(tenants.iter().map(|tenant| id(subscriber, tenant)));
        self.find_limits(conn, doc! { "_id": { "$in": ids } }, tenants.len()).await
    }

    async fn special_limits(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let special = [doc! { "pausedUntil": { "$gt": now } }, doc! { "rate": { "$ne": null } }];
        let filter = doc! { "_id": ids_of(subscriber), "$or": special.as_slice() };
        self.find_limits(conn, filter, limit).await
    }

    async fn book_starts(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        bookings: &[StartBooking<'_>],
        token: Uuid,
    ) -> Result<bool> {
        let book = |it: &StartBooking<'_>| {
            let unchanged =
                doc! { "_id": id(subscriber, it.tenant), "lastStartMicros": it.seen.map(micros) };
            let booked =
                doc! { "lastStartMicros": micros(it.last_start), "bookedBy": binary(token) };
            Statement::upsert(unchanged, doc! { "$set": booked })
        };
        let statements = bookings.iter().map(book).collect();
        match mongo::update(conn, self.namespace(&self.limits), statements).await {
            Ok(_) => Ok(true),
            // Another worker has changed the record, so the filter did not match, and the upsert
            // tried to insert a duplicate.
            Err(Error::Write { code: DUPLICATE_KEY, .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn change_tenants(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        changes: &[(&str, TenantChange)],
    ) -> Result<()> {
        let statement = |(tenant, change): &(&str, TenantChange)| {
            let update = match *change {
                TenantChange::Pause(TenantPause { at, until }) => {
                    doc! { "$set": { "pausedAt": at }, "$max": { "pausedUntil": until } }
                }
                TenantChange::Resume => resumption(),
                TenantChange::SetRate(rate) => doc! { "$set": { "rate": rate } },
            };
            Statement::upsert(doc! { "_id": id(subscriber, tenant) }, update)
        };
        let statements = changes.iter().map(statement).collect();
        mongo::update(conn, self.namespace(&self.limits), statements).await.map(drop)
    }

    async fn resume_tenants(&self, conn: &mut Conn<'_>, subscriber: &str) -> Result<()> {
        let paused = doc! { "_id": ids_of(subscriber), "pausedUntil": { "$exists": true } };
        let statements = vec![Statement::all(paused, resumption())];
        mongo::update(conn, self.namespace(&self.limits), statements).await.map(drop)
    }

    async fn delete_idle_limits(&self, conn: &mut Conn<'_>, cutoff: Timestamp) -> Result<()> {
        let idle = doc! {
            "rate": null,
            "pausedUntil": { "$not": { "$gte": cutoff } },
            "lastStartMicros": { "$not": { "$gte": micros(cutoff.into()) } },
        };
        Ok(self.limits.delete_many(idle).session(&mut *conn.session).await.map(drop)?)
    }

    async fn backlogs(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        sample: usize,
    ) -> Result<Vec<(String, u64)>> {
        let pipeline = vec![
            doc! { "$match": in_state(subscriber, DeliveryState::Pending) },
            doc! { "$limit": int(sample) },
            doc! { "$match": { "tenant": { "$gt": "" } } },
            doc! { "$group": { "_id": "$tenant", "rows": { "$sum": 1 } } },
        ];
        let found: Vec<BacklogDocument> = self.aggregate(conn, pipeline, indexes::state()).await?;
        Ok(found.into_iter().map(|it| (it.tenant, it.rows)).collect())
    }
}

impl MongoStore {
    async fn find_limits(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let limits = self.limits.clone_with_type::<LimitDocument>();
        let find =
            limits.find(filter).with_options(first(limit, doc! { "_id": 1 }, doc! { "_id": 1 }));
        collect(find.session(&mut *conn.session).await?, conn.session).await
    }
}
