//! Timers and schedules, as a store holds them. Both make events when their time comes.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Deserializer, Serialize};

use super::{StoredEvent, header_bytes};
use crate::common::clock::Timestamp;
use crate::common::lineage::Lineage;
use crate::common::session::Conn;
use crate::{Headers, Result, TraceContext};

/// What an event that is published later will hold.
#[derive(Clone, Debug, Default)]
pub(crate) struct EventTemplate {
    pub event_type: String,
    pub former_names: Vec<String>,
    pub key: String,
    pub headers: Headers,
    pub tenant: Option<String>,
    pub trace: Option<TraceContext>,
    pub correlation_id: Option<String>,
    pub causation_id: Option<String>,
    /// JSON text.
    pub payload: String,
    /// The encrypted payload and headers, until they are [opened](super::Sealer::open_template).
    pub sealed: Option<Vec<u8>>,
    pub lineage: Lineage,
}

impl EventTemplate {
    pub fn bytes(&self) -> usize {
        self.sealed.as_ref().map_or(self.payload.len() + header_bytes(&self.headers), Vec::len)
    }
}

/// Names a timer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(crate) struct TimerId {
    pub name: String,
    pub key: String,
}

impl TimerId {
    /// The id as one string. It is unambiguous, because a timer's name cannot contain a slash.
    pub fn text(&self) -> String {
        format!("{}/{}", self.name, self.key)
    }
}

/// A timer that has not fired.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoredTimer {
    #[serde(flatten)]
    pub id: TimerId,
    pub due_at: Timestamp,
    pub set_at: Timestamp,
    /// The subscriber whose handler set it.
    pub set_by: Option<String>,
    #[serde(rename = "type")]
    pub event_type: String,
    /// The size of its event.
    pub bytes: usize,
    /// Whether it was due and could not fire.
    #[serde(rename = "parked", default, deserialize_with = "nullable_flag")]
    pub is_parked: bool,
}

impl StoredTimer {
    /// The timer's sort key in a list.
    pub fn place(&self) -> (Timestamp, String) {
        (self.due_at, self.id.text())
    }
}

/// A query for timers, in the order of their [sort keys](StoredTimer::place). If `keys` is given,
/// they are ordered by key first.
pub(crate) struct TimerQuery<'a> {
    pub keys: Option<&'a [&'a str]>,
    pub after: Option<(Timestamp, String)>,
    pub due_by: Timestamp,
    pub limit: usize,
}

/// When a schedule ticks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Recurrence {
    Cron { expression: String, zone: String },
    Every(Duration),
}

/// What a [`Schedule`](crate::Schedule) does about a tick if no worker was running within ten seconds of its time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Missed {
    /// Publishes the latest missed tick.
    #[default]
    Latest,
    /// Publishes no missed tick.
    None,
    /// Publishes every missed tick, in order.
    All,
}

impl Missed {
    /// Its name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Latest => "latest",
            Self::None => "none",
            Self::All => "all",
        }
    }
}

/// A schedule's definition, as code or an operator gives it.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct ScheduleTerms {
    #[serde(rename = "_id")]
    pub name: String,
    pub recurrence: Recurrence,
    pub missed: Missed,
    pub event: EventTemplate,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoredSchedule {
    #[serde(flatten)]
    pub terms: ScheduleTerms,
    /// Absent while it is paused.
    pub next_at: Option<Timestamp>,
    /// The planned time of its latest tick.
    pub last_at: Option<Timestamp>,
    /// The fingerprints of the terms that code has declared, with the one in force last.
    pub declarations: Vec<String>,
    /// When a worker last declared the terms that are in force.
    pub declared_at: Timestamp,
    /// When a change of time zone last moved the next tick into the past. Whether that tick was
    /// missed is judged from this time, and not from its planned time.
    pub moved_at: Option<Timestamp>,
    /// Whether it was due and could not tick.
    #[serde(rename = "parked", default, deserialize_with = "nullable_flag")]
    pub is_parked: bool,
}

/// Reads a flag that is stored as `true` or as null.
fn nullable_flag<'de, D: Deserializer<'de>>(field: D) -> Result<bool, D::Error> {
    Ok(Option::deserialize(field)? == Some(true))
}

/// Where a schedule stands after some ticks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TickTimes {
    pub next_at: Option<Timestamp>,
    /// `None` leaves the stored value unchanged.
    pub last_at: Option<Timestamp>,
}

/// Queries about timers and schedules. Reads skip and log any document that cannot be decoded.
#[async_trait]
pub(crate) trait TimerQueries<S>: Send + Sync + 'static {
    /// Replaces any timer with its id.
    async fn put_timer(
        &self,
        conn: &mut Conn<'_, S>,
        timer: &StoredTimer,
        event: &EventTemplate,
    ) -> Result<()>;

    /// Returns how many timers were deleted.
    async fn delete_timers(&self, conn: &mut Conn<'_, S>, ids: &[&TimerId]) -> Result<usize>;

    async fn timers(
        &self,
        conn: &mut Conn<'_, S>,
        query: &TimerQuery<'_>,
    ) -> Result<Vec<StoredTimer>>;

    /// Those of the timers that exist, each with its event, in any order.
    async fn full_timers(
        &self,
        conn: &mut Conn<'_, S>,
        ids: &[&TimerId],
    ) -> Result<Vec<(StoredTimer, EventTemplate)>>;

    /// The latest events that a timer has become, latest first. They may come without their payloads.
    async fn fired(
        &self,
        conn: &mut Conn<'_, S>,
        id: &TimerId,
        limit: usize,
    ) -> Result<Vec<StoredEvent>>;

    async fn schedule(&self, conn: &mut Conn<'_, S>, name: &str) -> Result<Option<StoredSchedule>>;

    /// All schedules or those of one key, in the order of their names.
    async fn schedules(
        &self,
        conn: &mut Conn<'_, S>,
        key: Option<&str>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>>;

    /// Those of these keys that are due, by key and then soonest first.
    async fn due_schedules(
        &self,
        conn: &mut Conn<'_, S>,
        keys: &[&str],
        due_by: Timestamp,
        limit: usize,
    ) -> Result<Vec<StoredSchedule>>;

    /// Stores the times of the schedules with these names, and ends their parking.
    async fn advance_schedules(
        &self,
        conn: &mut Conn<'_, S>,
        times: &[(&str, TickTimes)],
    ) -> Result<()>;

    async fn put_schedule(&self, conn: &mut Conn<'_, S>, schedule: &StoredSchedule) -> Result<()>;

    /// Returns whether the schedule existed.
    async fn delete_schedule(&self, conn: &mut Conn<'_, S>, name: &str) -> Result<bool>;
}
