//! Rate limits and tenants: changing them, and how they stand.

use std::time::SystemTime;

use super::Operator;
use crate::bus::rates::{rate_of, record_of};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::store::{Amendment, Subscription, TenantChange, TenantPause, WHOLE};
use crate::{Rate, RelayBus, Result, limits};

const LARGEST_SHOWN: usize = 10;
const SPECIAL_SHOWN: usize = 100;
/// The most pending deliveries that are read to count the tenants' backlogs. This many are read
/// only if one of the first `FIRST_ROWS` has a tenant.
const COUNTED_ROWS: usize = 100_000;
const FIRST_ROWS: usize = 1000;

/// What a rate limit is for.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RateScope {
    /// All of the subscriber's deliveries together.
    Subscriber,
    /// Each tenant that has no limit of its own.
    EachTenant,
    /// This tenant.
    Tenant(String),
}

/// Where one tenant stands with a subscriber.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TenantStats {
    /// Its name.
    pub tenant: String,
    /// Its pending deliveries.
    pub pending: u64,
    /// Whether `pending` may be too low, because not all of the subscriber's pending deliveries
    /// were counted.
    pub partial: bool,
    /// Whether an operator or a handler has paused it.
    pub paused: bool,
    /// When a handler's pause ends.
    pub paused_until: Option<SystemTime>,
    /// The limit in force for it.
    pub rate_limit: Option<Rate>,
}

impl<S: Send + 'static> Operator<S> {
    /// Replaces a rate limit for every process, and keeps it across deploys. [`Rate::UNLIMITED`] lifts the
    /// limit, and `None` goes back to the one that would apply otherwise.
    pub async fn set_rate_limit(
        &self,
        subscriber: &str,
        scope: RateScope,
        rate: Option<Rate>,
    ) -> Result<()> {
        rate.map_or(Ok(()), Rate::check)?;
        match scope {
            RateScope::Subscriber => self.amend(subscriber, Amendment::SetRate(rate)).await,
            RateScope::EachTenant => {
                self.store_amendment(subscriber, Amendment::ServeByTenant).await?;
                self.amend(subscriber, Amendment::SetTenantRate(rate)).await
            }
            RateScope::Tenant(tenant) => {
                self.change_tenant(subscriber, &tenant, TenantChange::SetRate(rate)).await
            }
        }
    }

    /// Stops every worker from claiming a tenant's deliveries for a subscriber. A key waits at its first
    /// event of that tenant.
    pub async fn pause_tenant(&self, subscriber: &str, tenant: &str) -> Result<()> {
        let pause = TenantPause { at: self.now().await?, until: Timestamp::NEVER };
        self.change_tenant(subscriber, tenant, TenantChange::Pause(pause)).await
    }

    /// Ends a tenant's pause, whether an operator or a handler began it.
    pub async fn resume_tenant(&self, subscriber: &str, tenant: &str) -> Result<()> {
        self.change_tenant(subscriber, tenant, TenantChange::Resume).await
    }

    async fn change_tenant(
        &self,
        subscriber: &str,
        tenant: &str,
        change: TenantChange,
    ) -> Result<()> {
        limits::check_id("tenant", tenant, limits::ID_BYTES)?;
        self.store_amendment(subscriber, Amendment::ServeByTenant).await?;
        let write = |bus: RelayBus<S>, id: String, tenant: String| async move {
            bus.limits()
                .change_tenants(&mut bus.session().await?.conn()?, &id, &[(&tenant, change)])
                .await
        };
        retry_idempotent(DATABASE_WAIT, || {
            write(self.bus.clone(), subscriber.into(), tenant.into())
        })
        .await?;
        self.amend(subscriber, Amendment::NoteTenantChange).await
    }

    /// Ends every tenant's pause. The caller must still wait for the workers to learn of it.
    pub(super) async fn resume_tenants(&self, subscriber: &str) -> Result<()> {
        let subscription = self.subscription(subscriber).await?;
        if subscription.removed || !subscription.by_tenant {
            return Ok(());
        }
        let write = |bus: RelayBus<S>, id: String| async move {
            bus.limits().resume_tenants(&mut bus.session().await?.conn()?, &id).await
        };
        retry_idempotent(DATABASE_WAIT, || write(self.bus.clone(), subscriber.into())).await?;
        self.store_amendment(subscriber, Amendment::NoteTenantChange).await
    }

    /// The tenants with the most pending deliveries, with their counts, largest first.
    pub(super) async fn backlogs(&self, subscriber: &str) -> Result<Vec<(String, u64)>> {
        let (id, sample) = (subscriber.to_owned(), self.counted_rows());
        self.call(|bus, mut session| async move {
            let (store, conn) = (bus.store(), &mut session.conn()?);
            let mut counts = store.backlogs(conn, &id, FIRST_ROWS.min(sample)).await?;
            if !counts.is_empty() && sample > FIRST_ROWS {
                counts = store.backlogs(conn, &id, sample).await?;
            }
            counts.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
            Ok(counts)
        })
        .await
    }

    /// The largest backlogs, and then the other tenants that have a pause or a limit of their own.
    pub(super) async fn tenant_stats(
        &self,
        subscription: &Subscription,
        pending: u64,
    ) -> Result<Vec<TenantStats>> {
        let backlogs =
            if pending > 0 { self.backlogs(&subscription.id).await? } else { Vec::new() };
        let mut names =
            Vec::from_iter(backlogs.iter().take(LARGEST_SHOWN).map(|(name, _)| name.clone()));
        let (id, now) = (subscription.id.clone(), self.now().await?);
        let mut records = Vec::new();
        if subscription.by_tenant {
            let largest = names.clone();
            let read = self.call(|bus, mut session| async move {
                let (store, conn) = (bus.limits(), &mut session.conn()?);
                let largest = Vec::from_iter(largest.iter().map(String::as_str));
                let mut special = store.special_limits(conn, &id, now, SPECIAL_SHOWN + 1).await?;
                special.retain(|record| record.tenant != WHOLE);
                special.truncate(SPECIAL_SHOWN);
                Ok((special, store.limits(conn, &id, &largest).await?))
            });
            let (special, of_largest) = read.await?;
            let others =
                special.iter().map(|it| it.tenant.clone()).filter(|it| !names.contains(it));
            names.append(&mut others.collect());
            records = [special, of_largest].concat();
        }
        let stats = |tenant: String| {
            let record = record_of(&tenant, &records);
            let pause = record.pause_at(now);
            let until = pause.map(|it| it.until).filter(|it| *it < Timestamp::NEVER);
            let backlog = backlogs.iter().find(|(name, _)| *name == tenant);
            TenantStats {
                pending: backlog.map_or(0, |(_, rows)| *rows),
                partial: pending >= self.counted_rows() as u64,
                paused: pause.is_some(),
                paused_until: until.map(Into::into),
                rate_limit: rate_of(&record, subscription.rates_in_force()),
                tenant,
            }
        };
        Ok(names.into_iter().map(stats).collect())
    }

    fn counted_rows(&self) -> usize {
        self.count_limit.try_into().map_or(COUNTED_ROWS, |limit| COUNTED_ROWS.min(limit))
    }
}
