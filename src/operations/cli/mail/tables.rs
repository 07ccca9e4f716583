//! Mail jobs and their audit trails.

use serde_json::Value;

use crate::operations::cli::tables::layout::{
    brief_failure, facts, field, items, obstacles, page, section, table, text,
};

use crate::operations::cli::tables::mail::{mail_gist, mail_state};

pub(super) fn jobs(it: &Value) -> String {
    page(it, job_rows)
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
            ("Revision", "revision"),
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

pub(super) fn trail(it: &Value) -> String {
    audit_rows(items(&it["audit"]))
}

fn job_rows(rows: &[Value]) -> String {
    table(
        rows,
        &[
            ("job", &field("id")),
            ("state", &mail_state),
            ("mail", &|it| mail_gist(it).unwrap_or_else(|| "-".into())),
            ("key", &field("key")),
            ("event", &field("eventId")),
            ("tenant", &field("tenant")),
            ("due", &field("dueAt")),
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
            ("stage", &|it| {
                text(&it["stage"]) + if it["byOperator"] == true { ", by an operator" } else { "" }
            }),
            ("attempt", &field("attempt")),
            ("failure", &|it| brief_failure(&it["failure"])),
        ],
    )
}
