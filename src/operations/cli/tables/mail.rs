//! Mail queues, their jobs, and audit trails.

use super::layout::{
    TextTable, as_in_json, at_least, brief_failure, facts, obstacles, or_dash, section, text, waits,
};
use crate::mail::{JobState, RecipientState};
use crate::operations::duration::HumanDuration;
use crate::operations::views::{
    AuditEntry, ExplainedJob, JobView, MailQueueView, Overview, PurgedJob, RelatedMail,
};

/// A mail's subject is cut to this many characters.
const SUBJECT_CHARS: usize = 60;

/// The counts of each queue. The text is empty if there is no outbox.
pub fn queues(stats: &Overview) -> String {
    let Some(own) = &stats.mail else { return String::new() };
    let count = |count| at_least(count, count == stats.count_limit);
    TextTable::of([own].into_iter().chain(&stats.other_mail))
        .column("mail queue", |it| &it.queue)
        .column("workers", |it| it.workers)
        .column("lag", |it| or_dash(&it.oldest_due_seconds.map(HumanDuration::of_seconds)))
        .column("due", |it| count(it.due))
        .column("delayed", |it| count(it.delayed))
        .column("running", |it| count(it.running))
        .column("accepted", |it| count(it.accepted))
        .column("failed", |it| count(it.failed))
        .column("unknown", |it| count(it.delivery_unknown))
        .column("notes", notes)
        .text()
}

fn notes(it: &MailQueueView) -> String {
    let mut notes = Vec::from_iter(it.transport_down.then(|| "TRANSPORT DOWN".to_owned()));
    for pause in &it.pauses {
        notes.push(pause.tenant.as_ref().map_or("paused".into(), |it| format!("{it} paused")));
    }
    notes.join(", ")
}

/// A paragraph for each of the queue's outages and waits.
pub fn troubles(it: &MailQueueView) -> Vec<String> {
    let name = format!("mail queue {}", text(&it.queue));
    let consequence = if it.transport_down {
        "Mail waits with no attempt spent, and goes out by itself once this is fixed."
    } else {
        "Mail still goes out another way."
    };
    let outages = it.outages.iter().map(|outage| {
        let transport = match it.transport_down && it.outages.len() == 1 {
            true => "The mail transport".into(),
            false => format!("Mail transport {}", u64::from(outage.transport) + 1),
        };
        let (since, failure) = (outage.since, text(&outage.failure));
        format!("{name}: {transport} has been down since {since}.\n  {failure}\n  {consequence}\n")
    });
    outages.chain(waits(&name, &it.waits)).collect()
}

pub fn jobs(rows: &[JobView]) -> String {
    TextTable::of(rows)
        .column("job", |it| &it.id)
        .column("state", state)
        .column("mail", |it| or_dash(&gist(it)))
        .column("key", |it| or_dash(&it.key.clone().flatten()))
        .column("event", |it| or_dash(&it.event_id))
        .column("tenant", |it| or_dash(&it.tenant))
        .column("due", |it| it.due_at)
        .column("ended", |it| or_dash(&it.finished_at))
        .column("failure", |it| brief_failure(it.failure.as_ref()))
        .text()
}

pub fn job(explained: &ExplainedJob) -> String {
    let it = &explained.job;
    let hidden = if it.sealed { "(sealed)" } else { "(dropped)" };
    let head = facts(&[
        ("Job", Some(it.id.clone())),
        ("State", Some(text(it.state))),
        ("Revision", Some(it.revision.clone())),
        ("Attempts", Some(text(it.attempts))),
        ("Event", it.event_id.clone()),
        ("Tenant", it.tenant.clone()),
        ("Subject", it.subject.clone()),
        ("Template", it.template.clone()),
        ("Provider id", it.provider_id.clone()),
    ]);
    let recipients = section("Recipients", &it.recipients, |rows| {
        TextTable::of(rows)
            .column("address", |it| it.address.as_deref().unwrap_or(hidden))
            .column("state", |it| as_in_json(&it.state))
            .text()
    });
    head + &obstacles(&explained.obstacles, it.failure.as_ref())
        + &recipients
        + &section("Audit trail", &explained.audit, trail)
}

pub fn trail(rows: &[AuditEntry]) -> String {
    let by_whom = |it: &AuditEntry| if it.by_operator { ", by an operator" } else { "" };
    TextTable::of(rows)
        .column("at", |it| it.at)
        .column("job", |it| &it.job_id)
        .column("stage", |it| as_in_json(&it.stage) + by_whom(it))
        .column("attempt", |it| it.attempt)
        .column("failure", |it| brief_failure(it.failure.as_ref()))
        .text()
}

/// A paragraph for each mail.
pub fn summaries(it: &RelatedMail) -> String {
    let retained = |ExplainedJob { job, obstacles: causes, .. }: &ExplainedJob| {
        let [id, queue] = [&job.id, &job.queue].map(text);
        let event = job.event_id.as_ref().map(|id| format!(" of event {}", text(id)));
        let about = gist(job).map(|gist| format!("  {gist}\n")).unwrap_or_default();
        format!(
            "\nMail {id}{} is {}, in the queue `{queue}`.\n{about}{}",
            event.unwrap_or_default(),
            state(job),
            obstacles(causes, job.failure.as_ref())
        )
    };
    let purged = |job: &PurgedJob| {
        let last = job.audit.last()?;
        let (id, stage, at) = (text(&job.id), as_in_json(&last.stage), last.at);
        Some(format!("\nMail {id} has been purged. Its trail ends in {stage}, at {at}.\n"))
    };
    it.mail.iter().map(retained).chain(it.purged_mail.iter().filter_map(purged)).collect()
}

/// The mail's subject or template, and its first recipient. It is `None` if the job's data is
/// sealed or has been dropped.
fn gist(job: &JobView) -> Option<String> {
    let what = text(job.subject.as_ref().or(job.template.as_ref())?);
    let (first, others) = job.recipients.split_first()?;
    let more = (!others.is_empty()).then(|| format!(" and {} more", others.len()));
    Some(format!(
        "\"{what:.SUBJECT_CHARS$}\" to {}{}",
        or_dash(&first.address),
        more.unwrap_or_default()
    ))
}

/// The job's state. For an accepted mail it adds whether recipients were rejected, or whether only
/// an operator declared it accepted.
fn state(job: &JobView) -> String {
    match job.recipients.iter().filter(|it| it.state == RecipientState::Rejected).count() {
        _ if job.state != JobState::Accepted => text(job.state),
        0 if job.provider.is_none() => "accepted, by an operator's word".into(),
        0 => "accepted".into(),
        rejected => format!("accepted, but {rejected} of {} REJECTED", job.recipients.len()),
    }
}
