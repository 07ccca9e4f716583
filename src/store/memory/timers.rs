//! Timers and schedules in memory.

use std::cmp::Reverse;

use async_trait::async_trait;
use uuid::Uuid;

use super::{MemorySession, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::store::{
    EventTemplate, FiringLease, LeaseAnswer, StoredEvent, StoredSchedule, StoredTimer, TimerId,
    TimerQueries, TimerQuery, TimersOf,
};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

#[async_trait]
impl TimerQueries<MemorySession> for Tables {
    async fn put_timer(
        &self,
        conn: &mut Conn<'_>,
        timer: &StoredTimer,
        event: &EventTemplate,
    ) -> Result<()> {
        self.timers.view(conn.session).put(&timer.id.text(), Some((timer.clone(), event.clone())))
    }

    async fn delete_timers(&self, conn: &mut Conn<'_>, ids: &[&TimerId]) -> Result<usize> {
        let mut timers = self.timers.view(conn.session);
        let mut present = Vec::from_iter(ids.iter().map(|id| id.text()));
        present.retain(|id| timers.get(id).is_some());
        present.iter().try_for_each(|id| timers.put(id, None)).map(|()| present.len())
    }

    async fn timers(
        &self,
        conn: &mut Conn<'_>,
        query: &TimerQuery<'_>,
    ) -> Result<Vec<StoredTimer>> {
        let is_wanted = |timer: &&StoredTimer| {
            timer.due_at <= query.due_by
                && Some(timer.place()) > query.after
                && query.keys.is_none_or(|keys| keys.contains(&timer.id.key.as_str()))
        };
        let all = self.timers.view(conn.session);
        let mut timers = Vec::from_iter(all.all().map(|(timer, _)| timer).filter(is_wanted));
        timers.sort_by_cached_key(|timer| (query.keys.map(|_| &timer.id.key), timer.place()));
        Ok(timers.into_iter().take(query.limit).cloned().collect())
    }

    async fn count_timers(&self, conn: &mut Conn<'_>, which: &TimersOf) -> Result<u64> {
        Ok(self.timer_ids(conn, which).len() as u64)
    }

    async fn delete_timers_of(&self, conn: &mut Conn<'_>, which: &TimersOf) -> Result<u64> {
        let ids = self.timer_ids(conn, which);
        Ok(self.delete_timers(conn, &Vec::from_iter(&ids)).await? as u64)
    }

    async fn full_timers(
        &self,
        conn: &mut Conn<'_>,
        ids: &[&TimerId],
    ) -> Result<Vec<(StoredTimer, EventTemplate)>> {
        let timers = self.timers.view(conn.session);
        Ok(ids.iter().filter_map(|id| timers.get(&id.text()).cloned()).collect())
    }

    async fn fired(
        &self,
        conn: &mut Conn<'_>,
        id: &TimerId,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let is_its = |event: &&StoredEvent| {
            event.key.as_ref() == Some(&id.key) && event.timer.as_ref() == Some(&id.name)
        };
        let all = self.events.view(conn.session);
        let mut events = Vec::from_iter(all.all().filter(is_its));
        events.sort_by_key(|event| Reverse(event.sequence));
        Ok(events.into_iter().take(limit).cloned().collect())
    }

    async fn schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<Option<StoredSchedule>> {
        Ok(self.schedules.view(conn.session).get(name).cloned())
    }

    async fn schedules(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let all = self.schedules.view(conn.session);
        let mut schedules = Vec::from_iter(all.all().filter(|it| it.terms.name.as_str() > after));
        schedules.sort_by_key(|it| &it.terms.name);
        Ok(schedules.into_iter().take(limit).cloned().collect())
    }

    async fn due_schedules(
        &self,
        conn: &mut Conn<'_>,
        due_by: Timestamp,
        limit: usize,
    ) -> Result<Vec<(String, Timestamp)>> {
        let next_tick = |it: &StoredSchedule| {
            Some((it.terms.name.clone(), it.next_at.filter(|at| *at <= due_by)?))
        };
        let mut due = Vec::from_iter(self.schedules.view(conn.session).all().filter_map(next_tick));
        due.sort_by_key(|(_, next_at)| *next_at);
        due.truncate(limit);
        Ok(due)
    }

    async fn put_schedule(&self, conn: &mut Conn<'_>, schedule: &StoredSchedule) -> Result<()> {
        self.schedules.view(conn.session).put(&schedule.terms.name, Some(schedule.clone()))
    }

    async fn delete_schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<bool> {
        let mut schedules = self.schedules.view(conn.session);
        let was_there = schedules.get(name).is_some();
        schedules.put(name, None).map(|()| was_there)
    }

    async fn take_firing_lease(&self, lease: FiringLease, now: Timestamp) -> Result<LeaseAnswer> {
        let mut current = lock(&self.firing);
        if current.is_some_and(|current| current.until > now) {
            return Ok(LeaseAnswer::Busy);
        }
        Ok(LeaseAnswer::Taken { abandoned: current.replace(lease).and_then(|it| it.session) })
    }

    async fn end_firing_lease(&self, token: Uuid) -> Result<()> {
        lock(&self.firing).take_if(|current| current.token == token);
        Ok(())
    }
}

impl Tables {
    fn timer_ids(&self, conn: &mut Conn<'_>, which: &TimersOf) -> Vec<TimerId> {
        let is_selected =
            |EventTemplate { key, tenant, causation_id, .. }: &EventTemplate| match which {
                TimersOf::Owner(owner) => owner.has(Some(key), tenant.as_deref()),
                TimersOf::Causes(ids, owner) => {
                    causation_id.as_ref().is_some_and(|id| ids.contains(id))
                        && !owner.has(Some(key), tenant.as_deref())
                }
            };
        let timers = self.timers.view(conn.session);
        timers.all().filter(|(_, event)| is_selected(event)).map(|(it, _)| it.id.clone()).collect()
    }
}
