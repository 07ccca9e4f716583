//! The settings that are stored with a queue, so that they hold in every process.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::common::retention::{Period, Periods, Settings};
use crate::common::versioned::Versioned;
use crate::mail::JobState;

/// What all the processes of a queue must agree on. Store it through `serde`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct QueuePolicy {
    /// How often it has been stored.
    pub revision: i64,
    pub(in crate::mail) retentions: Settings<MailPeriods>,
    /// A fingerprint of how ids derive from keys.
    pub(in crate::mail) ids: Option<String>,
    /// Whether a process with a codec has connected.
    pub(in crate::mail) sealed: bool,
    pub(in crate::mail) signing_keys: Vec<KeyFingerprint>,
}

impl Versioned for QueuePolicy {
    fn revision(&mut self) -> &mut i64 {
        &mut self.revision
    }
}

/// A [`MailRetention`](crate::mail::MailRetention) as it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::mail) struct MailPeriods {
    #[serde(rename = "acceptedMillis")]
    pub accepted: Period,
    #[serde(rename = "failedMillis")]
    pub failed: Period,
    pub keep_data: KeepData,
}

impl Default for MailPeriods {
    fn default() -> Self {
        let days = |days: u64| Period::new(Duration::from_hours(24 * days));
        Self { accepted: days(1), failed: days(7), keep_data: KeepData::Failed }
    }
}

impl Periods for MailPeriods {
    fn longest(self, other: Self) -> Self {
        Self {
            accepted: self.accepted.max(other.accepted),
            failed: self.failed.max(other.failed),
            keep_data: self.keep_data.max(other.keep_data),
        }
    }

    fn lifetime(&self) -> Period {
        self.accepted.max(self.failed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::mail) struct KeyFingerprint {
    pub id: String,
    pub fingerprint: String,
}

/// Which finished jobs keep their addresses, content and attachments. The variants sort from
/// keeping the least to keeping the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum KeepData {
    /// None, so failed jobs cannot be retried by hand.
    None,
    /// Failed jobs.
    Failed,
    /// All.
    All,
}

impl KeepData {
    /// The choice's name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Failed => "failed",
            Self::All => "all",
        }
    }

    /// Whether a job loses its data when it reaches `state`.
    pub(in crate::mail) fn drops(self, state: JobState) -> bool {
        match state {
            JobState::Accepted | JobState::Cancelled => self < Self::All,
            JobState::Failed => self < Self::Failed,
            JobState::Queued | JobState::Sending | JobState::DeliveryUnknown => false,
        }
    }
}
