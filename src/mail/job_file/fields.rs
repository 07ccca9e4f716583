//! A job file's short values, lists and addresses, in the forms that other programs write.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::mail::Mailbox;

/// A short value as text. Scripts write one as a string or a number, and an absent one as null or "".
#[derive(Default)]
pub(super) struct Scalar(pub Option<String>);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::Null => Ok(Self(None)),
            Value::String(text) => Ok(Self(Some(text).filter(|text| !text.trim().is_empty()))),
            Value::Number(number) => {
                number_as_text(&number).map(|text| Self(Some(text))).ok_or_else(|| {
                    de::Error::custom(
                        "this number has more digits than JSON keeps; put it in quotes",
                    )
                })
            }
            _ => Err(de::Error::custom("it must be text or a number")),
        }
    }
}

/// `3.0` gives `3`. A float too large to be exact gives none, since two ids could round to one.
fn number_as_text(number: &serde_json::Number) -> Option<String> {
    const EXACT_BELOW: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match number.as_f64().filter(|_| number.is_f64()) {
        Some(float) => (float.abs() < EXACT_BELOW).then(|| float.to_string()),
        None => Some(number.to_string()),
    }
}

/// A list, one item by itself, or null. An item's error keeps its cause and its path.
pub(super) struct OneOrList<T>(pub Vec<T>);

impl<T> Default for OneOrList<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Items(PhantomData)).map(Self)
    }
}

struct Items<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string, an object or a list")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
        Ok(vec![T::deserialize(StrDeserializer::new(text))?])
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
        Ok(vec![T::deserialize(MapAccessDeserializer::new(map))?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(items))
    }
}

/// Text, `{name, address}` or `{name, email}`. Blank text is no address.
pub(super) struct AddressField(pub Option<Mailbox>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NamedAddress {
    name: Option<String>,
    #[serde(alias = "email")]
    address: String,
}

impl<'de> Deserialize<'de> for AddressField {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Serde's own words would quote the address.
        let problem = "write an address as text, or as an object of `address` and perhaps `name`";
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self((!text.trim().is_empty()).then(|| text.into()))),
            object @ Value::Object(_) => match NamedAddress::deserialize(object) {
                Ok(it) => Ok(Self(Some((it.name.unwrap_or_default(), it.address).into()))),
                Err(_) => Err(de::Error::custom(problem)),
            },
            _ => Err(de::Error::custom(problem)),
        }
    }
}
