//! Events, their deliveries, and what holds up a key.

use serde_json::Value;

use super::intake::intake;
use super::layout::{
    aligned, brief_failure, facts, failure, field, items, obstacles, page, section, shell_word,
    table, text,
};
use super::mail::{mail_gist, mail_state};
use super::timers::{schedule_rows, timer_rows};

pub(in crate::operations::cli) fn deliveries(it: &Value) -> String {
    page(it, delivery_rows)
}

pub(in crate::operations::cli) fn events(it: &Value) -> String {
    page(it, event_rows)
}

pub(in crate::operations::cli) fn dead_letters(it: &Value) -> String {
    table(
        items(&it["groups"]),
        &[
            ("count", &|it| text(&it["count"]) + if it["partial"] == true { "+" } else { "" }),
            ("subscriber", &field("subscriber")),
            ("type", &field("type")),
            ("latest event", &field("eventId")),
            ("its key", &field("key")),
            ("latest failure", &|it| brief_failure(&it["failure"])),
        ],
    )
}

pub(in crate::operations::cli) fn event(it: &Value) -> String {
    let failures = items(&it["deliveries"]).iter().flat_map(|delivery| {
        let line = |it: &Value| {
            format!("{}\t{}\t{}", text(&it["at"]), text(&delivery["subscriber"]), failure(it))
        };
        items(&delivery["failures"]).iter().map(line)
    });
    let failures = Value::from_iter(failures);
    let head = facts(
        it,
        &[
            ("Event", "id"),
            ("Type", "type"),
            ("Key", "key"),
            ("Tenant", "tenant"),
            ("Sequence", "sequence"),
            ("Published", "publishedAt"),
            ("Delayed until", "delayedUntil"),
            ("Cancelled", "cancelled"),
            ("Erased", "erased"),
            ("Sealed", "sealed"),
            ("Subjects", "subjects"),
            ("Caused by", "causationId"),
            ("Correlation", "correlationId"),
            ("Trace", "traceparent"),
            ("Headers", "headers"),
            ("Payload", "payloadJson"),
        ],
    );
    head + &section("Deliveries", &it["deliveries"], delivery_rows)
        + &section("Failures", &failures, |all| {
            aligned(all.iter().filter_map(|it| Some(it.as_str()?.into())))
        })
        + &section("Latest events that it caused", &it["caused"]["items"], event_rows)
        + &mail_summaries(it)
}

pub(in crate::operations::cli) fn why(it: &Value) -> String {
    let key = text(&it["key"]);
    let is_troubled = |it: &&Value| !it["head"].is_null() || !items(&it["deadLetters"]).is_empty();
    let standings = items(&it["subscribers"]);
    let subscribers = match it["found"].as_str() {
        Some("key") => String::from_iter(standings.iter().map(standing)),
        Some(kind) => {
            let with_key = |it: &Value| match &it["key"] {
                Value::Null => standing(it),
                key => format!("Key {}, {}", text(key), standing(it)),
            };
            let lines = standings.iter().filter(is_troubled).map(with_key);
            format!("{key} is the id of this {kind}.\n{}", String::from_iter(lines))
        }
        None => return nothing_known(it),
    };
    let unfired = items(&it["timers"]).iter().chain(items(&it["schedules"]));
    let overdue = unfired.filter(|it| !items(&it["obstacles"]).is_empty()).map(|it| {
        format!(
            "\n{} is due, and has not fired.\n{}",
            text(&it["name"]),
            obstacles(it, &Value::Null)
        )
    });
    subscribers
        + &intake(&it["intake"])
        + &String::from_iter(overdue)
        + &section("Its next timers, 20 at most", &it["timers"], timer_rows)
        + &section("Its schedules, 20 at most", &it["schedules"], schedule_rows)
        + &mail_summaries(it)
        + &section("Its latest events, 20 at most", &it["events"], event_rows)
}

