//! A job as BullMQ holds it.
//!
//! The data of a job that an outbox added is an [`Envelope`]. Any other data is taken for a job file, and
//! is checked as an enqueue would check it.

use std::time::{Duration, SystemTime};

use redis::{FromRedisValue, ParsingError};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::clock::Timestamp;
use crate::mail::ids::check_job_id;
use crate::mail::store::{JobGuard, Update};
use crate::mail::vault::VERSION;
use crate::mail::{Job, JobId, JobState, Priority, Progress, job_file};
use crate::{Error, ObstacleKind, Result, limits};

/// The most data that is read of one job. It exceeds the limit of a stored mail, because an
/// envelope holds the mail's JSON as a string, which escapes it a second time.
pub(super) const MAX_DATA_BYTES: usize = 4 * limits::MAIL_STORED_BYTES;

/// The digest of a job whose data is too large to read, or no text.
const UNREAD: &str = "unread";

/// What stubs are listed under, in place of a state.
pub(super) const STUB: &str = "stub";

#[derive(Serialize, Deserialize)]
struct Envelope<J> {
    /// The job as it was added.
    pub relaybus: J,
}

pub(super) struct StoredJob {
    /// With its current progress.
    pub job: Job,
    /// The revision that it was added with, which no other enqueue has.
    pub first_revision: String,
    /// If this is only a stub, the job that left it.
    pub stub_of: Option<String>,
    /// The idempotency key in another program's job, whose id does not derive from it.
    pub foreign_key: Option<String>,
    /// The `scheduledAt` in another program's job, as long as no progress has been stored for the
    /// job.
    pub foreign_time: Option<SystemTime>,
    /// Whether another program's job has a low priority in its data, and BullMQ knows of none.
    pub is_misplaced_low: bool,
}

/// What `read` in `queue.lua` gives.
pub(super) struct Fields {
    id: String,
    data: Option<String>,
    added_at: Timestamp,
    delay: Duration,
    priority: Priority,
    progress: Option<String>,
    revision: Option<String>,
    token: Option<String>,
    lease_until: Option<SystemTime>,
    stub_of: Option<String>,
    is_in_flow_or_scheduler: bool,
}

impl FromRedisValue for Fields {
    fn from_redis_value(value: redis::Value) -> Result<Self, ParsingError> {
        let fields = Vec::<redis::Value>::from_redis_value(value)?;
        let text = |at: usize| String::from_redis_value_ref(fields.get(at)?).ok();
        let number = |at| text(at)?.parse::<i64>().ok();
        let options: Value = text(3).and_then(|it| it.parse().ok()).unwrap_or_default();
        Ok(Self {
            id: text(0).unwrap_or_default(),
            data: text(1),
            added_at: Timestamp(number(2).unwrap_or_default()),
            delay: Duration::from_millis(options["delay"].as_u64().unwrap_or_default()),
            priority: match number(4).unwrap_or_default() {
                0 => Priority::Normal,
                1 => Priority::High,
                _ => Priority::Low,
            },
            progress: text(5),
            revision: text(6),
            token: text(7).filter(|token| !token.is_empty()),
            lease_until: number(8).map(|millis| Timestamp(millis).into()),
            stub_of: text(9),
            is_in_flow_or_scheduler: number(10) == Some(1),
        })
    }
}

