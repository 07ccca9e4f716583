//! Which rate limit applies to a subscriber or a tenant, and which of its time slots are reserved.

use std::time::Duration;

use crate::Rate;
use crate::store::{LimitRecord, Rates, WHOLE};
use crate::worker::Pacer;

/// The upper limit on how long after its reserved time slot a delivery may still start. It is
/// generous because a missed slot is lost, and under a low rate the next slot is a long way off.
const MOST_LATE: Duration = Duration::from_secs(30);

/// The rate limit that applies to a record: the subscriber's overall rate, or else the tenant's own
/// rate or the default for tenants.
pub(super) fn rate_of(record: &LimitRecord, rates: Rates) -> Option<Rate> {
    if record.tenant == WHOLE {
        return rates.all;
    }
    record.rate.or(rates.each_tenant).filter(|rate| *rate != Rate::UNLIMITED)
}

/// The pacer for a record's rate limit. A record stores its last reserved time slot and not the
/// next free one, so a changed rate takes effect at once.
pub(super) fn pacer_of(record: &LimitRecord, rates: Rates) -> Option<Pacer> {
    let mut pacer = Pacer::new(rate_of(record, rates)?, MOST_LATE);
    pacer.next =
        record.last_start.and_then(|last| last.checked_add(pacer.gap)).unwrap_or(pacer.next);
    Some(pacer)
}

/// The tenant's record, or a blank one.
pub(super) fn record_of(tenant: &str, stored: &[LimitRecord]) -> LimitRecord {
    let blank = || LimitRecord { tenant: tenant.into(), ..LimitRecord::default() };
    stored.iter().find(|record| record.tenant == tenant).cloned().unwrap_or_else(blank)
}
