//! The views that the bus and mail share.

use std::fmt;
use std::time::SystemTime;

use mongodb::bson::DateTime;
use serde::{Serialize, Serializer};

use crate::common::clock::Timestamp;
use crate::{Cursor, Failure, Obstacle, ObstacleKind, Page};

/// A time, written as RFC 3339 in UTC.
#[derive(Clone, Copy)]
#[cfg_attr(test, derive(ts_rs::TS), ts(type = "string"))]
pub(crate) struct UtcTime(pub SystemTime);

impl fmt::Display for UtcTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = DateTime::from_millis(Timestamp::from(self.0).min(Timestamp::NEVER).0);
        f.write_str(&time.try_to_rfc3339_string().unwrap_or_default())
    }
}

impl Serialize for UtcTime {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// The view of each item.
pub(crate) fn each<T, V: From<T>>(items: Vec<T>) -> Vec<V> {
    items.into_iter().map(V::from).collect()
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct PageView<T> {
    pub items: Vec<T>,
    #[cfg_attr(test, ts(type = "string | null"))]
    pub next: Option<Cursor>,
}

impl<T, V: From<T>> From<Page<T>> for PageView<V> {
    fn from(page: Page<T>) -> Self {
        Self { items: each(page.items), next: page.next }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct FailureView {
    pub code: String,
    pub message: String,
    pub at: UtcTime,
}

impl From<Failure> for FailureView {
    fn from(it: Failure) -> Self {
        Self { code: it.code, message: it.message, at: UtcTime(it.at) }
    }
}

impl fmt::Display for FailureView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code, self.message)
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct ObstacleView {
    #[serde(serialize_with = "kind_name")]
    #[cfg_attr(test, ts(type = "string"))]
    pub kind: ObstacleKind,
    pub id: String,
    pub since: UtcTime,
    pub until: Option<UtcTime>,
    pub reason: &'static str,
    pub remedy: &'static str,
    pub detail: Option<String>,
    pub fault: bool,
    /// The pause to end, if the obstacle is a pause of mail.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<PausedMail>,
}

fn kind_name<S: Serializer>(kind: &ObstacleKind, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(kind.as_str())
}

impl From<Obstacle> for ObstacleView {
    fn from(it: Obstacle) -> Self {
        Self {
            fault: it.is_fault(),
            kind: it.kind,
            id: it.id,
            since: UtcTime(it.since),
            until: it.until.map(UtcTime),
            reason: it.kind.reason(),
            remedy: it.kind.remedy(),
            detail: it.detail,
            pause: None,
        }
    }
}

/// One tenant's mail, or else that of the whole queue.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[cfg_attr(not(feature = "mail"), allow(dead_code))]
pub(crate) struct PausedMail {
    pub tenant: Option<String>,
}

/// An obstacle with its age.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct WaitView {
    #[serde(flatten)]
    pub obstacle: ObstacleView,
    pub age_seconds: f64,
}

pub(crate) fn waits(obstacles: Vec<Obstacle>, now: SystemTime) -> Vec<WaitView> {
    let with_age = |it: Obstacle| WaitView {
        age_seconds: now.duration_since(it.since).unwrap_or_default().as_secs_f64(),
        obstacle: it.into(),
    };
    obstacles.into_iter().map(with_age).collect()
}

/// The answer to a pause or a resume of `target`.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct PauseView<T> {
    #[serde(flatten)]
    pub target: T,
    pub paused: bool,
    /// What the change has not done.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
