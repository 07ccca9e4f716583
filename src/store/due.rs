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

/// When an item comes due. A document of the intake has the second of its insert, and its place in that second.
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
    /// Its tenant or its key as stored, whichever the query is sorted by. It is absent if it cannot be read.
    pub cursor: Option<Bson>,
}

/// Which items to read, and in which order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DueOrder {
    /// Those that are not parked, oldest first.
    Oldest { from: Option<Moment> },
    /// The same for each tenant, beginning after a [cursor](DueItem::cursor).
    ByTenant { after: Option<Bson> },
    /// Those that are parked, by key, beginning after a cursor.
    Parked { after: Option<Bson> },
}

pub(crate) struct DueQuery<'a> {
    pub origin: Origin,
    pub order: DueOrder,
    /// It does not apply to the intake, whose documents are due at once.
    pub due_by: Timestamp,
    pub except: &'a [&'a Route],
    pub limit: usize,
}

/// Tells other workers which keys one is firing, and which transactions to end if it dies. No promise rests on it.
#[derive(Clone, Debug)]
pub(crate) struct FiringLease {
    pub token: Uuid,
    pub until: Timestamp,
    pub sessions: Vec<Uuid>,
    pub origin: Origin,
    pub routes: Vec<Route>,
    /// Keys that its worker has found locked by an open transaction. Only operators read this.
    pub locked: Vec<Route>,
}

/// Who is firing.
#[derive(Clone, Debug, Default)]
pub(crate) struct FiringLeases {
    pub all: Vec<FiringLease>,
    /// When the latest was taken.
    pub taken_at: Timestamp,
    /// The latest gaps, oldest first.
    pub gaps: Vec<Gap>,
}

/// A long time between two leases. If anything was due then, no worker was there to fire it.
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
    /// If no lease has been taken after this time, there has been a gap.
    pub gap_before: Timestamp,
}

#[async_trait]
pub(crate) trait DueQueries<S>: Send + Sync + 'static {
    async fn due(&self, conn: &mut Conn<'_, S>, query: &DueQuery<'_>) -> Result<Vec<DueItem>>;

    /// Moves those of the items that are still due out of the way of all others, and counts them.
    async fn park(
        &self,
        conn: &mut Conn<'_, S>,
        origin: Origin,
        ids: &[&DocumentId],
        now: Timestamp,
    ) -> Result<usize>;

    /// Stores a lease, without the routes that a lease in force has for the same origin. In the same step it reads
    /// all leases, with this one and those that have run out.
    async fn take_firing_lease(&self, request: &LeaseRequest<'_>) -> Result<FiringLeases>;

    async fn end_firing_leases(&self, tokens: &[Uuid]) -> Result<()>;

    async fn firing_leases(&self) -> Result<FiringLeases>;
}
