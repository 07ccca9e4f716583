//! The trail of what happened to each mail. Entries hold no address and no content.

mod memory;
mod mongo;
mod retention;

use std::collections::BTreeSet;
use std::time::SystemTime;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::memory::MemoryAudit;
pub use self::mongo::MongoAudit;
use super::{Job, JobId, JobState};
use crate::{Failure, Result};

/// Takes audit entries. `S` is the outbox's session.
#[async_trait]
pub trait AuditSink<S>: Send + Sync + 'static {
    /// Gets ready, or says what is missing. It is called once, and must be safe to repeat.
    async fn connect(&self) -> Result<()> {
        Ok(())
    }

    /// Records each entry once by its id, in the transaction if there is one.
    async fn record(&self, session: Option<&mut S>, entries: &[Entry]) -> Result<()>;

    /// The latest `limit` entries about a job or a correlation id, oldest first. A sink that cannot
    /// be read has none.
    async fn trail(&self, about: &About, limit: usize) -> Result<Vec<Entry>> {
        let _ = (about, limit);
        Ok(Vec::new())
    }

    /// Replaces the texts of these entries' failures, for an [erasure](crate::Operator::erase_key). By
    /// default it does nothing, which suits a sink that keeps no such text.
    async fn erase(&self, trails: &[About]) -> Result<()> {
        let _ = trails;
        Ok(())
    }
}

/// Whose entries to read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum About {
    /// Those of one job.
    Job(JobId),
    /// Those of every job with this correlation id.
    Correlation(String),
    /// Those of every job that answers this event.
    Event(String),
    /// Those with a failure whose [lineage](Entry::lineage) has this label. Only an erasure asks for them.
    Lineage(String),
}

impl About {
    fn includes(&self, entry: &Entry) -> bool {
        match self {
            Self::Job(job) => entry.job == *job,
            Self::Correlation(id) => entry.correlation_id == *id,
            Self::Lineage(label) => entry.lineage.contains(label),
            Self::Event(id) => entry.event_id.as_ref() == Some(id),
        }
    }
}

/// A point in a mail's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// Enqueued, or back in the queue for another try.
    Queued,
    /// Rendered, with its attachments.
    Rendered,
    /// About to be handed over.
    Submitted,
    /// Taken by the provider.
    Accepted,
    /// Given up.
    Failed,
    /// It may have gone out.
    DeliveryUnknown,
    /// Called off.
    Cancelled,
}

impl Stage {
    /// The stage's name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Rendered => "rendered",
            Self::Submitted => "submitted",
            other => other.state().as_str(),
        }
    }

    /// The state of a job whose last entry has this stage.
    pub fn state(self) -> JobState {
        match self {
            Self::Queued | Self::Rendered => JobState::Queued,
            Self::Submitted => JobState::Sending,
            Self::Accepted => JobState::Accepted,
            Self::Failed => JobState::Failed,
            Self::DeliveryUnknown => JobState::DeliveryUnknown,
            Self::Cancelled => JobState::Cancelled,
        }
    }

    pub(super) fn reaching(state: JobState) -> Self {
        match state {
            JobState::Queued => Self::Queued,
            JobState::Sending => Self::Submitted,
            JobState::Accepted => Self::Accepted,
            JobState::Failed => Self::Failed,
            JobState::DeliveryUnknown => Self::DeliveryUnknown,
            JobState::Cancelled => Self::Cancelled,
        }
    }
}

/// One thing that happened to a mail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Entry {
    /// A unique id. Entries with equal times are ordered by it.
    pub id: String,
    /// The job.
    pub job: JobId,
    /// The job's correlation id.
    pub correlation_id: String,
    /// The event that the job answers.
    #[serde(default)]
    pub event_id: Option<String>,
    /// The job's [lineage](Job::lineage). A sink that keeps a failure's text for longer than its job needs this to
    /// [erase](AuditSink::erase) it.
    #[serde(skip)]
    pub lineage: BTreeSet<String>,
    /// What happened.
    pub stage: Stage,
    /// The attempt that it belongs to, or 0 before the first.
    pub attempt: u32,
    /// When it happened.
    pub at: SystemTime,
    /// What went wrong.
    pub failure: Option<Failure>,
    /// What the provider calls the mail, once it has accepted it.
    pub provider_id: Option<String>,
    /// Whether an operator decided this, and no worker or provider.
    #[serde(default)]
    pub by_operator: bool,
}

impl Entry {
    pub(super) fn new(job: &Job, stage: Stage, attempt: u32, at: SystemTime) -> Self {
        Self {
            id: uuid::Uuid::now_v7().to_string(),
            job: job.id.clone(),
            correlation_id: job.correlation_id.clone(),
            event_id: job.event_id.clone(),
            lineage: job.lineage.clone().unwrap_or_default(),
            stage,
            attempt,
            at,
            failure: None,
            provider_id: None,
            by_operator: false,
        }
    }

    /// A job's first entry. Its id is fixed, so that enqueueing a duplicate adds none, and it sorts
    /// before every other.
    pub(super) fn enqueued(job: &Job) -> Self {
        Self { id: format!("-{}", job.id), ..Self::new(job, Stage::Queued, 0, job.enqueued_at) }
    }

    #[cfg(feature = "bullmq")]
    pub(super) fn is_first(&self) -> bool {
        self.id.starts_with('-')
    }
}

/// Writes entries to the `tracing` log at level INFO, with the target `relaybus::audit`. A log
/// cannot be rolled back, so a `queued` line may belong to a transaction that never committed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LogAudit;

impl LogAudit {
    /// A sink that logs.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl<S: Send> AuditSink<S> for LogAudit {
    async fn record(&self, _: Option<&mut S>, entries: &[Entry]) -> Result<()> {
        for Entry { job, correlation_id, stage, attempt, failure, by_operator, .. } in entries {
            let stage = stage.as_str();
            let code = failure.as_ref().map(|failure| &failure.code);
            tracing::info!(target: "relaybus::audit", %job, correlation_id, stage, attempt, code, by_operator, "mail");
        }
        Ok(())
    }
}
