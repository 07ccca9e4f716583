//! The format of a document in the intake: what the validator accepts, and how the document becomes
//! an event.

use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{self, Bson, Document, doc};
use serde_json::Value;
use uuid::Uuid;

use crate::common::clock::Timestamp;
use crate::common::lineage::Label;
use crate::mongo::int;
use crate::store::{
    ArrivedEvent, DocumentId, EventTemplate, IntakeDocument, Moment, Route, StoredSetAside,
};
use crate::{Headers, limits};

/// The field that holds the reason why a document was set aside. It is just `true` if the document
/// is too large to take the reason's text.
pub(super) const SET_ASIDE: &str = "setAside";
/// Marks a document that holds back its key while it is set aside. `HOLDS` and `PARKED` begin with
/// an underscore, so that the validator of format 2 accepts them.
pub(super) const HOLDS: &str = "_holds";
/// Marks a document that waits behind one that is set aside.
pub(super) const PARKED: &str = "_parked";

/// The known fields. Mongoose adds `createdAt` and `updatedAt` if its `timestamps` option is on.
const FIELDS: [&str; 11] = [
    "type",
    "payload",
    "ts",
    "id",
    "key",
    "tenant",
    "subjects",
    "headers",
    SET_ASIDE,
    "createdAt",
    "updatedAt",
];
const DOCUMENT_BYTES: usize = limits::PAYLOAD_BYTES + 2 * limits::HEADER_BYTES;
/// The empty timestamp, which the server replaces with its own time on an insert. An upsert stores
/// it unchanged.
const UNSTAMPED: bson::Timestamp = bson::Timestamp { time: 0, increment: 0 };
/// Every whole number up to this is exact as a double, which is how JavaScript writes it.
const EXACT_DOUBLES: f64 = 9_007_199_254_740_992.0;

/// The intake's validator. It rejects unknown fields, because a misspelt `key` would silently lose
/// the ordering. Fields that begin with an underscore are allowed, for mappers such as Mongoose.
/// Set-up replaces a validator that has another title.
pub(super) fn validator() -> Document {
    let id = doc! {
        "bsonType": ["string", "int", "long", "double", "objectId", "binData", "null"],
        "minLength": 1,
        "maxLength": int(limits::ID_BYTES),
    };
    let schema = doc! {
        "title": "relaybus intake, format 3",
        "required": ["type", "ts"],
        "additionalProperties": false,
        "patternProperties": { "^_": {} },
        "properties": {
            "type": { "bsonType": "string", "pattern": "^[A-Za-z0-9._:-]+$", "maxLength": int(limits::NAME_BYTES) },
            "payload": {},
            "ts": {
                "bsonType": "timestamp",
                "not": { "enum": [UNSTAMPED] },
                "description": "insert Timestamp(0, 0), which the server replaces; an upsert does not get the server's time",
            },
            "id": id.clone(),
            "key": id.clone(),
            "tenant": id.clone(),
            "subjects": { "bsonType": ["array", "null"], "maxItems": int(limits::SUBJECTS), "items": id },
            "headers": {
                "bsonType": ["object", "null"],
                "maxProperties": int(limits::HEADERS),
                "additionalProperties": { "bsonType": "string" },
            },
            "createdAt": {},
            "updatedAt": {},
            SET_ASIDE: { "bsonType": ["string", "bool", "null"] },
        },
    };
    let fits = doc! { "$expr": { "$lte": [{ "$bsonSize": "$$ROOT" }, int(DOCUMENT_BYTES)] } };
    // A document with a worker's marks is exempt from the size limit, so that even the largest
    // document can be marked.
    let is_marked = [SET_ASIDE, HOLDS, PARKED].map(|mark| doc! { mark: { "$exists": true } });
    doc! { "$jsonSchema": schema, "$or": Vec::from_iter([fits].into_iter().chain(is_marked)) }
}

/// Parses a document whose size is `bytes`. It checks every rule of the validator again, since the
/// validator may be missing or outdated.
pub(super) fn read(id: DocumentId, document: Document, bytes: usize) -> IntakeDocument {
    IntakeDocument {
        route: route_of(document.get("key"), &id),
        id,
        bytes,
        is_unreadable: false,
        event: event_of(document, bytes),
    }
}

