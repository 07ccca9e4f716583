//! Cancelling a delayed event.
//!
//! A delayed delivery never runs as a follower, only under a lease of its own. So a claim and a
//! cancellation write the same row, and only one of them can win.

use super::scope::TxScope;
use crate::bus::lanes::Lanes;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{Change, DeliveryState, Effect, FinalState, Guard, Hint, Row};
use crate::{RelayBus, Result};

/// What became of a request to cancel. It takes effect when the transaction commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CancelOutcome {
    /// No subscriber will get the event. Cancelling it again gives the same answer.
    Cancelled,
    /// The event is due, or was never delayed, and nothing was changed. For a timer: some subscriber has
    /// started its event, and only the others lose it.
    TooLate,
    /// There is no such event or timer, or it has been purged.
    NotFound,
    /// A [replay](crate::Operator::replay) has muted the handler. Nothing was changed.
    Muted,
}

pub(super) async fn cancel<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    id: String,
) -> Result<CancelOutcome> {
    if scope.is_muted() {
        return Ok(CancelOutcome::Muted);
    }
    let now = scope.bus.backend().clock.synced().await?;
    let bus = scope.bus;
    let conn = &mut scope.conn;
    let steps = async {
        let Some(event) = bus.store().events(conn, &[&id]).await?.pop() else {
            return Ok((CancelOutcome::NotFound, Vec::new()));
        };
        if event.cancelled {
            return Ok((CancelOutcome::Cancelled, Vec::new()));
        }
        let targets: Vec<_> = event.targets().collect();
        // Another process's clock may be slightly ahead, so a worker may have started the event
        // although it is not due by this clock. So the rows are checked as well.
        let rows = bus.store().rows(conn, &targets).await?;
        let has_started = rows.iter().any(|row| row.lease.is_some() || row.suspect);
        if has_started || event.is_tick || event.delayed_until.is_none_or(|due_at| due_at <= now) {
            return Ok((CancelOutcome::TooLate, Vec::new()));
        }
        bus.store().mark_cancelled(conn, &id, now).await?;
        Ok((CancelOutcome::Cancelled, cancel_rows(bus, conn, &rows, now).await?))
    };
    let (cancellation, hints) = scope.state.track(steps).await?;
    scope.state.hints.extend(hints);
    Ok(cancellation)
}

/// Cancels deliveries that have not started, and gives the hints for what follows them.
pub(super) async fn cancel_rows<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    rows: &[Row],
    now: Timestamp,
) -> Result<Vec<Hint>> {
    // Rows that an operator has already cancelled are written too, so that a concurrent requeue
    // conflicts with this transaction.
    let cancelled = rows.iter().filter(|row| row.state == DeliveryState::Cancelled);
    let touches = cancelled.map(|row| (row.target.clone(), Guard::In(row.state), Effect::Touch));
    bus.store().apply(conn, &Change::group(touches), now).await?;
    // Dead (buried) rows are cancelled too, or they could still be requeued.
    let is_open = |row: &&Row| matches!(row.state, DeliveryState::Pending | DeliveryState::Dead);
    let mut open = Vec::from_iter(rows.iter().filter(is_open));
    // Cancelling a row unparks the next row of its key, so the rows must be cancelled in sequence
    // order.
    open.sort_by_key(|row| row.sequence);
    for row in &open {
        let lanes = Lanes::of(bus, &row.subscriber);
        let mut freed = lanes.freed_keys();
        let effect = freed.finish(&row.target, FinalState::Cancel);
        let cancel = Change::group([(row.target.clone(), Guard::In(row.state), effect)]);
        bus.store().apply(conn, &cancel, now).await?;
        lanes.unpark_next(conn, row, freed).await?;
    }
    Ok(open.iter().map(|row| Hint::after(row.target.clone())).collect())
}
