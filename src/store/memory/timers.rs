//! Timers and schedules in memory.

use std::cmp::Reverse;

use async_trait::async_trait;

use super::table::first;
use super::{Conn, MemorySession, Step, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::store::{
    EventTemplate, StoredEvent, StoredSchedule, StoredTimer, TickTimes, TimerId, TimerQueries,
    TimerQuery,
};

#[async_trait]
impl TimerQueries<MemorySession> for Tables {
    async fn put_timer(
        &self,
        conn: &mut Conn<'_>,
        timer: &StoredTimer,
        event: &EventTemplate,
    ) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            db.put(self.timers, &timer.id.text(), (timer.clone(), event.clone()))
        };
        self.client.write(conn.session, "put_timer", write).await
    }

    async fn delete_timers(&self, conn: &mut Conn<'_>, ids: &[&TimerId]) -> Result<usize> {
        let write = self.client.write_each(conn.session, "delete_timers", ids, |db, id| {
            db.delete(self.timers, &id.text()).map(usize::from)
        });
        Ok(write.await?.into_iter().sum())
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
        let read = |db: &Step<'_>| {
            let timers = db.all(self.timers).map(|(timer, _)| timer).filter(is_wanted);
            first(timers, query.limit, |timer| (query.keys.map(|_| &timer.id.key), timer.place()))
        };
        self.client.read(conn.session, "timers", read).await
    }

    async fn full_timers(
        &self,
        conn: &mut Conn<'_>,
        ids: &[&TimerId],
    ) -> Result<Vec<(StoredTimer, EventTemplate)>> {
        let read = |db: &Step<'_>| {
            ids.iter().filter_map(|id| db.get(self.timers, &id.text()).cloned()).collect()
        };
        self.client.read(conn.session, "full_timers", read).await
    }

    async fn fired(
        &self,
        conn: &mut Conn<'_>,
        id: &TimerId,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let is_its = |event: &&StoredEvent| {
            event.timer.as_ref() == Some(&id.name) && event.key.as_ref() == Some(&id.key)
        };
        let read = |db: &Step<'_>| {
            first(db.all(self.events).filter(is_its), limit, |event| Reverse(event.sequence))
        };
        self.client.read(conn.session, "fired", read).await
    }

    async fn schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<Option<StoredSchedule>> {
        self.client.read(conn.session, "schedule", |db| db.get(self.schedules, name).cloned()).await
    }

    async fn schedules(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let is_wanted = |it: &&StoredSchedule| {
            it.terms.name.as_str() > after && key.is_none_or(|key| it.terms.event.key == key)
        };
        let read =
            |db: &Step<'_>| db.all(self.schedules).filter(is_wanted).take(limit).cloned().collect();
        self.client.read(conn.session, "schedules", read).await
    }

    async fn due_schedules(
        &self,
        conn: &mut Conn<'_>,
        keys: &[&str],
        due_by: Timestamp,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>> {
        let is_wanted = |it: &&StoredSchedule| {
            it.next_at.is_some_and(|at| at <= due_by) && keys.contains(&it.terms.event.key.as_str())
        };
        let read = |db: &Step<'_>| {
            let due = db.all(self.schedules).filter(is_wanted);
            first(due, limit, |it| (&it.terms.event.key, it.next_at))
        };
        self.client.read(conn.session, "due_schedules", read).await
    }

    async fn advance_schedules(
        &self,
        conn: &mut Conn<'_>,
        times: &[(&str, TickTimes)],
    ) -> Result<()> {
        let advance = |db: &mut Step<'_>, (name, times): &(&str, TickTimes)| {
            db.edit(self.schedules, name, |it| {
                let (next_at, last_at) = (times.next_at, times.last_at.or(it.last_at));
                Some(StoredSchedule { next_at, last_at, is_parked: false, ..it.clone() })
            })
        };
        self.client.write_each(conn.session, "advance_schedules", times, advance).await.map(drop)
    }

    async fn put_schedule(&self, conn: &mut Conn<'_>, schedule: &StoredSchedule) -> Result<()> {
        let write =
            |db: &mut Step<'_>| db.put(self.schedules, &schedule.terms.name, schedule.clone());
        self.client.write(conn.session, "put_schedule", write).await
    }

    async fn delete_schedule(&self, conn: &mut Conn<'_>, name: &str) -> Result<bool> {
        let write = |db: &mut Step<'_>| db.delete(self.schedules, name);
        self.client.write(conn.session, "delete_schedule", write).await
    }
}
