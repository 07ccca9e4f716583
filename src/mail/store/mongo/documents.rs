//! Mail jobs as documents.

use std::time::SystemTime;

use mongodb::bson::{Bson, Document, doc};
use serde::Deserialize;

use crate::common::clock::Timestamp;
use crate::common::lineage::Lineage;
use crate::mail::codes;
use crate::mail::store::{Guard, Lane, Update};
use crate::mail::{Job, JobId, JobState, Priority, Progress, RecipientState, Repeat, Signature};
use crate::mongo::{self, FailureDocument, Statement, failure_document, int};
use crate::{Failure, TraceContext};

const PRIORITIES: [(Priority, &str); 3] =
    [(Priority::High, "high"), (Priority::Normal, "normal"), (Priority::Low, "low")];

pub(super) fn date(time: SystemTime) -> Bson {
    Timestamp::from(time).into()
}

/// The `state` of the stub that a retired job leaves. The job's last state is in `retiredAs`.
pub(super) const RETIRED: &str = "retired";

/// A lane as one string: `priority:tenant`, or `priority/need:tenant`. A need holds no colon. The
/// parts share one field, because the server can skip through an index by the distinct values of
/// only one field.
pub(super) fn lane_name(Lane { tenant, priority, need }: &Lane) -> String {
    let name = PRIORITIES.iter().find(|(known, _)| known == priority).map_or("", |(_, name)| name);
    let need = need.as_ref().map(|need| format!("/{need}")).unwrap_or_default();
    format!("{name}{need}:{}", tenant.as_deref().unwrap_or_default())
}

pub(super) fn parse_lane(name: &str) -> Option<Lane> {
    let (head, tenant) = name.split_once(':')?;
    let (priority, need) = match head.split_once('/') {
        Some((priority, need)) => (priority, Some(need.into())),
        None => (head, None),
    };
    let priority = PRIORITIES.iter().find(|(_, name)| *name == priority)?.0;
    Some(Lane { tenant: (!tenant.is_empty()).then(|| tenant.into()), priority, need })
}

/// A regular expression for the names of a tenant's lanes.
pub(super) fn lanes_of(tenant: &str) -> String {
    let literal = String::from_iter(tenant.chars().map(|c| format!("\\x{{{:x}}}", u32::from(c))));
    format!("^[^:]*:{literal}\\z")
}

