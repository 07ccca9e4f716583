//! Which rate limit applies to what, and how far it is booked.

use std::time::Duration;

use crate::Rate;
use crate::store::{LimitRecord, Rates, WHOLE};
use crate::worker::Pacer;

/// How late a delivery may start. A start that lapses is lost, which under a low limit is a long wait.
const MOST_LATE: Duration = Duration::from_secs(30);

/// The limit that a record's starts are booked in.
pub(super) fn rate_of(record: &LimitRecord, rates: Rates) -> Option<Rate> {
    if record.tenant == WHOLE {
        return rates.all;
    }
    record.rate.or(rates.each_tenant).filter(|rate| *rate != Rate::UNLIMITED)
}

/// A record holds its last start and not its next, so a changed rate takes effect at once.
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
