//! The counts of the subscribers and the mail queues, and below them whatever needs an operator's
//! attention.

use serde_json::Value;

use super::intake::intake;
use super::layout::{failure, field, items, table, text, wait};
use crate::operations::duration::HumanDuration;

pub(in crate::operations::cli) fn stats(stats: &Value) -> String {
    let count = |name: &'static str| {
        move |it: &Value| text(&it[name]) + if it[name] == stats["countLimit"] { "+" } else { "" }
    };
    let subscribers = items(&stats["subscribers"]);
    let queues = Vec::from_iter(mail_queues(stats).cloned());
    let mut parts = Vec::new();
    if !stats["intake"].is_null() {
        parts.push(table(
            subscribers,
            &[
                ("subscriber", &field("id")),
                ("workers", &field("workers")),
                ("lag", &lag),
                ("pending", &count("pending")),
                ("due", &count("due")),
                ("running", &count("running")),
                ("held", &count("held")),
                ("dead", &count("dead")),
                ("completed", &count("completed")),
                ("notes", &subscriber_notes),
            ],
        ));
    }
    if !queues.is_empty() {
        parts.push(table(
            &queues,
            &[
                ("mail queue", &field("queue")),
                ("workers", &field("workers")),
                ("lag", &lag),
                ("due", &count("due")),
                ("delayed", &count("delayed")),
                ("running", &count("running")),
                ("accepted", &count("accepted")),
                ("failed", &count("failed")),
                ("unknown", &count("deliveryUnknown")),
                ("notes", &mail_notes),
            ],
        ));
    }
    parts.extend(subscribers.iter().filter_map(tenants));
    parts
        .extend(Some(intake(&stats["intake"]).trim_start().to_owned()).filter(|it| !it.is_empty()));
    for queue in &queues {
        let name = format!("mail queue {}", text(&queue["queue"]));
        parts.extend(outages(queue).into_iter().map(|outage| format!("{name}: {outage}")));
        parts.extend(waits(&name, &queue["waits"]));
    }
    parts.extend(subscribers.iter().flat_map(|it| waits(&text(&it["id"]), &it["waits"])));
    parts.extend(waits("timers", &stats["timerWaits"]));
    parts.extend(subscribers.iter().filter_map(held_keys));
    parts.extend(subscribers.iter().filter_map(shared_id));
    parts.join("\n")
}

pub(in crate::operations::cli) fn mail_queues(stats: &Value) -> impl Iterator<Item = &Value> {
    Some(&stats["mail"]).filter(|it| !it.is_null()).into_iter().chain(items(&stats["otherMail"]))
}

/// Describes each wait. Held keys are left out, since `held_keys` describes them.
fn waits(owner: &str, waits: &Value) -> Vec<String> {
    let describe = |it: &Value| {
        format!("{owner}: {}\n  {}\n  {}\n", wait(it), text(&it["reason"]), text(&it["remedy"]))
    };
    items(waits).iter().filter(|it| it["kind"] != "held").map(describe).collect()
}

fn tenants(subscriber: &Value) -> Option<String> {
    let pause = |it: &Value| match it["pausedUntil"].as_str() {
        Some(until) => format!("paused until {until}"),
        None if it["paused"] == true => "paused".into(),
        None => String::new(),
    };
    let rows = Some(items(&subscriber["tenants"])).filter(|rows| !rows.is_empty())?;
    Some(table(
        rows,
        &[
            ("subscriber", &|_| text(&subscriber["id"])),
            ("tenant", &field("tenant")),
            ("pending", &|it| text(&it["pending"]) + if it["partial"] == true { "+" } else { "" }),
            ("limit", &field("rateLimit")),
            ("notes", &pause),
        ],
    ))
}

fn lag(it: &Value) -> String {
    match it["oldestDueSeconds"].as_f64() {
        Some(seconds) => HumanDuration::of_seconds(seconds).to_string(),
        None => "-".into(),
    }
}

fn subscriber_notes(it: &Value) -> String {
    let mut notes = Vec::new();
    if it["held"] != 0 {
        notes.push("KEYS HELD".into());
    }
    for (kind, note) in [("unavailable", "DOWNSTREAM AWAY"), ("hook_failing", "HOOK FAILING")] {
        if items(&it["waits"]).iter().any(|wait| wait["kind"] == kind) {
            notes.push(note.into());
        }
    }
    if it["retrying"] != 0 {
        notes.push(format!("{} RETRYING", it["retrying"]));
    }
    if it["removed"] == true {
        notes.push("removed".into());
    }
    if let programs @ [_, _, ..] = items(&it["programs"]) {
        notes.push(format!("{} PROGRAMS", programs.len()));
    }
    if it["paused"] == true {
        notes.push("paused".into());
    }
    if it["awaitsReplay"] == true {
        notes.push("awaits replay".into());
    }
    for name in items(&it["pausedTypes"]) {
        notes.push(format!("{} paused", text(name)));
    }
    notes.extend(it["rateLimit"].as_str().map(|rate| format!("limit {rate}")));
    notes.extend(it["tenantRateLimit"].as_str().map(|rate| format!("{rate} for each tenant")));
    if it["workers"] != 0 {
        for name in items(&it["unknownTypes"]) {
            notes.push(format!("no handler for {}", text(name)));
        }
    } else if let Some(time) = it["servedAt"].as_str() {
        notes.push(format!("last served {time}"));
    }
    notes.join(", ")
}

fn mail_notes(it: &Value) -> String {
    let mut notes = Vec::new();
    if it["transportDown"] == true {
        notes.push("TRANSPORT DOWN".into());
    }
    for pause in items(&it["pauses"]) {
        notes.push(match &pause["tenant"] {
            Value::Null => "paused".into(),
            tenant => format!("{} paused", text(tenant)),
        });
    }
    notes.join(", ")
}

fn outages(mail: &Value) -> Vec<String> {
    let outages = items(&mail["outages"]);
    let is_all_down = mail["transportDown"] == true;
    let describe = |outage: &Value| {
        let transport = match outage["transport"].as_u64() {
            Some(place) if outages.len() > 1 || !is_all_down => {
                format!("Mail transport {}", place + 1)
            }
            _ => "The mail transport".into(),
        };
        let consequence = if is_all_down {
            "Mail waits with no attempt spent, and goes out by itself once this is fixed."
        } else {
            "Mail still goes out another way."
        };
        let since = text(&outage["since"]);
        format!(
            "{transport} has been down since {since}.\n  {}\n  {consequence}\n",
            failure(&outage["failure"])
        )
    };
    outages.iter().map(describe).collect()
}

fn held_keys(subscriber: &Value) -> Option<String> {
    let id = text(&subscriber["id"]);
    let finding = match subscriber["held"].as_u64()? {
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

fn shared_id(subscriber: &Value) -> Option<String> {
    let programs = Vec::from_iter(items(&subscriber["programs"]).iter().map(text));
    (programs.len() > 1).then(|| {
        format!(
            "{}: run by several programs ({}), and each gets only a part of its events.\n  \
             If they are different services, give each a subscriber id of its own.\n",
            text(&subscriber["id"]),
            programs.join(", ")
        )
    })
}
