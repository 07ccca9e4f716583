//! Setting and cancelling timers.
//!
//! Firing deletes a timer in the transaction that publishes its event. So a call here either writes
//! the timer first, which makes the firing transaction conflict, or finds the published event, and
//! cancels those of its deliveries that have not started.

use std::time::{Duration, SystemTime};

use super::cancel::{CancelOutcome, cancel_rows};
use super::inherit::inherit_for_later;
use super::scope::TxScope;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::common::task::handling;
use crate::common::telemetry::spans;
use crate::store::{DeliveryState, EventTemplate, Hint, Origin, Row, StoredTimer, TimerId};
use crate::{RelayBus, Result, limits};

/// How many of a timer's latest firings are withdrawn from a subscriber that is behind.
const WITHDRAWN_FIRINGS: usize = 16;

/// When a timer is due. A `Duration` and a `SystemTime` both convert into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// This long from now, by the database's clock.
    After(Duration),
    /// At this instant, or at once if that has passed.
    At(SystemTime),
}

impl From<Duration> for When {
    fn from(delay: Duration) -> Self {
        Self::After(delay)
    }
}

impl From<SystemTime> for When {
    fn from(instant: SystemTime) -> Self {
        Self::At(instant)
    }
}

pub(in crate::bus) fn timer_id(name: &str, key: &str) -> Result<TimerId> {
    limits::check_name("timer name", name)?;
    limits::check_id("key", key, limits::ID_BYTES)?;
    Ok(TimerId { name: name.into(), key: key.into() })
}

pub(super) async fn set_timer<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    id: TimerId,
    when: When,
    mut event: EventTemplate,
) -> Result<()> {
    if scope.is_muted() {
        return Ok(());
    }
    let now = scope.bus.backend().clock.synced().await?;
    let due_at = match when {
        When::After(delay) => now + delay,
        When::At(instant) => Timestamp::from(instant),
    };
    limits::check_range("timer's delay", due_at.since(now), Duration::ZERO..=limits::DELAY)?;
    event.trace = event.trace.or_else(spans::current_trace);
    inherit_for_later(scope, &mut event).await?;
    let handling = scope.handling();
    if let Some(cause) = &scope.state.cause {
        event.trace = event.trace.or_else(|| cause.trace.clone());
        event.correlation_id.get_or_insert_with(|| cause.correlation_id.clone());
    }
    event.causation_id =
        event.causation_id.or_else(|| handling.as_ref()?.event_id().map(Into::into));
    let timer = StoredTimer {
        id,
        due_at,
        set_at: now,
        set_by: handling.map(|handling| handling.subscriber.to_string()),
        event_type: event.event_type.clone(),
        bytes: event.bytes(),
        is_parked: false,
    };
    let (bus, conn) = (scope.bus, &mut scope.conn);
    let writes = async {
        bus.store().put_timer(conn, &timer, &event).await?;
        withdraw(bus, conn, &timer.id, now).await
    };
    let (_, hints) = scope.state.track(writes).await?;
    scope.state.hints.extend(hints);
    scope.state.note_due(Origin::Timers, due_at, now);
    Ok(())
}

pub(super) async fn cancel_timer<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    id: TimerId,
) -> Result<CancelOutcome> {
    if scope.is_muted() {
        return Ok(CancelOutcome::Muted);
    }
    let (bus, conn) = (scope.bus, &mut scope.conn);
    let now = bus.backend().clock.synced().await?;
    let writes = async {
        let was_waiting = bus.store().delete_timers(conn, &[&id]).await? > 0;
        let (of_fired, hints) = withdraw(bus, conn, &id, now).await?;
        Ok((if was_waiting { CancelOutcome::Cancelled } else { of_fired }, hints))
    };
    let (outcome, hints) = scope.state.track(writes).await?;
    scope.state.hints.extend(hints);
    Ok(outcome)
}

/// Cancels the deliveries of a timer's events that no worker has started, and returns the outcome
/// for the latest event.
///
/// If the caller is the handler of one of these events, only later events are withdrawn. Otherwise,
/// whenever a handler sets or cancels its own timer, a race would decide whether the other
/// subscribers get the event.
async fn withdraw<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    id: &TimerId,
    now: Timestamp,
) -> Result<(CancelOutcome, Vec<Hint>)> {
    let mut events = bus.store().fired(conn, id, WITHDRAWN_FIRINGS).await?;
    if events.is_empty() {
        return Ok((CancelOutcome::NotFound, Vec::new()));
    }
    let handled =
        handling::of_session(conn.session).map(|it| it.timer_events.clone()).unwrap_or_default();
    events.truncate(events.iter().take_while(|event| !handled.contains(&event.id)).count());
    let Some(latest) = events.first() else { return Ok((CancelOutcome::TooLate, Vec::new())) };
    let open = events.iter().filter(|event| !event.cancelled);
    let targets = Vec::from_iter(open.clone().flat_map(|event| event.targets()));
    let mut rows = bus.store().rows(conn, &targets).await?;
    let started = Vec::from_iter(rows.extract_if(.., |row| has_started(row)));
    let is_unstarted = |id: &str| started.iter().all(|row| row.event_id != id);
    for event in open.filter(|event| is_unstarted(&event.id)) {
        bus.store().mark_cancelled(conn, &event.id, now).await?;
    }
    let hints = cancel_rows(bus, conn, &rows, now).await?;
    let is_gone = is_unstarted(&latest.id);
    Ok((if is_gone { CancelOutcome::Cancelled } else { CancelOutcome::TooLate }, hints))
}

fn has_started(row: &Row) -> bool {
    row.lease.is_some()
        || row.suspect
        || row.attempts > 0
        // A replayed row has started before, although the replay has reset its attempts.
        || row.replayed.is_some()
        || !matches!(
            row.state,
            DeliveryState::Pending | DeliveryState::Cancelled | DeliveryState::Dead
        )
}
