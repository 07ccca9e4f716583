//! What erasures ask, in memory.

use async_trait::async_trait;

use super::intake::{id_of, row_of};
use super::{Conn, MemorySession, ONLY, Step, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::lineage::SharedLineage;
use crate::store::{
    DocumentId, ErasureNote, ErasureNotes, EventTemplate, Origin, Owner, PersonalDataQueries,
    WaitingItem, arrival,
};

#[async_trait]
impl PersonalDataQueries<MemorySession> for Tables {
    async fn owned(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        owner: &Owner,
        limit: usize,
    ) -> Result<Vec<DocumentId>> {
        let read = |db: &Step<'_>| {
            self.items_of(db, origin, owner).into_iter().take(limit).map(|it| it.id).collect()
        };
        self.client.read(conn.session, "owned", read).await
    }

    async fn waiting_items(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        owner: &Owner,
        ids: &[DocumentId],
    ) -> Result<Vec<WaitingItem>> {
        let read = |db: &Step<'_>| {
            self.items_of(db, origin, owner).into_iter().filter(|it| ids.contains(&it.id)).collect()
        };
        self.client.read(conn.session, "waiting_items", read).await
    }

    async fn delete_items(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        ids: &[DocumentId],
    ) -> Result<()> {
        let write =
            self.client.write_each(conn.session, "delete_items", ids, |db, id| match origin {
                Origin::Timers => db.delete(self.timers, &row_of(id)),
                Origin::Schedules => db.delete(self.schedules, &row_of(id)),
                Origin::Intake => db.delete(self.intake, &row_of(id)),
            });
        write.await.map(drop)
    }

    async fn share_lineage(&self, shared: &SharedLineage, now: Timestamp) -> Result<()> {
        let write = |db: &mut Step<'_>| db.put(self.lineages, &shared.label, (shared.clone(), now));
        self.client.write_alone("share_lineage", write).await
    }

    async fn shared_with(
        &self,
        conn: &mut Conn<'_>,
        labels: &[String],
    ) -> Result<Vec<(String, bool)>> {
        let read = |db: &Step<'_>| {
            let found = db
                .all(self.lineages)
                .filter(|(it, _)| labels.iter().any(|label| it.lineage.contains(label)));
            found.map(|(it, _)| (it.label.clone(), it.is_mixed)).collect()
        };
        self.client.read(conn.session, "shared_with", read).await
    }

    #[cfg(feature = "mail")]
    async fn shared_among(&self, conn: &mut Conn<'_>, labels: &[String]) -> Result<Vec<String>> {
        let read = |db: &Step<'_>| {
            labels.iter().filter(|it| db.get(self.lineages, it).is_some()).cloned().collect()
        };
        self.client.read(conn.session, "shared_among", read).await
    }

    /// It does not look at mail, which lies in a store of its own.
    async fn purge_shared(
        &self,
        conn: &mut Conn<'_>,
        cutoff: Timestamp,
        now: Timestamp,
        limit: usize,
    ) -> Result<usize> {
        let write = |db: &mut Step<'_>| {
            let old = db.all(self.lineages).filter(|(_, used_at)| *used_at <= cutoff);
            let old = Vec::from_iter(old.take(limit).map(|(it, _)| it.clone()));
            for shared in &old {
                let (label, owner) = (&shared.label, Owner::Labels(vec![shared.label.clone()]));
                let is_used = db.all(self.events).any(|it| it.lineage.contains(label))
                    || db.all(self.lineages).any(|(it, _)| it.lineage.contains(label))
                    || Origin::ALL
                        .into_iter()
                        .any(|origin| !self.items_of(db, origin, &owner).is_empty());
                if is_used {
                    db.put(self.lineages, label, (shared.clone(), now))?;
                } else {
                    db.delete(self.lineages, label)?;
                }
            }
            Ok(old.len())
        };
        self.client.write(conn.session, "purge_shared", write).await
    }

    async fn erasure_notes(&self) -> Result<ErasureNotes> {
        let read = |db: &Step<'_>| db.get(self.erasure_notes, ONLY).cloned().unwrap_or_default();
        self.client.read_alone("erasure_notes", read).await
    }

    async fn add_erasure_note(&self, note: &ErasureNote) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            let mut notes = db.get(self.erasure_notes, ONLY).cloned().unwrap_or_default();
            match note {
                #[cfg(feature = "mail")]
                ErasureNote::AddOutbox(location) if notes.outboxes.contains(location) => {}
                #[cfg(feature = "mail")]
                ErasureNote::AddOutbox(location) => notes.outboxes.push(location.clone()),
                ErasureNote::RemoveOutbox(location) => notes.outboxes.retain(|it| it != location),
                ErasureNote::AcknowledgeOrphans => notes.acknowledged = true,
            }
            db.put(self.erasure_notes, ONLY, notes)
        };
        self.client.write_alone("add_erasure_note", write).await
    }
}

impl Tables {
    fn items_of(&self, db: &Step<'_>, origin: Origin, owner: &Owner) -> Vec<WaitingItem> {
        let planned = |id: &str, event: &EventTemplate| WaitingItem {
            id: DocumentId::of_text(id),
            event: event.clone(),
            is_whole: true,
            is_declared: false,
        };
        let mut items: Vec<_> = match origin {
            Origin::Timers => {
                db.all(self.timers).map(|(it, event)| planned(&it.id.text(), event)).collect()
            }
            Origin::Schedules => db
                .all(self.schedules)
                .map(|it| WaitingItem {
                    is_declared: !it.declarations.is_empty(),
                    ..planned(&it.terms.name, &it.terms.event)
                })
                .collect(),
            Origin::Intake => Vec::from_iter(db.all(self.intake).map(|document| {
                let (event, is_whole) = arrival::read_contents(document.clone());
                WaitingItem { id: id_of(document), event, is_whole, is_declared: false }
            })),
        };
        items.retain(|WaitingItem { event, .. }| match owner {
            Owner::Key(key) => event.key == *key,
            Owner::Tenant(tenant) => event.tenant.as_ref() == Some(tenant),
            Owner::Labels(labels) => labels.iter().any(|label| event.lineage.contains(label)),
        });
        items
    }
}
