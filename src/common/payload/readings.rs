//! Lets a handler read dates, decimals and bytes that plain JSON holds as strings.
//!
//! Other languages publish a date as RFC 3339, which most Rust types read. But `bson::DateTime` and
//! `SystemTime` each read only their own representation. So if a payload does not decode, the
//! string at fault is rewritten into each such representation in turn. Afterwards, the rewrite is
//! [undone](super::audit) wherever the field did not need it.

use std::collections::HashMap;
use std::time::SystemTime;

use mongodb::bson::{DateTime, Decimal128};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use serde_path_to_error::{Path, Segment};

use super::audit::take_back_unasked;
use super::json::replace;
use super::mismatch;

/// The most fields of one payload type that are rewritten.
const MAX_FIELDS: usize = 64;

type Reading = fn(&str) -> Option<Value>;

const READINGS: [Reading; 4] = [
    |text| {
        let is_exact = DateTime::parse_rfc3339_str(text).is_ok() && is_in_milliseconds(text);
        is_exact.then(|| json!({ "$date": text }))
    },
    |text| {
        serde_json::to_value(SystemTime::try_from(text.parse::<jiff::Timestamp>().ok()?).ok()?).ok()
    },
    |text| text.parse::<Decimal128>().ok().map(|_| json!({ "$numberDecimal": text })),
    |text| Some(json!({ "$binary": { "base64": text, "subType": "00" } })),
];

/// Whether the date is no more precise than milliseconds. `bson::DateTime` would drop any further
/// digits.
fn is_in_milliseconds(date: &str) -> bool {
    let fraction = date.split_once('.').map_or("", |(_, fraction)| fraction);
    fraction.bytes().take_while(u8::is_ascii_digit).skip(3).all(|digit| digit == b'0')
}

/// The error names the field at fault, and quotes no value.
pub(crate) fn decode_for_handler<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    mismatch::decode(json).or_else(|problem| {
        let Ok(original) = serde_json::from_str::<Value>(json) else { return Err(problem) };
        let mut read = original.clone();
        let is_whole = reread::<T>(&mut read).is_some()
            && take_back_unasked(&mut read, &original, &|it| T::deserialize(it).is_ok()).is_some();
        // If the rewriting got stuck, decoding the partly rewritten payload makes the error name
        // the field that really cannot be read, and not an earlier date that can.
        match splice(json, &read, &original).map(|json| mismatch::decode(&json)) {
            Some(decoded) if is_whole || decoded.is_err() => decoded,
            _ => Err(problem),
        }
    })
}

/// Rewrites strings until the payload decodes. Returns `None` if no rewrite helps or the tries run
/// out, and leaves the payload partly rewritten.
fn reread<T: DeserializeOwned>(payload: &mut Value) -> Option<()> {
    for tries in 0..MAX_FIELDS {
        let fault = match serde_path_to_error::deserialize::<_, T>(&*payload) {
            Ok(_) => return Some(()),
            Err(error) => Vec::from_iter(error.path().iter().cloned()),
        };
        let fix = |path: &[Segment]| {
            READINGS.iter().find_map(|reading| {
                let mut trial = payload.clone();
                rewrite(&mut trial, path, *reading);
                let error = serde_path_to_error::deserialize::<_, T>(&trial).err();
                error.is_none_or(|error| !is_within(error.path(), path)).then_some(trial)
            })
        };
        // Fixing the entries of a large map one by one would use up the tries. So after half of the
        // tries, everything under the parent of the failing field is rewritten at once, if that
        // works.
        let parent = fault.split_last().filter(|_| tries >= MAX_FIELDS / 2);
        *payload = parent.and_then(|(_, parent)| fix(parent)).or_else(|| fix(&fault))?;
    }
    None
}

/// Applies to the JSON text the rewrites by which `read` differs from `original`. The rest of the
/// text stays as it was written, whereas serializing a `Value` would round a long number and drop a
/// repeated field.
fn splice(json: &str, read: &Value, original: &Value) -> Option<String> {
    let mut changes = Vec::new();
    let mut parts = vec![(json.trim(), read, original)];
    while let Some((text, read, original)) = parts.pop() {
        match original {
            _ if read == original => {}
            Value::Array(_) => {
                let items = serde_json::from_str::<Vec<&RawValue>>(text).ok()?.into_iter();
                parts.extend(items.enumerate().map(|(n, it)| (it.get(), &read[n], &original[n])));
            }
            Value::Object(_) => {
                let fields = serde_json::from_str::<HashMap<String, &RawValue>>(text).ok()?;
                parts.extend(
                    fields.iter().map(|(name, it)| (it.get(), &read[name], &original[name])),
                );
            }
            _ => changes.push((text, read.to_string())),
        }
    }
    Some(replace(json, changes))
}

fn is_within(path: &Path, field: &[Segment]) -> bool {
    let mut steps = path.iter().map(Segment::to_string);
    field.iter().all(|step| steps.next() == Some(step.to_string()))
}

/// Rewrites the text at or below a path, in every item of each list on the way.
fn rewrite(value: &mut Value, path: &[Segment], reading: Reading) {
    match (path.split_first(), value) {
        (
            Some((Segment::Map { key } | Segment::Enum { variant: key }, rest)),
            Value::Object(fields),
        ) => {
            fields.get_mut(key).into_iter().for_each(|field| rewrite(field, rest, reading));
        }
        (step, Value::Array(items)) => {
            let rest = step.map_or(path, |(_, rest)| rest);
            items.iter_mut().for_each(|item| rewrite(item, rest, reading));
        }
        // Serde gives no path into a flattened struct or a tagged enum.
        (None, Value::Object(fields)) if !fields.keys().any(|name| name.starts_with('$')) => {
            fields.values_mut().for_each(|it| rewrite(it, path, reading))
        }
        (None, value) => {
            if let Some(other) = value.as_str().and_then(reading) {
                *value = other;
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests;
