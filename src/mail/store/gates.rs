//! A queue's pauses and its send rate. MongoDB and the memory store keep them in the
//! [limit records](LimitRecord) that subscribers have too, with the queue as their owner.

use std::time::SystemTime;

use uuid::Uuid;

use super::Lane;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::mail::Scope;
use crate::store::{LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause, WHOLE};

/// What holds a queue's mail back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gates {
    /// What is paused: first the queue, and then tenants in the order of their names.
    pub pauses: Vec<MailPause>,
    /// The latest start that a worker has [booked](super::OutboxStore::book) under the send rate.
    pub last_start: Option<SystemTime>,
}

/// A pause of a queue or a tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailPause {
    /// What is paused.
    pub scope: Scope,
    /// When it began, if the store knows that.
    pub since: Option<SystemTime>,
    /// When it ends by itself.
    pub until: Option<SystemTime>,
}

impl MailPause {
    /// A pause that lasts until the time that [`set_pause`](super::OutboxStore::set_pause) was given.
    pub fn new(scope: Scope, since: Option<SystemTime>, until: SystemTime) -> Self {
        Self { scope, since, until: (Timestamp::from(until) < Timestamp::NEVER).then_some(until) }
    }
}

impl Gates {
    pub(crate) fn is_paused(&self, lane: &Lane) -> bool {
        self.pauses.iter().any(|pause| pause.scope.covers(lane.tenant.as_deref()))
    }
}

/// A store's limit records, and a session to reach them in.
pub(super) struct GateRecords<L, S>(pub L, pub S);

impl<L: LimitQueries<S>, S> GateRecords<L, S> {
    pub async fn read(mut self, queue: &str, now: Timestamp) -> Result<Gates> {
        let conn = &mut Conn { session: &mut self.1, in_transaction: false };
        let records = self.0.special_limits(conn, queue, now, usize::MAX).await?;
        let pause = |record: &LimitRecord| {
            let TenantPause { at, until } = record.pause_at(now)?;
            let scope = match record.tenant.as_str() {
                WHOLE => Scope::Queue,
                tenant => Scope::Tenant(tenant.into()),
            };
            Some(MailPause::new(
                scope,
                (at != Timestamp::default()).then(|| at.into()),
                until.into(),
            ))
        };
        Ok(Gates {
            pauses: records.iter().filter_map(pause).collect(),
            last_start: records.iter().find_map(|record| record.last_start),
        })
    }

    pub async fn set_pause(
        mut self,
        queue: &str,
        scope: &Scope,
        until: Option<SystemTime>,
        at: Timestamp,
    ) -> Result<()> {
        let conn = &mut Conn { session: &mut self.1, in_transaction: false };
        let tenant = match scope {
            Scope::Queue => WHOLE,
            Scope::Tenant(tenant) => tenant,
        };
        let pause =
            |until: SystemTime| TenantChange::Pause(TenantPause { at, until: until.into() });
        self.0
            .change_tenants(conn, queue, &[(tenant, until.map_or(TenantChange::Resume, pause))])
            .await
    }

    pub async fn book(
        mut self,
        queue: &str,
        seen: Option<SystemTime>,
        last_start: SystemTime,
    ) -> Result<bool> {
        let conn = &mut Conn { session: &mut self.1, in_transaction: false };
        let booking = StartBooking { tenant: WHOLE, seen, last_start };
        self.0.book_starts(conn, queue, &[booking], Uuid::new_v4()).await
    }
}
