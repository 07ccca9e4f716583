//! The form of a document in the intake: what the server lets in, and how it becomes an event.

use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Bson, Document, doc};
use serde_json::Value;
use uuid::Uuid;

use crate::common::clock::Timestamp;
use crate::mongo::int;
use crate::store::{Arrival, ArrivedEvent};
use crate::{Headers, limits};

/// The field that holds the reason why a document was set aside.
pub(super) const SET_ASIDE: &str = "setAside";
/// How many of those reasons a count brings.
pub(super) const REASONS_SHOWN: usize = 20;
const FIELDS: [&str; 8] = ["type", "payload", "ts", "id", "key", "tenant", "headers", SET_ASIDE];
/// Every whole number up to this is exact as a double, which is how JavaScript writes it.
const EXACT_DOUBLES: f64 = 9_007_199_254_740_992.0;

/// A misspelt `key` would lose the order in silence, so no unknown field gets in. Those that begin with an
/// underscore belong to mappers such as Mongoose.
pub(super) fn validator() -> Document {
    let id = doc! {
        "bsonType": ["string", "int", "long", "double", "objectId", "binData", "null"],
        "minLength": 1,
        "maxLength": int(limits::ID_BYTES),
    };
    let schema = doc! {
        "required": ["type", "payload", "ts"],
        "additionalProperties": false,
        "patternProperties": { "^_": {} },
        "properties": {
            "type": { "bsonType": "string", "pattern": "^[A-Za-z0-9._:-]+$", "maxLength": int(limits::NAME_BYTES) },
            "payload": {},
            "ts": { "bsonType": "timestamp", "description": "write Timestamp(0, 0), which the server replaces" },
            "id": id.clone(),
            "key": id.clone(),
            "tenant": id,
            "headers": {
                "bsonType": ["object", "null"],
                "maxProperties": int(limits::HEADERS),
                "additionalProperties": { "bsonType": "string" },
            },
            SET_ASIDE: { "bsonType": "string" },
        },
    };
    let most_bytes = int(limits::PAYLOAD_BYTES + 2 * limits::HEADER_BYTES);
    let fits = doc! { "$expr": { "$lte": [{ "$bsonSize": "$$ROOT" }, most_bytes] } };
    // Its reason must find room in the largest document too.
    doc! { "$jsonSchema": schema, "$or": [fits, { SET_ASIDE: { "$exists": true } }] }
}

pub(super) fn read(mut document: Document) -> Arrival {
    let seconds = document.get_timestamp("ts").map_or(0, |ts| ts.time);
    Arrival {
        id: document.remove("_id").unwrap_or_default(),
        stored_key: document.get("key").cloned().unwrap_or_default(),
        at: Timestamp(1000 * i64::from(seconds)),
        event: event_of(document),
    }
}

fn event_of(mut document: Document) -> Result<ArrivedEvent, String> {
    if let Some(field) =
        document.keys().find(|it| !it.starts_with('_') && !FIELDS.contains(&it.as_str()))
    {
        return Err(format!(
            "the field {field:.64?} is unknown; use `type`, `payload`, `ts`, `id`, `key`, `tenant` and `headers`"
        ));
    }
    document.get_timestamp("ts").map_err(|_| "`ts` is no timestamp; write Timestamp(0, 0)")?;
    let payload = document.remove("payload").ok_or("`payload` is missing; write {} for none")?;
    Ok(ArrivedEvent {
        event_type: document
            .get_str("type")
            .map_err(|_| "`type` is no text; name the event")?
            .into(),
        id: name_in(&document, "id")?,
        key: name_in(&document, "key")?,
        tenant: name_in(&document, "tenant")?,
        headers: headers_of(document.remove("headers").unwrap_or_default())?,
        payload: plain(payload)
            .map_err(|problem| format!("`payload` holds {problem}"))?
            .to_string(),
    })
}

/// An id in any of the forms that drivers write, as the text that Rust would print for it.
fn name_in(document: &Document, field: &str) -> Result<Option<String>, String> {
    let value = document.get(field).cloned().unwrap_or_default();
    let is_bytes = matches!(&value, Bson::Binary(it) if it.subtype != BinarySubtype::Uuid);
    match plain(value) {
        Ok(Value::Null) => Ok(None),
        Ok(Value::String(text)) if !is_bytes => Ok(Some(text)),
        Ok(Value::Number(number)) if !number.is_f64() => Ok(Some(number.to_string())),
        _ => Err(format!("`{field}` is no text, whole number, ObjectId or UUID; write it as text")),
    }
}

/// The values that `name_in` reads as this text.
pub(super) fn forms_of(name: &str) -> Vec<Bson> {
    let forms = [
        Some(name.into()),
        name.parse().ok().map(Bson::Int64),
        name.parse().ok().map(Bson::ObjectId),
        name.parse().ok().map(crate::mongo::binary),
    ];
    forms.into_iter().flatten().collect()
}

fn headers_of(headers: Bson) -> Result<Headers, &'static str> {
    const PROBLEM: &str = "`headers` is no document of texts; write each value as text";
    let text = |(name, value): (String, Bson)| Ok((name, value.as_str().ok_or(PROBLEM)?.into()));
    match headers {
        Bson::Null => Ok(Headers::new()),
        Bson::Document(headers) => headers.into_iter().map(text).collect(),
        _ => Err(PROBLEM),
    }
}

/// As JSON that any language reads.
fn plain(value: Bson) -> Result<Value, String> {
    Ok(match value {
        Bson::Document(fields) => {
            let fields = fields.into_iter().map(|(name, value)| Ok((name, plain(value)?)));
            Value::Object(fields.collect::<Result<_, String>>()?)
        }
        Bson::Array(items) => Value::Array(items.into_iter().map(plain).collect::<Result<_, _>>()?),
        Bson::Null | Bson::Undefined => Value::Null,
        Bson::Boolean(flag) => flag.into(),
        Bson::String(text) => text.into(),
        Bson::Int32(number) => number.into(),
        Bson::Int64(number) => number.into(),
        Bson::Double(number) if number.fract() == 0.0 && number.abs() <= EXACT_DOUBLES => {
            (number as i64).into()
        }
        Bson::Double(number) if number.is_finite() => number.into(),
        Bson::Double(number) => {
            return Err(format!("{number}, which JSON cannot; write null or text"));
        }
        Bson::Decimal128(number) => number.to_string().into(),
        Bson::ObjectId(id) => id.to_hex().into(),
        Bson::DateTime(time) => {
            time.try_to_rfc3339_string().map_err(|_| "a date beyond the years 0 to 9999")?.into()
        }
        Bson::Binary(binary) => match Uuid::from_slice(&binary.bytes) {
            Ok(id) if binary.subtype == BinarySubtype::Uuid => id.to_string().into(),
            _ => serde_json::to_value(mongodb::bson::Binary {
                subtype: BinarySubtype::Function,
                ..binary
            })
            .map_or(Value::Null, |mut extended| extended["$binary"]["base64"].take()),
        },
        other => {
            return Err(format!(
                "a value of the type {:?}, which JSON lacks; write it as text",
                other.element_type()
            ));
        }
    })
}
