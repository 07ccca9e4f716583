//! Results as text for people. It is made from their JSON, so it shows nothing that scripts lack.

use std::io::Write;
use std::time::Duration;

use serde_json::Value;
use tabwriter::TabWriter;

/// In a table, a failure's text is cut to this many characters.
const FAILURE_CHARS: usize = 72;

type Column<'a> = (&'a str, &'a dyn Fn(&Value) -> String);

/// A value on one line, where it cannot pass for another row or column.
fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(['\n', '\t'], " "),
        other => other.to_string(),
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn field(name: &str) -> impl Fn(&Value) -> String {
    move |item| text(&item[name])
}

fn aligned(lines: impl IntoIterator<Item = String>) -> String {
    let mut writer = TabWriter::new(Vec::new());
    // Writing into memory cannot fail.
    let _ = lines.into_iter().try_for_each(|line| writeln!(writer, "{line}"));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

fn table(rows: &[Value], columns: &[Column<'_>]) -> String {
    let line =
        |cell: &dyn Fn(&Column<'_>) -> String| Vec::from_iter(columns.iter().map(cell)).join("\t");
    let rows = rows.iter().map(|row| line(&|(_, cell)| cell(row)));
    aligned(std::iter::once(line(&|(name, _)| name.to_uppercase())).chain(rows))
}

/// The fields that have a value, one to a line.
fn facts(of: &Value, fields: &[(&str, &str)]) -> String {
    let present =
        fields.iter().filter(|(_, name)| ![Value::Null, false.into()].contains(&of[name]));
    aligned(present.map(|(label, name)| format!("{label}\t{}", text(&of[name]))))
}

fn section(title: &str, rows: &Value, show: impl Fn(&[Value]) -> String) -> String {
    if items(rows).is_empty() { String::new() } else { format!("\n{title}\n{}", show(items(rows))) }
}

fn page(page: &Value, show: fn(&[Value]) -> String) -> String {
    let more = page["next"].as_str().map(|next| format!("\nFor more, add --after {next}\n"));
    show(items(&page["items"])) + &more.unwrap_or_default()
}

fn failure(it: &Value) -> String {
    if it.is_null() { text(it) } else { format!("{}: {}", text(&it["code"]), text(&it["message"])) }
}

fn brief_failure(it: &Value) -> String {
    format!("{:.FAILURE_CHARS$}", failure(it))
}

fn lag(it: &Value) -> String {
    let seconds = it["oldestDueSeconds"].as_f64().map(|it| Duration::from_secs(it as u64));
    seconds.map_or("-".into(), |lag| humantime::format_duration(lag).to_string())
}

pub(super) fn stats(stats: &Value) -> String {
    let count = |name: &'static str| {
        move |it: &Value| text(&it[name]) + if it[name] == stats["countLimit"] { "+" } else { "" }
    };
    let notes = |it: &Value| {
        let flags = [("paused", "paused"), ("awaitsReplay", "awaits replay")].into_iter();
        let flags = flags.filter(|(flag, _)| it[flag] == true).map(|(_, note)| note.to_owned());
        let paused = items(&it["pausedTypes"]).iter().map(|name| format!("{} paused", text(name)));
        let unknown = items(&it["unknownTypes"]).iter().filter(|_| it["workers"] != 0);
        let unknown = unknown.map(|name| format!("no handler for {}", text(name)));
        Vec::from_iter(flags.chain(paused).chain(unknown)).join(", ")
    };
    let pauses = |it: &Value| {
        let pause = |it: &Value| {
            if it["tenant"].is_null() {
                "paused".into()
            } else {
                format!("{} paused", text(&it["tenant"]))
            }
        };
        Vec::from_iter(items(&it["pauses"]).iter().map(pause)).join(", ")
    };
    let subscribers = table(
        items(&stats["subscribers"]),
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
            ("notes", &notes),
        ],
    );
    if stats["mail"].is_null() {
        return subscribers;
    }
    let mail = table(
        std::slice::from_ref(&stats["mail"]),
        &[
            ("mail queue", &field("queue")),
            ("lag", &lag),
            ("due", &count("due")),
            ("delayed", &count("delayed")),
            ("running", &count("running")),
            ("accepted", &count("accepted")),
            ("failed", &count("failed")),
            ("unknown", &count("deliveryUnknown")),
            ("notes", &pauses),
        ],
    );
    format!("{subscribers}\n{mail}")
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

fn job_rows(rows: &[Value]) -> String {
    table(
        rows,
        &[
            ("job", &field("id")),
            ("state", &field("state")),
            ("event", &field("eventId")),
            ("ended", &field("finishedAt")),
            ("failure", &|it| brief_failure(&it["failure"])),
        ],
    )
}

fn audit_rows(rows: &[Value]) -> String {
    table(
        rows,
        &[
            ("at", &field("at")),
            ("job", &field("jobId")),
            ("stage", &field("stage")),
            ("attempt", &field("attempt")),
            ("failure", &|it| brief_failure(&it["failure"])),
        ],
    )
}

fn obstacles(of: &Value, latest_failure: &Value) -> String {
    let one = |it: &Value| {
        let until =
            it["until"].as_str().map(|until| format!(", until {until}")).unwrap_or_default();
        let [kind, reason, since, remedy] =
            ["kind", "reason", "since", "remedy"].map(|name| text(&it[name]));
        format!("  {kind}: {reason}\n    Since {since}{until}.\n    {remedy}\n")
    };
    let failure = (!latest_failure.is_null())
        .then(|| format!("  Latest failure: {}\n", failure(latest_failure)));
    items(&of["obstacles"]).iter().map(one).chain(failure).collect()
}

fn mail(jobs: &Value) -> String {
    let one = |job: &Value| {
        let [id, event, state] = ["id", "eventId", "state"].map(|name| text(&job[name]));
        format!("\nMail {id} of event {event} is {state}.\n{}", obstacles(job, &job["failure"]))
    };
    items(jobs).iter().map(one).collect()
}

pub(super) fn why(it: &Value) -> String {
    let one = |it: &Value| {
        let (id, next) = (text(&it["id"]), &it["head"]);
        let latest = items(&next["failures"]).last().unwrap_or(&Value::Null);
        let front = match next {
            Value::Null => format!("{id}: nothing of this key waits.\n"),
            _ => format!(
                "{id}: waits at event {} ({}).\n{}",
                text(&next["eventId"]),
                text(&next["type"]),
                obstacles(it, latest)
            ),
        };
        front
            + &section(
                "The key has gone on without these dead letters, which can be requeued:",
                &it["deadLetters"],
                delivery_rows,
            )
    };
    let events = match items(&it["events"]) {
        [] => "\nNo retained event has this key.\n".into(),
        _ => section(
            "Its latest events, 20 at most, which is also where its mail was looked for",
            &it["events"],
            event_rows,
        ),
    };
    String::from_iter(items(&it["subscribers"]).iter().map(one)) + &mail(&it["mail"]) + &events
}

pub(super) fn deliveries(it: &Value) -> String {
    page(it, delivery_rows)
}

pub(super) fn events(it: &Value) -> String {
    page(it, event_rows)
}

pub(super) fn jobs(it: &Value) -> String {
    page(it, job_rows)
}

pub(super) fn trail(it: &Value) -> String {
    audit_rows(items(&it["audit"]))
}

pub(super) fn dead_letters(it: &Value) -> String {
    table(
        items(&it["groups"]),
        &[
            ("count", &|it| text(&it["count"]) + if it["partial"] == true { "+" } else { "" }),
            ("subscriber", &field("subscriber")),
            ("type", &field("type")),
            ("latest event", &field("eventId")),
            ("latest failure", &|it| brief_failure(&it["failure"])),
        ],
    )
}

pub(super) fn event(it: &Value) -> String {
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
            ("Sequence", "sequence"),
            ("Published", "publishedAt"),
            ("Delayed until", "delayedUntil"),
            ("Cancelled", "cancelled"),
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
        + &mail(&it["mail"])
}

pub(super) fn job(it: &Value) -> String {
    let hidden = if it["sealed"] == true { "(sealed)" } else { "(dropped)" };
    let address =
        |it: &Value| if it["address"].is_null() { hidden.into() } else { text(&it["address"]) };
    let head = facts(
        it,
        &[
            ("Job", "id"),
            ("State", "state"),
            ("Attempts", "attempts"),
            ("Event", "eventId"),
            ("Tenant", "tenant"),
            ("Subject", "subject"),
            ("Template", "template"),
            ("Provider id", "providerId"),
        ],
    );
    head + &obstacles(it, &it["failure"])
        + &section("Recipients", &it["recipients"], |all| {
            table(all, &[("address", &address), ("state", &field("state"))])
        })
        + &section("Audit trail", &it["audit"], audit_rows)
}

pub(super) fn pause(it: &Value) -> String {
    if it["paused"] == true { "Paused. What is already claimed still runs." } else { "Resumed." }
        .into()
}

pub(super) fn checks(it: &Value) -> String {
    table(
        items(&it["checks"]),
        &[("status", &field("status")), ("check", &field("check")), ("finding", &field("finding"))],
    )
}