impl Fields {
    pub fn decode(self, queue: &str) -> StoredJob {
        let own =
            self.data.as_deref().and_then(|it| serde_json::from_str::<Envelope<Job>>(it).ok());
        let is_own = own.is_some();
        let (mut job, foreign_key, foreign_time) = match own {
            Some(Envelope { relaybus }) => (relaybus, None, None),
            None => self.foreign(queue).unwrap_or_else(|it| (self.unreadable(it), None, None)),
        };
        let foreign_time = foreign_time.filter(|_| self.progress.is_none());
        let is_misplaced_low =
            !is_own && job.priority == Priority::Low && self.priority == Priority::Normal;
        if !is_own && self.priority != Priority::Normal {
            job.priority = self.priority;
        }
        job.keyless |= is_numbered(&self.id);
        // Use the id and the queue under which Redis holds the job, and not those in its data. A
        // job that was copied to another id or queue then fails its signature check.
        job.id = self.id.into();
        job.queue = queue.into();
        let first_revision = job.progress.revision.clone();
        if let Some(stored) = &self.progress {
            job.progress = current(stored, job.progress);
        }
        if let Some(revision) = self.revision {
            job.progress.revision = revision;
            job.progress.token = self.token;
            job.progress.lease_until = self.lease_until;
        }
        StoredJob {
            job,
            first_revision,
            stub_of: self.stub_of,
            foreign_key,
            foreign_time,
            is_misplaced_low,
        }
    }

    /// Parses a job that another program added. Returns it with the idempotency key and the
    /// `scheduledAt` from its data.
    fn foreign(&self, queue: &str) -> Result<(Job, Option<String>, Option<SystemTime>)> {
        check_job_id(&self.id)?;
        if self.is_in_flow_or_scheduler {
            let problem = "it is a flow's child or comes from a job scheduler; add a plain job";
            return Err(Error::invalid("job", problem));
        }
        let data = self.data.as_deref().filter(|data| data.len() <= job_file::MAX_BYTES);
        let too_large = || {
            let problem = format!(
                "it must be text of at most {} bytes, and a Buffer takes four times its size; give large \
                 `attachments` as base64 with an `encoding`, or as a `ref`",
                job_file::MAX_BYTES
            );
            Error::invalid("job data", problem)
        };
        let mail = job_file::parse(data.ok_or_else(too_large)?)?;
        let (key, time) = (mail.options.key.clone(), mail.options.scheduled_at);
        let json = mail.letter.to_json()?;
        limits::check_range("bytes in a mail", json.len(), 0..=limits::MAIL_STORED_BYTES)?;
        let mut job = mail.into_job(self.id.as_str().into(), queue, json, self.due_at())?;
        job.enqueued_at = self.added_at.into();
        // A `jobId` that the producer chose deduplicates like an idempotency key, so the job is not
        // keyless.
        job.keyless = false;
        job.progress.revision = "added".into();
        Ok((job, key, time))
    }

    fn unreadable(&self, error: Error) -> Job {
        let due_at = self.due_at().into();
        Job {
            id: self.id.as_str().into(),
            queue: String::new(),
            version: VERSION,
            priority: self.priority,
            tenant: self.data.as_deref().and_then(job_file::tenant_of),
            correlation_id: self.id.clone(),
            trace: None,
            event_id: None,
            subscriber: None,
            lineage: Some(self.data.as_deref().map(job_file::lineage_of).unwrap_or_default()),
            enqueued_at: self.added_at.into(),
            scheduled_at: due_at,
            expires_at: None,
            max_attempts: None,
            keyless: true,
            sealed: false,
            digest: if self.data.is_none() { UNREAD.into() } else { String::new() },
            signature: None,
            data: Some(self.data.clone().unwrap_or_default()),
            unreadable: Some(error.to_string()),
            progress: Progress { revision: "added".into(), ..Progress::new(due_at, 0) },
        }
    }

    fn due_at(&self) -> Timestamp {
        self.added_at + self.delay.min(limits::DELAY)
    }
}

fn current(stored: &str, first: Progress) -> Progress {
    match serde_json::from_str::<Progress>(stored) {
        // The progress was stored while the job's data was unreadable, and so has no recipients.
        // Take them from the data, which somebody may have corrected since.
        Ok(stored) if stored.recipients.is_empty() => {
            Progress { recipients: first.recipients, ..stored }
        }
        Ok(stored) => stored,
        // The progress cannot be read, so assume that the mail may have gone out.
        Err(_) => Progress { state: JobState::Sending, ..first },
    }
}

/// BullMQ's number for a priority. Normal mail has none, like a job that another program simply adds.
fn rank(priority: Priority) -> Option<u32> {
    match priority {
        Priority::High => Some(1),
        Priority::Normal => None,
        Priority::Low => Some(2),
    }
}

