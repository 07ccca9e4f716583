//! Setting and removing schedules.
//!
//! The transaction that publishes a tick also writes its schedule. So a call here conflicts with
//! that transaction, and no tick is published under terms that have been replaced.

use super::call::PublishCall;
use crate::Result;
use crate::bus::schedule::{check_name, with_terms};
use crate::common::task::handling;
use crate::store::{Origin, ScheduleTerms, StoredSchedule};

impl<S: Send + 'static> PublishCall<'_, S> {
    /// Returns the stored schedule, or `None` if a replay has muted the handler.
    pub(super) async fn set_schedule(
        mut self,
        terms: Result<ScheduleTerms>,
    ) -> Result<Option<StoredSchedule>> {
        let terms = terms?;
        let stored = async {
            self.enter().await?;
            self.set_schedule_unless_muted(terms).await
        };
        let stored = stored.await;
        self.leave(stored).await
    }

    async fn set_schedule_unless_muted(
        &mut self,
        mut terms: ScheduleTerms,
    ) -> Result<Option<StoredSchedule>> {
        if handling::is_muted_in(self.conn.session) {
            return Ok(None);
        }
        let now = self.bus.backend().clock.synced().await?;
        self.inherit_for_later(&mut terms.event).await?;
        let (store, conn) = (self.bus.store(), &mut self.conn);
        let writes = async {
            let schedule = with_terms(store.schedule(conn, &terms.name).await?, terms, now)?;
            store.put_schedule(conn, &schedule).await.map(|()| schedule)
        };
        let schedule = self.state.track(writes).await?;
        schedule.next_at.inspect(|at| self.state.note_due(Origin::Schedules, *at, now));
        Ok(Some(schedule))
    }

    pub(super) async fn remove_schedule(mut self, name: String) -> Result<bool> {
        check_name(&name)?;
        let removed = async {
            self.enter().await?;
            if handling::is_muted_in(self.conn.session) {
                return Ok(false);
            }
            self.state.track(self.bus.store().delete_schedule(&mut self.conn, &name)).await
        };
        let removed = removed.await;
        self.leave(removed).await
    }
}
