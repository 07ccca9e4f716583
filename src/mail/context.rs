//! A template's values as the JSON that a job stores.

use std::io;

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Map, Serializer, Value};

use crate::common::failure;
use crate::common::payload::Shape;
use crate::{Error, Result};

/// The deepest nesting of a template's values. It is well below the JSON parser's recursion limit,
/// so stored values can always be read back.
pub(super) const MAX_DEPTH: usize = 64;

pub(super) fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} deep")
}

pub(super) fn to_map(context: &impl Serialize) -> Result<Map<String, Value>> {
    let invalid = |problem: String| Error::invalid("context", problem);
    // First, because the steps below recurse without a limit.
    if is_too_deep(context) {
        return Err(invalid(too_deep()));
    }
    // This refuses a NaN, which JSON would turn into null.
    Shape::of(context).map_err(invalid)?;
    let mut json = serde_json::to_value(context).map_err(|error| invalid(failure::clip(error)))?;
    // So that the same values make the same mail, whatever order a map had.
    json.sort_all_objects();
    match json {
        Value::Object(values) => Ok(values),
        Value::Null => Ok(Map::new()),
        _ => Err(invalid("it must be a struct or a map, whose fields the template names".into())),
    }
}

fn is_too_deep(context: &impl Serialize) -> bool {
    let mut serializer = Serializer::with_formatter(io::sink(), Depth(0));
    context.serialize(&mut serializer).is_err_and(|error| error.is_io())
}

/// Counts the open lists and maps, and stops the serializer at the limit.
struct Depth(usize);

impl Formatter for Depth {
    fn begin_array<W: io::Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.0 += 1;
        if self.0 > MAX_DEPTH { Err(io::ErrorKind::InvalidInput.into()) } else { Ok(()) }
    }

    fn end_array<W: io::Write + ?Sized>(&mut self, _: &mut W) -> io::Result<()> {
        self.0 -= 1;
        Ok(())
    }

    fn begin_object<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.begin_array(writer)
    }

    fn end_object<W: io::Write + ?Sized>(&mut self, writer: &mut W) -> io::Result<()> {
        self.end_array(writer)
    }
}