/// Reduces a job to the stub that holds its key.
pub(super) fn retirement() -> Vec<Document> {
    let stub = doc! {
        "_id": "$_id",
        "queue": "$queue",
        "state": RETIRED,
        "retiredAs": "$state",
        "finishedAt": "$finishedAt",
        "sealed": "$sealed",
        "digest": "$digest",
    };
    vec![doc! { "$replaceWith": stub }]
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JobDocument {
    #[serde(rename = "_id")]
    id: String,
    queue: String,
    version: u32,
    lane: String,
    correlation_id: String,
    traceparent: Option<String>,
    tracestate: Option<String>,
    event: Option<String>,
    subscriber: Option<String>,
    lineage: Lineage,
    enqueued_at: Timestamp,
    scheduled_at: Timestamp,
    expires_at: Option<Timestamp>,
    max_attempts: Option<u32>,
    keyless: bool,
    sealed: bool,
    digest: String,
    signature: Option<Signature>,
    data: Option<String>,
    revision: String,
    state: Option<JobState>,
    queued_at: Timestamp,
    due_at: Timestamp,
    token: Option<String>,
    lease_until: Option<Timestamp>,
    attempts: u32,
    suspect: bool,
    crashes: u32,
    recipients: Vec<RecipientState>,
    failures: Vec<FailureDocument>,
    provider: Option<String>,
    provider_id: Option<String>,
    finished_at: Option<Timestamp>,
    repeat: Option<RepeatDocument>,
}

#[derive(Deserialize)]
struct RepeatDocument {
    account: String,
    until: Timestamp,
}

/// Decodes a job, and never fails, so that a malformed document holds up no claim, recovery or
/// list. A malformed job comes without its data, so a worker fails it, and with an added failure
/// that names the bad field.
pub(super) fn read_job(mut document: Document) -> Job {
    if let Some(state) = document.remove("retiredAs") {
        document.insert("state", state);
    }
    if let Ok(stored) = mongo::decode::<JobDocument>(document.clone()) {
        return stored.into();
    }
    let (stored, problem) = mongo::decode_readable(document, &doc! {}).unwrap_or_default();
    let mut job = Job::from(JobDocument { data: None, ..stored });
    job.progress.record(Failure::new(codes::INVALID_JOB, problem, job.enqueued_at.into()));
    job
}

impl From<JobDocument> for Job {
    fn from(job: JobDocument) -> Self {
        let lane = parse_lane(&job.lane).unwrap_or(Lane::new(None, Priority::Normal));
        Self {
            id: job.id.into(),
            queue: job.queue,
            version: job.version,
            priority: lane.priority,
            tenant: lane.tenant,
            correlation_id: job.correlation_id,
            trace: job.traceparent.map(|parent| TraceContext { parent, state: job.tracestate }),
            event_id: job.event,
            subscriber: job.subscriber,
            lineage: Some(job.lineage),
            enqueued_at: job.enqueued_at.into(),
            scheduled_at: job.scheduled_at.into(),
            expires_at: job.expires_at.map(Into::into),
            max_attempts: job.max_attempts,
            keyless: job.keyless,
            sealed: job.sealed,
            digest: job.digest,
            signature: job.signature,
            data: job.data,
            unreadable: None,
            progress: Progress {
                revision: job.revision,
                // If the state cannot be read, assume that the mail may have gone out.
                state: job.state.unwrap_or(JobState::Sending),
                queued_at: job.queued_at.into(),
                due_at: job.due_at.into(),
                token: job.token,
                lease_until: job.lease_until.map(Into::into),
                attempts: job.attempts,
                suspect: job.suspect,
                crashes: job.crashes,
                recipients: job.recipients,
                failures: job.failures.into_iter().map(Into::into).collect(),
                provider: job.provider,
                provider_id: job.provider_id,
                finished_at: job.finished_at.map(Into::into),
                need: lane.need,
                repeat: job.repeat.map(|it| Repeat { account: it.account, until: it.until.into() }),
            },
        }
    }
}

/// Fields by name. Those without a value are left out of a document.
type FieldValues<const N: usize> = [(&'static str, Option<Bson>); N];

fn text(value: Option<&String>) -> Option<Bson> {
    value.map(Bson::from)
}

fn flag(is_set: bool) -> Option<Bson> {
    is_set.then_some(Bson::Boolean(true))
}

pub(super) fn new_job(job: &Job) -> Document {
    let signature =
        |Signature { key_id, mac }: &Signature| doc! { "keyId": key_id, "mac": mac }.into();
    let fields: FieldValues<_> = [
        ("_id", Some(job.id.as_str().into())),
        ("queue", text(Some(&job.queue))),
        ("version", Some(i64::from(job.version).into())),
        ("lane", Some(lane_name(&Lane::of(job)).into())),
        ("correlationId", text(Some(&job.correlation_id))),
        ("traceparent", text(job.trace.as_ref().map(|trace| &trace.parent))),
        ("tracestate", text(job.trace.as_ref().and_then(|trace| trace.state.as_ref()))),
        ("event", text(job.event_id.as_ref())),
        ("subscriber", text(job.subscriber.as_ref())),
        ("lineage", job.lineage.as_ref().filter(|it| !it.is_empty()).map(Bson::from_iter)),
        ("enqueuedAt", Some(date(job.enqueued_at))),
        ("scheduledAt", Some(date(job.scheduled_at))),
        ("expiresAt", job.expires_at.map(date)),
        ("maxAttempts", job.max_attempts.map(|attempts| i64::from(attempts).into())),
        ("keyless", flag(job.keyless)),
        ("sealed", flag(job.sealed)),
        ("digest", text(Some(&job.digest))),
        ("signature", job.signature.as_ref().map(signature)),
        ("bytes", job.data.as_ref().map(|data| int(data.len()).into())),
        ("data", text(job.data.as_ref())),
    ];
    let all = fields.into_iter().chain(progress_fields(&job.progress));
    all.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn progress_fields(progress: &Progress) -> FieldValues<17> {
    let recipients = progress.recipients.iter().map(|state| match state {
        RecipientState::Pending => "pending",
        RecipientState::Accepted => "accepted",
        RecipientState::Rejected => "rejected",
        RecipientState::Unknown => "unknown",
    });
    let failures: Vec<_> = progress.failures.iter().map(failure_document).collect();
    let repeat = |it: &Repeat| doc! { "account": &it.account, "until": date(it.until) }.into();
    [
        ("revision", text(Some(&progress.revision))),
        ("state", Some(progress.state.as_str().into())),
        ("waiting", flag(progress.is_waiting())),
        ("putOffBy", progress.put_off_by().map(|reason| reason.as_str().into())),
        ("queuedAt", Some(date(progress.queued_at))),
        ("dueAt", Some(date(progress.due_at))),
        ("token", text(progress.token.as_ref())),
        ("leaseUntil", progress.lease_until.map(date)),
        ("attempts", Some(i64::from(progress.attempts).into())),
        ("suspect", flag(progress.suspect)),
        ("crashes", (progress.crashes > 0).then(|| i64::from(progress.crashes).into())),
        ("recipients", Some(Vec::from_iter(recipients).into())),
        ("failures", (!failures.is_empty()).then(|| failures.into())),
        ("provider", text(progress.provider.as_ref())),
        ("providerId", text(progress.provider_id.as_ref())),
        ("finishedAt", progress.finished_at.map(date)),
        ("repeat", progress.repeat.as_ref().map(repeat)),
    ]
}

pub(super) fn filter(ids: &[&JobId], guard: &Guard) -> Document {
    let id = match ids {
        [id] => Bson::from(id.as_str()),
        _ => doc! { "$in": Vec::from_iter(ids.iter().map(|id| id.as_str())) }.into(),
    };
    match guard {
        Guard::Token(token) => doc! { "_id": id, "token": token },
        Guard::LiveLease(token, now) => {
            doc! { "_id": id, "token": token, "leaseUntil": { "$gt": date(*now) } }
        }
        Guard::Revision(revision) => doc! { "_id": id, "revision": revision },
    }
}

/// The statements for `updates`, with the checkpoints last. With `may_merge`, adjacent updates that
/// have equal guards and changes share one statement.
pub(super) fn statements(updates: &[Update], may_merge: bool) -> Vec<Statement> {
    let mut changes = Vec::from_iter(updates.iter().map(|update| (update, change(update))));
    changes.sort_by_key(|(update, _)| update.progress.state == JobState::Sending);
    let alike = changes.chunk_by(|a, b| may_merge && a.0.guard == b.0.guard && a.1 == b.1);
    let statement = |alike: &[(&Update, Document)]| {
        let ids = Vec::from_iter(alike.iter().map(|(update, _)| &update.id));
        let filter = filter(&ids, &alike[0].0.guard);
        let change = alike[0].1.clone();
        if ids.len() == 1 { Statement::one(filter, change) } else { Statement::all(filter, change) }
    };
    alike.map(statement).collect()
}

pub(super) fn change(Update { progress, drop_data, lane, .. }: &Update) -> Document {
    let mut set = Document::new();
    let mut unset = Document::new();
    let dropped = drop_data.then_some(("data", None));
    let moved = lane.as_ref().map(|lane| ("lane", Some(lane_name(lane).into())));
    for (name, value) in progress_fields(progress).into_iter().chain(dropped).chain(moved) {
        match value {
            // These two times change only when a job goes back into the queue. Otherwise leave them
            // out, because they differ from job to job and would keep updates from being merged.
            _ if ["queuedAt", "dueAt"].contains(&name) && !progress.is_waiting() => None,
            Some(value) => set.insert(name, value),
            None => unset.insert(name, ""),
        };
    }
    doc! { "$set": set, "$unset": unset }
}
