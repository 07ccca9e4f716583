//! The intake, where programs in any language insert the events that workers then adopt.

use async_trait::async_trait;
use mongodb::bson::Bson;

use super::{DocumentId, Moment, Route, Wake};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::{CancellationToken, Headers, Result};

/// A document of the intake that waits.
pub(crate) struct Arrival {
    pub id: DocumentId,
    /// Its key, or else its id.
    pub route: Route,
    pub bytes: usize,
    /// Whether it is broken BSON. Its key may then be unknown.
    pub is_unreadable: bool,
    /// Or else what is wrong with it.
    pub event: Result<ArrivedEvent, String>,
}

pub(crate) struct ArrivedEvent {
    pub event_type: String,
    pub id: Option<String>,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub subjects: Vec<String>,
    pub headers: Headers,
    /// JSON text.
    pub payload: String,
}

pub(crate) struct ArrivalQuery<'a> {
    pub routes: &'a [&'a Route],
    /// The latest document to read.
    pub until: Moment,
    pub limit: usize,
    /// Reading stops once it has so many.
    pub bytes: usize,
}

/// A document that has been set aside, without its payload.
#[derive(Clone)]
pub(crate) struct StoredSetAside {
    pub id: DocumentId,
    pub key: Option<String>,
    pub event_type: Option<String>,
    /// When it was inserted, to the second.
    pub at: Option<Timestamp>,
    pub reason: String,
    /// Whether it holds back its key. Those that formats 1 and 2 have set aside do not.
    pub holds_key: bool,
}

/// Which of the documents that have been set aside.
pub(crate) enum SetAsideQuery {
    All,
    Key(String),
    Ids(Vec<DocumentId>),
}

/// How many documents wait, and how many have been set aside.
#[derive(Default)]
pub(crate) struct IntakeCounts {
    pub waiting: u64,
    /// Those of the waiting ones that are parked.
    pub parked: u64,
    pub oldest: Option<Timestamp>,
    pub set_aside: u64,
}

#[async_trait]
pub(crate) trait IntakeQueries<S>: Send + Sync + 'static {
    /// The first waiting documents of these routes, parked or not. Those of a key come in the order of their
    /// insertion, however they spell it. Only a transaction sees them with no gaps.
    async fn arrivals(
        &self,
        conn: &mut Conn<'_, S>,
        query: &ArrivalQuery<'_>,
    ) -> Result<Vec<Arrival>>;

    /// For each spelling of these keys that has any document, the time of the first that waits, if one does.
    async fn first_arrivals(
        &self,
        conn: &mut Conn<'_, S>,
        keys: &[&str],
    ) -> Result<Vec<(String, Option<Timestamp>)>>;

    /// Counts those that there were.
    async fn delete_arrivals(&self, conn: &mut Conn<'_, S>, ids: &[&DocumentId]) -> Result<usize>;

    /// Marks each with its reason, so that it waits no longer and holds back its key. Counts those that there were.
    async fn set_aside(
        &self,
        conn: &mut Conn<'_, S>,
        reasons: &[(&Arrival, &str)],
    ) -> Result<usize>;

    /// The documents that have been set aside and hold back any of these keys.
    async fn holding(&self, conn: &mut Conn<'_, S>, keys: &[&str]) -> Result<Vec<StoredSetAside>>;

    /// In an order that stays the same while no document changes.
    async fn list_set_aside(
        &self,
        conn: &mut Conn<'_, S>,
        which: &SetAsideQuery,
        skip: usize,
        limit: usize,
    ) -> Result<Vec<StoredSetAside>>;

    /// Makes them wait again, and counts them.
    async fn retry_set_aside(&self, conn: &mut Conn<'_, S>, which: &SetAsideQuery) -> Result<u64>;

    /// Counts those that there were.
    async fn delete_set_aside(&self, conn: &mut Conn<'_, S>, which: &SetAsideQuery) -> Result<u64>;

    /// Of all documents, or of those with this key. Each count stops at `limit`.
    async fn count_intake(
        &self,
        conn: &mut Conn<'_, S>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts>;

    /// Calls `wake` after each insert, until its stream of changes ends or `stop` is cancelled.
    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()>;
}

impl SetAsideQuery {
    /// The `_id` that a text names if it is written as lists show it, and then those that it could name otherwise.
    pub fn readings_of_id(text: &str) -> [Self; 2] {
        let others = super::arrival::forms_of(text).into_iter();
        [
            Self::Ids(vec![DocumentId::as_written(text)]),
            Self::Ids(others.filter_map(|id: Bson| DocumentId::of(&id)).collect()),
        ]
    }
}
