//! Events in memory.

use async_trait::async_trait;

use super::{MemorySession, Tables};
use crate::common::clock::Timestamp;
use crate::store::{EventQueries, KeyCounter, Row, StoredEvent, Target};
use crate::{Error, Result};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

const DUPLICATE_KEY: i64 = 11000;

#[async_trait]
impl EventQueries<MemorySession> for Tables {
    async fn advance_keys(
        &self,
        conn: &mut Conn<'_>,
        counts: &[(&str, i64)],
        now: Timestamp,
    ) -> Result<Vec<KeyCounter>> {
        let mut keys = self.keys.view(conn.session);
        let advance = |(key, count): &(&str, i64)| {
            let (sequence, at) = keys.get(key).map_or((0, now), |it| (it.sequence, it.at.max(now)));
            let last = KeyCounter { key: (*key).into(), sequence: sequence + count, at };
            keys.put(key, Some(last.clone())).map(|()| last)
        };
        counts.iter().map(advance).collect()
    }

    async fn touch_key(&self, conn: &mut Conn<'_>, key: &str) -> Result<()> {
        let mut keys = self.keys.view(conn.session);
        let counter = keys.get(key).cloned();
        keys.put(key, counter)
    }

    async fn insert(
        &self,
        conn: &mut Conn<'_>,
        events: &[StoredEvent],
        rows: &[Row],
    ) -> Result<()> {
        for event in events {
            let mut stored = self.events.view(conn.session);
            let existed = stored.get(&event.id).is_some();
            stored.put(&event.id, Some(event.clone()))?;
            if existed {
                return Err(Error::Write {
                    code: DUPLICATE_KEY,
                    message: "duplicate event id".into(),
                });
            }
        }
        let mut stored = self.deliveries.view(conn.session);
        rows.iter().try_for_each(|row| stored.put(&row.target.id, Some(row.clone())))
    }

    async fn events(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        let events = self.events.view(conn.session);
        Ok(ids.iter().filter_map(|id| events.get(id).cloned()).collect())
    }

    async fn contents(&self, conn: &mut Conn<'_>, ids: &[&str]) -> Result<Vec<StoredEvent>> {
        self.events(conn, ids).await
    }

    async fn mark_cancelled(&self, conn: &mut Conn<'_>, id: &str, now: Timestamp) -> Result<()> {
        self.edit(conn, id, |event| StoredEvent { cancelled: true, quiet_since: now, ..event })
    }

    async fn store_erased(&self, conn: &mut Conn<'_>, events: &[StoredEvent]) -> Result<()> {
        events.iter().try_for_each(|StoredEvent { id, payload, headers, erased, .. }| {
            self.edit(conn, id, |stored| StoredEvent {
                payload: payload.clone(),
                headers: headers.clone(),
                erased: *erased,
                ..stored
            })
        })
    }

    async fn quiet_events(
        &self,
        conn: &mut Conn<'_>,
        cutoff: Timestamp,
        after: Option<(Timestamp, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>> {
        let events = self.events.view(conn.session);
        let mut quiet: Vec<_> = (events.all())
            .filter(|event| event.quiet_since <= cutoff)
            .filter(|event| Some((event.quiet_since, event.id.as_str())) > after)
            .collect();
        quiet.sort_by_key(|event| (event.quiet_since, &event.id));
        Ok(quiet.into_iter().take(limit).cloned().collect())
    }

    async fn set_quiet_since(
        &self,
        conn: &mut Conn<'_>,
        times: &[(&str, Timestamp)],
    ) -> Result<()> {
        times.iter().try_for_each(|&(id, quiet_since)| {
            self.edit(conn, id, |event| StoredEvent { quiet_since, ..event })
        })
    }

    async fn delete(&self, conn: &mut Conn<'_>, events: &[&str], rows: &[Target]) -> Result<()> {
        rows.iter().try_for_each(|row| self.deliveries.view(conn.session).put(&row.id, None))?;
        events.iter().try_for_each(|id| self.events.view(conn.session).put(id, None))
    }
}

impl Tables {
    pub(super) fn edit(
        &self,
        conn: &mut Conn<'_>,
        id: &str,
        edit: impl Fn(StoredEvent) -> StoredEvent,
    ) -> Result<()> {
        let mut events = self.events.view(conn.session);
        let edited = events.get(id).cloned().map(edit);
        events.put(id, edited)
    }
}
