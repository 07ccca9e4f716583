//! What a store keeps about rate limits and the pauses of tenants. Each record has an *owner*, which
//! is a subscriber or a queue of mail.

use std::time::SystemTime;

use async_trait::async_trait;
use uuid::Uuid;

use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::{Rate, Result};

/// In place of a tenant's name, this stands for the owner as a whole.
pub(crate) const WHOLE: &str = "";

/// The rate-limit and pause state of one tenant, or of the [whole](WHOLE) owner.
#[derive(Clone, Debug, Default)]
pub(crate) struct LimitRecord {
    pub tenant: String,
    /// The latest rate-limit time slot that a worker has reserved, to the microsecond.
    pub last_start: Option<SystemTime>,
    /// The token of the write that reserved `last_start`.
    pub booked_by: Option<Uuid>,
    pub pause: Option<TenantPause>,
    /// A rate for this tenant, which overrides the subscriber's default rate per tenant.
    pub rate: Option<Rate>,
}

impl LimitRecord {
    pub fn pause_at(&self, now: Timestamp) -> Option<TenantPause> {
        self.pause.filter(|pause| pause.until > now)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TenantPause {
    pub at: Timestamp,
    pub until: Timestamp,
}

/// A compare-and-set that moves a record's `last_start`, if it still has the value `seen`.
pub(crate) struct StartBooking<'a> {
    pub tenant: &'a str,
    pub seen: Option<SystemTime>,
    pub last_start: SystemTime,
}

#[derive(Clone, Copy)]
pub(crate) enum TenantChange {
    /// A pause that is under way keeps its beginning, and is never shortened.
    Pause(TenantPause),
    Resume,
    SetRate(Option<Rate>),
}

/// A record comes into being with its first booking or change.
#[async_trait]
pub(crate) trait LimitQueries<S>: Send + Sync + 'static {
    /// Those of the records that exist, in any order.
    async fn limits(
        &self,
        conn: &mut Conn<'_, S>,
        owner: &str,
        tenants: &[&str],
    ) -> Result<Vec<LimitRecord>>;

    /// The record of the whole owner, and those that are paused at `now` or have their own
    /// rate, in the order of their tenants.
    async fn special_limits(
        &self,
        conn: &mut Conn<'_, S>,
        owner: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<LimitRecord>>;

    /// Returns whether every booking took effect. If not, the records whose `booked_by` is `token`
    /// are those that were booked.
    async fn book_starts(
        &self,
        conn: &mut Conn<'_, S>,
        owner: &str,
        bookings: &[StartBooking<'_>],
        token: Uuid,
    ) -> Result<bool>;

    async fn change_tenants(
        &self,
        conn: &mut Conn<'_, S>,
        owner: &str,
        changes: &[(&str, TenantChange)],
    ) -> Result<()>;

    async fn resume_tenants(&self, conn: &mut Conn<'_, S>, owner: &str) -> Result<()>;

    /// Deletes the records without a rate that have had no start and no pause since `cutoff`.
    async fn delete_idle_limits(&self, conn: &mut Conn<'_, S>, cutoff: Timestamp) -> Result<()>;
}