/// Reads the envelope of a document that has been set aside.
pub(super) fn read_set_aside(id: DocumentId, envelope: &Document) -> StoredSetAside {
    let has_no_room = envelope.get_bool(SET_ASIDE).is_ok_and(|flag| flag);
    let reason = match envelope.get_str(SET_ASIDE) {
        Ok(reason) => reason,
        Err(_) if has_no_room => {
            "it is too large; store the bulk elsewhere, and name it in the payload"
        }
        Err(_) => "it was inserted with the field `setAside`; leave that out",
    };
    let key = key_of(envelope.get("key"));
    StoredSetAside {
        id,
        event_type: envelope
            .get_str("type")
            .ok()
            .filter(|it| it.len() <= limits::NAME_BYTES)
            .map(Into::into),
        at: Some(moment_of(envelope.get("ts")).at).filter(|at| at.0 > 0),
        reason: crate::common::failure::clip(reason),
        holds_key: key.is_some()
            && (has_no_room || envelope.get_bool(HOLDS).is_ok_and(|flag| flag)),
        key,
    }
}

/// A document whose key is missing or malformed is routed by its id, like an event without a key.
pub(super) fn route_of(key: Option<&Bson>, id: &DocumentId) -> Route {
    Route::of(key_of(key).as_deref(), id.as_str())
}

pub(super) fn key_of(stored: Option<&Bson>) -> Option<String> {
    name_of(stored, "key").ok()?.filter(|key| (1..=limits::ID_BYTES).contains(&key.len()))
}

/// Converts a timer's date or an intake document's `ts`. A value of any other type gives the zero
/// moment, which sorts first.
pub(super) fn moment_of(stored: Option<&Bson>) -> Moment {
    match stored {
        Some(Bson::DateTime(time)) => Timestamp(time.timestamp_millis()).into(),
        Some(Bson::Timestamp(ts)) => {
            Moment { at: Timestamp(1000 * i64::from(ts.time)), increment: ts.increment }
        }
        _ => Moment::default(),
    }
}

fn event_of(mut document: Document, bytes: usize) -> Result<ArrivedEvent, String> {
    if let Some(field) =
        document.keys().find(|it| !it.starts_with('_') && !FIELDS.contains(&it.as_str()))
    {
        return Err(format!(
            "the field {field:.64?} is unknown; use `type`, `payload`, `ts`, `id`, `key`, `tenant`, `subjects` and `headers`"
        ));
    }
    let ts =
        document.get_timestamp("ts").map_err(|_| "`ts` is no timestamp; insert Timestamp(0, 0)")?;
    if ts == UNSTAMPED {
        return Err("`ts` is zero, as an upsert leaves it, so its order is unknown; insert documents instead. \
                    To adopt this one before the others of its key, set `ts` to Timestamp(0, 1)"
            .into());
    }
    // A repaired document still has the marks that a worker gave it.
    let marks = [HOLDS, PARKED].into_iter().filter(|mark| document.contains_key(mark));
    if bytes > DOCUMENT_BYTES + marks.map(|mark| mark.len() + 3).sum::<usize>() {
        return Err(format!(
            "it has {bytes} bytes, and at most {DOCUMENT_BYTES} are allowed; store the bulk elsewhere"
        ));
    }
    // Mongoose leaves out a payload that is empty.
    let payload = document.remove("payload").unwrap_or_else(|| Document::new().into());
    Ok(ArrivedEvent {
        event_type: document
            .get_str("type")
            .map_err(|_| "`type` is no text; name the event")?
            .into(),
        id: name_of(document.get("id"), "id")?,
        key: name_of(document.get("key"), "key")?,
        tenant: name_of(document.get("tenant"), "tenant")?,
        subjects: subjects_of(document.get("subjects"))?,
        headers: headers_of(document.remove("headers").unwrap_or_default())?,
        payload: plain(payload)
            .map_err(|problem| format!("`payload` holds {problem}"))?
            .to_string(),
    })
}

