//! How a value becomes text in a mail.

use std::borrow::Cow;

use minijinja::value::{Kwargs, StringInput, ValueKind};
use minijinja::{AutoEscape, Environment, Error, State, Value, filters};

use super::explain::because;
use super::values::require_given;

pub(super) fn install(environment: &mut Environment<'static>) {
    environment.set_formatter(|output, state, value| {
        let text = to_text(value)?;
        let must_escape = *state.auto_escape() != AutoEscape::None && !value.is_safe();
        let text = if must_escape { escape_html(&text).into() } else { text };
        Ok(output.write_str(&text)?)
    });
    // The built-in filters of these names print in Python's way, without asking the formatter.
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
    environment.add_filter("safe", safe);
    environment.add_filter("string", string);
    environment.add_filter("join", join);
}

fn to_text(value: &Value) -> Result<Cow<'_, str>, Error> {
    if let Some(text) = value.as_str() {
        return Ok(text.into());
    }
    match value.kind() {
        ValueKind::None | ValueKind::Undefined => Ok("".into()),
        ValueKind::Bool => Ok(value.is_true().to_string().into()),
        ValueKind::Map => Err(because("a map cannot be printed; print one of its fields")),
        ValueKind::Seq | ValueKind::Iterable => {
            Err(because("a list cannot be printed; loop over it, or use `join`"))
        }
        _ => Ok(value.to_string().into()),
    }
}

/// Escapes what could begin markup or end a quoted attribute. A `/` can do neither.
fn escape_html(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            '\'' => escaped.push_str("&#x27;"),
            c => escaped.push(c),
        }
    }
    escaped
}

fn string(state: &State, value: &Value) -> Result<Value, Error> {
    require_given(state, value)?;
    as_string(value)
}

/// Converts a value to a string. A string is returned as it is, so that it stays marked as safe
/// from escaping if it was.
fn as_string(value: &Value) -> Result<Value, Error> {
    if value.as_str().is_some() { Ok(value.clone()) } else { to_text(value).map(Value::from) }
}

fn safe(state: &State, value: &Value) -> Result<Value, Error> {
    Ok(Value::from_safe_string(string(state, value)?.to_string()))
}

fn escape(state: &State, value: &Value) -> Result<Value, Error> {
    if value.is_safe() {
        return Ok(value.clone());
    }
    Ok(Value::from_safe_string(escape_html(&string(state, value)?.to_string())))
}

fn join(
    state: &mut State,
    list: &Value,
    separator: Option<StringInput<'_>>,
    attribute: Option<&str>,
    options: Kwargs,
) -> Result<Value, Error> {
    require_given(state, list)?;
    if attribute.is_some() || options.has("attribute") {
        return filters::join(state, list, separator, attribute, options);
    }
    let texts: Result<Vec<_>, _> = list.try_iter()?.map(|item| as_string(&item)).collect();
    filters::join(state, &Value::from(texts?), separator, None, options)
}
