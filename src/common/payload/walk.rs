//! A serializer that walks a value to compute its [`Shape`], check its limits, and find a field
//! that differs from another value.

use std::collections::HashSet;
use std::hash::Hash;

use serde::Serialize;
use serde::ser::{self, Error as _, Serializer};

use super::json::{BsonValues, at_field, is_bson};
use super::shape::{Shape, hash};
use crate::limits;

const COMES_BACK_CHANGED: &str = "it would come back from JSON as another value; look for variants \
    of an untagged enum that are written alike, or a field that is skipped or converted one way only";
const COMES_BACK_AS_NONE: &str = "JSON writes `Some(None)` and `Some(())` as null, which comes back \
    as `None`; use an enum that names the cases";

type Walked<T = Shape> = Result<T, serde_json::Error>;

impl Shape {
    /// Refuses what JSON cannot hold, and names its field.
    pub fn of(value: &impl Serialize) -> Result<Self, String> {
        Ok(Self::with_bson_values(value)?.0)
    }

    pub(super) fn with_bson_values<T: Serialize>(value: &T) -> Result<(Self, BsonValues), String> {
        let mut walk = ShapeWalk::default();
        match walk.shaper().shape_of(value) {
            Ok(shape) => Ok((shape, walk.bson_values)),
            Err(error) => Err(walk.explain(value).unwrap_or_else(|| error.to_string())),
        }
    }
}

/// An error message that names the innermost field of `original` that differs in `decoded`, and the
/// likely cause.
pub(super) fn difference<T: Serialize>(original: &T, decoded: &T) -> String {
    let mut collecting =
        ShapeWalk { search: DifferenceSearch::Collect(HashSet::new()), ..ShapeWalk::default() };
    let mut found = collecting.explain(decoded);
    if let DifferenceSearch::Collect(parts) = collecting.search {
        found = ShapeWalk { search: DifferenceSearch::Expect(parts), ..ShapeWalk::default() }
            .explain(original);
    }
    found.unwrap_or_else(|| COMES_BACK_CHANGED.into())
}

/// The state of one walk over a value.
#[derive(Default)]
struct ShapeWalk {
    bson_values: BsonValues,
    search: DifferenceSearch,
}

/// The search for a difference between two values, by the hashes of their parts.
#[derive(Default)]
enum DifferenceSearch {
    #[default]
    Off,
    Collect(HashSet<u64>),
    /// The walk fails at the first part whose hash is not in this set.
    Expect(HashSet<u64>),
}

impl ShapeWalk {
    fn shaper(&mut self) -> Shaper<'_> {
        Shaper { walk: self, label: 0, depth: 0, is_bson: false }
    }

    /// Walks the value, and returns the error, if any, with its field's path. Tracking paths is
    /// slow, so the first walk does without it.
    fn explain(&mut self, value: &impl Serialize) -> Option<String> {
        serde_path_to_error::serialize(value, self.shaper()).err().map(at_field)
    }
}

/// Takes the shape of one part of a value.
struct Shaper<'w> {
    walk: &'w mut ShapeWalk,
    /// A hash of the part's key or field name.
    label: u64,
    /// How many lists and objects are around it in JSON.
    depth: usize,
    is_bson: bool,
}

