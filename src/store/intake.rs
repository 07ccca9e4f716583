//! The intake, where programs in any language insert the events that workers then adopt.

use async_trait::async_trait;
use mongodb::bson::Bson;

use super::{DocumentId, Moment, Route, Wake};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::{CancellationToken, Headers, Result};

/// A document of the intake that waits to be adopted.
pub(crate) struct IntakeDocument {
    pub id: DocumentId,
    /// Its key, or else its id.
    pub route: Route,
    pub bytes: usize,
    /// Whether it is broken BSON. Its key may then be unknown.
    pub is_unreadable: bool,
    /// The event, or else what is wrong with the document.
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
    /// Documents that were inserted after this moment are not read.
    pub until: Moment,
    pub limit: usize,
    /// Reading stops once this many bytes have been read.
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

/// Selects documents that have been set aside.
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
    /// The first waiting documents of these routes, parked or not. The documents of a key come in
    /// the order of their insertion, whichever BSON type each uses for the key. Only a read in a
    /// transaction is sure to skip none.
    async fn arrivals(
        &self,
        conn: &mut Conn<'_, S>,
        query: &ArrivalQuery<'_>,
    ) -> Result<Vec<IntakeDocument>>;

    /// For each of these keys that has any document, the time of its first waiting document, or
    /// `None` if all are set aside. A key may appear more than once, as when it is stored in
    /// several BSON types.
    async fn first_arrivals(
        &self,
        conn: &mut Conn<'_, S>,
        keys: &[&str],
    ) -> Result<Vec<(String, Option<Timestamp>)>>;

    /// Returns how many documents were deleted.
    async fn delete_arrivals(&self, conn: &mut Conn<'_, S>, ids: &[&DocumentId]) -> Result<usize>;

    /// Marks each document with its reason, so that it stops waiting and holds back its key.
    /// Returns how many of the documents exist.
    async fn set_aside(
        &self,
        conn: &mut Conn<'_, S>,
        reasons: &[(&IntakeDocument, &str)],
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

    /// Puts the selected documents back among the waiting ones, and returns their number.
    async fn retry_set_aside(&self, conn: &mut Conn<'_, S>, which: &SetAsideQuery) -> Result<u64>;

    /// Returns how many documents were deleted.
    async fn delete_set_aside(&self, conn: &mut Conn<'_, S>, which: &SetAsideQuery) -> Result<u64>;

    /// Counts all documents, or only those with `key`. Each count stops at `limit`.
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
    /// Two ways to read an id that an operator typed, to be tried in order. The first takes the
    /// text as lists print it. The second takes it as a bare string, number, `ObjectId` or UUID.
    pub fn readings_of_id(text: &str) -> [Self; 2] {
        let others = super::arrival::forms_of(text).into_iter();
        [
            Self::Ids(vec![DocumentId::as_written(text)]),
            Self::Ids(others.filter_map(|id: Bson| DocumentId::of(&id)).collect()),
        ]
    }
}
