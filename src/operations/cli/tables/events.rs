//! Events, their deliveries, and what holds up a key.

use super::intake::intake;
use super::layout::{
    TextTable, aligned, as_in_json, at_least, brief_failure, facts, obstacles, or_dash, section,
    text, with_notes,
};
use super::timers::{schedules, timers};
use crate::DeliveryState;
use crate::operations::views::{
    DeadLetterGroups, DeliveryView, EventDetails, ExplanationView, FailureView, FoundKind,
    KeyStanding, ListedEvent,
};

pub fn deliveries(rows: &[DeliveryView]) -> String {
    TextTable::of(rows)
        .column("subscriber", |it| &it.subscriber)
        .column("event", |it| &it.event_id)
        .column("type", |it| &it.event_type)
        .column("key", |it| or_dash(&it.key))
        .column("state", |it| it.state)
        .column("attempts", |it| it.attempts)
        .column("latest failure", |it| brief_failure(it.failures.last()))
        .text()
}

pub fn events(rows: &[ListedEvent]) -> String {
    let state = |it: &DeliveryView| format!("{}: {}", it.subscriber, it.state);
    TextTable::of(rows)
        .column("event", |it| &it.id)
        .column("type", |it| &it.event_type)
        .column("key", |it| or_dash(&it.key))
        .column("published", |it| it.published_at)
        .column("deliveries", |it| Vec::from_iter(it.deliveries.iter().map(state)).join(", "))
        .text()
}

pub fn dead_letters(it: &DeadLetterGroups) -> String {
    TextTable::of(&it.groups)
        .column("count", |it| at_least(it.count, it.partial))
        .column("subscriber", |it| &it.subscriber)
        .column("type", |it| &it.event_type)
        .column("latest event", |it| &it.event_id)
        .column("its key", |it| or_dash(&it.key))
        .column("latest failure", |it| brief_failure(it.failure.as_ref()))
        .text()
}

pub fn event(details: &EventDetails) -> String {
    let it = &details.event;
    let failures = Vec::from_iter(it.deliveries.iter().flat_map(|delivery| {
        let line =
            |it: &FailureView| format!("{}\t{}\t{}", it.at, text(&delivery.subscriber), text(it));
        delivery.failures.iter().map(line)
    }));
    let if_true = |flag: bool| flag.then(|| flag.to_string());
    let mut all = facts(&[
        ("Event", Some(it.id.clone())),
        ("Type", Some(it.event_type.clone())),
        ("Key", it.key.clone()),
        ("Tenant", it.tenant.clone()),
        ("Sequence", it.sequence.map(text)),
        ("Published", Some(text(it.published_at))),
        ("Delayed until", it.delayed_until.map(text)),
        ("Cancelled", if_true(it.cancelled)),
        ("Erased", if_true(it.erased)),
        ("Sealed", if_true(it.sealed)),
        ("Subjects", (!it.subjects.is_empty()).then(|| as_in_json(&it.subjects))),
        ("Caused by", it.causation_id.clone()),
        ("Correlation", Some(it.correlation_id.clone())),
        ("Trace", it.traceparent.clone()),
        ("Headers", it.contents.as_ref().map(|it| as_in_json(&it.headers))),
        ("Payload", it.contents.as_ref().map(|it| it.payload_json.clone())),
    ]);
    all += &section("Deliveries", &it.deliveries, deliveries);
    all += &section("Failures", &failures, |lines| aligned(lines.to_vec()));
    all += &section("Latest events that it caused", &details.caused.items, events);
    #[cfg(feature = "mail")]
    all.push_str(&super::mail::summaries(&details.mail));
    with_notes(&all, &details.notes)
}

pub fn why(it: &ExplanationView) -> String {
    let mut all = match it.found {
        Some(FoundKind::Key) => String::from_iter(it.subscribers.iter().map(standing)),
        Some(kind) => {
            let is_troubled = |it: &&KeyStanding| it.head.is_some() || !it.dead_letters.is_empty();
            let with_key = |it: &KeyStanding| match &it.key {
                None => standing(it),
                Some(key) => format!("Key {}, {}", text(key), standing(it)),
            };
            let lines = String::from_iter(it.subscribers.iter().filter(is_troubled).map(with_key));
            format!("{} is the id of this {}.\n{lines}", text(&it.key), as_in_json(&kind))
        }
        None => return with_notes(&nothing_known(it), &it.notes),
    };
    all += &intake(&it.intake);
    let unfired = it.timers.iter().map(|it| (&it.item.name, &it.obstacles));
    let unfired = unfired.chain(it.schedules.iter().map(|it| (&it.item.name, &it.obstacles)));
    for (name, causes) in unfired.filter(|(_, causes)| !causes.is_empty()) {
        all += &format!("\n{} is due, and has not fired.\n{}", text(name), obstacles(causes, None));
    }
    all += &section("Its next timers, 20 at most", &it.timers, |rows| {
        timers(rows.iter().map(|it| &it.item))
    });
    all += &section("Its schedules, 20 at most", &it.schedules, |rows| {
        schedules(rows.iter().map(|it| &it.item))
    });
    #[cfg(feature = "mail")]
    all.push_str(&super::mail::summaries(&it.mail));
    all += &section("Its latest events, 20 at most", &it.events, events);
    with_notes(&all, &it.notes)
}

/// The message for a search that found nothing. It mentions the bus and mail as searched only if
/// the database has them.
fn nothing_known(it: &ExplanationView) -> String {
    let key = text(&it.key);
    match (it.has_bus, &it.mail_queue) {
        (true, Some(_)) => format!(
            "No retained event has this key, and no event, correlation or mail has the id {key}."
        ),
        (true, None) => format!(
            "No retained event has this key, and no event or correlation has the id {key}. This database has no mail."
        ),
        (false, _) => format!(
            "No retained mail has the id or the correlation id {key}. This database has no bus."
        ),
    }
}

/// Where a key stands for one subscriber.
fn standing(it: &KeyStanding) -> String {
    let id = text(&it.id);
    let mut lines = match &it.head {
        Some(head) => {
            format!("{id}: waits at event {} ({}).\n", text(&head.event_id), text(&head.event_type))
                + &obstacles(&it.obstacles, head.failures.last())
        }
        None if it.dead_letters.is_empty() => format!("{id}: nothing of this key waits.\n"),
        None => format!("{id}: has given up on what follows.\n"),
    };
    if let Some(held) = it.head.as_ref().filter(|head| head.state == DeliveryState::Held) {
        let delivery = format!("{id} --event={}", shell_word(&held.event_id));
        lines += &format!(
            "  This key is HELD: none of its later events runs until you do one of these.\n    \
             relaybus requeue {delivery}   # run it again\n    \
             relaybus bury {delivery}      # go on without it\n"
        );
    }
    let title = if it.removed {
        "These dead letters can be cancelled. The subscriber has been removed, so a requeue needs its worker back:"
    } else {
        "These dead letters hold nothing back, and can be requeued:"
    };
    lines + &section(title, &it.dead_letters, deliveries)
}

/// Stored text as one word of a command that the reader may paste into a shell.
fn shell_word(stored: &str) -> String {
    let word = text(stored);
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/@".contains(c)) {
        return word;
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