impl<'w> Shaper<'w> {
    fn shape_of<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        let Self { label, depth, .. } = *self;
        value.serialize(Shaper { walk: self.walk, label, depth, is_bson: is_bson::<T>() })
    }

    fn nested(self, levels: usize) -> Walked<Self> {
        let depth = self.depth + levels;
        if depth > limits::PAYLOAD_DEPTH {
            return Err(serde_json::Error::custom(format_args!(
                "it is nested more than {} deep; flatten it",
                limits::PAYLOAD_DEPTH
            )));
        }
        Ok(Self { depth, ..self })
    }

    /// Every part's shape passes through here. `cause` is the error message to use if a difference
    /// search does not find the part in the other value.
    fn finish(self, shape: Shape, cause: &str) -> Walked {
        let part = || hash((self.label, shape.unordered));
        match &mut self.walk.search {
            DifferenceSearch::Collect(parts) => {
                parts.insert(part());
            }
            DifferenceSearch::Expect(parts) if !parts.contains(&part()) => {
                return Err(serde_json::Error::custom(cause));
            }
            DifferenceSearch::Expect(_) | DifferenceSearch::Off => {}
        }
        Ok(shape)
    }

    fn leaf(self, tag: &str, value: impl Hash) -> Walked {
        self.finish(Shape::leaf(tag, value), COMES_BACK_CHANGED)
    }

    /// Rejects a number that is not finite, which JSON would silently turn into `null`.
    fn float(self, tag: &str, number: f64) -> Walked {
        if !number.is_finite() {
            return Err(serde_json::Error::custom(format_args!("JSON has no number {number}")));
        }
        self.leaf(tag, number.to_bits())
    }

    fn list(self, name: &str, variant: &str) -> Walked<Parts<'w>> {
        let tag = Shape::leaf(name, variant);
        let own_label = self.label;
        Ok(Parts { shaper: self.nested(1)?, own_label, tag, in_order: true, sum: tag, label: tag })
    }

    fn bag(self, name: &str) -> Walked<Parts<'w>> {
        Ok(Parts { in_order: false, ..self.list(name, "")? })
    }
}

macro_rules! leaves {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(self, value: $type) -> Walked {
            self.leaf(stringify!($type), value)
        }
    )*};
}

impl<'w> Serializer for Shaper<'w> {
    type Ok = Shape;
    type Error = serde_json::Error;
    type SerializeSeq = Parts<'w>;
    type SerializeTuple = Parts<'w>;
    type SerializeTupleStruct = Parts<'w>;
    type SerializeTupleVariant = Parts<'w>;
    type SerializeMap = Parts<'w>;
    type SerializeStruct = Parts<'w>;
    type SerializeStructVariant = Parts<'w>;

