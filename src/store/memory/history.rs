//! Searches, replays and purges in memory.

use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;

use super::server::OpenTransaction;
use super::table::first;
use super::{Conn, MemorySession, ONLY, Step, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::store::{
    EventPlace, EventQuery, HistoryQueries, KeyCounter, ReplayCursor, Row, StoredEvent,
};

#[async_trait]
impl HistoryQueries<MemorySession> for Tables {
    async fn search(&self, conn: &mut Conn<'_>, query: &EventQuery) -> Result<Vec<StoredEvent>> {
        let EventQuery { types, causes, labels, after, .. } = query;
        let matches = |event: &&StoredEvent| {
            let cause = event.causation_id.as_ref();
            types.as_ref().is_none_or(|types| pattern::any_covers(types, &event.event_type))
                && (query.key.is_none() || query.key == event.key)
                && (query.tenant.is_none() || query.tenant == event.tenant)
                && causes.as_ref().is_none_or(|ids| cause.is_some_and(|id| ids.contains(id)))
                && labels.as_ref().is_none_or(|all| all.iter().any(|it| event.lineage.contains(it)))
                && query.correlation.as_ref().is_none_or(|id| *id == event.correlation_id)
                && (query.since..query.until).contains(&event.at)
                && after.as_ref().is_none_or(|at| query.order(at, &EventPlace::of(event)).is_lt())
        };
        let read = |db: &Step<'_>| {
            let found = db.all(self.events).filter(matches);
            let mut events = Vec::from_iter(found.map(|it| (EventPlace::of(it), it)));
            events.sort_by(|(a, _), (b, _)| query.order(a, b));
            events.into_iter().take(query.limit).map(|(_, it)| it.clone()).collect()
        };
        self.client.read(conn.session, "search", read).await
    }

    async fn add_subscriber(
        &self,
        conn: &mut Conn<'_>,
        events: &[&str],
        subscriber: &str,
    ) -> Result<()> {
        let write = self.client.write_each(conn.session, "add_subscriber", events, |db, id| {
            self.edit_event(db, id, |mut event| {
                event.subscribers.push(subscriber.into());
                event
            })
        });
        write.await.map(drop)
    }

    async fn replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Option<ReplayCursor>> {
        let read = |db: &Step<'_>| db.get(self.replays, subscriber).cloned();
        self.client.read(conn.session, "replay_mark", read).await
    }

    async fn set_replay_mark(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        mark: &ReplayCursor,
    ) -> Result<()> {
        let write = |db: &mut Step<'_>| db.put(self.replays, subscriber, mark.clone());
        self.client.write(conn.session, "set_replay_mark", write).await
    }

    async fn has_transaction_older_than(&self, age: Duration) -> Result<Option<bool>> {
        let counts = |it: &OpenTransaction| match self.client.network {
            Some(_) => it.began.elapsed() >= age,
            // A test's clock jumps, so ages mean nothing. Instead, any open transaction that has
            // written an event counts.
            None => it.has_written(self.events),
        };
        let look = || self.client.server.state().open.values().any(counts);
        self.client.command("open_transactions", look).await.map(Some)
    }

    async fn event_types(&self, conn: &mut Conn<'_>) -> Result<Vec<String>> {
        let read = |db: &Step<'_>| {
            BTreeSet::from_iter(db.all(self.events).map(|it| it.event_type.clone()))
        };
        self.client.read(conn.session, "event_types", read).await.map(Vec::from_iter)
    }

    async fn purged_through(&self, conn: &mut Conn<'_>) -> Result<Vec<(String, Timestamp)>> {
        let read = |db: &Step<'_>| db.all(self.purged).cloned().collect();
        self.client.read(conn.session, "purged_through", read).await
    }

    async fn note_purged(
        &self,
        conn: &mut Conn<'_>,
        event_type: &str,
        through: Timestamp,
    ) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            let latest =
                db.get(self.purged, event_type).map_or(through, |(_, known)| through.max(*known));
            db.put(self.purged, event_type, (event_type.into(), latest))
        };
        self.client.write(conn.session, "note_purged", write).await
    }

    async fn event_ids(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let read = |db: &Step<'_>| {
            let ids = db.all(self.events).map(|it| &it.id);
            ids.filter(|id| id.as_str() > after).take(limit).cloned().collect()
        };
        self.client.read(conn.session, "event_ids", read).await
    }

    async fn key_cursor(&self, conn: &mut Conn<'_>) -> Result<String> {
        let read = |db: &Step<'_>| db.get(self.key_cursor, ONLY).cloned().unwrap_or_default();
        self.client.read(conn.session, "key_cursor", read).await
    }

    async fn set_key_cursor(&self, conn: &mut Conn<'_>, after: &str) -> Result<()> {
        let write = |db: &mut Step<'_>| db.put(self.key_cursor, ONLY, after.into());
        self.client.write(conn.session, "set_key_cursor", write).await
    }

    async fn counters(
        &self,
        conn: &mut Conn<'_>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<KeyCounter>> {
        let read = |db: &Step<'_>| {
            db.all(self.keys).filter(|it| it.key.as_str() > after).take(limit).cloned().collect()
        };
        self.client.read(conn.session, "counters", read).await
    }

    async fn counters_of(&self, conn: &mut Conn<'_>, keys: &[&str]) -> Result<Vec<KeyCounter>> {
        let read =
            |db: &Step<'_>| keys.iter().filter_map(|key| db.get(self.keys, key).cloned()).collect();
        self.client.read(conn.session, "counters_of", read).await
    }

    async fn keyed_events(
        &self,
        conn: &mut Conn<'_>,
        (key, sequence): (&str, i64),
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let is_from = |it: &&StoredEvent| (it.key.as_deref(), it.sequence) >= (Some(key), sequence);
        let read = |db: &Step<'_>| {
            first(db.all(self.events).filter(is_from), limit, |it| (&it.key, it.sequence))
        };
        self.client.read(conn.session, "keyed_events", read).await
    }

    async fn renumber(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        let write = self.client.write_each(conn.session, "renumber", events, |db, event| {
            let sequence = event.sequence;
            self.edit_event(db, &event.id, |stored| StoredEvent { sequence, ..stored })?;
            for target in event.targets() {
                let renumbered = |row: &Row| Some(Row { sequence, is_fresh: false, ..row.clone() });
                db.edit(self.deliveries, &target.id, renumbered)?;
            }
            Ok(())
        });
        write.await.map(drop)
    }

    async fn delete_unused(&self, conn: &mut Conn<'_>, counters: &[KeyCounter]) -> Result<u64> {
        let write =
            self.client.write_each(conn.session, "delete_unused", counters, |db, counter| {
                let is_used =
                    db.all(self.events).any(|event| event.key.as_ref() == Some(&counter.key));
                let is_idle = !is_used && db.get(self.keys, &counter.key) == Some(counter);
                Ok(u64::from(is_idle && db.delete(self.keys, &counter.key)?))
            });
        Ok(write.await?.into_iter().sum())
    }
}
