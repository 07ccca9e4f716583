//! What an erasure asks of a store.

use async_trait::async_trait;
use serde::Deserialize;

use super::{DocumentId, EventQuery, EventTemplate, Origin, PAYLOADS_AT_ONCE};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::lineage::SharedLineage;
use crate::common::session::Conn;

/// One way to find somebody's data, each with an index.
#[derive(Clone, Debug)]
pub(crate) enum Owner {
    Key(String),
    Tenant(String),
    /// Any of at most [`PAYLOADS_AT_ONCE`] labels in a lineage.
    Labels(Vec<String>),
}

impl Owner {
    /// The first page of its events, latest first.
    pub fn events(&self) -> EventQuery {
        let any = EventQuery::latest(PAYLOADS_AT_ONCE);
        match self.clone() {
            Self::Key(key) => EventQuery { key: Some(key), ..any },
            Self::Tenant(tenant) => EventQuery { tenant: Some(tenant), ..any },
            Self::Labels(labels) => EventQuery { labels: Some(labels), ..any },
        }
    }
}

/// A timer, a schedule or a document of the intake, with what it would publish.
#[derive(Clone)]
pub(crate) struct WaitingItem {
    pub id: DocumentId,
    /// As much of the item's event as can be read. The key is empty if there is none.
    pub event: EventTemplate,
    /// Whether `event` holds all of the item's data.
    pub is_whole: bool,
    /// Whether it is a schedule that a worker's code has declared.
    pub is_declared: bool,
}

/// What a bus knows of data that its erasures cannot find by themselves.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ErasureNotes {
    /// The locations of the outboxes that its handlers have used, except the outbox with the bus's
    /// own database and prefix.
    pub outboxes: Vec<String>,
    /// How many documents the migration to format 3 has found with a cause that was purged.
    pub orphans: u64,
    pub acknowledged: bool,
}

#[derive(Clone)]
pub(crate) enum ErasureNote {
    #[cfg(feature = "mail")]
    AddOutbox(String),
    RemoveOutbox(String),
    AcknowledgeOrphans,
}

#[async_trait]
pub(crate) trait PersonalDataQueries<S>: Send + Sync + 'static {
    /// The ids of up to `limit` of an owner's items.
    async fn owned(
        &self,
        conn: &mut Conn<'_, S>,
        origin: Origin,
        owner: &Owner,
        limit: usize,
    ) -> Result<Vec<DocumentId>>;

    /// Those of these items that exist, and are still the owner's.
    async fn waiting_items(
        &self,
        conn: &mut Conn<'_, S>,
        origin: Origin,
        owner: &Owner,
        ids: &[DocumentId],
    ) -> Result<Vec<WaitingItem>>;

    async fn delete_items(
        &self,
        conn: &mut Conn<'_, S>,
        origin: Origin,
        ids: &[DocumentId],
    ) -> Result<()>;

    /// Stores a shared lineage if it is new, and records that it is in use at `now`.
    async fn share_lineage(&self, shared: &SharedLineage, now: Timestamp) -> Result<()>;

    /// The label of each shared lineage that has any of these labels, and whether it is mixed.
    async fn shared_with(
        &self,
        conn: &mut Conn<'_, S>,
        labels: &[String],
    ) -> Result<Vec<(String, bool)>>;

    /// Those of these labels whose shared lineages exist.
    #[cfg(feature = "mail")]
    async fn shared_among(&self, conn: &mut Conn<'_, S>, labels: &[String]) -> Result<Vec<String>>;

    /// Examines up to `limit` shared lineages whose last known use is at or before `cutoff`, and
    /// returns how many it examined. It deletes those that nothing in this database refers to, and
    /// records that the others are in use at `now`. It must run in a transaction: a reference can
    /// move from a timer to an event, and only a snapshot is sure to see it in one of the two.
    async fn purge_shared(
        &self,
        conn: &mut Conn<'_, S>,
        cutoff: Timestamp,
        now: Timestamp,
        limit: usize,
    ) -> Result<usize>;

    async fn erasure_notes(&self) -> Result<ErasureNotes>;

    async fn add_erasure_note(&self, note: &ErasureNote) -> Result<()>;
}
