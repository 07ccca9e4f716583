//! Gives a handler the dates, decimals and bytes that plain JSON holds as text.
//!
//! Other languages publish a date as RFC 3339, which most Rust types read. `bson::DateTime` and `SystemTime`
//! each read only a form of their own. So where a payload does not decode, the text at fault is offered in
//! those forms.

use std::time::SystemTime;

use mongodb::bson::{DateTime, Decimal128};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_path_to_error::{Path, Segment};

/// The most fields of one type that are read in another form.
const MAX_FIELDS: usize = 64;

type Reading = fn(&str) -> Option<Value>;

const READINGS: [Reading; 4] = [
    |text| DateTime::parse_rfc3339_str(text).ok().map(|_| json!({ "$date": text })),
    |text| {
        serde_json::to_value(SystemTime::try_from(text.parse::<jiff::Timestamp>().ok()?).ok()?).ok()
    },
    |text| text.parse::<Decimal128>().ok().map(|_| json!({ "$numberDecimal": text })),
    |text| Some(json!({ "$binary": { "base64": text, "subType": "00" } })),
];

/// The error names the field at fault.
pub(crate) fn decode_for_handler<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    super::decode(json)
        .or_else(|problem| serde_json::from_str(json).ok().and_then(reread).ok_or(problem))
}

fn reread<T: DeserializeOwned>(mut payload: Value) -> Option<T> {
    for tries in 0..MAX_FIELDS {
        let fault = match serde_path_to_error::deserialize(&payload) {
            Ok(decoded) => return Some(decoded),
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
        // The entries of a large map would run out of tries one by one.
        let parent = fault.split_last().filter(|_| tries >= MAX_FIELDS / 2);
        payload = parent.and_then(|(_, parent)| fix(parent)).or_else(|| fix(&fault))?;
    }
    None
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
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_large_map_of_dates_is_read() {
        let dates = Value::from_iter((0..200).map(|n| (n.to_string(), "2030-01-31T09:00:00Z")));
        let read: HashMap<String, DateTime> = decode_for_handler(&dates.to_string()).unwrap();
        assert_eq!(read.len(), 200);
    }
}
