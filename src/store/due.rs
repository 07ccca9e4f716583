//! What timers, schedules and the documents of the intake have in common: each is stored, comes due, and then
//! becomes an event of its key.

use async_trait::async_trait;
use mongodb::bson::Bson;
use serde::Deserialize;
use uuid::Uuid;

use super::{DocumentId, Route};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::mongo::{stored_uuid, uuid_list};

/// Where something is stored until it becomes an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Origin {
    Timers,
    Schedules,
    Intake,
}

impl Origin {
    pub const ALL: [Self; 3] = [Self::Schedules, Self::Intake, Self::Timers];

    /// Its name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Timers => "timers",
            Self::Schedules => "schedules",
            Self::Intake => "intake",
        }
    }
}

/// When an item comes due. For a document of the intake, this is its BSON timestamp: the second of
/// its insert, and a counter within that second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    pub at: Timestamp,
    pub increment: u32,
}

impl From<Timestamp> for Moment {
    fn from(at: Timestamp) -> Self {
        Self { at, increment: 0 }
    }
}

/// A timer, a schedule or a document of the intake, without its payload.
#[derive(Clone, Debug)]
pub(crate) struct DueItem {
    pub id: DocumentId,
    /// Its key, or else its id.
    pub route: Route,
    pub event_type: String,
    pub bytes: usize,
    pub moment: Moment,
    pub is_parked: bool,
    /// The position to continue a query after: the item's stored tenant or key, whichever the query
    /// is sorted by. `None` if that value cannot be read.
    pub cursor: Option<Bson>,
}

/// Which items to read, and in which order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DueOrder {
    /// Those that are not parked, oldest first.
    Oldest { from: Option<Moment> },
    /// Those that are not parked, by tenant and then oldest first, beginning after a
    /// [cursor](DueItem::cursor).
    ByTenant { after: Option<Bson> },
    /// Those that are parked, by key, beginning after a cursor.
    Parked { after: Option<Bson> },
}

pub(crate) struct DueQuery<'a> {
    pub origin: Origin,
    pub order: DueOrder,
    /// Only items that are due by this time are read. It is ignored for the intake, whose documents
    /// are due at once.
    pub due_by: Timestamp,
    pub except: &'a [&'a Route],
    pub limit: usize,
}

/// Tells other workers which keys a worker is firing, and which sessions to kill if that worker
/// dies. It is only an optimization: no guarantee depends on it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct FiringLease {
    #[serde(deserialize_with = "stored_uuid")]
    pub token: Uuid,
    pub until: Timestamp,
    #[serde(deserialize_with = "uuid_list")]
    pub sessions: Vec<Uuid>,
    pub origin: Origin,
    pub routes: Vec<Route>,
    /// Keys that its worker has found locked by an open transaction. Only operators read this.
    pub locked: Vec<Route>,
}

/// The firing leases of all workers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FiringLeases {
    #[serde(rename = "leases")]
    pub all: Vec<FiringLease>,
    /// When the most recent lease was taken. On MongoDB only the server reads this.
    #[cfg(feature = "testing")]
    pub taken_at: Timestamp,
    /// The latest gaps, oldest first.
    pub gaps: Vec<Gap>,
}

/// A long period in which no worker took a firing lease. If anything was due in it, no worker was
/// running to fire it.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Gap {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Gap {
    /// How many a store keeps.
    pub const KEPT: usize = 16;
}

pub(crate) struct LeaseRequest<'a> {
    pub lease: &'a FiringLease,
    /// The tokens of the same worker's earlier leases.
    pub replaces: &'a [Uuid],
    pub now: Timestamp,
    /// If the most recent lease was taken at or before this time, a gap is recorded.
    pub gap_before: Timestamp,
}

#[async_trait]
pub(crate) trait DueQueries<S>: Send + Sync + 'static {
    async fn due(&self, conn: &mut Conn<'_, S>, query: &DueQuery<'_>) -> Result<Vec<DueItem>>;

    /// Parks those of the items that are still due, which hides them from the reads for due items.
    /// Returns how many were parked.
    async fn park(
        &self,
        conn: &mut Conn<'_, S>,
        origin: Origin,
        ids: &[&DocumentId],
        now: Timestamp,
    ) -> Result<usize>;

    /// Stores a lease, minus the routes that a live lease on the same origin already has. In the
    /// same atomic step it reads all leases, including the new one and the expired ones.
    async fn take_firing_lease(&self, request: &LeaseRequest<'_>) -> Result<FiringLeases>;

    async fn end_firing_leases(&self, tokens: &[Uuid]) -> Result<()>;

    async fn firing_leases(&self) -> Result<FiringLeases>;
}
