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

pub(super) fn pacer_of(record: &LimitRecord, rates: Rates) -> Option<Pacer> {
    Some(Pacer::new(rate_of(record, rates)?, MOST_LATE).after(record.last_start))
}

/// The tenant's record, or a blank one.
pub(super) fn record_of(tenant: &str, stored: &[LimitRecord]) -> LimitRecord {
    let blank = || LimitRecord { tenant: tenant.into(), ..LimitRecord::default() };
    stored.iter().find(|record| record.tenant == tenant).cloned().unwrap_or_else(blank)
}
