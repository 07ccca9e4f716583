//! The intake in memory. Its documents lie in the order of their insertion.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use mongodb::bson::{self, Document};

use super::{Conn, MemorySession, Step, Tables};
use crate::common::clock::Timestamp;
use crate::store::arrival::{self, HOLDS, PARKED, SET_ASIDE};
use crate::store::{
    ArrivalQuery, DocumentId, IntakeCounts, IntakeDocument, IntakeQueries, News, SetAsideQuery,
    StoredSetAside, Wake,
};
use crate::{CancellationToken, Result};

#[async_trait]
impl IntakeQueries<MemorySession> for Tables {
    /// The memory store ignores `query.bytes`.
    async fn arrivals(
        &self,
        conn: &mut Conn<'_>,
        query: &ArrivalQuery<'_>,
    ) -> Result<Vec<IntakeDocument>> {
        let routes = BTreeSet::from_iter(query.routes.iter().copied());
        let is_wanted = |it: &&Document| {
            is_waiting(it)
                && arrival::moment_of(it.get("ts")) <= query.until
                && routes.contains(&arrival::route_of(it.get("key"), &id_of(it)))
        };
        let read = |db: &Step<'_>| {
            let wanted = db.all(self.intake).filter(is_wanted).take(query.limit);
            wanted.map(|it| arrival::read(id_of(it), it.clone(), size_of(it))).collect()
        };
        self.client.read(conn.session, "arrivals", read).await
    }

    /// Returns an entry for every document of these keys, and not only for the first. Callers take
    /// the earliest.
    async fn first_arrivals(
        &self,
        conn: &mut Conn<'_>,
        keys: &[&str],
    ) -> Result<Vec<(String, Option<Timestamp>)>> {
        let of_document = |it: &Document| {
            let key = key_of(it).filter(|key| keys.contains(&key.as_str()))?;
            Some((key, is_waiting(it).then(|| stamp_of(it))))
        };
        let read = |db: &Step<'_>| db.all(self.intake).filter_map(of_document).collect();
        self.client.read(conn.session, "first_arrivals", read).await
    }

    async fn delete_arrivals(&self, conn: &mut Conn<'_>, ids: &[&DocumentId]) -> Result<usize> {
        let write = self.client.write_each(conn.session, "delete_arrivals", ids, |db, id| {
            db.delete(self.intake, &row_of(id)).map(usize::from)
        });
        Ok(write.await?.into_iter().sum())
    }

    async fn set_aside(
        &self,
        conn: &mut Conn<'_>,
        reasons: &[(&IntakeDocument, &str)],
    ) -> Result<usize> {
        let write =
            self.client.write_each(conn.session, "set_aside", reasons, |db, (it, reason)| {
                let marked = |document: &Document| {
                    let mut document = document.clone();
                    document.extend(bson::doc! { SET_ASIDE: *reason, HOLDS: true });
                    document.remove(PARKED);
                    Some(document)
                };
                db.edit(self.intake, &row_of(&it.id), marked).map(usize::from)
            });
        Ok(write.await?.into_iter().sum())
    }

    async fn holding(&self, conn: &mut Conn<'_>, keys: &[&str]) -> Result<Vec<StoredSetAside>> {
        let holds = |it: &StoredSetAside| {
            it.holds_key && it.key.as_deref().is_some_and(|key| keys.contains(&key))
        };
        let read = |db: &Step<'_>| {
            self.selected(db, &SetAsideQuery::All).into_iter().filter(holds).collect()
        };
        self.client.read(conn.session, "holding", read).await
    }

    async fn list_set_aside(
        &self,
        conn: &mut Conn<'_>,
        which: &SetAsideQuery,
        skip: usize,
        limit: usize,
    ) -> Result<Vec<StoredSetAside>> {
        let read =
            |db: &Step<'_>| self.selected(db, which).into_iter().skip(skip).take(limit).collect();
        self.client.read(conn.session, "list_set_aside", read).await
    }

    async fn retry_set_aside(&self, conn: &mut Conn<'_>, which: &SetAsideQuery) -> Result<u64> {
        let unmarked = |document: &Document| {
            let mut document = document.clone();
            document.remove(SET_ASIDE).map(|_| document)
        };
        let write = |db: &mut Step<'_>| {
            let selected = self.selected(db, which);
            selected
                .iter()
                .map(|it| db.edit(self.intake, &row_of(&it.id), unmarked).map(u64::from))
                .sum()
        };
        self.client.write(conn.session, "retry_set_aside", write).await
    }

    async fn delete_set_aside(&self, conn: &mut Conn<'_>, which: &SetAsideQuery) -> Result<u64> {
        let write = |db: &mut Step<'_>| {
            let selected = self.selected(db, which);
            selected.iter().map(|it| db.delete(self.intake, &row_of(&it.id)).map(u64::from)).sum()
        };
        self.client.write(conn.session, "delete_set_aside", write).await
    }

    async fn count_intake(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts> {
        let read = |db: &Step<'_>| {
            let selected =
                db.all(self.intake).filter(|it| key.is_none() || key_of(it).as_deref() == key);
            let (waiting, set_aside): (Vec<_>, Vec<_>) = selected.partition(|it| is_waiting(it));
            IntakeCounts {
                waiting: limit.min(waiting.len() as u64),
                parked: limit
                    .min(waiting.iter().filter(|it| it.contains_key(PARKED)).count() as u64),
                oldest: waiting.first().map(|it| stamp_of(it)),
                set_aside: limit.min(set_aside.len() as u64),
            }
        };
        self.client.read(conn.session, "count_intake", read).await
    }

    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        self.client.watch(self.intake_changes.subscribe(), |_| wake(News::Intake), stop).await;
        Ok(())
    }
}

