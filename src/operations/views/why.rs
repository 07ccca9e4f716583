//! The views that follow a key or an event to all that belongs to it.

use serde::Serialize;

use super::common::{ObstacleView, PageView};
use super::events::{DeliveryView, ListedEvent};
use super::mail::{ExplainedJob, PurgedJob};
use super::timers::{IntakeView, ScheduleView, TimerView};

/// An event with the events that it caused, and its mail.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct EventDetails {
    #[serde(flatten)]
    pub event: ListedEvent,
    pub caused: PageView<ListedEvent>,
    #[serde(flatten)]
    pub mail: RelatedMail,
    /// What the answer leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExplanationView {
    /// The text that was searched for.
    pub key: String,
    pub found: Option<FoundKind>,
    pub has_bus: bool,
    pub mail_queue: Option<String>,
    pub subscribers: Vec<KeyStanding>,
    pub intake: IntakeView,
    pub timers: Vec<WithObstacles<TimerView>>,
    pub schedules: Vec<WithObstacles<ScheduleView>>,
    pub events: Vec<ListedEvent>,
    #[serde(flatten)]
    pub mail: RelatedMail,
    /// What the answer leaves out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// The mail of a key, an event or a correlation.
#[derive(Default, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct RelatedMail {
    pub mail: Vec<ExplainedJob>,
    pub purged_mail: Vec<PurgedJob>,
}

/// Whether a search text is a key, or else what it is the id of.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub(crate) enum FoundKind {
    Key,
    Correlation,
    Event,
    Mail,
}

/// Where a key stands for the subscriber `id`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct KeyStanding {
    pub id: String,
    pub key: Option<String>,
    pub removed: bool,
    pub head: Option<DeliveryView>,
    pub obstacles: Vec<ObstacleView>,
    pub dead_letters: Vec<DeliveryView>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct WithObstacles<T> {
    #[serde(flatten)]
    pub item: T,
    pub obstacles: Vec<ObstacleView>,
}
