//! The views of mail. A sealed mail stays sealed.

use std::time::SystemTime;

use serde::Serialize;

use super::common::{FailureView, ObstacleView, UtcTime, WaitView, each, waits};
use crate::Changed;
use crate::mail::audit::{Entry, Stage};
use crate::mail::{
    Job, JobState, Letter, MailPause, MailStats, Outage, Priority, RecipientState, Scope,
};

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct MailQueueView {
    pub queue: String,
    pub due: u64,
    pub delayed: u64,
    pub running: u64,
    pub accepted: u64,
    pub failed: u64,
    pub cancelled: u64,
    pub delivery_unknown: u64,
    pub workers: u64,
    pub transport_down: bool,
    pub outages: Vec<OutageView>,
    pub oldest_due_seconds: Option<f64>,
    pub waits: Vec<WaitView>,
    pub pauses: Vec<MailPauseView>,
}

impl MailQueueView {
    pub fn new(queue: &str, it: MailStats, now: SystemTime) -> Self {
        Self {
            queue: queue.into(),
            due: it.due,
            delayed: it.delayed,
            running: it.running,
            accepted: it.accepted,
            failed: it.failed,
            cancelled: it.cancelled,
            delivery_unknown: it.delivery_unknown,
            workers: it.workers,
            transport_down: it.transport_down,
            outages: each(it.outages),
            oldest_due_seconds: it.oldest_due.map(|lag| lag.as_secs_f64()),
            waits: waits(it.waits, now),
            pauses: each(it.pauses),
        }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct OutageView {
    pub transport: u32,
    pub since: UtcTime,
    pub failure: FailureView,
}

impl From<Outage> for OutageView {
    fn from(it: Outage) -> Self {
        Self { transport: it.transport, since: UtcTime(it.since), failure: it.failure.into() }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct MailPauseView {
    pub tenant: Option<String>,
    pub since: Option<UtcTime>,
    pub until: Option<UtcTime>,
}

impl From<MailPause> for MailPauseView {
    fn from(it: MailPause) -> Self {
        let tenant = match it.scope {
            Scope::Queue => None,
            Scope::Tenant(tenant) => Some(tenant),
        };
        Self { tenant, since: it.since.map(UtcTime), until: it.until.map(UtcTime) }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct JobView {
    pub id: String,
    pub queue: String,
    #[cfg_attr(test, ts(type = "string"))]
    pub state: JobState,
    pub revision: String,
    /// An accepted mail has no current failure. Its earlier ones are still in `failures`.
    pub failure: Option<FailureView>,
    pub attempts: u32,
    #[cfg_attr(test, ts(type = "string"))]
    pub priority: Priority,
    pub tenant: Option<String>,
    pub correlation_id: String,
    pub event_id: Option<String>,
    pub subscriber: Option<String>,
    pub sealed: bool,
    pub has_data: bool,
    pub subject: Option<String>,
    pub template: Option<String>,
    pub recipients: Vec<RecipientView>,
    pub enqueued_at: UtcTime,
    pub due_at: UtcTime,
    pub expires_at: Option<UtcTime>,
    pub finished_at: Option<UtcTime>,
    pub provider: Option<String>,
    pub provider_id: Option<String>,
    pub failures: Vec<FailureView>,
    /// The key of its event, if any. Only a list has this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(as = "Option<String>"))]
    pub key: Option<Option<String>>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct RecipientView {
    /// It is null if the job's data is sealed or has been dropped.
    pub address: Option<String>,
    #[cfg_attr(test, ts(type = "string"))]
    pub state: RecipientState,
}

impl From<Job> for JobView {
    fn from(it: Job) -> Self {
        let state = it.state();
        let data = it.data.as_ref().filter(|_| !it.sealed);
        let letter: Option<Letter> = data.and_then(|data| serde_json::from_str(data).ok());
        let mut addresses = letter.iter().flat_map(Letter::recipients);
        let recipient = |state| RecipientView { address: addresses.next().map(Into::into), state };
        Self {
            id: it.id.to_string(),
            failure: it.failure().filter(|_| state != JobState::Accepted).cloned().map(Into::into),
            queue: it.queue,
            state,
            revision: it.progress.revision,
            attempts: it.progress.attempts,
            priority: it.priority,
            tenant: it.tenant,
            correlation_id: it.correlation_id,
            event_id: it.event_id,
            subscriber: it.subscriber,
            sealed: it.sealed,
            has_data: it.data.is_some(),
            subject: letter.as_ref().and_then(|letter| letter.subject.clone()),
            template: letter.as_ref().and_then(|letter| letter.template.clone()),
            recipients: it.progress.recipients.into_iter().map(recipient).collect(),
            enqueued_at: UtcTime(it.enqueued_at),
            due_at: UtcTime(it.progress.due_at),
            expires_at: it.expires_at.map(UtcTime),
            finished_at: it.progress.finished_at.map(UtcTime),
            provider: it.progress.provider,
            provider_id: it.progress.provider_id,
            failures: each(it.progress.failures),
            key: None,
        }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct ExplainedJob {
    #[serde(flatten)]
    pub job: JobView,
    pub obstacles: Vec<ObstacleView>,
    pub audit: Vec<AuditEntry>,
}

/// A job of which only the audit trail is left.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct PurgedJob {
    pub id: String,
    pub audit: Vec<AuditEntry>,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct AuditEntry {
    pub job_id: String,
    #[cfg_attr(test, ts(type = "string"))]
    pub stage: Stage,
    pub attempt: u32,
    pub by_operator: bool,
    pub at: UtcTime,
    pub failure: Option<FailureView>,
}

impl From<Entry> for AuditEntry {
    fn from(it: Entry) -> Self {
        Self {
            job_id: it.job.to_string(),
            stage: it.stage,
            attempt: it.attempt,
            by_operator: it.by_operator,
            at: UtcTime(it.at),
            failure: it.failure.map(Into::into),
        }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub(crate) struct MailChangedView {
    pub changed: u64,
    pub skipped: u64,
    /// The `until` that the real repair should select by. Only the dashboard's dry run has this field.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(as = "Option<UtcTime>"))]
    pub until: Option<Option<UtcTime>>,
}

impl From<&Changed> for MailChangedView {
    fn from(it: &Changed) -> Self {
        Self { changed: it.changed, skipped: it.skipped, until: None }
    }
}
