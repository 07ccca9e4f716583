//! A hash of everything that a value tells serde about itself.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Serialize;
use serde::ser::{self, Serializer};

/// Two hashes of a value. The order of a map's entries counts in neither.
///
/// Shapes are compared within one process and never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// The order of a sequence counts, unless it is a `HashSet`.
    ordered: u64,
    /// No order counts. Serde cannot tell a set from a list, and decoding reorders only sets.
    unordered: u64,
}

type Outcome<T = Shape> = Result<T, serde_json::Error>;

impl Shape {
    pub fn of(value: &impl Serialize) -> Result<Self, String> {
        let with_path = |_| serde_path_to_error::serialize(value, Shaper);
        value.serialize(Shaper).or_else(with_path).map_err(crate::failure::clip)
    }

    pub fn same_but_for_order(self, other: Self) -> bool {
        self.unordered == other.unordered
    }

    fn leaf(tag: &str, value: impl Hash) -> Self {
        let hash = hash((tag, value));
        Self { ordered: hash, unordered: hash }
    }

    fn then(self, next: Self) -> Self {
        Self {
            ordered: hash((self.ordered, next.ordered)),
            unordered: hash((self.unordered, next.unordered)),
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// JSON would turn any other number into `null` without a word.
fn finite(number: f64) -> Outcome<()> {
    let problem = || ser::Error::custom(format_args!("JSON has no number {number}"));
    number.is_finite().then_some(()).ok_or_else(problem)
}

struct Shaper;

macro_rules! leaves {
    ($($method:ident($type:ty)),*) => {$(
        fn $method(self, value: $type) -> Outcome {
            Ok(Shape::leaf(stringify!($type), value))
        }
    )*};
}

impl Serializer for Shaper {
    type Ok = Shape;
    type Error = serde_json::Error;
    type SerializeSeq = Parts;
    type SerializeTuple = Parts;
    type SerializeTupleStruct = Parts;
    type SerializeTupleVariant = Parts;
    type SerializeMap = Parts;
    type SerializeStruct = Parts;
    type SerializeStructVariant = Parts;

    leaves!(
        serialize_bool(bool),
        serialize_char(char),
        serialize_str(&str),
        serialize_bytes(&[u8]),
        serialize_i8(i8),
        serialize_i16(i16),
        serialize_i32(i32),
        serialize_i64(i64),
        serialize_u8(u8),
        serialize_u16(u16),
        serialize_u32(u32),
        serialize_u64(u64),
        serialize_i128(i128),
        serialize_u128(u128),
        serialize_unit_struct(&'static str)
    );

    fn serialize_f32(self, value: f32) -> Outcome {
        finite(value.into()).map(|()| Shape::leaf("f32", value.to_bits()))
    }

    fn serialize_f64(self, value: f64) -> Outcome {
        finite(value).map(|()| Shape::leaf("f64", value.to_bits()))
    }

    fn serialize_none(self) -> Outcome {
        Ok(Shape::leaf("none", ()))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Outcome {
        Ok(Shape::leaf("some", ()).then(value.serialize(self)?))
    }

    fn serialize_unit(self) -> Outcome {
        Ok(Shape::leaf("unit", ()))
    }

    fn serialize_unit_variant(self, name: &str, _: u32, variant: &str) -> Outcome {
        Ok(Shape::leaf(name, variant))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Outcome {
        Ok(Shape::leaf(name, ()).then(value.serialize(self)?))
    }

    fn serialize_newtype_variant<T>(self, name: &str, _: u32, variant: &str, value: &T) -> Outcome
    where
        T: Serialize + ?Sized,
    {
        Ok(Shape::leaf(name, variant).then(value.serialize(self)?))
    }

    fn serialize_seq(self, _: Option<usize>) -> Outcome<Parts> {
        Ok(Parts::list("seq", ""))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Outcome {
        // The collection's own name is the only sign that its order means nothing.
        let collection = std::any::type_name::<I>().split('<').next().unwrap_or_default();
        let mut parts = if collection.ends_with("HashSet") {
            Parts::bag("set")
        } else {
            Parts::list("seq", "")
        };
        for item in items {
            parts.add(item.serialize(Shaper)?);
        }
        Ok(parts.shape())
    }

    fn serialize_tuple(self, _: usize) -> Outcome<Parts> {
        Ok(Parts::list("tuple", ""))
    }

    fn serialize_tuple_struct(self, name: &str, _: usize) -> Outcome<Parts> {
        Ok(Parts::list(name, ""))
    }

    fn serialize_tuple_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Outcome<Parts> {
        Ok(Parts::list(name, variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Outcome<Parts> {
        Ok(Parts::bag("map"))
    }

    fn serialize_struct(self, name: &str, _: usize) -> Outcome<Parts> {
        Ok(Parts::list(name, ""))
    }

    fn serialize_struct_variant(
        self,
        name: &str,
        _: u32,
        variant: &str,
        _: usize,
    ) -> Outcome<Parts> {
        Ok(Parts::list(name, variant))
    }
}

/// The parts of a compound value, seen so far.
struct Parts {
    tag: Shape,
    in_order: bool,
    sum: Shape,
    /// What the next part is bound to: its key or its field's name.
    label: Shape,
}

impl Parts {
    fn list(name: &str, variant: &str) -> Self {
        let tag = Shape::leaf(name, variant);
        Self { tag, in_order: true, sum: tag, label: tag }
    }

    fn bag(name: &str) -> Self {
        Self { in_order: false, ..Self::list(name, "") }
    }

    fn add(&mut self, part: Shape) {
        let part = self.label.then(part);
        self.sum.unordered = self.sum.unordered.wrapping_add(part.unordered);
        self.sum.ordered = if self.in_order {
            hash((self.sum.ordered, part.ordered))
        } else {
            self.sum.ordered.wrapping_add(part.ordered)
        };
    }

    fn shape(self) -> Shape {
        self.tag.then(self.sum)
    }
}

macro_rules! compound {
    ($($trait:ident::$method:ident($($field:ident)?)),*) => {$(
        impl ser::$trait for Parts {
            type Ok = Shape;
            type Error = serde_json::Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $($field: &str,)? value: &T) -> Outcome<()> {
                $(self.label = Shape::leaf("field", $field);)?
                value.serialize(Shaper).map(|part| self.add(part))
            }

            fn end(self) -> Outcome {
                Ok(self.shape())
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

impl ser::SerializeMap for Parts {
    type Ok = Shape;
    type Error = serde_json::Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Outcome<()> {
        key.serialize(Shaper).map(|key| self.label = key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Outcome<()> {
        value.serialize(Shaper).map(|part| self.add(part))
    }

    fn end(self) -> Outcome {
        Ok(self.shape())
    }
}