impl Tables {
    /// Inserts a document as a program in another language would. The server stamps the document
    /// with its time `now`.
    pub async fn insert_arrival(
        &self,
        session: &mut MemorySession,
        document: Document,
        now: impl Fn() -> Timestamp + Sync,
    ) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            let increment = self.intake_inserts.fetch_add(1, Ordering::Relaxed) + 1;
            let id = format!("{increment:010}");
            let time = u32::try_from(now().0 / 1000).unwrap_or(u32::MAX);
            let mut document = document.clone();
            document.extend(bson::doc! { "_id": &id, "ts": bson::Timestamp { time, increment } });
            let changes = self.intake_changes.clone();
            db.on_commit(move || drop(changes.send(())));
            db.put(self.intake, &id, document)
        };
        self.client.write(session, "insert_arrival", write).await
    }

    fn selected(&self, db: &Step<'_>, which: &SetAsideQuery) -> Vec<StoredSetAside> {
        let is_selected = |it: &StoredSetAside| match which {
            SetAsideQuery::All => true,
            SetAsideQuery::Key(key) => it.key.as_ref() == Some(key),
            SetAsideQuery::Ids(ids) => ids.contains(&it.id),
        };
        let set_aside = db.all(self.intake).filter(|it| !is_waiting(it));
        set_aside.map(|it| arrival::read_set_aside(id_of(it), it)).filter(is_selected).collect()
    }
}

pub(super) fn is_waiting(document: &Document) -> bool {
    !document.contains_key(SET_ASIDE)
}

pub(super) fn id_of(document: &Document) -> DocumentId {
    DocumentId::of_text(document.get_str("_id").unwrap_or_default())
}

/// The table's id for a document. In memory, every `_id` is a string.
pub(super) fn row_of(id: &DocumentId) -> String {
    id.value().as_ref().and_then(|id| id.as_str()).unwrap_or_default().into()
}

pub(super) fn size_of(document: &Document) -> usize {
    let mut bytes = Vec::new();
    document.to_writer(&mut bytes).map_or(0, |()| bytes.len())
}

fn key_of(document: &Document) -> Option<String> {
    arrival::key_of(document.get("key"))
}

fn stamp_of(document: &Document) -> Timestamp {
    arrival::moment_of(document.get("ts")).at
}
