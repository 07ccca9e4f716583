//! The intake, where programs in any language insert the events that workers then adopt.

use async_trait::async_trait;
use mongodb::bson::Bson;

use super::{Wake, Whose};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::{CancellationToken, Headers, Result};

/// A document of the intake.
pub(crate) struct Arrival {
    /// Its `_id` and its `key`, of whatever type they were inserted with.
    pub id: Bson,
    pub stored_key: Bson,
    /// When it was inserted, to the second.
    pub at: Timestamp,
    /// Or else what is wrong with it.
    pub event: Result<ArrivedEvent, String>,
}

pub(crate) struct ArrivedEvent {
    pub event_type: String,
    pub id: Option<String>,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub headers: Headers,
    /// JSON text.
    pub payload: String,
}

/// How many documents wait, and how many have been set aside.
#[derive(Default)]
pub(crate) struct IntakeCounts {
    pub waiting: u64,
    pub oldest: Option<Timestamp>,
    pub set_aside: u64,
    /// The `_id` and the reason of the first few of those.
    pub reasons: Vec<(String, String)>,
}

#[async_trait]
pub(crate) trait IntakeQueries<S>: Send + Sync + 'static {
    /// The first waiting documents in the order of their insertion, but for those with these stored keys. It
    /// stops after `limit` of them, or once it has so many `bytes`. Only a transaction sees them with no gaps.
    async fn arrivals(
        &self,
        conn: &mut Conn<'_, S>,
        except: &[Bson],
        limit: usize,
        bytes: usize,
    ) -> Result<Vec<Arrival>>;

    /// Counts those that there were.
    async fn delete_arrivals(&self, conn: &mut Conn<'_, S>, ids: &[&Bson]) -> Result<usize>;

    /// Marks each with its reason, so that it waits no longer. Counts those that there were.
    async fn set_aside(&self, conn: &mut Conn<'_, S>, reasons: &[(&Bson, &str)]) -> Result<usize>;

    /// Of all documents, or of those with this key. Each count stops at `limit`.
    async fn count_intake(
        &self,
        conn: &mut Conn<'_, S>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts>;

    /// Those that wait or have been set aside.
    async fn count_arrivals_of(&self, conn: &mut Conn<'_, S>, owner: &Whose) -> Result<u64>;

    /// Counts those that there were.
    async fn delete_arrivals_of(&self, conn: &mut Conn<'_, S>, owner: &Whose) -> Result<u64>;

    /// Calls `wake` after each insert, until its stream of changes ends or `stop` is cancelled.
    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()>;
}
