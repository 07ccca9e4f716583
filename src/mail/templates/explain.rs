//! MiniJinja's errors in words that can be stored in clear.

use minijinja::{Environment, Error, ErrorKind};

use super::RenderError;
use crate::common::error::chain;

/// A cause that quotes no value. MiniJinja's own details may, so they are left out.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Reason(String);

/// An error whose `reason` appears in the stored failure, and so must quote no value.
pub(super) fn because(reason: impl Into<String>) -> Error {
    Error::from(ErrorKind::InvalidOperation).with_source(Reason(reason.into()))
}

/// No values are involved in compiling, so the detail is safe to show.
pub(super) fn syntax_error(error: &Error, file: &str, source: &str) -> String {
    let detail = error.detail().unwrap_or_default();
    let line = source.lines().nth(error.line().unwrap_or(1).saturating_sub(1)).unwrap_or_default();
    let hint = if line.contains(['\u{a0}', '‘', '’', '“', '”']) {
        "; the line has a no-break space or a curly quote, which cannot stand inside a tag"
    } else if source.rsplit_once("{#").is_some_and(|(_, rest)| !rest.contains("#}")) {
        "; `{#` begins a comment, so in CSS write it as `{ #`"
    } else {
        ""
    };
    format!("{}: {detail}{hint}", place(error, file))
}

pub(super) fn render_error(error: &Error, file: &str, environment: &Environment) -> RenderError {
    // An error in an included file comes wrapped in one for each file that led to it.
    let located = chain(error).filter_map(|cause| cause.downcast_ref::<Error>());
    let innermost = located.filter(|cause| cause.name().is_some()).last().unwrap_or(error);

    let mut text = place(innermost, file);
    if let Ok(template) = environment.get_template(innermost.name().unwrap_or(file))
        && let Some(quote) = innermost.range().and_then(|range| template.source().get(range))
    {
        text += &format!(" in `{quote:.80}`");
    }
    if let Some(reason) = chain(error).find_map(|cause| cause.downcast_ref::<Reason>()) {
        text += &format!(": {reason}");
    }
    match innermost.kind() {
        ErrorKind::TemplateNotFound
        | ErrorKind::UnknownFilter
        | ErrorKind::UnknownFunction
        | ErrorKind::UnknownTest => RenderError::Missing(text.into()),
        _ => RenderError::Invalid(text.into()),
    }
}

fn place(error: &Error, file: &str) -> String {
    let file = error.name().unwrap_or(file);
    format!("{file}, line {}: {}", error.line().unwrap_or(1), error.kind())
}
