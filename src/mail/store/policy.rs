//! The settings that are stored with a queue, so that they hold in every process.

use serde::{Deserialize, Serialize};

use crate::mail::JobState;

/// What all the processes of a queue must agree on. Store it through `serde`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct QueuePolicy {
    /// How often it has been stored.
    pub revision: i64,
    /// The retention settings. If the queue had jobs before it had a policy, this stays empty until
    /// a retention is set explicitly.
    pub(in crate::mail) retentions: Vec<MailRetentionSetting>,
    /// A fingerprint of how ids derive from keys.
    pub(in crate::mail) ids: Option<String>,
    /// Whether a process with a codec has connected.
    pub(in crate::mail) sealed: bool,
    pub(in crate::mail) signing_keys: Vec<KeyFingerprint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::mail) struct MailRetentionSetting {
    /// The program that set it, or `None` for the defaults of a new queue.
    pub program: Option<String>,
    pub accepted_millis: i64,
    pub failed_millis: i64,
    pub keep_data: KeepData,
    /// When a process last declared the setting. An operator's setting has `Timestamp::NEVER`, so
    /// that it never lapses. A setting that release 2 stored has `None`.
    #[serde(default)]
    pub declared_at_millis: Option<i64>,
}

impl MailRetentionSetting {
    pub fn is_same_but_for_time(&self, other: &Self) -> bool {
        *self == Self { declared_at_millis: self.declared_at_millis, ..other.clone() }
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
