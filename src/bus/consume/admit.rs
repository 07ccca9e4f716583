//! The admission step of a claim, with fair scheduling of tenants, their pauses, and rate limits.
//!
//! A claim reads the rate-limit records of its candidates, admits what they allow, and books those
//! starts before it leases. A booking is a compare-and-set against the record that was read, so two
//! workers never use the same starts.
//! `faults::rates::two_claims_that_read_the_same_record_book_one_start` tests that.

use std::collections::{BTreeSet, HashMap};

use uuid::Uuid;

use super::blocked_tenants::{BlockReason, BlockedTenants};
use super::consumer::Consumer;
use crate::Result;
use crate::bus::rates::{pacer_of, record_of};
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{LimitRecord, Row, StartBooking, Subscription, WHOLE};
use crate::worker::{Admission, Candidate, Paced, Pacer, Pacers};

/// The heads that a claim may lease.
pub(super) async fn admit<'r, S: Send + 'static>(
    consumer: &Consumer<S>,
    conn: &mut Conn<'_, S>,
    subscription: &Subscription,
    admission: &Admission,
    mut due: Vec<Candidate<&'r Row>>,
    most: usize,
) -> Result<Paced<&'r Row>> {
    let rates = subscription.rates_in_force();
    if due.is_empty() || !subscription.by_tenant && rates.all.is_none() {
        return Ok(Paced::unlimited(admission.admit(due, most)));
    }
    let tenant_of = |row: &&'r Row| if subscription.by_tenant { row.tenant_name() } else { "" };
    let mut names = BTreeSet::from_iter(due.iter().map(|it| tenant_of(&it.item)));
    names.insert(WHOLE);
    let names = Vec::from_iter(names);
    let stored = consumer.bus.limits().limits(conn, consumer.id(), &names).await?;
    let records = Vec::from_iter(names.iter().map(|name| record_of(name, &stored)));

    let now = consumer.now();
    let paused =
        records.iter().filter_map(|it| Some((it.tenant.as_str(), it.pause_at(now)?.until)));
    let paused = HashMap::<_, _>::from_iter(paused);
    due.retain(|it| !paused.contains_key(tenant_of(&it.item)));

    let pacers = records.iter().filter_map(|it| Some((it.tenant.clone(), pacer_of(it, rates)?)));
    let mut tenants = HashMap::from_iter(pacers);
    let mut pacers =
        Pacers { forecast: admission.forecast(now), all: tenants.remove(WHOLE), tenants };
    let mut paced = admission.admit_in_turn(due, most, tenant_of, &mut pacers);
    {
        let mut blocked = lock(&consumer.blocked_tenants);
        remember(&mut blocked, &paced, &pacers);
        paused.iter().for_each(|(name, until)| blocked.block(name, BlockReason::Paused(*until)));
    }

    let served = BTreeSet::from_iter(paced.admitted.items.iter().map(tenant_of));
    let lost = book(consumer, conn, &records, &pacers, &served).await?;
    if !lost.is_empty() {
        tracing::debug!("another claim booked the same starts first");
    }
    paced.admitted.left_some |= !lost.is_empty();
    paced.admitted.items.retain(|row| !lost.contains(tenant_of(row)));
    Ok(paced)
}

fn remember<T>(blocked_tenants: &mut BlockedTenants, paced: &Paced<T>, pacers: &Pacers) {
    let unblocks_at = |pacer: &Pacer| pacers.forecast.claim_at(pacer.next);
    for tenant in &paced.crowded {
        blocked_tenants.block(tenant, BlockReason::Crowded { is_paced: pacers.limit(tenant) });
    }
    for (tenant, pacer) in pacers.tenants.iter().filter(|(name, _)| paced.limited.contains(*name)) {
        blocked_tenants.block(tenant, BlockReason::Limited(unblocks_at(pacer)));
    }
    if let Some(all) = pacers.all.as_ref().filter(|_| paced.is_at_limit) {
        blocked_tenants.block_all(unblocks_at(all));
    }
}

/// Stores the bookings of the `served` tenants. Returns the tenants whose starts another worker
/// booked first.
async fn book<'t, S: Send + 'static>(
    consumer: &Consumer<S>,
    conn: &mut Conn<'_, S>,
    records: &[LimitRecord],
    pacers: &Pacers,
    served: &BTreeSet<&'t str>,
) -> Result<BTreeSet<&'t str>> {
    let (store, subscriber, token) = (consumer.bus.limits(), consumer.id(), Uuid::new_v4());
    let booking = |tenant, pacer: &Pacer| StartBooking {
        tenant,
        seen: record_of(tenant, records).last_start,
        last_start: pacer.last_start(),
    };
    // Book the overall limit first, since a worker that loses this race loses it for all its
    // tenants.
    if let Some(all) = pacers.all.as_ref().filter(|_| !served.is_empty())
        && !store.book_starts(conn, subscriber, &[booking(WHOLE, all)], token).await?
    {
        return Ok(served.clone());
    }
    let own =
        served.iter().filter_map(|tenant| Some(booking(tenant, pacers.tenants.get(*tenant)?)));
    let own = Vec::from_iter(own);
    if store.book_starts(conn, subscriber, &own, token).await? {
        return Ok(BTreeSet::new());
    }
    let mut lost = Vec::from_iter(own.iter().map(|it| it.tenant));
    let stored = store.limits(conn, subscriber, &lost).await?;
    lost.retain(|tenant| record_of(tenant, &stored).booked_by != Some(token));
    Ok(lost.into_iter().collect())
}
