//! A worker's cache of which tenants of a subscriber can start nothing now, and of whether the
//! whole subscriber is throttled.
//!
//! Claims skip blocked tenants without reading their rows, so a throttled tenant costs nothing.
//! Only a pause that a handler asks for originates here. Everything else records what
//! [admission](super::admit) has rejected, and forgetting it costs only a read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::common::clock::Timestamp;
use crate::store::{Rates, Subscription, TenantPause};
use crate::worker::Vacancies;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum BlockReason {
    /// The tenant is throttled by its rate limit until this time.
    Limited(Timestamp),
    Paused(Timestamp),
    /// The tenant has its full share of slots and queued work, or other tenants hold all the slots.
    Crowded {
        is_paced: bool,
    },
}

/// The settings under which the blocks were recorded. Any change to them may have ended a block.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct LimitTerms {
    pub rates: Rates,
    tenant_changes: u64,
}

impl LimitTerms {
    pub fn of(subscription: &Subscription) -> Self {
        Self { rates: subscription.rates_in_force(), tenant_changes: subscription.tenant_changes }
    }
}

#[derive(Default)]
pub(super) struct BlockedTenants {
    terms: LimitTerms,
    /// Until when the subscriber's overall rate limit allows nothing.
    limited_until: Option<Timestamp>,
    tenants: BTreeMap<String, BlockReason>,
    /// The pauses that handlers have asked for, until they are stored.
    unstored: BTreeMap<String, TenantPause>,
    /// Whether any block has ended since the last claim began.
    has_unblocked: bool,
}

impl BlockedTenants {
    pub fn is_empty(&self) -> bool {
        self.limited_until.is_none() && self.tenants.is_empty() && !self.has_unblocked
    }

    /// Sets the terms. If they have changed, forgets all blocks except the pauses that are not
    /// stored yet.
    pub fn set_terms(&mut self, terms: LimitTerms) {
        if std::mem::replace(&mut self.terms, terms) != terms {
            self.has_unblocked |= !self.is_empty();
            self.limited_until = None;
            self.tenants.retain(|tenant, _| self.unstored.contains_key(tenant));
        }
    }

    /// Forgets the blocks that have ended.
    pub fn update(&mut self, now: Timestamp, vacancies: &Vacancies) {
        let before = self.tenants.len();
        self.tenants.retain(|tenant, reason| match *reason {
            BlockReason::Limited(until) | BlockReason::Paused(until) => until > now,
            BlockReason::Crowded { is_paced } => !vacancies.has_room_for(tenant, is_paced),
        });
        self.has_unblocked |= self.tenants.len() < before;
        self.has_unblocked |= self.limited_until.take_if(|until| *until <= now).is_some();
    }

    /// Whether a block has ended since the last call. The claim must then scan, because the hints
    /// for the blocked work were discarded.
    pub fn take_unblocked(&mut self) -> bool {
        std::mem::take(&mut self.has_unblocked)
    }

    pub fn block(&mut self, tenant: &str, reason: BlockReason) {
        let known = self.tenants.entry(tenant.into()).or_insert(reason);
        *known = match (*known, reason) {
            (BlockReason::Paused(earlier), BlockReason::Paused(until)) => {
                BlockReason::Paused(earlier.max(until))
            }
            (BlockReason::Paused(_), _)
            | (BlockReason::Limited(_), BlockReason::Crowded { .. }) => *known,
            _ => reason,
        };
    }

    pub fn block_all(&mut self, until: Timestamp) {
        self.limited_until = Some(until);
    }

    pub fn limited_for(&self, now: Timestamp) -> Option<Duration> {
        self.limited_until.map(|until| until.since(now))
    }

    pub fn tenants(&self) -> BTreeSet<String> {
        self.tenants.keys().cloned().collect()
    }

    /// Whether due work waits for a rate limit.
    pub fn is_limited(&self) -> bool {
        let is_limit = |reason: &BlockReason| matches!(reason, BlockReason::Limited(_));
        self.limited_until.is_some() || self.tenants.values().any(is_limit)
    }

    /// The time until the next block expires.
    pub fn unblocks_in(&self, now: Timestamp) -> Option<Duration> {
        let ends = self.tenants.values().filter_map(|reason| match reason {
            BlockReason::Limited(until) | BlockReason::Paused(until) => Some(*until),
            BlockReason::Crowded { .. } => None,
        });
        Some(self.limited_until.or(ends.min())?.since(now))
    }

    pub fn is_paused(&self, tenant: &str, now: Timestamp) -> bool {
        matches!(self.tenants.get(tenant), Some(BlockReason::Paused(until)) if *until > now)
    }

    /// Pauses a tenant at a handler's request. The pause applies in this process at once, and is
    /// stored later.
    pub fn pause(&mut self, tenant: &str, pause: TenantPause) {
        self.block(tenant, BlockReason::Paused(pause.until));
        let unstored = self.unstored.entry(tenant.into()).or_insert(pause);
        unstored.until = unstored.until.max(pause.until);
    }

    pub fn unstored_pauses(&self) -> BTreeMap<String, TenantPause> {
        self.unstored.clone()
    }

    pub fn note_stored(&mut self, pauses: &BTreeMap<String, TenantPause>) {
        self.unstored.retain(|tenant, pause| pauses.get(tenant) != Some(pause));
    }
}
