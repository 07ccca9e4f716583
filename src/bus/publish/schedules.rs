//! Setting and removing schedules.
//!
//! The transaction that publishes a tick also writes its schedule. So a call here conflicts with
//! that transaction, and no tick is published under terms that have been replaced.

use super::inherit::inherit_for_later;
use super::scope::TxScope;
use crate::Result;
use crate::bus::schedule::with_terms;
use crate::store::{Origin, ScheduleTerms, StoredSchedule};

/// Returns the stored schedule, or `None` if a replay has muted the handler.
pub(super) async fn set_schedule<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    mut terms: ScheduleTerms,
) -> Result<Option<StoredSchedule>> {
    if scope.is_muted() {
        return Ok(None);
    }
    let now = scope.bus.backend().clock.synced().await?;
    inherit_for_later(scope, &mut terms.event).await?;
    let (store, conn) = (scope.bus.store(), &mut scope.conn);
    let writes = async {
        let schedule = with_terms(store.schedule(conn, &terms.name).await?, terms, now)?;
        store.put_schedule(conn, &schedule).await.map(|()| schedule)
    };
    let schedule = scope.state.track(writes).await?;
    schedule.next_at.inspect(|at| scope.state.note_due(Origin::Schedules, *at, now));
    Ok(Some(schedule))
}

pub(super) async fn remove_schedule<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    name: String,
) -> Result<bool> {
    if scope.is_muted() {
        return Ok(false);
    }
    scope.state.track(scope.bus.store().delete_schedule(&mut scope.conn, &name)).await
}
