//! Writing a payload as JSON.
//!
//! `Bson` and `Binary` infer their type from the JSON that they are read from, so `Int64(1250)`
//! would come back as `Int32`, and bytes as a list. Both can read Extended JSON, so such values are
//! written as Extended JSON. An equal value in a field of a plain Rust type must stay plain, but a
//! formatter cannot see which Rust type a value belongs to. So the walk that computes a payload's
//! shape records which values need Extended JSON, in [`BsonValues`].

use std::any::type_name;
use std::io::{self, Write};

use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, Bson};
use serde::Serialize;
use serde_json::ser::{CompactFormatter, Formatter};

use crate::common::failure;

/// Numbers a payload's `i32`s, `i64`s and byte strings in the order in which they are serialized.
#[derive(Default)]
pub(super) struct BsonValues {
    seen: usize,
    /// The positions, in that order, of the values that need Extended JSON.
    extended: Vec<usize>,
}

impl BsonValues {
    pub fn note(&mut self, needs_extended_json: bool) {
        if needs_extended_json {
            self.extended.push(self.seen);
        }
        self.seen += 1;
    }
}

/// Whether `T` is `Bson` or `Binary`, or a reference to one.
pub(super) fn is_bson<T: ?Sized>() -> bool {
    [type_name::<Bson>(), type_name::<Binary>()].contains(&type_name::<T>().trim_start_matches('&'))
}

/// The error names the field at fault.
pub(super) fn write(value: &impl Serialize, values: BsonValues) -> Result<String, String> {
    let mut json = Vec::new();
    let formatter = Extending(BsonValues { seen: 0, ..values });
    if let Err(error) =
        value.serialize(&mut serde_json::Serializer::with_formatter(&mut json, formatter))
    {
        let again =
            serde_path_to_error::serialize(value, &mut serde_json::Serializer::new(io::sink()));
        return Err(again.err().map_or_else(|| error.to_string(), at_field));
    }
    String::from_utf8(json).map_err(|error| error.to_string())
}

/// Formats an error as its field's path and its cause. The path is truncated to leave room for the
/// cause.
pub(super) fn at_field(error: serde_path_to_error::Error<serde_json::Error>) -> String {
    match error.path().iter().len() {
        0 => failure::clip(error.inner()),
        _ => failure::clip(format_args!("{:.200}: {}", error.path().to_string(), error.inner())),
    }
}

/// Replaces parts of JSON text, and leaves the rest as it was written. Each part must be a subslice
/// of `text` itself, and the parts must not overlap.
pub(super) fn replace<'j>(
    text: &'j str,
    parts: impl IntoIterator<Item = (&'j str, String)>,
) -> String {
    let start_of = |part: &str| part.as_ptr().addr() - text.as_ptr().addr();
    let mut parts = Vec::from_iter(parts);
    parts.sort_by_key(|(part, _)| start_of(part));
    let (mut result, mut done) = (String::new(), 0);
    for (part, new) in parts {
        result.extend([&text[done..start_of(part)], &new]);
        done = start_of(part) + part.len();
    }
    result + &text[done..]
}

struct Extending(BsonValues);

impl Extending {
    fn next_is_extended(&mut self) -> bool {
        let number = self.0.seen;
        self.0.seen += 1;
        self.0.extended.binary_search(&number).is_ok()
    }
}

impl Formatter for Extending {
    fn write_i32<W: Write + ?Sized>(&mut self, writer: &mut W, value: i32) -> io::Result<()> {
        if self.next_is_extended() {
            return write!(writer, r#"{{"$numberInt":"{value}"}}"#);
        }
        CompactFormatter.write_i32(writer, value)
    }

    fn write_i64<W: Write + ?Sized>(&mut self, writer: &mut W, value: i64) -> io::Result<()> {
        if self.next_is_extended() {
            return write!(writer, r#"{{"$numberLong":"{value}"}}"#);
        }
        CompactFormatter.write_i64(writer, value)
    }

    fn write_byte_array<W: Write + ?Sized>(
        &mut self,
        writer: &mut W,
        bytes: &[u8],
    ) -> io::Result<()> {
        if self.next_is_extended() {
            // `Binary` writes Extended JSON by itself for every subtype but the generic one, 00.
            let stand_in = Binary { subtype: BinarySubtype::Function, bytes: bytes.into() };
            let mut extended = serde_json::to_value(stand_in)?;
            extended["$binary"]["subType"] = "00".into();
            return write!(writer, "{extended}");
        }
        CompactFormatter.write_byte_array(writer, bytes)
    }
}
