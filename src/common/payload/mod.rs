//! Payloads that reach a handler as they were published, or are refused.
//!
//! A payload travels as JSON text. Before it is accepted it is decoded again, and what came back
//! is compared with the original by its [`Shape`]. So `NaN`, `Some(None)` and an untagged enum that
//! decodes as another variant are refused, with no need for `PartialEq`.

mod audit;
pub(crate) mod blank;
mod json;
mod mismatch;
mod readings;
mod shape;
mod walk;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) use self::readings::decode_for_handler;
pub(crate) use self::shape::Shape;
use crate::common::failure;
use crate::limits;

/// A payload that is known to decode to what was encoded.
#[derive(Clone, Debug)]
pub(crate) struct Payload {
    pub json: String,
    shape: Shape,
    shape_of_json: fn(&str) -> Result<Shape, String>,
}

impl Payload {
    /// Encodes `value`, or says why a handler would not get it back.
    pub fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Self, String> {
        // The shape is computed first, since that walk enforces the depth limit and the JSON writer
        // does not.
        let (shape, bson_values) = Shape::with_bson_values(value)?;
        let json = json::write(value, bson_values)?;
        check_size(&json)?;
        let decoded: T = decode(&json).map_err(|problem| {
            format!("{problem}; its `Deserialize` must read the JSON that its `Serialize` writes")
        })?;
        if !shape.same_but_for_order(Shape::of(&decoded)?) {
            return Err(walk::difference(value, &decoded));
        }
        Ok(Self { json, shape, shape_of_json: shape_of_json::<T> })
    }

    /// Takes JSON text as it is, so that no number is rounded.
    pub fn of_json(json: &str) -> Result<Self, String> {
        let json = json.trim();
        check_size(json)?;
        let shape =
            shape_of_json::<Value>(json).map_err(|problem| format!("it is no JSON: {problem}"))?;
        Ok(Self { json: json.into(), shape, shape_of_json: shape_of_json::<Value> })
    }

    /// Whether stored JSON holds the same value, however its maps and sets were iterated.
    pub fn equals(&self, stored: &str) -> bool {
        self.json == stored || (self.shape_of_json)(stored).is_ok_and(|shape| shape == self.shape)
    }
}

fn check_size(json: &str) -> Result<(), String> {
    if json.len() <= limits::PAYLOAD_BYTES {
        return Ok(());
    }
    Err(format!(
        "it has {} bytes as JSON and the limit is {}; store the bulk elsewhere and publish a reference to it",
        json.len(),
        limits::PAYLOAD_BYTES
    ))
}

/// Decodes stored JSON. The error names the field at fault.
pub(crate) fn decode<T: DeserializeOwned>(json: &str) -> Result<T, String> {
    // Tracking the path costs time, so it is done only once there is an error to explain.
    serde_json::from_str(json).map_err(|error| {
        let again = &mut serde_json::Deserializer::from_str(json);
        serde_path_to_error::deserialize::<_, T>(again)
            .map_or_else(failure::clip, |_| failure::clip(error))
    })
}

fn shape_of_json<T: Serialize + DeserializeOwned>(json: &str) -> Result<Shape, String> {
    Shape::of(&decode::<T>(json)?)
}

/// A variant of an enum by its name, in any case. The error lists the names.
#[cfg(any(feature = "bullmq", feature = "dashboard"))]
pub(crate) fn named<T: serde::de::DeserializeOwned>(
    what: &'static str,
    name: &str,
) -> crate::Result<T> {
    let name = format!("{:.64}", name.trim()).to_lowercase();
    serde_json::from_value(name.into())
        .map_err(|error| crate::Error::invalid(what, error.to_string()))
}
