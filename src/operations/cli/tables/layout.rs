//! Tables, sections and the other pieces that every result is laid out with.

use std::io::Write;

use serde_json::Value;
use tabwriter::TabWriter;

use crate::operations::duration::HumanDuration;

/// In a table, a failure's text is cut to this many characters.
const FAILURE_CHARS: usize = 72;

type Column<'a> = (&'a str, &'a dyn Fn(&Value) -> String);

/// A value as text without line breaks or tabs, so that it cannot look like a further row or
/// column.
pub(in crate::operations::cli) fn text(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) => text.replace(['\n', '\t'], " "),
        other => other.to_string(),
    }
}

pub(in crate::operations::cli) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(in crate::operations::cli) fn field(name: &str) -> impl Fn(&Value) -> String {
    move |item| text(&item[name])
}

pub(in crate::operations::cli) fn aligned(lines: impl IntoIterator<Item = String>) -> String {
    let mut writer = TabWriter::new(Vec::new());
    // Writing into memory cannot fail.
    let _ = lines.into_iter().try_for_each(|line| writeln!(writer, "{line}"));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

pub(in crate::operations::cli) fn table(rows: &[Value], columns: &[Column<'_>]) -> String {
    let line =
        |cell: &dyn Fn(&Column<'_>) -> String| Vec::from_iter(columns.iter().map(cell)).join("\t");
    let rows = rows.iter().map(|row| line(&|(_, cell)| cell(row)));
    aligned(std::iter::once(line(&|(name, _)| name.to_uppercase())).chain(rows))
}

/// The fields that have a value, one to a line.
pub(in crate::operations::cli) fn facts(of: &Value, fields: &[(&str, &str)]) -> String {
    let present = fields.iter().filter(|(_, name)| {
        ![Value::Null, false.into(), Value::Array(Vec::new())].contains(&of[name])
    });
    aligned(present.map(|(label, name)| format!("{label}\t{}", text(&of[name]))))
}

pub(in crate::operations::cli) fn section(
    title: &str,
    rows: &Value,
    show: impl Fn(&[Value]) -> String,
) -> String {
    if items(rows).is_empty() { String::new() } else { format!("\n{title}\n{}", show(items(rows))) }
}

pub(in crate::operations::cli) fn page(page: &Value, show: fn(&[Value]) -> String) -> String {
    let more = page["next"].as_str().map(|next| format!("\nFor more, add --after {next}\n"));
    show(items(&page["items"])) + &more.unwrap_or_default()
}

pub(in crate::operations::cli) fn failure(it: &Value) -> String {
    if it.is_null() { text(it) } else { format!("{}: {}", text(&it["code"]), text(&it["message"])) }
}

pub(in crate::operations::cli) fn brief_failure(it: &Value) -> String {
    format!("{:.FAILURE_CHARS$}", failure(it))
}

pub(in crate::operations::cli) fn obstacles(of: &Value, latest_failure: &Value) -> String {
    let one = |it: &Value| {
        let until =
            it["until"].as_str().map(|until| format!(", until {until}")).unwrap_or_default();
        let [kind, reason, since, remedy] =
            ["kind", "reason", "since", "remedy"].map(|name| text(&it[name]));
        let detail = if it["detail"].is_null() {
            String::new()
        } else {
            format!("    {}\n", text(&it["detail"]))
        };
        format!("  {kind}: {reason}\n{detail}    Since {since}{until}.\n    {remedy}\n")
    };
    let is_told =
        items(&of["obstacles"]).iter().any(|it| text(&it["detail"]) == failure(latest_failure));
    let failure = (!latest_failure.is_null() && !is_told)
        .then(|| format!("  Latest failure: {}\n", failure(latest_failure)));
    items(&of["obstacles"]).iter().map(one).chain(failure).collect()
}

/// How long work has been put off and why, on one line.
pub(in crate::operations::cli) fn wait(it: &Value) -> String {
    let age = HumanDuration::of_seconds(it["ageSeconds"].as_f64().unwrap_or_default());
    let until = it["until"].as_str().map(|until| format!(", until {until}")).unwrap_or_default();
    let detail = it["detail"].as_str().map(|_| format!(" ({})", text(&it["detail"])));
    format!("waiting for {age}{until}: {}{}", text(&it["kind"]), detail.unwrap_or_default())
}

/// Stored text as one word of a command that the reader may paste into a shell.
pub(in crate::operations::cli) fn shell_word(value: &Value) -> String {
    let word = text(value);
    if word.chars().all(|c| c.is_ascii_alphanumeric() || "._-:/@".contains(c)) {
        return word;
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}
