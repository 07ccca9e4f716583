//! A [versioned](crate::common::versioned) document in MongoDB.

use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{READ_TIME, decode, encode};
use crate::{Error, Result};

/// Where one such document is. It comes into being with its first change.
#[derive(Clone)]
pub(crate) struct VersionedDocument {
    pub collection: Collection<Document>,
    pub id: String,
}

impl VersionedDocument {
    /// Reads it. A caller in a transaction passes its session, because a transaction must not wait
    /// for a second connection.
    pub async fn read<T: DeserializeOwned>(self, session: Option<&mut ClientSession>) -> Result<T> {
        let query = self.collection.find_one(doc! { "_id": &self.id }).max_time(READ_TIME);
        let stored = match session {
            Some(session) => query.session(session).await?,
            None => query.await?,
        };
        decode(stored.unwrap_or_default()).map_err(|problem| Error::Schema {
            problem: format!(
                "the document `{}` in `{}` cannot be read ({problem}); correct it",
                self.id,
                self.collection.name()
            ),
        })
    }

    /// Stores the fields of `value` unless the document has reached `revision`, and says whether it
    /// did. Other fields stay as they are.
    pub async fn replace(self, revision: i64, value: impl Serialize) -> Result<bool> {
        let blank = doc! { "$setOnInsert": { "revision": 0_i64 } };
        self.collection.update_one(doc! { "_id": &self.id }, blank).upsert(true).await?;
        let behind = doc! { "_id": &self.id, "revision": { "$not": { "$gte": revision } } };
        let replaced = self.collection.update_one(behind, doc! { "$set": encode(&value)? });
        Ok(replaced.await?.matched_count == 1)
    }
}
