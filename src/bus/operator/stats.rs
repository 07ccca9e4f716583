//! How a subscriber is doing.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use super::{Operator, TenantStats};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{BusHeartbeat, DeliveryState, RowKind, Served, Soonest, Subscription};
use crate::{Obstacle, Rate, RelayBus, Result};

/// A subscriber's numbers. They are read one after another, not at one instant.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Stats {
    /// Deliveries that wait for their time, their turn or a worker.
    pub pending: u64,
    /// Those of the pending ones whose time has come.
    pub due: u64,
    /// Those of the pending ones that have failed, and will be tried again.
    pub retrying: u64,
    /// Deliveries that carry a lease. The later deliveries of a key that were claimed under the
    /// same lease count as pending.
    pub running: u64,
    /// Dead letters that hold their key.
    pub held: u64,
    /// Dead letters that have let their key go on.
    pub dead: u64,
    /// Completed deliveries that have not been purged.
    pub completed: u64,
    /// Cancelled deliveries that have not been purged.
    pub cancelled: u64,
    /// How long the oldest due delivery has been due. A delivery that a handler has postponed
    /// without spending an attempt counts from when it was first due. This is the lag to alert on.
    pub oldest_due: Option<Duration>,
    /// Why work is waiting. For each cause, this has the wait that began first.
    pub waits: Vec<Obstacle>,
    /// Whether the subscriber has been [removed](Operator::remove).
    pub removed: bool,
    /// Whether the subscriber is paused until an operator resumes it.
    pub paused: bool,
    /// The event types that have a pause of their own.
    pub paused_types: Vec<String>,
    /// Whether the subscriber is stopped until a [replay](Operator::replay) has ended.
    pub awaits_replay: bool,
    /// Its [generation](crate::Context::generation).
    pub generation: u32,
    /// The live workers that run the subscriber.
    pub workers: usize,
    /// The [programs](crate::WorkerBuilder::program) that those workers are in. If there is more
    /// than one, two services may be sharing an id, and each gets only a share of the events.
    pub programs: Vec<String>,
    /// When it last registered or had a worker, to within five minutes.
    pub served_at: Option<SystemTime>,
    /// How fast its workers have been completing deliveries in the last two seconds.
    pub completed_per_second: f64,
    /// How fast their attempts have been failing.
    pub failed_per_second: f64,
    /// The event types in the stored subscription.
    pub event_types: Vec<String>,
    /// Event types that have pending deliveries and no live worker that knows them. Their keys
    /// wait until one does, or until the type is [removed](Operator::remove_event_type).
    pub unknown_types: Vec<String>,
    /// The limit in force on all of its deliveries.
    pub rate_limit: Option<Rate>,
    /// The limit in force on each tenant that has none of its own.
    pub tenant_rate_limit: Option<Rate>,
    /// The ten tenants with the most of its first 100,000 pending deliveries, and then up to a hundred
    /// others that are paused or have a limit of their own.
    pub tenants: Vec<TenantStats>,
}

impl<S: Send + 'static> Operator<S> {
    /// Counts a subscriber's deliveries. Each count stops at the [limit](Self::count_up_to).
    pub async fn stats(&self, subscriber: &str) -> Result<Stats> {
        let subscription = self.subscription(subscriber).await?;
        let now = self.now().await?;
        let mut heartbeats = self.live_workers(now).await?;
        heartbeats.retain(|worker| worker.status.subscribers.iter().any(|it| it.id == subscriber));
        let programs = sorted(heartbeats.iter().map(|worker| worker.program.clone()));
        let workers = served(&heartbeats, subscriber);
        let soonest = self.soonest(subscriber).await?;
        let served_at = subscription.served_at.unwrap_or_default().max(subscription.registered_at);
        let pending_types = sorted(soonest.iter().map(|it| it.event_type.clone()));
        let is_unknown =
            |name: &&String| !workers.iter().any(|it| subscription.is_handled_by(&it.types, name));
        let waits = self.waits(&subscription, &workers, &soonest).await?;
        let is_gone =
            subscription.handler_pause.as_ref().is_some_and(|it| it.until == Timestamp::NEVER);
        let Subscription { id, types, pauses, gate, generation, removed, .. } =
            subscription.clone();
        let rates = subscription.rates_in_force();
        let stats = Stats {
            oldest_due: waits.lag,
            waits: waits.obstacles,
            paused: is_gone || pauses.iter().any(|pause| pause.event_type.is_none()),
            paused_types: sorted(pauses.into_iter().filter_map(|pause| pause.event_type)),
            awaits_replay: gate.is_some(),
            removed,
            generation,
            workers: workers.len(),
            programs,
            served_at: Some(served_at.into()),
            completed_per_second: workers.iter().fold(0.0, |sum, it| sum + it.completed_per_second),
            failed_per_second: workers.iter().fold(0.0, |sum, it| sum + it.failed_per_second),
            event_types: sorted(types),
            unknown_types: pending_types.iter().filter(is_unknown).cloned().collect(),
            rate_limit: rates.all,
            tenant_rate_limit: rates.each_tenant,
            ..Stats::default()
        };
        let limit = self.count_limit;
        let counted = self.call(|bus, mut session| async move {
            let store = bus.store();
            let conn = &mut session.conn()?;
            let due = count_due(&bus, conn, &id, &pending_types, now, limit).await?;
            let retrying = store.count(conn, &id, RowKind::Retrying, limit).await?;
            let mut counts = [0; DeliveryState::ALL.len()];
            for (count, state) in counts.iter_mut().zip(DeliveryState::ALL) {
                *count = store.count(conn, &id, RowKind::In(state), limit).await?;
            }
            let [pending, running, held, completed, cancelled, dead] = counts;
            let due = due.min(pending);
            Ok(Stats { pending, due, retrying, running, held, completed, cancelled, dead, ..stats })
        });
        let stats = counted.await?;
        Ok(Stats { tenants: self.tenant_stats(&subscription, stats.pending).await?, ..stats })
    }

    pub(super) async fn live_workers(&self, now: Timestamp) -> Result<Vec<BusHeartbeat>> {
        self.query(now, |bus, _, now| bus.store().live_workers(*now)).await
    }

    pub(super) async fn soonest(&self, subscriber: &str) -> Result<Vec<Soonest>> {
        self.query(subscriber.to_owned(), |bus, conn, id| bus.store().soonest(conn, id)).await
    }
}

pub(super) async fn count_due<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    subscriber: &str,
    types: &[String],
    due_by: Timestamp,
    limit: u64,
) -> Result<u64> {
    let mut due = 0;
    for row_kind in
        [RowKind::Ready { types, due_by }, RowKind::InTenantLanes { types: None }, RowKind::Parked]
    {
        due += bus.store().count(conn, subscriber, row_kind, limit).await?;
    }
    Ok(due)
}

pub(super) fn served(workers: &[BusHeartbeat], subscriber: &str) -> Vec<Served> {
    let all = workers.iter().flat_map(|worker| &worker.status.subscribers);
    all.filter(|it| it.id == subscriber).cloned().collect()
}

pub(super) fn sorted(names: impl IntoIterator<Item = String>) -> Vec<String> {
    BTreeSet::from_iter(names).into_iter().collect()
}
