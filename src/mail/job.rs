//! A mail in the outbox.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::codes;
use crate::common::clock::Timestamp;
use crate::{Failure, ObstacleKind, TraceContext};

/// A job's id. Unless the mail has no key, it derives from the queue, the tenant and the key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JobId(String);

impl JobId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<String> for JobId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl From<&str> for JobId {
    fn from(id: &str) -> Self {
        Self(id.into())
    }
}

impl From<&JobId> for JobId {
    fn from(id: &JobId) -> Self {
        id.clone()
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Which mails go first. They sort in that order.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Priority {
    /// Before other mail, as for a sign-in code.
    High,
    /// The default.
    #[default]
    Normal,
    /// After other mail, as for a newsletter. While such mail waits, it still gets one in every ten
    /// sends.
    Low,
}

/// Where a job stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// Not handed over: waiting, or being prepared by a worker.
    Queued,
    /// Past the checkpoint. It may be going out at this moment.
    Sending,
    /// The provider took it, for every recipient that it did not refuse for good.
    Accepted,
    /// Given up. It did not go to any recipient that is not marked as accepted.
    Failed,
    /// It may have gone out. It is kept, with its data, until an operator decides.
    DeliveryUnknown,
    /// Called off for good. It did not go to any recipient that is not marked as accepted.
    Cancelled,
}

impl JobState {
    /// The state's name, as stored.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Sending => "sending",
            Self::Accepted => "accepted",
            Self::Failed => "failed",
            Self::DeliveryUnknown => "delivery_unknown",
            Self::Cancelled => "cancelled",
        }
    }

    pub(super) fn is_finished(self) -> bool {
        !matches!(self, Self::Queued | Self::Sending)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// What became of a mail for one recipient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RecipientState {
    /// Not sent yet.
    Pending,
    /// Sent, and never tried again.
    Accepted,
    /// Refused for good, or given up by an operator.
    Rejected,
    /// It may have been sent.
    Unknown,
}

/// The whole queue, or the mail of one tenant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Every mail.
    Queue,
    /// The mail of this tenant.
    Tenant(String),
}

impl Scope {
    /// Whether the scope includes the mail of `tenant`, where `None` is mail without a tenant.
    pub(crate) fn covers(&self, tenant: Option<&str>) -> bool {
        match self {
            Self::Queue => true,
            Self::Tenant(own) => tenant == Some(own),
        }
    }

    /// The scope's description in messages for operators.
    pub(super) fn name_in(&self, queue: &str) -> String {
        match self {
            Self::Queue => format!("the whole queue `{queue}`"),
            Self::Tenant(tenant) => format!("the tenant `{tenant}`"),
        }
    }
}

/// Proof that a holder of a signing key wrote a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Signature {
    pub(super) key_id: String,
    pub(super) mac: String,
}

/// A mail in the outbox. Only [`progress`](Self::progress) changes, and
/// [`data`](Self::data) may be dropped.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Job {
    /// Its id.
    pub id: JobId,
    /// The queue that it is in.
    pub queue: String,
    /// The format version of its data. A worker does not send a job whose version is newer than it
    /// knows, and leaves it to a worker of a later release.
    pub version: u32,
    /// Its priority.
    pub priority: Priority,
    /// Its tenant.
    pub tenant: Option<String>,
    /// What its audit entries can be found by.
    pub correlation_id: String,
    /// The trace context of whoever enqueued it.
    pub trace: Option<TraceContext>,
    /// The event whose handler enqueued it.
    pub event_id: Option<String>,
    /// The subscriber that enqueued it.
    pub subscriber: Option<String>,
    /// Labels that say whose data it may hold, by which an erasure finds it. A store must keep them as they are. They
    /// are absent in a job of release 2.
    #[serde(default)]
    pub lineage: Option<BTreeSet<String>>,
    /// When it was enqueued.
    pub enqueued_at: SystemTime,
    /// When it was first due. It is the date of the mail.
    pub scheduled_at: SystemTime,
    /// When it is no longer worth sending.
    pub expires_at: Option<SystemTime>,
    /// The most attempts that it gets. With `None`, the worker's setting applies.
    pub max_attempts: Option<u32>,
    /// Whether its id was generated, so that no later mail can be its duplicate.
    #[serde(default)]
    pub keyless: bool,
    /// Whether its digest and its data are sealed.
    pub sealed: bool,
    /// A hash of its data. It is kept after the data is dropped, and shows whether a later mail
    /// with this job's key is a duplicate or a different mail.
    pub digest: String,
    /// Its signature.
    pub signature: Option<Signature>,
    /// The mail itself, until retention drops it.
    pub data: Option<String>,
    /// How far it has come.
    pub progress: Progress,
    /// If another program wrote the job and the store could not read it as a mail, the reason. A
    /// worker fails the job with this message.
    #[serde(skip)]
    pub(crate) unreadable: Option<String>,
}

