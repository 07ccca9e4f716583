//! A job's JSON as the values that a template sees.
//!
//! This happens when a mail is rendered, and not when it is enqueued, because the JSON decides
//! whether two mails under one idempotency key are the same.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::SystemTime;

use minijinja::machinery::{Token, tokenize};
use minijinja::value::{Rest, Serde, StringInput, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, filters};
use mongodb::bson::{Bson, DateTime};
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::mail::context::{MAX_DEPTH, too_deep};

/// An `f32` has about 7 significant digits, but prints with at least this many once it is widened
/// to an `f64`.
const WIDENED_DIGITS: usize = 12;

/// The template value for JSON null: the special undefined value that MiniJinja gives for an `if`
/// without an `else`. Unlike `none`, every filter and `~` treat it as empty, and `default` and
/// `is defined` treat it as absent. Unlike a misspelt name, it causes no error.
static NULL: LazyLock<Value> = LazyLock::new(|| {
    let environment = Environment::empty();
    environment.compile_expression("0 if false").and_then(|it| it.eval(())).unwrap_or_default()
});

/// Keeps `name is none` true for null, and with [`with_comparable_none`] also `name == none`.
pub(super) fn install(environment: &mut Environment<'static>) {
    environment.add_global("null", NULL.clone());
    environment.add_test("none", |state: &State, value: &Value| {
        value.is_none() || (value.is_undefined() && require_given(state, value).is_ok())
    });
    environment.add_filter("map", map);
}

/// Wraps the built-in `map`. With `attribute=..`, that filter turns a null field into an ordinary
/// undefined value, which is an error to print. This wrapper restores the null.
fn map(
    state: &mut State,
    list: Value,
    arguments: Rest<ValueOrKwargs>,
) -> Result<Vec<Value>, Error> {
    let options = Rest(arguments.to_vec()).into_values().pop().unwrap_or_default();
    let path = options.get_attr("attribute").unwrap_or_default();
    let mut mapped = filters::map(state, list.clone(), arguments)?;
    if let Some(path) = path.as_str() {
        for (value, item) in mapped.iter_mut().zip(list.try_iter()?) {
            if value.is_undefined() {
                *value = path.split('.').try_fold(item, |it, name| it.get_attr(name))?;
            }
        }
    }
    Ok(mapped)
}

/// A template's source with each `none` beside `==` or `!=` replaced by `null`. Both words have
/// four letters, so the tokens' offsets stay valid.
pub(super) fn with_comparable_none(source: &str) -> String {
    let tokens: Vec<_> =
        tokenize(source, false, Default::default()).map_while(Result::ok).collect();
    let mut source = source.to_owned();
    for pair in tokens.windows(2) {
        if let [(Token::Eq | Token::Ne, _), (Token::Ident("none" | "None"), span)]
        | [(Token::Ident("none" | "None"), span), (Token::Eq | Token::Ne, _)] = pair
        {
            source.replace_range(span.start_offset as usize..span.end_offset as usize, "null");
        }
    }
    source
}

/// Fails for a variable that the mail's values do not have, but accepts one that is null.
pub(super) fn require_given(state: &State, value: &Value) -> Result<(), Error> {
    if value.is_undefined() {
        StringInput::new(state, value)?;
    }
    Ok(())
}

pub(super) fn from_map(fields: &Map<String, Json>) -> Result<Value, String> {
    map_at(fields, 1)
}

pub(super) fn from_json(json: &Json) -> Result<Value, String> {
    value_at(json, 1)
}

fn map_at(fields: &Map<String, Json>, depth: usize) -> Result<Value, String> {
    let mut map = BTreeMap::new();
    for (name, json) in fields {
        map.insert(name.clone(), value_at(json, depth + 1)?);
    }
    Ok(map.into())
}

fn value_at(json: &Json, depth: usize) -> Result<Value, String> {
    match json {
        Json::Array(_) | Json::Object(_) if depth > MAX_DEPTH => Err(too_deep()),
        Json::Array(items) => {
            let items: Result<Vec<_>, _> = items.iter().map(|it| value_at(it, depth + 1)).collect();
            items.map(Value::from)
        }
        Json::Object(fields) => scalar(json, fields).map_or_else(|| map_at(fields, depth), Ok),
        Json::Null => Ok(NULL.clone()),
        Json::Number(number) if number.is_f64() => Ok(number.as_f64().map(narrowed).into()),
        _ => Ok(Serde(json).into()),
    }
}

/// An id, a time or a number that serde writes as a map.
fn scalar(json: &Json, fields: &Map<String, Json>) -> Option<Value> {
    let time = |time: DateTime| time.try_to_rfc3339_string().ok().map(Value::from);
    match fields.keys().next()?.as_str() {
        "nanos_since_epoch" | "secs_since_epoch" => {
            time(SystemTime::deserialize(json).ok()?.into())
        }
        "$oid" | "$date" | "$numberDecimal" | "$numberDouble" | "$numberInt" | "$numberLong"
            if fields.len() == 1 =>
        {
            match Bson::deserialize(json).ok()? {
                Bson::ObjectId(id) => Some(id.to_hex().into()),
                Bson::DateTime(at) => time(at),
                Bson::Decimal128(number) => Some(number.to_string().into()),
                Bson::Double(number) => Some(number.into()),
                Bson::Int32(number) => Some(number.into()),
                Bson::Int64(number) => Some(number.into()),
                _ => None,
            }
        }
        _ => None,
    }
}

/// Undoes the widening of an `f32`, by which JSON holds 0.19 as 0.1899999976158142.
///
/// A short number that an `f32` happens to hold, such as 1234567.25, is an `f64` and stays as it is.
fn narrowed(number: f64) -> f64 {
    let narrow = number as f32;
    let digits = number.to_string().trim_start_matches(['-', '0', '.']).replace('.', "").len();
    if f64::from(narrow) == number && number.fract() != 0.0 && digits >= WIDENED_DIGITS {
        narrow.to_string().parse().unwrap_or(number)
    } else {
        number
    }
}
