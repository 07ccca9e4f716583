//! The counts of the subscribers and the mail queues, and below them whatever needs an operator's
//! attention.

use super::intake::intake;
use super::layout::{TextTable, at_least, has_wait, or_dash, text, waits};
use crate::ObstacleKind;
use crate::operations::duration::HumanDuration;
use crate::operations::views::{Overview, SubscriberView, TenantView};

pub fn stats(it: &Overview) -> String {
    let mut parts = Vec::from_iter(it.intake.is_some().then(|| subscribers(it)));
    #[cfg(feature = "mail")]
    parts.push(super::mail::queues(it));
    parts.extend(it.subscribers.iter().filter(|it| !it.tenants.is_empty()).map(tenants));
    parts.extend(it.intake.iter().map(|it| intake(it).trim_start().into()));
    #[cfg(feature = "mail")]
    parts.extend(it.mail.iter().chain(&it.other_mail).flat_map(super::mail::troubles));
    parts.extend(it.subscribers.iter().flat_map(|it| waits(&text(&it.id), &it.waits)));
    parts.extend(waits("timers", &it.timer_waits));
    parts.extend(it.subscribers.iter().filter_map(held_keys));
    parts.extend(it.subscribers.iter().filter_map(shared_id));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn subscribers(stats: &Overview) -> String {
    let count = |count| at_least(count, count == stats.count_limit);
    TextTable::of(&stats.subscribers)
        .column("subscriber", |it| &it.id)
        .column("workers", |it| it.workers)
        .column("lag", |it| or_dash(&it.oldest_due_seconds.map(HumanDuration::of_seconds)))
        .column("pending", |it| count(it.pending))
        .column("due", |it| count(it.due))
        .column("running", |it| count(it.running))
        .column("held", |it| count(it.held))
        .column("dead", |it| count(it.dead))
        .column("completed", |it| count(it.completed))
        .column("notes", notes)
        .text()
}

fn tenants(subscriber: &SubscriberView) -> String {
    let pause = |it: &TenantView| match it.paused_until {
        Some(until) => format!("paused until {until}"),
        None if it.paused => "paused".into(),
        None => String::new(),
    };
    TextTable::of(&subscriber.tenants)
        .column("subscriber", |_| &subscriber.id)
        .column("tenant", |it| &it.tenant)
        .column("pending", |it| at_least(it.pending, it.partial))
        .column("limit", |it| or_dash(&it.rate_limit))
        .column("notes", pause)
        .text()
}

fn notes(it: &SubscriberView) -> String {
    let conditions = [
        (it.held > 0, "KEYS HELD".into()),
        (has_wait(&it.waits, ObstacleKind::Unavailable), "DOWNSTREAM AWAY".into()),
        (has_wait(&it.waits, ObstacleKind::HookFailing), "HOOK FAILING".into()),
        (it.retrying > 0, format!("{} RETRYING", it.retrying)),
        (it.removed, "removed".into()),
        (it.programs.len() > 1, format!("{} PROGRAMS", it.programs.len())),
        (it.paused, "paused".into()),
        (it.awaits_replay, "awaits replay".into()),
    ];
    let mut notes =
        Vec::from_iter(conditions.into_iter().filter_map(|(holds, note)| holds.then_some(note)));
    notes.extend(it.paused_types.iter().map(|name| format!("{name} paused")));
    notes.extend(it.rate_limit.iter().map(|rate| format!("limit {rate}")));
    notes.extend(it.tenant_rate_limit.iter().map(|rate| format!("{rate} for each tenant")));
    if it.workers > 0 {
        notes.extend(it.unknown_types.iter().map(|name| format!("no handler for {name}")));
    } else {
        notes.extend(it.served_at.map(|time| format!("last served {time}")));
    }
    notes.join(", ")
}

fn held_keys(subscriber: &SubscriberView) -> Option<String> {
    let id = text(&subscriber.id);
    let finding = match subscriber.held {
        0 => return None,
        1 => "1 dead letter holds its key".into(),
        count => format!("{count} dead letters hold their keys"),
    };
    Some(format!(
        "{id}: {finding}. Later events of a held key wait until you decide.\n  \
         relaybus deliveries {id} --state held   # see what failed\n  \
         relaybus requeue {id} --state held      # run it again, once the cause is fixed\n  \
         relaybus bury {id} --state held         # or go on without it\n"
    ))
}

fn shared_id(it: &SubscriberView) -> Option<String> {
    (it.programs.len() > 1).then(|| {
        format!(
            "{}: run by several programs ({}), and each gets only a part of its events.\n  \
             If they are different services, give each a subscriber id of its own.\n",
            text(&it.id),
            text(it.programs.join(", "))
        )
    })
}