/// The part of a job that changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Progress {
    /// New with every write.
    pub revision: String,
    /// Where the job stands.
    pub state: JobState,
    /// When it was first due, or retried by hand.
    pub queued_at: SystemTime,
    /// When it is due, or last was.
    pub due_at: SystemTime,
    /// The token of the worker that holds it. A `delivery_unknown` job keeps it, so that a late
    /// receipt can still settle the doubt.
    pub token: Option<String>,
    /// The end of its lease, while it has one.
    pub lease_until: Option<SystemTime>,
    /// The attempts that have ended since it was enqueued or retried by hand.
    pub attempts: u32,
    /// Whether a worker died while holding it, since its last attempt ended.
    pub suspect: bool,
    /// How often in a row a worker died while holding it as a suspect.
    pub crashes: u32,
    /// One entry for each of [`Letter::recipients`](super::Letter::recipients).
    pub recipients: Vec<RecipientState>,
    /// Its last five failures, oldest first. They have these [`codes`](super::codes).
    pub failures: Vec<Failure>,
    /// The transport that accepted it.
    pub provider: Option<String>,
    /// What the provider calls it.
    pub provider_id: Option<String>,
    /// When it left the queue.
    pub finished_at: Option<SystemTime>,
    /// A tag for what its last worker lacked, such as a template. Its latest failure describes that
    /// in words. A suspect has a tag too, which puts it in a lane where it waits for its turn to
    /// run.
    #[serde(default)]
    pub need: Option<String>,
    /// Present while the mail is in doubt, and is queued to be repeated under its idempotency key.
    #[serde(default)]
    pub repeat: Option<Repeat>,
}

/// Where and until when a mail in doubt may be handed over again, under the same idempotency key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Repeat {
    /// The provider's account that may have it.
    pub account: String,
    /// When the provider may forget the key.
    pub until: SystemTime,
}

impl Job {
    /// Where it stands.
    pub fn state(&self) -> JobState {
        self.progress.state
    }

    /// Its latest failure.
    pub fn failure(&self) -> Option<&Failure> {
        self.progress.failures.last()
    }

    /// The stub that replaces the job after a purge, so that its idempotency key still detects
    /// duplicates.
    #[cfg(any(feature = "bullmq", feature = "testing"))]
    pub(super) fn stub(&self) -> Self {
        let progress = Progress {
            state: self.state(),
            finished_at: self.progress.finished_at,
            revision: String::new(),
            ..Progress::new(SystemTime::UNIX_EPOCH, 0)
        };
        Self {
            priority: Priority::Normal,
            tenant: None,
            correlation_id: String::new(),
            trace: None,
            event_id: None,
            subscriber: None,
            lineage: None,
            signature: None,
            data: None,
            progress,
            ..self.clone()
        }
    }

    pub(super) fn is_expired_at(&self, time: Timestamp) -> bool {
        self.expires_at.is_some_and(|expiry| Timestamp::from(expiry) <= time)
    }
}

impl Progress {
    /// Every reason that [`put_off_by`](Self::put_off_by) gives.
    pub(crate) const PUT_OFF_BY: [ObstacleKind; 6] = [
        ObstacleKind::MailTransportDown,
        ObstacleKind::MailSenderRefused,
        ObstacleKind::MailThrottled,
        ObstacleKind::MailNeedsWorker,
        ObstacleKind::MailRepeating,
        ObstacleKind::MailRetrying,
    ];

