//! Rate limits and the pauses of tenants in memory.

use async_trait::async_trait;
use uuid::Uuid;

use super::{Client, Conn, MemorySession, Step, Table};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::store::{LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause, WHOLE};

pub(crate) struct LimitTable {
    pub client: Client,
    /// The records, each with its owner.
    pub limits: Table<(String, LimitRecord)>,
}

#[async_trait]
impl LimitQueries<MemorySession> for LimitTable {
    async fn limits(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        tenants: &[&str],
    ) -> Result<Vec<LimitRecord>> {
        let read = |db: &Step<'_>| {
            let found = tenants.iter().filter_map(|it| db.get(self.limits, &id(owner, it)));
            found.map(|(_, record)| record.clone()).collect()
        };
        self.client.read(conn.session, "limits", read).await
    }

    async fn special_limits(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let read = |db: &Step<'_>| {
            let own = self.limits_of(db, owner);
            own.filter(|it| it.tenant == WHOLE || it.rate.is_some() || it.pause_at(now).is_some())
                .take(limit)
                .cloned()
                .collect()
        };
        self.client.read(conn.session, "special_limits", read).await
    }

    async fn book_starts(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        bookings: &[StartBooking<'_>],
        token: Uuid,
    ) -> Result<bool> {
        let write = self.client.write_each(conn.session, "book_starts", bookings, |db, booking| {
            let record = self.limit_of(db, owner, booking.tenant);
            if record.last_start != booking.seen {
                return Ok(false);
            }
            let booked = LimitRecord {
                last_start: Some(booking.last_start),
                booked_by: Some(token),
                ..record
            };
            self.put_limit(db, owner, booked).map(|()| true)
        });
        Ok(!write.await?.contains(&false))
    }

    async fn change_tenants(
        &self,
        conn: &mut Conn<'_>,
        owner: &str,
        changes: &[(&str, TenantChange)],
    ) -> Result<()> {
        let write = |db: &mut Step<'_>, (tenant, change): &(&str, TenantChange)| {
            let mut record = self.limit_of(db, owner, tenant);
            match *change {
                TenantChange::Pause(TenantPause { at, until }) => {
                    let pause = record.pause_at(at).unwrap_or(TenantPause { at, until });
                    record.pause = Some(TenantPause { until: pause.until.max(until), ..pause });
                }
                TenantChange::Resume => record.pause = None,
                TenantChange::SetRate(rate) => record.rate = rate,
            }
            self.put_limit(db, owner, record)
        };
        self.client.write_each(conn.session, "change_tenants", changes, write).await.map(drop)
    }

    async fn resume_tenants(&self, conn: &mut Conn<'_>, owner: &str) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            let paused = self.limits_of(db, owner).filter(|it| it.pause.is_some()).cloned();
            Vec::from_iter(paused).into_iter().try_for_each(|record| {
                self.put_limit(db, owner, LimitRecord { pause: None, ..record })
            })
        };
        self.client.write(conn.session, "resume_tenants", write).await
    }

    async fn delete_idle_limits(&self, conn: &mut Conn<'_>, cutoff: Timestamp) -> Result<()> {
        let is_idle = |(_, it): &&(String, LimitRecord)| {
            it.rate.is_none()
                && it.pause_at(cutoff).is_none()
                && it.last_start < Some(cutoff.into())
        };
        let write = |db: &mut Step<'_>| {
            let idle = db.all(self.limits).filter(is_idle).map(|(of, it)| id(of, &it.tenant));
            Vec::from_iter(idle).iter().try_for_each(|id| db.delete(self.limits, id).map(drop))
        };
        self.client.write(conn.session, "delete_idle_limits", write).await
    }
}

impl LimitTable {
    fn limits_of<'d>(
        &self,
        db: &'d Step<'_>,
        owner: &'d str,
    ) -> impl Iterator<Item = &'d LimitRecord> {
        db.all(self.limits).filter(move |(of, _)| of == owner).map(|(_, record)| record)
    }

    fn limit_of(&self, db: &Step<'_>, owner: &str, tenant: &str) -> LimitRecord {
        let blank = || LimitRecord { tenant: tenant.into(), ..LimitRecord::default() };
        db.get(self.limits, &id(owner, tenant)).map_or_else(blank, |(_, record)| record.clone())
    }

    fn put_limit(&self, db: &mut Step<'_>, owner: &str, record: LimitRecord) -> Result<()> {
        db.put(self.limits, &id(owner, &record.tenant), (owner.into(), record))
    }
}

fn id(owner: &str, tenant: &str) -> String {
    format!("{owner}/{tenant}")
}
