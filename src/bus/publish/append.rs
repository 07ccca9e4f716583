//! Turns drafts into events and deliveries.
//!
//! Everything is checked before the first write. Then each key's counter moves, in the caller's
//! transaction: two publishers of one key conflict there, so sequence order is commit order.

use std::collections::{BTreeMap, HashMap};

use futures::future::try_join_all;
use tracing::Instrument;

use super::draft::{Checked, Options};
use super::inherit::{Heir, inherit};
use super::names::Names;
use super::scope::TxScope;
use crate::common::clock::{Stopwatch, Timestamp};
use crate::common::payload::Payload;
use crate::common::telemetry::{self, spans};
use crate::store::{EventTemplate, StoredEvent, Subscription};
use crate::{Error, Result, limits};

/// What became of a publish. It takes effect when the transaction commits.
///
/// | Outcome | `duplicate` | `cancelled` | `muted` |
/// |---|---|---|---|
/// | The event was added | no | no | no |
/// | It had been published under this id before | yes | no | no |
/// | It had been published before, and then cancelled | yes | yes | no |
/// | A [replay](crate::Operator::replay) has muted the handler | yes | no | yes |
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Published {
    /// The event's id.
    pub id: String,
    /// Whether nothing was added, for whichever reason.
    pub duplicate: bool,
    /// Whether the earlier event of this id has been cancelled, so that nobody will get it. Publish
    /// under another id to have it delivered after all.
    pub cancelled: bool,
    /// Whether a replay has muted the handler.
    pub muted: bool,
}

/// The event of a timer or of a schedule's tick, whose time has come.
pub(in crate::bus) struct Firing {
    pub event: EventTemplate,
    pub planned_at: Timestamp,
    pub timer: Option<String>,
}

/// The position and the id of each draft that has the id of a different event.
type ReusedIds = Vec<(usize, String)>;

/// Publishes the events of timers and ticks in order, to those who subscribe now.
pub(super) async fn fire<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    firings: &[Firing],
) -> Result<()> {
    if firings.is_empty() {
        return Ok(());
    }
    let names = Vec::from_iter(firings.iter().map(|it| Names::of_template(&it.event)));
    let asked = Stopwatch::start();
    let subscriptions = scope.subscriptions().await?;
    let now = scope.bus.backend().clock.synced().await?;
    let sealer = scope.bus.sealer();
    let events = firings.iter().map(|firing| async {
        let id = (scope.bus.backend().new_id)();
        limits::check_id("generated event id", &id, limits::ID_BYTES)?;
        let mut event = firing.event.clone();
        sealer.open_template(&mut event).await?;
        Ok::<_, Error>(StoredEvent {
            event_type: event.event_type,
            key: Some(event.key),
            tenant: event.tenant,
            at: now,
            // This keeps a timer's event from running as a follower, so that it can be withdrawn.
            delayed_until: Some(firing.planned_at.min(now)),
            timer: firing.timer.clone(),
            is_tick: firing.timer.is_none(),
            quiet_since: now,
            headers: event.headers,
            trace: event.trace,
            correlation_id: event.correlation_id.unwrap_or_else(|| id.clone()),
            causation_id: event.causation_id,
            payload: event.payload,
            lineage: event.lineage,
            id,
            ..StoredEvent::default()
        })
    });
    write(scope, try_join_all(Vec::from_iter(events)).await?, names.iter(), &subscriptions, now)
        .await?;
    check_subscribers(scope, &names, &subscriptions, asked).await?;
    names.iter().for_each(|names| telemetry::count_published(&names.now));
    Ok(())
}