    pub(super) fn new(due_at: SystemTime, recipients: usize) -> Self {
        Self {
            revision: new_revision(),
            state: JobState::Queued,
            queued_at: due_at,
            due_at,
            token: None,
            lease_until: None,
            attempts: 0,
            suspect: false,
            crashes: 0,
            recipients: vec![RecipientState::Pending; recipients],
            failures: Vec::new(),
            provider: None,
            provider_id: None,
            finished_at: None,
            need: None,
            repeat: None,
        }
    }

    /// Whether it waits for a worker, now or later.
    pub fn is_waiting(&self) -> bool {
        self.state == JobState::Queued && self.lease_until.is_none()
    }

    /// Why the job is still unfinished although a worker has tried it. The reason is still given
    /// while the next try runs.
    pub fn put_off_by(&self) -> Option<ObstacleKind> {
        let code = self.current_failure().filter(|_| !self.state.is_finished())?.code.as_str();
        let has_need = self.need.is_some() && !self.suspect;
        Some(match code {
            codes::TRANSPORT_MISSING => ObstacleKind::MailNeedsWorker,
            _ if self.repeat.is_some() => ObstacleKind::MailRepeating,
            codes::SENDER => ObstacleKind::MailSenderRefused,
            codes::RATE_LIMITED => ObstacleKind::MailThrottled,
            codes::UNREACHABLE | codes::AUTH => ObstacleKind::MailTransportDown,
            // With one of these codes, a need means that the job waits because no mail gets
            // through. Without a need, the failure is the mail's own and it is retrying.
            codes::CONFIGURATION
            | codes::TEMPORARY
            | codes::REJECTED
            | codes::TIMEOUT
            | codes::DELIVERY_UNKNOWN
                if has_need =>
            {
                ObstacleKind::MailTransportDown
            }
            _ if has_need => ObstacleKind::MailNeedsWorker,
            _ => ObstacleKind::MailRetrying,
        })
    }

    /// Its latest failure, unless an operator has sent it again since.
    pub(super) fn current_failure(&self) -> Option<&Failure> {
        self.failures.last().filter(|failure| failure.at >= self.queued_at)
    }

    /// Back in the queue, with no lease.
    pub(crate) fn waiting(self) -> Self {
        Self { state: JobState::Queued, token: None, lease_until: None, finished_at: None, ..self }
    }

    /// Out of the queue, with no lease.
    pub(super) fn finished(self, state: JobState, now: SystemTime) -> Self {
        let token = self.token.filter(|_| state == JobState::DeliveryUnknown);
        Self { state, token, lease_until: None, finished_at: Some(now), repeat: None, ..self }
    }

    /// Out of the queue with no further attempt, in the state that its recipients' states call for.
    pub(super) fn given_up(self, now: SystemTime) -> Self {
        let has = |state| self.recipients.contains(&state);
        let state = if self.is_in_doubt() {
            JobState::DeliveryUnknown
        } else if has(RecipientState::Accepted) && !has(RecipientState::Pending) {
            JobState::Accepted
        } else {
            JobState::Failed
        };
        self.finished(state, now)
    }

    /// Finishes the job as `delivery_unknown`, after a hand-over that got no answer. If no
    /// recipient is marked as in doubt yet, all pending recipients get that mark.
    pub(super) fn unanswered(mut self, now: SystemTime) -> Self {
        if !self.is_in_doubt() {
            self.move_recipients(&[RecipientState::Pending], RecipientState::Unknown);
        }
        self.finished(JobState::DeliveryUnknown, now)
    }

    /// Whether it may have gone to somebody, and nobody knows.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.recipients.contains(&RecipientState::Unknown)
    }

    pub(super) fn record(&mut self, failure: Failure) {
        failure.add_to(&mut self.failures);
    }

    /// Moves every recipient that is in one of the states `from`.
    pub(super) fn move_recipients(&mut self, from: &[RecipientState], to: RecipientState) {
        for state in self.recipients.iter_mut().filter(|state| from.contains(state)) {
            *state = to;
        }
    }
}

pub(super) fn new_revision() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("id", &self.id)
            .field("progress", &self.progress)
            .finish_non_exhaustive()
    }
}
