//! Finds and rebuilds the deliveries that an event should have, and that are missing.

use std::collections::HashSet;
use std::time::Duration;

use futures::FutureExt;

use super::{Damage, Mode, Operator};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{
    Change, DeadEnd, DeliveryState, EventPlace, EventQuery, FinalState, FreedKeys, Guard,
    PAYLOADS_AT_ONCE, Row, StoredEvent, Subscription,
};
use crate::{Failure, RelayBus, Result, limits};

const PAGE_EVENTS: usize = 500;

impl<S: Send + 'static> Operator<S> {
    pub(super) async fn compare_deliveries(&self, mode: Mode) -> Result<Damage> {
        // The scan has an end time, so that new publishes cannot keep it running forever.
        let until = self.now().await? + Duration::from_secs(1);
        let mut query = EventQuery { oldest_first: true, until, ..EventQuery::latest(PAGE_EVENTS) };
        let mut damage = Damage::default();
        loop {
            let events = self.search(query.clone()).await?;
            let Some(last) = events.last() else { break };
            query.after = Some(EventPlace::of(last));
            damage.unregistered.extend(events.iter().flat_map(|it| it.subscribers.clone()));
            let incomplete = self.call(|bus, mut session| async move {
                let missing = missing_rows(&bus, &mut session.conn()?, &events).await?;
                Ok(Vec::from_iter(missing.into_iter().map(|(event, _)| event.id.clone())))
            });
            let mut ids = incomplete.await?;
            ids.dedup();
            for ids in ids.chunks(PAYLOADS_AT_ONCE) {
                let page = (ids.to_vec(), self.peek().await?, mode);
                let missing = self.atomically(page, |bus, conn, (ids, subscriptions, mode)| {
                    complete(bus, conn, ids, subscriptions, *mode).boxed()
                });
                damage.deliveries += missing.await?;
            }
        }
        let registered = self.peek().await?;
        damage.unregistered.retain(|id| registered.iter().all(|it| it.id != *id));
        Ok(damage)
    }
}

/// Each event and subscriber that has no delivery.
async fn missing_rows<'e, S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    events: &'e [StoredEvent],
) -> Result<Vec<(&'e StoredEvent, &'e String)>> {
    let targets = Vec::from_iter(events.iter().flat_map(StoredEvent::targets));
    let mut present = HashSet::new();
    for targets in targets.chunks(limits::PAGE_ITEMS) {
        let rows = bus.store().rows(conn, targets).await?;
        present.extend(rows.into_iter().map(|row| row.target.id));
    }
    let all = events.iter().flat_map(|it| it.subscribers.iter().map(move |id| (it, id)));
    Ok(all.filter(|(event, id)| !present.contains(&event.target(id).id)).collect())
}

/// Counts the missing deliveries of these events, and in `Mode::Rebuild` also writes them. The
/// events are read again, since a purge may meanwhile have deleted them together with their
/// deliveries.
async fn complete<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    ids: &[String],
    subscriptions: &[Subscription],
    mode: Mode,
) -> Result<u64> {
    let ids = Vec::from_iter(ids.iter().map(String::as_str));
    let events = bus.store().events(conn, &ids).await?;
    let missing = missing_rows(bus, conn, &events).await?;
    if mode == Mode::Rebuild {
        let now = bus.backend().clock.now();
        let mut rows = Vec::new();
        let mut endings = Vec::new();
        let mut freed = FreedKeys::default();
        for (event, subscriber) in &missing {
            let subscription = subscriptions.iter().find(|it| it.id == **subscriber);
            let pattern = subscription.and_then(|it| it.pattern_for(&event.event_type));
            let row = Row { pattern, ..event.new_row(subscriber, now) };
            if let Some(final_state) = final_state(event, &row, subscription, now) {
                let effect = freed.finish(&row.target, final_state);
                endings.push((row.target.clone(), Guard::In(DeliveryState::Pending), effect));
            }
            rows.push(row);
        }
        // A concurrent cancellation or erasure of an event cannot see the new rows. Changing
        // each event makes such a transaction conflict with this one.
        let later = |event: &StoredEvent| event.quiet_since + Duration::from_millis(1);
        let times = Vec::from_iter(missing.iter().map(|(it, _)| (it.id.as_str(), later(it))));
        bus.store().set_quiet_since(conn, &times).await?;
        bus.store().insert(conn, &[], &rows).await?;
        bus.store().apply(conn, &Change::group(endings), now).await?;
        // Nobody has seen these rows unfinished, so nothing has been parked behind them.
        freed.all_clear();
    }
    Ok(missing.len() as u64)
}

/// The state in which a rebuilt delivery ends. It is `None`, and the delivery stays pending, if the
/// delivery is still wanted and its delay has not ended, so that it cannot have run yet.
fn final_state(
    event: &StoredEvent,
    row: &Row,
    subscription: Option<&Subscription>,
    now: Timestamp,
) -> Option<FinalState> {
    if event.cancelled
        || event.is_erased()
        || subscription.is_some_and(|it| it.has_removed(row.subscribed_as()))
    {
        return Some(FinalState::Cancel);
    }
    let problem =
        "its delivery was lost, and may or may not have been handled; requeue or cancel it";
    let holds_key = row.route().is_keyed() && subscription.is_none_or(|it| it.hold_key_when_dead);
    let end = if holds_key { DeadEnd::HoldsKey } else { DeadEnd::ReleasesKey };
    (row.due_at <= now)
        .then(|| FinalState::Fail { end, failure: Failure::new("lost", problem, now) })
}
