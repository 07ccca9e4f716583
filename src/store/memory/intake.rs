//! The intake in memory. Its documents lie in the order of their insertion.

use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use mongodb::bson::{self, Bson, Document};

use super::{Conn, MemorySession, Step, Tables};
use crate::common::clock::Timestamp;
use crate::store::arrival::{self, REASONS_SHOWN, SET_ASIDE};
use crate::store::{Arrival, IntakeCounts, IntakeQueries, News, Wake, Whose};
use crate::{CancellationToken, Result};

#[async_trait]
impl IntakeQueries<MemorySession> for Tables {
    /// Only `limit` bounds a page here.
    async fn arrivals(
        &self,
        conn: &mut Conn<'_>,
        except: &[Bson],
        limit: usize,
        _: usize,
    ) -> Result<Vec<Arrival>> {
        let is_wanted = |it: &&Document| {
            is_waiting(it) && !except.contains(it.get("key").unwrap_or(&Bson::Null))
        };
        let read = |db: &Step<'_>| {
            db.all(self.intake).filter(is_wanted).take(limit).cloned().map(arrival::read).collect()
        };
        self.client.read(conn.session, "arrivals", read).await
    }

    async fn delete_arrivals(&self, conn: &mut Conn<'_>, ids: &[&Bson]) -> Result<usize> {
        let write = self.client.write_each(conn.session, "delete_arrivals", ids, |db, id| {
            let id = id.as_str().unwrap_or_default();
            Ok(usize::from(
                db.get(self.intake, id).is_some_and(is_waiting) && db.delete(self.intake, id)?,
            ))
        });
        Ok(write.await?.into_iter().sum())
    }

    async fn set_aside(&self, conn: &mut Conn<'_>, reasons: &[(&Bson, &str)]) -> Result<usize> {
        let write =
            self.client.write_each(conn.session, "set_aside", reasons, |db, (id, reason)| {
                let marked = |document: &Document| {
                    let mut document = document.clone();
                    document.insert(SET_ASIDE, *reason);
                    Some(document)
                };
                db.edit(self.intake, id.as_str().unwrap_or_default(), marked).map(usize::from)
            });
        Ok(write.await?.into_iter().sum())
    }

    async fn count_intake(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts> {
        let text = |it: &Document, field| it.get_str(field).unwrap_or_default().to_owned();
        let read = |db: &Step<'_>| {
            let selected =
                db.all(self.intake).filter(|it| key.is_none_or(|key| names(it, "key", key)));
            let (waiting, set_aside): (Vec<_>, Vec<_>) = selected.partition(|it| is_waiting(it));
            let shown = set_aside.iter().take(REASONS_SHOWN);
            IntakeCounts {
                waiting: limit.min(waiting.len() as u64),
                oldest: waiting.first().map(|it| arrival::read((*it).clone()).at),
                set_aside: limit.min(set_aside.len() as u64),
                reasons: shown.map(|it| (text(it, "_id"), text(it, SET_ASIDE))).collect(),
            }
        };
        self.client.read(conn.session, "count_intake", read).await
    }

    async fn count_arrivals_of(&self, conn: &mut Conn<'_>, owner: &Whose) -> Result<u64> {
        self.client
            .read(conn.session, "count_arrivals_of", |db| self.arrival_ids(db, owner).len() as u64)
            .await
    }

    async fn delete_arrivals_of(&self, conn: &mut Conn<'_>, owner: &Whose) -> Result<u64> {
        let write = |db: &mut Step<'_>| {
            self.arrival_ids(db, owner)
                .iter()
                .map(|id| db.delete(self.intake, id).map(u64::from))
                .sum()
        };
        self.client.write(conn.session, "delete_arrivals_of", write).await
    }

    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        self.client.watch(self.intake_changes.subscribe(), |_| wake(News::Intake), stop).await;
        Ok(())
    }
}

impl Tables {
    /// What a program in another language does. The server stamps the document with its time `now`.
    pub async fn insert_arrival(
        &self,
        session: &mut MemorySession,
        document: Document,
        now: impl Fn() -> Timestamp + Sync,
    ) -> Result<()> {
        static INSERTS: AtomicU64 = AtomicU64::new(0);
        let write = |db: &mut Step<'_>| {
            let id = format!("{:020}", INSERTS.fetch_add(1, Ordering::Relaxed));
            let time = u32::try_from(now().0 / 1000).unwrap_or(u32::MAX);
            let mut document = document.clone();
            document
                .extend(bson::doc! { "_id": &id, "ts": bson::Timestamp { time, increment: 0 } });
            let changes = self.intake_changes.clone();
            db.on_commit(move || drop(changes.send(())));
            db.put(self.intake, &id, document)
        };
        self.client.write(session, "insert_arrival", write).await
    }

    fn arrival_ids(&self, db: &Step<'_>, owner: &Whose) -> Vec<String> {
        let is_owned = |it: &&Document| match owner {
            Whose::Key(key) => names(it, "key", key),
            Whose::Tenant(tenant) => names(it, "tenant", tenant),
        };
        db.all(self.intake)
            .filter(is_owned)
            .filter_map(|it| it.get_str("_id").ok().map(Into::into))
            .collect()
    }
}

fn is_waiting(document: &Document) -> bool {
    !document.contains_key(SET_ASIDE)
}

fn names(document: &Document, field: &str, name: &str) -> bool {
    document.get(field).is_some_and(|value| arrival::forms_of(name).contains(value))
}
