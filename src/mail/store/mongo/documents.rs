//! Mail jobs as documents.

use std::time::SystemTime;

use mongodb::bson::{Bson, Deserializer, Document, doc};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::common::clock::Timestamp;
use crate::mail::codes;
use crate::mail::store::{JobGuard, Jobs, Lane, Update};
use crate::mail::{Job, JobId, JobState, Priority, Progress, Repeat};
use crate::mongo::{FailureDocument, Statement, encode, failure_document, int};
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
fn lanes_of(tenant: &str) -> String {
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

/// Reads a document field by field, so that a malformed field spoils no other.
struct FieldReader {
    document: Document,
    unreadable: Vec<&'static str>,
}

impl FieldReader {
    /// The field's value. One that is absent or malformed reads as the default.
    fn get<T: DeserializeOwned + Default>(&mut self, name: &'static str) -> T {
        let Some(value) = self.document.get(name) else { return T::default() };
        let decoded = T::deserialize(Deserializer::new(value.clone()));
        decoded.inspect_err(|_| self.unreadable.push(name)).unwrap_or_default()
    }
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
    let mut fields = FieldReader { document, unreadable: Vec::new() };
    let lane = parse_lane(&fields.get::<String>("lane"));
    let lane = lane.unwrap_or(Lane::new(None, Priority::Normal));
    let (parent, state): (Option<_>, _) = (fields.get("traceparent"), fields.get("tracestate"));
    let mut job = Job {
        id: fields.get::<String>("_id").into(),
        queue: fields.get("queue"),
        version: fields.get("version"),
        priority: lane.priority,
        tenant: lane.tenant,
        correlation_id: fields.get("correlationId"),
        trace: parent.map(|parent| TraceContext { parent, state }),
        event_id: fields.get("event"),
        subscriber: fields.get("subscriber"),
        lineage: Some(fields.get("lineage")),
        enqueued_at: fields.get::<Timestamp>("enqueuedAt").into(),
        scheduled_at: fields.get::<Timestamp>("scheduledAt").into(),
        expires_at: fields.get::<Option<Timestamp>>("expiresAt").map(Into::into),
        max_attempts: fields.get("maxAttempts"),
        keyless: fields.get("keyless"),
        sealed: fields.get("sealed"),
        digest: fields.get("digest"),
        signature: fields.get("signature"),
        data: fields.get("data"),
        unreadable: None,
        progress: read_progress(&mut fields, lane.need),
    };
    if !fields.unreadable.is_empty() {
        let problem = format!("these fields cannot be read: {}", fields.unreadable.join(", "));
        job.progress.record(Failure::new(codes::INVALID_JOB, problem, job.enqueued_at.into()));
        job.data = None;
    }
    job
}

fn read_progress(fields: &mut FieldReader, need: Option<String>) -> Progress {
    let repeat = |it: RepeatDocument| Repeat { account: it.account, until: it.until.into() };
    let failures: Vec<FailureDocument> = fields.get("failures");
    Progress {
        revision: fields.get("revision"),
        // If the state cannot be read, assume that the mail may have gone out.
        state: fields.get::<Option<_>>("state").unwrap_or(JobState::Sending),
        queued_at: fields.get::<Timestamp>("queuedAt").into(),
        due_at: fields.get::<Timestamp>("dueAt").into(),
        token: fields.get("token"),
        lease_until: fields.get::<Option<Timestamp>>("leaseUntil").map(Into::into),
        attempts: fields.get("attempts"),
        suspect: fields.get("suspect"),
        crashes: fields.get("crashes"),
        recipients: fields.get("recipients"),
        failures: failures.into_iter().map(Into::into).collect(),
        provider: fields.get("provider"),
        provider_id: fields.get("providerId"),
        finished_at: fields.get::<Option<Timestamp>>("finishedAt").map(Into::into),
        need,
        repeat: fields.get::<Option<_>>("repeat").map(repeat),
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
        ("signature", job.signature.as_ref().and_then(|it| encode(it).ok())),
        ("bytes", job.data.as_ref().map(|data| int(data.len()).into())),
        ("data", text(job.data.as_ref())),
    ];
    let all = fields.into_iter().chain(progress_fields(&job.progress));
    all.filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn progress_fields(progress: &Progress) -> FieldValues<17> {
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
        ("recipients", encode(&progress.recipients).ok()),
        ("failures", (!failures.is_empty()).then(|| failures.into())),
        ("provider", text(progress.provider.as_ref())),
        ("providerId", text(progress.provider_id.as_ref())),
        ("finishedAt", progress.finished_at.map(date)),
        ("repeat", progress.repeat.as_ref().map(repeat)),
    ]
}

pub(super) fn filter(ids: &[&JobId], guard: &JobGuard) -> Document {
    let id = match ids {
        [id] => Bson::from(id.as_str()),
        _ => doc! { "$in": Vec::from_iter(ids.iter().map(|id| id.as_str())) }.into(),
    };
    match guard {
        JobGuard::Token(token) => doc! { "_id": id, "token": token },
        JobGuard::LiveLease(token, now) => {
            doc! { "_id": id, "token": token, "leaseUntil": { "$gt": date(*now) } }
        }
        JobGuard::Revision(revision) => doc! { "_id": id, "revision": revision },
    }
}

/// The query for a `Jobs` filter. It matches the failure code against all of a job's failures and
/// not only the latest, so it may select too much. The outbox filters the result again.
pub(super) fn selection(queue: &str, jobs: &Jobs) -> Document {
    let mut filter = doc! { "queue": queue, "state": jobs.state.as_str() };
    if let Some(tenant) = &jobs.tenant {
        filter.insert("lane", doc! { "$regex": lanes_of(tenant) });
    }
    if let Some(code) = &jobs.failure_code {
        filter.insert("failures.code", code);
    }
    let mut time_field = "finishedAt";
    if !jobs.state.is_finished() {
        // An equality on `finishedAt` lets the server use the index's next field, `_id`, for the
        // order and the cursor.
        filter.insert("finishedAt", Bson::Null);
        time_field = "enqueuedAt";
    }
    let bounds = [("$gte", jobs.since), ("$lt", jobs.until)].into_iter();
    let bounds =
        Document::from_iter(bounds.filter_map(|(op, time)| Some((op.into(), date(time?)))));
    if !bounds.is_empty() {
        filter.insert(time_field, bounds);
    }
    filter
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
