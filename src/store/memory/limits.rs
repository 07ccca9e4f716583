//! Rate limits and the pauses of tenants in memory.

use std::collections::BTreeMap;

use async_trait::async_trait;
use uuid::Uuid;

use super::{MemorySession, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::store::{
    DeliveryState, LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause,
};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

#[async_trait]
impl LimitQueries<MemorySession> for Tables {
    async fn limits(
        &self,
        _: &mut Conn<'_>,
        subscriber: &str,
        tenants: &[&str],
    ) -> Result<Vec<LimitRecord>> {
        let all = lock(&self.limits);
        let find = |tenant: &&str| all.get(&(subscriber.into(), tenant.to_string())).cloned();
        Ok(tenants.iter().filter_map(find).collect())
    }

    async fn special_limits(
        &self,
        _: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<LimitRecord>> {
        let all = lock(&self.limits);
        let own = all.iter().filter(|((id, _), _)| id == subscriber).map(|(_, record)| record);
        let special = own.filter(|it| it.rate.is_some() || it.pause_at(now).is_some());
        Ok(special.take(limit).cloned().collect())
    }

    async fn book_starts(
        &self,
        _: &mut Conn<'_>,
        subscriber: &str,
        bookings: &[StartBooking<'_>],
        token: Uuid,
    ) -> Result<bool> {
        let mut are_all_booked = true;
        for booking in bookings {
            self.edit_limit(subscriber, booking.tenant, |record| {
                if record.last_start == booking.seen {
                    record.last_start = Some(booking.last_start);
                    record.booked_by = Some(token);
                } else {
                    are_all_booked = false;
                }
            });
        }
        Ok(are_all_booked)
    }

    async fn change_tenants(
        &self,
        _: &mut Conn<'_>,
        subscriber: &str,
        changes: &[(&str, TenantChange)],
    ) -> Result<()> {
        for (tenant, change) in changes {
            self.edit_limit(subscriber, tenant, |record| match *change {
                TenantChange::Pause(TenantPause { at, until }) => {
                    let until = record.pause.map_or(until, |earlier| earlier.until.max(until));
                    record.pause = Some(TenantPause { at, until });
                }
                TenantChange::Resume => record.pause = None,
                TenantChange::SetRate(rate) => record.rate = rate,
            });
        }
        Ok(())
    }

    async fn resume_tenants(&self, _: &mut Conn<'_>, subscriber: &str) -> Result<()> {
        for (_, record) in lock(&self.limits).iter_mut().filter(|((id, _), _)| id == subscriber) {
            record.pause = None;
        }
        Ok(())
    }

    async fn delete_idle_limits(&self, _: &mut Conn<'_>, cutoff: Timestamp) -> Result<()> {
        lock(&self.limits).retain(|_, it| {
            it.rate.is_some()
                || it.pause_at(cutoff).is_some()
                || it.last_start >= Some(cutoff.into())
        });
        Ok(())
    }

    async fn backlogs(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        sample: usize,
    ) -> Result<Vec<(String, u64)>> {
        let pending = self.select(conn, subscriber, |row| row.state == DeliveryState::Pending);
        let mut counts = BTreeMap::<String, u64>::new();
        for tenant in pending.into_iter().take(sample).filter_map(|row| row.tenant) {
            *counts.entry(tenant).or_default() += 1;
        }
        Ok(Vec::from_iter(counts))
    }
}

impl Tables {
    fn edit_limit(&self, subscriber: &str, tenant: &str, edit: impl FnOnce(&mut LimitRecord)) {
        let blank = || LimitRecord { tenant: tenant.into(), ..LimitRecord::default() };
        edit(lock(&self.limits).entry((subscriber.into(), tenant.into())).or_insert_with(blank));
    }
}
