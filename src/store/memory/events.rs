//! Events in memory.

use async_trait::async_trait;

use super::table::first;
use super::{Conn, MemorySession, Step, Tables};
use crate::common::clock::Timestamp;
use crate::store::{EventQueries, KeyCounter, Row, StoredEvent, Target};
use crate::{Error, Result};

const DUPLICATE_KEY: i64 = 11000;

#[async_trait]
impl EventQueries<MemorySession> for Tables {
    async fn advance_keys(
        &self,
        conn: &mut Conn<'_>,
        counts: &[(&str, i64)],
        now: Timestamp,
    ) -> Result<Vec<KeyCounter>> {
        let write =
            self.client.write_each(conn.session, "advance_keys", counts, |db, (key, count)| {
                let (sequence, at) =
                    db.get(self.keys, key).map_or((0, now), |it| (it.sequence, it.at.max(now)));
                let last = KeyCounter { key: (*key).into(), sequence: sequence + count, at };
                db.put(self.keys, key, last.clone()).map(|()| last)
            });
        write.await
    }

    async fn touch_key(&self, conn: &mut Conn<'_>, key: &str) -> Result<()> {
        let touch = |db: &mut Step<'_>| db.edit(self.keys, key, |it| Some(it.clone())).map(drop);
        self.client.write(conn.session, "touch_key", touch).await
    }

    /// It takes two calls, as it does before MongoDB 8.0.
    async fn insert(
        &self,
        conn: &mut Conn<'_>,
        events: &[StoredEvent],
        rows: &[Row],
    ) -> Result<()> {
        let of_events =
            self.client.write_each(conn.session, "insert_events", events, |db, event| {
                insert_new(db, self.events, &event.id, event)
            });
        of_events.await?;
        let of_rows = self.client.write_each(conn.session, "insert_rows", rows, |db, row| {
            insert_new(db, self.deliveries, &row.target.id, row)?;
            let (changes, row) = (self.delivery_changes.clone(), Box::new(row.clone()));
            db.on_commit(move || drop(changes.send(Ok(row))));
            Ok(())
        });
        of_rows.await.map(drop)
    }

    async fn events(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        let read =
            |db: &Step<'_>| ids.iter().filter_map(|id| db.get(self.events, id).cloned()).collect();
        self.client.read(conn.session, "events", read).await
    }

    async fn contents(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        self.events(conn, ids).await
    }

    async fn envelopes_of(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        self.events(conn, ids).await
    }

    async fn mark_cancelled(&self, conn: &mut Conn<'_>, id: &str, now: Timestamp) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            self.edit_event(db, id, |event| StoredEvent {
                cancelled: true,
                quiet_since: now,
                ..event
            })
        };
        self.client.write(conn.session, "mark_cancelled", write).await
    }

    async fn store_contents(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        let write = self.client.write_each(conn.session, "store_contents", events, |db, event| {
            let StoredEvent { id, payload, headers, erased, .. } = event.clone();
            self.edit_event(db, &id, |stored| StoredEvent { payload, headers, erased, ..stored })
        });
        write.await.map(drop)
    }

    async fn quiet_events(
        &self,
        conn: &mut Conn<'_>,
        event_type: &str,
        cutoff: Timestamp,
        after: Option<(Timestamp, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let read = |db: &Step<'_>| {
            let quiet = (db.all(self.events))
                .filter(|event| event.event_type == event_type && event.quiet_since <= cutoff)
                .filter(|event| Some((event.quiet_since, event.id.as_str())) > after);
            first(quiet, limit, |event| event.quiet_since)
        };
        self.client.read(conn.session, "quiet_events", read).await
    }

    async fn set_quiet_since(
        &self,
        conn: &mut Conn<'_>,
        times: &[(&str, Timestamp)],
    ) -> Result<()> {
        let set = |db: &mut Step<'_>, &(id, quiet_since): &(&str, Timestamp)| {
            self.edit_event(db, id, |event| StoredEvent { quiet_since, ..event })
        };
        self.client.write_each(conn.session, "set_quiet_since", times, set).await.map(drop)
    }

    async fn delete(&self, conn: &mut Conn<'_>, events: &[&str], rows: &[Target]) -> Result<()> {
        let Self { client, deliveries, .. } = self;
        client
            .write_each(conn.session, "delete_rows", rows, |db, it| db.delete(*deliveries, &it.id))
            .await?;
        client
            .write_each(conn.session, "delete_events", events, |db, id| db.delete(self.events, id))
            .await?;
        Ok(())
    }
}

impl Tables {
    pub(super) fn edit_event(
        &self,
        db: &mut Step<'_>,
        id: &str,
        edit: impl FnOnce(StoredEvent) -> StoredEvent,
    ) -> Result<()> {
        db.edit(self.events, id, |event| Some(edit(event.clone()))).map(drop)
    }
}

fn insert_new<V: Clone + 'static>(
    db: &mut Step<'_>,
    table: super::Table<V>,
    id: &str,
    value: &V,
) -> Result<()> {
    if db.get(table, id).is_some() {
        return Err(Error::Write { code: DUPLICATE_KEY, message: "duplicate id".into() });
    }
    db.put(table, id, value.clone())
}