    leaves!(
        serialize_bool(bool),
        serialize_char(char),
        serialize_str(&str),
        serialize_i8(i8),
        serialize_i16(i16),
        serialize_u8(u8),
        serialize_u16(u16),
        serialize_u32(u32),
        serialize_u64(u64),
        serialize_i128(i128),
        serialize_u128(u128),
        serialize_unit_struct(&'static str)
    );

    /// `Bson` would read a negative `Int32` back as `Int64`, so it needs Extended JSON.
    fn serialize_i32(self, value: i32) -> Walked {
        self.walk.bson_values.note(self.is_bson && value < 0);
        self.leaf("i32", value)
    }

    /// `Bson` would read an `Int64` from 0 to `i32::MAX` back as `Int32`, so it needs Extended
    /// JSON.
    fn serialize_i64(self, value: i64) -> Walked {
        self.walk.bson_values.note(self.is_bson && (0..=i32::MAX.into()).contains(&value));
        self.leaf("i64", value)
    }

    fn serialize_bytes(self, value: &[u8]) -> Walked {
        self.walk.bson_values.note(self.is_bson);
        let levels = if self.is_bson { 2 } else { 1 };
        self.nested(levels)?.leaf("bytes", value)
    }

    fn serialize_f32(self, value: f32) -> Walked {
        self.float("f32", value.into())
    }

    fn serialize_f64(self, value: f64) -> Walked {
        self.float("f64", value)
    }

    fn serialize_none(self) -> Walked {
        self.leaf("none", ())
    }

    fn serialize_some<T: Serialize + ?Sized>(mut self, value: &T) -> Walked {
        let inner = self.shape_of(value)?;
        let shape = Shape::leaf("some", ()).then(inner);
        let is_null = matches!(self.walk.search, DifferenceSearch::Expect(_))
            && ["none", "unit"].into_iter().any(|tag| inner == Shape::leaf(tag, ()));
        self.finish(shape, if is_null { COMES_BACK_AS_NONE } else { COMES_BACK_CHANGED })
    }

    /// This bypasses `finish`, so that a difference search reports the enclosing `Some`, which is
    /// the real cause.
    fn serialize_unit(self) -> Walked {
        Ok(Shape::leaf("unit", ()))
    }

    fn serialize_unit_variant(self, name: &str, _: u32, variant: &str) -> Walked {
        self.leaf(name, variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(mut self, name: &str, value: &T) -> Walked {
        let shape = Shape::leaf(name, ()).then(self.shape_of(value)?);
        self.finish(shape, COMES_BACK_CHANGED)
    }

    fn serialize_newtype_variant<T>(self, name: &str, _: u32, variant: &str, value: &T) -> Walked
    where
        T: Serialize + ?Sized,
    {
        let mut parts = self.list(name, variant)?;
        parts.add(value)?;
        parts.finish()
    }

    fn serialize_seq(self, _: Option<usize>) -> Walked<Parts<'w>> {
        self.list("seq", "")
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Walked {
        // The collection's type name is the only way to tell that it is unordered.
        let collection = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        let mut parts =
            if collection.ends_with("HashSet") { self.bag("set")? } else { self.list("seq", "")? };
        for item in items {
            parts.add(&item)?;
        }
        parts.finish()
    }

    fn serialize_tuple(self, _: usize) -> Walked<Parts<'w>> {
        self.list("tuple", "")
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Walked<Parts<'w>> {
        self.list(name, "")
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Walked<Parts<'w>> {
        self.nested(1)?.list(name, variant)
    }

    fn serialize_map(self, _: Option<usize>) -> Walked<Parts<'w>> {
        self.bag("map")
    }

    fn serialize_struct(self, name: &str, _: usize) -> Walked<Parts<'w>> {
        self.list(name, "")
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Walked<Parts<'w>> {
        self.nested(1)?.list(name, variant)
    }
}

/// The parts of a compound value, seen so far.
struct Parts<'w> {
    shaper: Shaper<'w>,
    /// The label of the compound value itself.
    own_label: u64,
    tag: Shape,
    in_order: bool,
    sum: Shape,
    /// The hash of the next part's map key or field name.
    label: Shape,
}

impl Parts<'_> {
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked<()> {
        self.shaper.label = self.label.unordered;
        let part = self.label.then(self.shaper.shape_of(value)?);
        self.sum.unordered = self.sum.unordered.wrapping_add(part.unordered);
        self.sum.ordered = if self.in_order {
            hash((self.sum.ordered, part.ordered))
        } else {
            self.sum.ordered.wrapping_add(part.ordered)
        };
        Ok(())
    }

    fn finish(mut self) -> Walked {
        self.shaper.label = self.own_label;
        self.shaper.finish(self.tag.then(self.sum), COMES_BACK_CHANGED)
    }
}

macro_rules! compound {
    ($($trait:ident::$method:ident($($field:ident)?)),*) => {$(
        impl ser::$trait for Parts<'_> {
            type Ok = Shape;
            type Error = serde_json::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($field: &str,)? value: &T) -> Walked<()> {
                $(self.label = Shape::leaf("field", $field);)?
                self.add(value)
            }

            fn end(self) -> Walked {
                self.finish()
            }
        }
    )*};
}

compound!(
    SerializeSeq::serialize_element(),
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(field),
    SerializeStructVariant::serialize_field(field)
);

impl ser::SerializeMap for Parts<'_> {
    type Ok = Shape;
    type Error = serde_json::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Walked<()> {
        self.shaper.label = self.own_label;
        self.label = self.shaper.shape_of(key)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked<()> {
        self.add(value)
    }

    fn end(self) -> Walked {
        self.finish()
    }
}