/// The message for a search that found nothing. It mentions the bus and mail as searched only if
/// the database has them.
fn nothing_known(it: &Value) -> String {
    let key = text(&it["key"]);
    match (it["hasBus"] == true, it["mailQueue"].is_null()) {
        (true, false) => format!(
            "No retained event has this key, and no event, correlation or mail has the id {key}."
        ),
        (true, true) => format!(
            "No retained event has this key, and no event or correlation has the id {key}. This database has no mail."
        ),
        (false, _) => format!(
            "No retained mail has the id or the correlation id {key}. This database has no bus."
        ),
    }
}

/// Where a key stands for one subscriber.
fn standing(subscriber: &Value) -> String {
    let id = text(&subscriber["id"]);
    let head = &subscriber["head"];
    let has_dead = !items(&subscriber["deadLetters"]).is_empty();
    let mut lines = format!("{id}: nothing of this key waits.\n");
    if has_dead {
        lines = format!("{id}: has given up on what follows.\n");
    }
    if !head.is_null() {
        lines =
            format!("{id}: waits at event {} ({}).\n", text(&head["eventId"]), text(&head["type"]));
        lines += &obstacles(subscriber, items(&head["failures"]).last().unwrap_or(&Value::Null));
    }
    if head["state"] == "held" {
        let delivery = format!("{id} --event={}", shell_word(&head["eventId"]));
        lines += &format!(
            "  This key is HELD: none of its later events runs until you do one of these.\n    \
             relaybus requeue {delivery}   # run it again\n    \
             relaybus bury {delivery}      # go on without it\n"
        );
    }
    let title = if subscriber["removed"] == true {
        "These dead letters can be cancelled. The subscriber has been removed, so a requeue needs its worker back:"
    } else {
        "These dead letters hold nothing back, and can be requeued:"
    };
    lines + &section(title, &subscriber["deadLetters"], delivery_rows)
}

fn delivery_rows(rows: &[Value]) -> String {
    let latest = |it: &Value| brief_failure(items(&it["failures"]).last().unwrap_or(&Value::Null));
    table(
        rows,
        &[
            ("subscriber", &field("subscriber")),
            ("event", &field("eventId")),
            ("type", &field("type")),
            ("key", &field("key")),
            ("state", &field("state")),
            ("attempts", &field("attempts")),
            ("latest failure", &latest),
        ],
    )
}

fn event_rows(rows: &[Value]) -> String {
    let states = |it: &Value| {
        let state = |it: &Value| format!("{}: {}", text(&it["subscriber"]), text(&it["state"]));
        Vec::from_iter(items(&it["deliveries"]).iter().map(state)).join(", ")
    };
    table(
        rows,
        &[
            ("event", &field("id")),
            ("type", &field("type")),
            ("key", &field("key")),
            ("published", &field("publishedAt")),
            ("deliveries", &states),
        ],
    )
}

fn mail_summaries(of: &Value) -> String {
    let one = |job: &Value| {
        let [id, queue] = ["id", "queue"].map(|name| text(&job[name]));
        let event = job["eventId"].as_str().map(|_| format!(" of event {}", text(&job["eventId"])));
        let about = mail_gist(job).map(|gist| format!("  {gist}\n")).unwrap_or_default();
        format!(
            "\nMail {id}{} is {}, in the queue `{queue}`.\n{about}{}",
            event.unwrap_or_default(),
            mail_state(job),
            obstacles(job, &job["failure"])
        )
    };
    let purged = |job: &Value| {
        let last = items(&job["audit"]).last().unwrap_or(&Value::Null);
        let [id, stage, at] = [&job["id"], &last["stage"], &last["at"]].map(text);
        format!("\nMail {id} has been purged. Its trail ends in {stage}, at {at}.\n")
    };
    items(&of["mail"]).iter().map(one).chain(items(&of["purgedMail"]).iter().map(purged)).collect()
}
