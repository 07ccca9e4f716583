//! The crate's own values as BSON.

use std::fmt;

use mongodb::bson::{self, Bson, Document, doc, spec::BinarySubtype};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use uuid::Uuid;

use super::int;
use crate::common::clock::Timestamp;
use crate::common::failure::FAILURES_KEPT;
use crate::{Error, Failure, Rate};

impl From<Timestamp> for Bson {
    fn from(time: Timestamp) -> Self {
        Self::DateTime(bson::DateTime::from_millis(time.0))
    }
}

impl From<Rate> for Bson {
    fn from(rate: Rate) -> Self {
        let micros = i64::try_from(rate.period().as_micros()).unwrap_or(i64::MAX);
        doc! { "starts": i64::from(rate.starts()), "periodMicros": micros }.into()
    }
}

/// RFC 3339, in UTC.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = bson::DateTime::from_millis(Self::NEVER.min(*self).0);
        f.pad(&time.try_to_rfc3339_string().unwrap_or_default())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        bson::DateTime::from_millis(self.0).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bson::DateTime::deserialize(deserializer).map(|time| Self(time.timestamp_millis()))
    }
}

/// A UUID as binary, the same under either major version of `bson`.
pub(crate) fn binary(id: Uuid) -> Bson {
    bson::Binary { subtype: BinarySubtype::Uuid, bytes: id.as_bytes().to_vec() }.into()
}

/// Reads a field that [`binary`] has written.
pub(crate) fn stored_uuid<'de, D: Deserializer<'de>>(field: D) -> Result<Uuid, D::Error> {
    bson::Uuid::deserialize(field).map(uuid_of)
}

pub(crate) fn optional_uuid<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Uuid>, D::Error> {
    Ok(Option::deserialize(field)?.map(uuid_of))
}

pub(crate) fn uuid_list<'de, D: Deserializer<'de>>(field: D) -> Result<Vec<Uuid>, D::Error> {
    Ok(Vec::deserialize(field)?.into_iter().map(uuid_of).collect())
}

pub(crate) fn uuid_of(id: bson::Uuid) -> Uuid {
    Uuid::from_bytes(id.bytes())
}

/// An integer of either width.
pub(crate) fn integer(value: &Bson) -> Option<i64> {
    value.as_i64().or(value.as_i32().map(i64::from))
}

/// A [`Failure`] as stored.
#[derive(Deserialize)]
pub(crate) struct FailureDocument {
    code: String,
    message: String,
    at: Timestamp,
}

impl From<FailureDocument> for Failure {
    fn from(FailureDocument { code, message, at }: FailureDocument) -> Self {
        Self { code, message, at: at.into() }
    }
}

pub(crate) fn optional_failure<'de, D: Deserializer<'de>>(
    field: D,
) -> Result<Option<Failure>, D::Error> {
    Ok(Option::<FailureDocument>::deserialize(field)?.map(Into::into))
}

pub(crate) fn failure_document(Failure { code, message, at }: &Failure) -> Document {
    doc! { "code": code, "message": message, "at": Timestamp::from(*at) }
}

/// The operand of a `$push` that adds a failure to `failures` and keeps the latest few.
pub(crate) fn push_failure(failure: &Failure) -> Document {
    doc! { "failures": { "$each": [failure_document(failure)], "$slice": -int(FAILURES_KEPT) } }
}

/// Encodes a value of the crate's own, in the same way under either major version of `bson`.
pub(crate) fn encode(value: &impl Serialize) -> crate::Result<Bson> {
    value
        .serialize(bson::Serializer::new())
        .map_err(|error| Error::invalid("stored value", error.to_string()))
}

/// Decodes a document field by field. It leaves out each field that is broken BSON, as with invalid
/// UTF-8, and all that follow a broken name.
pub(crate) fn readable_fields(raw: &bson::RawDocument) -> Document {
    let fields = raw.iter_elements().map_while(|element| element.ok());
    let read =
        fields.filter_map(|it| Some((it.key().to_string(), it.value().ok()?.try_into().ok()?)));
    read.collect()
}

/// Decodes a document. The error names the field at fault.
pub(crate) fn decode<T: DeserializeOwned>(document: Document) -> Result<T, String> {
    serde_path_to_error::deserialize(bson::Deserializer::new(document.into()))
        .map_err(crate::common::failure::clip)
}

/// Decodes the readable fields of a corrupt document, and returns a message that names the other
/// fields. `stand_ins` has a placeholder for each field that `T` requires.
pub(crate) fn decode_readable<T: DeserializeOwned>(
    document: Document,
    stand_ins: &Document,
) -> Result<(T, String), String> {
    let missing = stand_ins.keys().filter(|field| !document.contains_key(field));
    let mut unreadable = Vec::from_iter(missing.cloned());
    let mut readable = stand_ins.clone();
    for (field, value) in document {
        let mut trial = stand_ins.clone();
        trial.insert(&field, value.clone());
        if decode::<T>(trial).is_ok() {
            readable.insert(field, value);
        } else {
            unreadable.push(field);
        }
    }
    Ok((decode(readable)?, format!("these fields cannot be read: {}", unreadable.join(", "))))
}