/// Reads as much as possible of a document, even a malformed one. The flag says whether the result
/// holds everything that the document would publish.
pub(super) fn read_contents(mut document: Document) -> (EventTemplate, bool) {
    let payload = document.remove("payload");
    let headers = headers_of(document.remove("headers").unwrap_or_default());
    let json = payload.clone().map(plain);
    let is_whole = headers.is_ok() && document.get(SET_ASIDE).is_none_or(|it| *it == Bson::Null);
    let is_whole = is_whole && json.as_ref().is_none_or(Result::is_ok);
    let json = json.and_then(Result::ok).or_else(|| serde_json::to_value(payload?).ok());
    let subjects = match document.get("subjects") {
        Some(Bson::Array(subjects)) => subjects.iter().filter_map(|it| key_of(Some(it))).collect(),
        other => Vec::from_iter(key_of(other)),
    };
    let event = EventTemplate {
        event_type: document.get_str("type").unwrap_or_default().into(),
        key: key_of(document.get("key")).unwrap_or_default(),
        tenant: key_of(document.get("tenant")),
        headers: headers.unwrap_or_default(),
        payload: json.unwrap_or_default().to_string(),
        lineage: subjects.iter().map(|it| Label::Subject.of(it)).collect(),
        ..EventTemplate::default()
    };
    (event, is_whole)
}

fn subjects_of(stored: Option<&Bson>) -> Result<Vec<String>, String> {
    match stored.unwrap_or(&Bson::Null) {
        Bson::Null => Ok(Vec::new()),
        Bson::Array(ids) => {
            ids.iter().filter_map(|id| name_of(Some(id), "subjects").transpose()).collect()
        }
        _ => Err("`subjects` is no list; write even a single id as one".into()),
    }
}

/// An id in any of the forms that drivers write, as the text that Rust would print for it.
fn name_of(stored: Option<&Bson>, field: &str) -> Result<Option<String>, String> {
    let name = match stored.unwrap_or(&Bson::Null) {
        Bson::Null => return Ok(None),
        Bson::String(text) => Some(text.clone()),
        Bson::Int32(number) => Some(number.to_string()),
        Bson::Int64(number) => Some(number.to_string()),
        Bson::Double(number) => whole(*number).map(|number| number.to_string()),
        Bson::ObjectId(id) => Some(id.to_hex()),
        Bson::Binary(it) if it.subtype == BinarySubtype::Uuid => {
            Uuid::from_slice(&it.bytes).ok().map(|id| id.to_string())
        }
        Bson::Binary(it) if it.subtype == BinarySubtype::UuidOld => {
            return Err(format!(
                "`{field}` is a UUID of the legacy subtype 3, whose byte order differs from driver to driver; \
                 set the driver's `uuidRepresentation` to `standard`, or write it as text"
            ));
        }
        _ => None,
    };
    let problem =
        || format!("`{field}` is no text, whole number, ObjectId or UUID; write it as text");
    name.map(Some).ok_or_else(problem)
}

/// Every BSON value that `name_of` reads as this name: the string, and any equivalent integer,
/// `ObjectId` or UUID.
pub(super) fn forms_of(name: &str) -> Vec<Bson> {
    let others = [
        name.parse().ok().map(Bson::Int64),
        name.parse().ok().map(Bson::ObjectId),
        name.parse().ok().map(crate::mongo::binary),
    ];
    // `007` parses as the number 7, which is another name.
    let is_this_name = |form: &Bson| key_of(Some(form)).is_some_and(|read| read == name);
    [name.into()].into_iter().chain(others.into_iter().flatten().filter(is_this_name)).collect()
}

fn whole(number: f64) -> Option<i64> {
    (number.fract() == 0.0 && number.abs() <= EXACT_DOUBLES).then_some(number as i64)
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

/// Converts BSON to plain JSON, without Extended JSON, so that any language can read it.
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
        Bson::Double(number) if number.is_finite() => {
            whole(number).map_or(number.into(), Into::into)
        }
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