pub(super) fn is_unread(job: &Job) -> bool {
    job.unreadable.is_some() && job.digest == UNREAD
}

/// Whether this id comes from BullMQ's counter, so that no producer can choose it.
pub(super) fn is_numbered(id: &str) -> bool {
    id.parse::<u64>().is_ok_and(|number| number.to_string() == id)
}

pub(super) fn millis(time: SystemTime) -> i64 {
    Timestamp::from(time).0
}

/// A member of the index of finished jobs, which sorts by state, time and id.
pub(super) fn entry(state: &str, time: SystemTime, id: &JobId) -> String {
    format!("{state}:{:016}:{id}", millis(time).max(0))
}

/// An argument of `add` in `queue.lua`.
pub(super) fn addition(job: &Job) -> Value {
    let added_at = millis(job.enqueued_at);
    let delay = (millis(job.progress.due_at) - added_at).max(0);
    let priority = rank(job.priority).unwrap_or(0);
    json!({
        "id": job.id,
        "data": json!(Envelope { relaybus: job }).to_string(),
        "options": json!({ "jobId": job.id, "delay": delay, "priority": priority }).to_string(),
        "addedAt": added_at,
    })
}

/// A stub that holds the id of `job`, and is purged as if it had finished at `time`.
pub(super) fn stub(job: &Job, time: SystemTime) -> Value {
    let data = json!(Envelope { relaybus: job.stub() }).to_string();
    json!({ "data": data, "entry": entry(STUB, time, &job.id) })
}

/// The data that a job is left with once its mail is dropped.
pub(super) fn without_mail(StoredJob { mut job, first_revision, .. }: StoredJob) -> String {
    job.data = None;
    job.progress = Progress {
        revision: first_revision,
        ..Progress::new(job.scheduled_at, job.progress.recipients.len())
    };
    json!(Envelope { relaybus: job }).to_string()
}

/// An argument of `update` in `queue.lua`, where empty text and 0 stand for none.
pub(super) fn update(update: &Update, data: Option<String>) -> Value {
    let Update { id, guard, progress, lane, .. } = update;
    let (guard, expected, at) = match guard {
        JobGuard::Token(token) => ("token", token, 0),
        JobGuard::LiveLease(token, now) => ("lock", token, millis(*now)),
        JobGuard::Revision(revision) => ("revision", revision, 0),
    };
    let state = progress.state.as_str();
    json!({
        "id": id,
        "guard": guard,
        "expected": expected,
        "at": at,
        "progress": json!(progress).to_string(),
        "revision": progress.revision,
        "token": progress.token.as_deref().unwrap_or_default(),
        "state": state,
        "due": millis(progress.due_at),
        "priority": lane.as_ref().and_then(|lane| rank(lane.priority)).unwrap_or(0),
        "putOffBy": progress.put_off_by().map_or("", ObstacleKind::as_str),
        "queuedAt": millis(progress.queued_at),
        "leaseEnd": progress.lease_until.map_or(0, millis),
        "attempts": progress.attempts,
        "result": result(progress),
        "entry": progress.finished_at.map(|time| entry(state, time, id)).unwrap_or_default(),
        "data": data.unwrap_or_default(),
    })
}

/// What BullMQ's tools show of a finished job.
fn result(progress: &Progress) -> String {
    match (progress.state, progress.failures.last()) {
        (JobState::Queued | JobState::Sending, _) => String::new(),
        (JobState::Accepted, _) => {
            json!({ "provider": progress.provider, "providerId": progress.provider_id }).to_string()
        }
        (JobState::Cancelled, None) => "cancelled".into(),
        (JobState::Cancelled, Some(failure)) => format!("cancelled: {failure}"),
        (state, failure) => format!(
            "{state}: {}. A retry from here does nothing; use `relaybus mail resolve`.",
            failure.map(ToString::to_string).unwrap_or_default()
        ),
    }
}
