//! Tables, sections and the other pieces that every result is laid out with.

use std::fmt::Display;
use std::io::Write;

use serde::Serialize;
use tabwriter::TabWriter;

use crate::ObstacleKind;
use crate::operations::duration::HumanDuration;
use crate::operations::views::{FailureView, ObstacleView, PageView, PauseView, WaitView};

/// In a table, a failure's text is cut to this many characters.
const FAILURE_CHARS: usize = 72;

/// A table with a row for each item, which is built column by column.
pub struct TextTable<'a, T> {
    items: Vec<&'a T>,
    /// The cells of the heading, and then those of each item.
    lines: Vec<Vec<String>>,
}

impl<'a, T> TextTable<'a, T> {
    pub fn of(items: impl IntoIterator<Item = &'a T>) -> Self {
        let items = Vec::from_iter(items);
        Self { lines: vec![Vec::new(); items.len() + 1], items }
    }

    pub fn column<C: Display>(mut self, name: &str, cell: impl Fn(&'a T) -> C) -> Self {
        let cells = self.items.iter().map(|item| text(cell(item)));
        for (line, cell) in
            self.lines.iter_mut().zip([name.to_uppercase()].into_iter().chain(cells))
        {
            line.push(cell);
        }
        self
    }

    pub fn text(self) -> String {
        aligned(self.lines.iter().map(|cells| cells.join("\t")))
    }
}

/// A value as text without line breaks or tabs, so that it cannot look like a further row or
/// column.
pub fn text(value: impl Display) -> String {
    value.to_string().replace(['\n', '\t'], " ")
}

/// Like `text`, with a dash for a missing value.
pub fn or_dash(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("-".into(), text)
}

/// A value as `--json` writes it. The name of an enum's variant comes without its quotes.
pub fn as_in_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default().trim_matches('"').into()
}

/// A count with its noun, such as `1 mail` or `2 deliveries`.
pub fn counted(count: u64, noun: &str) -> String {
    match noun.strip_suffix("ry") {
        _ if count == 1 => format!("1 {noun}"),
        Some(stem) => format!("{count} {stem}ries"),
        None => format!("{count} {noun}s"),
    }
}

/// A count, with a plus if counting has stopped there.
pub fn at_least(count: u64, is_partial: bool) -> String {
    format!("{count}{}", if is_partial { "+" } else { "" })
}

pub fn aligned(lines: impl IntoIterator<Item = String>) -> String {
    let mut writer = TabWriter::new(Vec::new());
    // Writing into memory cannot fail.
    let _ = lines.into_iter().try_for_each(|line| writeln!(writer, "{line}"));
    String::from_utf8_lossy(&writer.into_inner().unwrap_or_default()).into()
}

/// The labels that have a value, one to a line.
pub fn facts(all: &[(&str, Option<String>)]) -> String {
    aligned(
        all.iter().filter_map(|(label, value)| Some(format!("{label}\t{}", text(value.as_ref()?)))),
    )
}

/// The rows under their title, or nothing if there are no rows.
pub fn section<'a, T>(title: &str, rows: &'a [T], show: impl Fn(&'a [T]) -> String) -> String {
    if rows.is_empty() { String::new() } else { format!("\n{title}\n{}", show(rows)) }
}

pub fn page<T>(page: &PageView<T>, show: impl Fn(&[T]) -> String) -> String {
    let more = page.next.as_ref().map(|next| format!("\nFor more, add --after {next}\n"));
    show(&page.items) + &more.unwrap_or_default()
}

pub fn with_notes(answer: &str, notes: &[String]) -> String {
    notes.iter().fold(answer.trim_end().into(), |all, note| format!("{all}\n{}", text(note)))
}

pub fn pause<T>(it: &PauseView<T>) -> String {
    let answer = if it.paused { "Paused. What is already claimed still runs." } else { "Resumed." };
    with_notes(answer, &it.notes)
}

pub fn brief_failure(it: Option<&FailureView>) -> String {
    format!("{:.FAILURE_CHARS$}", or_dash(&it))
}

/// The obstacles, and the latest failure unless one of them quotes it.
pub fn obstacles(all: &[ObstacleView], latest_failure: Option<&FailureView>) -> String {
    let one = |it: &ObstacleView| {
        let ObstacleView { reason, since, remedy, .. } = it;
        let detail = it.detail.as_ref().map(|detail| format!("    {}\n", text(detail)));
        let (kind, detail) = (it.kind.as_str(), detail.unwrap_or_default());
        format!("  {kind}: {reason}\n{detail}    Since {since}{}.\n    {remedy}\n", until(it))
    };
    let is_new = |failure: &String| all.iter().all(|it| or_dash(&it.detail) != *failure);
    let failure = latest_failure.map(text).filter(is_new);
    all.iter().map(one).chain(failure.map(|it| format!("  Latest failure: {it}\n"))).collect()
}

fn until(it: &ObstacleView) -> String {
    it.until.map(|until| format!(", until {until}")).unwrap_or_default()
}

/// How long work has been put off and why, on one line.
pub fn wait(WaitView { obstacle, age_seconds }: &WaitView) -> String {
    let age = HumanDuration::of_seconds(*age_seconds);
    let detail = obstacle.detail.as_ref().map(|it| format!(" ({})", text(it))).unwrap_or_default();
    format!("waiting for {age}{}: {}{detail}", until(obstacle), obstacle.kind.as_str())
}

/// A paragraph for each wait. Held keys are left out, since `stats` has a longer text for them.
pub fn waits(owner: &str, all: &[WaitView]) -> Vec<String> {
    let describe = |it: &WaitView| {
        format!("{owner}: {}\n  {}\n  {}\n", wait(it), it.obstacle.reason, it.obstacle.remedy)
    };
    all.iter().filter(|it| it.obstacle.kind != ObstacleKind::Held).map(describe).collect()
}

pub fn has_wait(all: &[WaitView], kind: ObstacleKind) -> bool {
    all.iter().any(|it| it.obstacle.kind == kind)
}

/// A sentence on what a store keeps, and who has decided that.
pub fn retention_line(store: &str, kept: Option<String>, set_by: &[String]) -> String {
    match (kept, set_by) {
        (None, _) => {
            format!("{store} has no retention yet, and keeps everything until one is set.")
        }
        (Some(kept), []) => format!("{store} keeps {kept}. That is the default."),
        (Some(kept), _) => format!("{store} keeps {kept}. It was set by {}.", set_by.join(", ")),
    }
}
