//! The `_id` of a document that another program may have written.

use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Bson, Document, doc};
use uuid::Uuid;

use crate::limits;

/// An `_id` of any BSON type, as text that can be parsed back into the value. The common types look
/// as they do in the MongoDB shell.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DocumentId(String);

impl DocumentId {
    /// The longest text that represents an `_id` directly.
    pub const MAX_BYTES: usize = 2 * limits::ID_BYTES;

    /// Returns `None` if the text would be too long. Such an `_id` is identified by its
    /// [hash](Self::of_hash).
    pub fn of(id: &Bson) -> Option<Self> {
        let text = match id {
            Bson::String(text) => return Some(Self::of_text(text)).filter(Self::is_short),
            Bson::Int32(number) => number.to_string(),
            Bson::Int64(number) => number.to_string(),
            Bson::ObjectId(id) => format!("ObjectId(\"{id}\")"),
            Bson::Binary(it) if it.subtype == BinarySubtype::Uuid && it.bytes.len() == 16 => {
                format!("UUID(\"{}\")", Uuid::from_slice(&it.bytes).ok()?)
            }
            other => {
                let mut bytes = Vec::new();
                doc! { "": other }.to_writer(&mut bytes).ok()?;
                format!("bson:{}", hex::encode(bytes))
            }
        };
        Some(Self(text)).filter(Self::is_short)
    }

    pub fn of_text(id: &str) -> Self {
        Self(serde_json::Value::from(id).to_string())
    }

    /// For an `_id` that cannot be read, such as a text of invalid UTF-8. The server computes the hash.
    pub fn of_hash(hash: i64) -> Self {
        Self(format!("hash:{hash}"))
    }

    /// The inverse of [`as_str`](Self::as_str).
    pub fn as_written(text: &str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hash(&self) -> Option<i64> {
        self.0.strip_prefix("hash:")?.parse().ok()
    }

    pub fn value(&self) -> Option<Bson> {
        let within = |name: &str| {
            let argument = self.0.strip_prefix(name)?.strip_prefix('(')?.strip_suffix(')')?;
            Some(argument.trim_matches(['"', '\'']))
        };
        if let Some(id) = within("ObjectId") {
            id.parse().ok().map(Bson::ObjectId)
        } else if let Some(id) = within("UUID") {
            id.parse().ok().map(crate::mongo::binary)
        } else if let Some(digits) = self.0.strip_prefix("bson:") {
            Document::from_reader(&hex::decode(digits).ok()?[..]).ok()?.remove("")
        } else if self.0.starts_with('"') {
            serde_json::from_str(&self.0).ok().map(Bson::String)
        } else {
            self.0.parse().ok().map(Bson::Int64)
        }
    }

    fn is_short(&self) -> bool {
        self.0.len() <= Self::MAX_BYTES
    }
}

#[cfg(test)]
mod tests {
    use mongodb::bson::oid::ObjectId;

    use super::*;

    #[test]
    fn the_text_of_an_id_leads_back_to_it() {
        let ids = [
            Bson::Int64(-7),
            "7".into(),
            "hash:7 \"quoted\"".into(),
            ObjectId::new().into(),
            crate::mongo::binary(Uuid::from_u128(7)),
            1.5.into(),
            doc! { "shop": 1, "order": "a" }.into(),
            Bson::Null,
        ];
        for id in ids {
            let text = DocumentId::of(&id).unwrap();
            assert_eq!((text.value(), text.hash()), (Some(id), None), "{text:?}");
        }
        assert_eq!(DocumentId::of(&"x".repeat(2000).into()), None);
        assert_eq!(
            (DocumentId::of_hash(-7).value(), DocumentId::of_hash(-7).hash()),
            (None, Some(-7))
        );
    }
}