/// Publishes the drafts of a user's call, in order.
pub(super) async fn publish<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    drafts: Vec<Checked>,
) -> Result<Vec<Published>> {
    if drafts.is_empty() || scope.is_muted() {
        let muted = |(_, options): Checked| {
            let id = options.id.unwrap_or_else(|| (scope.bus.backend().new_id)());
            Published { id, duplicate: true, cancelled: false, muted: true }
        };
        return Ok(drafts.into_iter().map(muted).collect());
    }
    let first = &*drafts[0].1.event_type;
    let only_type = drafts.iter().all(|(_, it)| it.event_type == first).then_some(first);
    let span = spans::send(only_type, drafts.len());
    let added = add(scope, drafts).instrument(span.clone()).await;
    let id_reused = |mut reused: ReusedIds| Error::IdReused { id: reused.swap_remove(0).1 };
    let published = added.and_then(|added| added.map_err(id_reused));
    let published = published.inspect_err(|it| {
        spans::fail(&span, if it.is_transient() { "conflict" } else { "error" })
    })?;
    if let [only] = &published[..] {
        span.record("messaging.message.id", only.id.as_str());
    }
    Ok(published)
}

/// Publishes the drafts in order, unless one of them has the id of a different event.
pub(super) async fn add<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    mut drafts: Vec<Checked>,
) -> Result<Result<Vec<Published>, ReusedIds>> {
    if let Some(trace) = spans::current_trace() {
        for (_, options) in &mut drafts {
            options.trace.get_or_insert_with(|| trace.clone());
        }
    }
    let names = Vec::from_iter(drafts.iter().map(|(_, it)| Names::of(it)));
    let asked = Stopwatch::start();
    let subscriptions = scope.subscriptions().await?;
    let now = scope.bus.backend().clock.synced().await?;
    let mut known = events_with_chosen_ids(scope, &drafts).await?;
    let names_tenant = Vec::from_iter(drafts.iter().map(|(_, it)| it.tenant.is_some()));
    inherit(scope, drafts.iter_mut().map(|(_, options)| heir(options)).collect()).await?;
    let handled = scope.handling().and_then(|it| it.event_id().map(String::from));

    let (mut published, mut events, mut reused) = (Vec::new(), Vec::new(), Vec::new());
    for (position, (payload, options)) in drafts.into_iter().enumerate() {
        let is_chosen = options.id.is_some();
        let id = options.id.clone().unwrap_or_else(|| (scope.bus.backend().new_id)());
        limits::check_id("generated event id", &id, limits::ID_BYTES)?;
        let duplicate = known.contains_key(&id);
        let differs = |earlier| !is_same(earlier, &payload, &options, names_tenant[position]);
        if known.get(&id).is_some_and(differs) {
            reused.push((position, id.clone()));
        }
        if !duplicate {
            let cause = scope.state.cause.as_deref();
            let mut event = new_event(id.clone(), (payload, options), cause, now);
            event.causation_id = event.causation_id.or_else(|| handled.clone());
            if is_chosen {
                known.insert(id.clone(), event.clone());
            }
            events.push(event);
        }
        let cancelled = known.get(&id).is_some_and(|earlier| earlier.cancelled);
        published.push(Published { id, duplicate, cancelled, muted: false });
    }
    if !reused.is_empty() {
        return Ok(Err(reused));
    }
    let of_new =
        names.iter().zip(&published).filter(|(_, it)| !it.duplicate).map(|(names, _)| names);
    let of_new = Vec::from_iter(of_new);
    if !events.is_empty() {
        write(scope, events, of_new.iter().copied(), &subscriptions, now).await?;
    }
    check_subscribers(scope, &names, &subscriptions, asked).await?;
    of_new.iter().for_each(|names| telemetry::count_published(&names.now));
    Ok(Ok(published))
}

/// Fails with a conflict if a slow publish has missed a new subscriber. A replay waits for the
/// transactions that are open shortly after its subscriber registered. If this publish `asked`
/// for the subscriptions long ago, it may have reached the server only after that wait, and the
/// replay would not deliver its events either.
async fn check_subscribers<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    names: &[Names],
    used: &[Subscription],
    asked: Stopwatch,
) -> Result<()> {
    if asked.elapsed() < scope.bus.slow_publish() {
        return Ok(());
    }
    let current = scope.subscriptions().await;
    let check = async {
        let current = current?;
        let is_missed = |new: &Subscription| {
            let old = used.iter().find(|old| old.id == new.id);
            names.iter().any(|it| it.are_for(new) && !old.is_some_and(|old| it.are_for(old)))
        };
        if current.iter().any(is_missed) {
            tracing::debug!("a slow publish has missed a new subscriber, and is rolled back");
            return Err(Error::Conflict);
        }
        Ok(())
    };
    scope.state.track(check).await
}

