//! Searches, replays and purges in memory.

use std::time::Duration;

use async_trait::async_trait;

use super::{MemorySession, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::store::{
    EventPlace, EventQuery, HistoryQueries, KeyCounter, ReplayMark, Row, StoredEvent,
};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

#[async_trait]
impl HistoryQueries<MemorySession> for Tables {
    async fn search(&self, conn: &mut Conn<'_>, query: &EventQuery) -> Result<Vec<StoredEvent>> {
        let matches = |event: &&StoredEvent| {
            query.types.as_ref().is_none_or(|types| pattern::any_covers(types, &event.event_type))
                && (query.key.is_none() || query.key == event.key)
                && (query.tenant.is_none() || query.tenant == event.tenant)
                && query.causes.as_ref().is_none_or(|ids| {
                    event.causation_id.as_ref().is_some_and(|id| ids.contains(id))
                })
                && query.correlation.as_ref().is_none_or(|id| *id == event.correlation_id)
                && (query.since..query.until).contains(&event.at)
                && query
                    .after
                    .as_ref()
                    .is_none_or(|at| query.order(at, &EventPlace::of(event)).is_lt())
        };
        let mut events = self.events.view(conn.session).all().filter(matches).cloned().collect();
        query.keep_first(&mut events);
        Ok(events)
    }

    async fn add_subscriber(
        &self,
        conn: &mut Conn<'_>,
        events: &[&str],
        subscriber: &str,
    ) -> Result<()> {
        events.iter().try_for_each(|id| {
            self.edit(conn, id, |mut event| {
                event.subscribers.push(subscriber.into());
                event
            })
        })
    }

    async fn replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Option<ReplayMark>> {
        Ok(self.replays.view(conn.session).get(subscriber).cloned())
    }

    async fn set_replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        mark: &ReplayMark,
    ) -> Result<()> {
        self.replays.view(conn.session).put(subscriber, Some(mark.clone()))
    }

    /// Any transaction that has touched an event counts, whatever its age.
    async fn has_transaction_older_than(&self, _: Duration) -> Result<Option<bool>> {
        Ok(Some(self.events.is_in_a_transaction()))
    }

    async fn purged_through(&self, conn: &mut Conn<'_>) -> Result<Option<Timestamp>> {
        Ok(self.purged.view(conn.session).get("").copied())
    }

    async fn note_purged(&self, conn: &mut Conn<'_>, through: Timestamp) -> Result<()> {
        let mut purged = self.purged.view(conn.session);
        purged.put("", purged.get("").copied().max(Some(through)))
    }

    async fn counters(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<KeyCounter>> {
        let keys = self.keys.view(conn.session);
        Ok(keys.all().filter(|it| it.key.as_str() > after).take(limit).cloned().collect())
    }

    async fn counters_of(&self, conn: &mut Conn<'_>, keys: &[&str]) -> Result<Vec<KeyCounter>> {
        let counters = self.keys.view(conn.session);
        Ok(keys.iter().filter_map(|key| counters.get(key).cloned()).collect())
    }

    async fn keyed_events(
        &self,
        conn: &mut Conn<'_>,
        (key, sequence): (&str, i64),
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let is_from = |it: &&StoredEvent| (it.key.as_deref(), it.sequence) >= (Some(key), sequence);
        let mut events =
            Vec::from_iter(self.events.view(conn.session).all().filter(is_from).cloned());
        events.sort_by(|a, b| (&a.key, a.sequence).cmp(&(&b.key, b.sequence)));
        events.truncate(limit);
        Ok(events)
    }

    async fn renumber(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        for event @ StoredEvent { id, sequence, .. } in events {
            self.edit(conn, id, |stored| StoredEvent { sequence: *sequence, ..stored })?;
            let mut rows = self.deliveries.view(conn.session);
            for target in event.targets() {
                let row = rows.get(&target.id).cloned();
                rows.put(&target.id, row.map(|row| Row { sequence: *sequence, ..row }))?;
            }
        }
        Ok(())
    }

    async fn delete_unused(&self, conn: &mut Conn<'_>, counters: &[KeyCounter]) -> Result<u64> {
        let mut deleted = 0;
        for counter in counters {
            let has_key = |event: &StoredEvent| event.key.as_ref() == Some(&counter.key);
            let is_used = self.events.view(conn.session).all().any(has_key);
            let mut keys = self.keys.view(conn.session);
            if !is_used && keys.get(&counter.key) == Some(counter) {
                keys.put(&counter.key, None)?;
                deleted += 1;
            }
        }
        Ok(deleted)
    }
}