async fn events_with_chosen_ids<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    drafts: &[Checked],
) -> Result<HashMap<String, StoredEvent>> {
    let ids: Vec<_> = drafts.iter().filter_map(|(_, options)| options.id.as_deref()).collect();
    if ids.is_empty() {
        return Ok(HashMap::new());
    }
    let mut events = scope.state.track(scope.bus.store().events(&mut scope.conn, &ids)).await?;
    for event in &mut events {
        scope.bus.sealer().open_event(event).await?;
    }
    Ok(events.into_iter().map(|event| (event.id.clone(), event)).collect())
}

/// `cause` is the event that is being handled.
fn new_event(
    id: String,
    (payload, options): Checked,
    cause: Option<&StoredEvent>,
    now: Timestamp,
) -> StoredEvent {
    let delayed_until = options.delay.filter(|delay| !delay.is_zero()).map(|delay| now + delay);
    StoredEvent {
        event_type: options.event_type.into(),
        key: options.key,
        tenant: options.tenant,
        at: now,
        delayed_until,
        quiet_since: delayed_until.unwrap_or(now),
        headers: options.headers,
        trace: options.trace.or_else(|| cause?.trace.clone()),
        correlation_id: (options.correlation_id)
            .unwrap_or_else(|| cause.map_or(&id, |cause| &cause.correlation_id).clone()),
        causation_id: options.causation_id,
        lineage: options.lineage,
        payload: payload.json,
        id,
        ..StoredEvent::default()
    }
}

async fn write<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    mut events: Vec<StoredEvent>,
    names: impl Iterator<Item = &Names>,
    subscriptions: &[Subscription],
    now: Timestamp,
) -> Result<()> {
    let store = scope.bus.store();
    let conn = &mut scope.conn;
    let keys = events.iter().filter_map(|event| event.key.as_deref());
    let turn = scope.state.turns.as_mut().map_or(Ok(()), |turns| turns.take(keys));
    let writes = async {
        turn?;
        // Sorted, so that publishers of the same keys collide at once and one of them wins.
        let mut by_key = BTreeMap::<&str, Vec<_>>::new();
        for StoredEvent { key, sequence, at, .. } in &mut events {
            if let Some(key) = key {
                by_key.entry(key).or_default().push((sequence, at));
            }
        }
        let counts: Vec<_> = by_key.iter().map(|(key, all)| (*key, all.len() as i64)).collect();
        if !counts.is_empty() {
            let lasts = store.advance_keys(conn, &counts, now).await?;
            for (places, last) in by_key.into_values().zip(lasts) {
                for (back, (sequence, at)) in (0..).zip(places.into_iter().rev()) {
                    *sequence = last.sequence - back;
                    *at = last.at;
                }
            }
        }
        let named = events.iter_mut().zip(names);
        let rows = Vec::from_iter(
            named.flat_map(|(event, names)| names.fan_out(event, subscriptions, now)),
        );
        store.insert(conn, &events, &rows).await?;
        Ok(rows)
    };
    let rows = scope.state.track(writes).await?;
    scope.state.inserted.extend(rows);
    Ok(())
}

fn heir(Options { key, tenant, causation_id, lineage, .. }: &mut Options) -> Heir<'_> {
    Heir { key: key.as_deref(), tenant, cause: causation_id.as_deref(), lineage }
}

fn is_same(
    earlier: &StoredEvent,
    payload: &Payload,
    options: &Options,
    names_tenant: bool,
) -> bool {
    Names::of(options).include(&earlier.event_type)
        && earlier.key == options.key
        // Different tenants still match if the new event only inherited its tenant, or if the
        // earlier event has none, as when it was published before its type had a tenant.
        && (earlier.tenant == options.tenant || earlier.tenant.is_none() || !names_tenant)
        && (earlier.erased.is_some() || payload.equals(&earlier.payload))
}
