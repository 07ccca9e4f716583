//! Where the stored retention is.

use mongodb::bson::doc;

use super::MongoStore;
use crate::Result;
use crate::common::retention::Settings;
use crate::mongo::{VersionedDocument, is_read_only};
use crate::store::EventRetention;

impl MongoStore {
    pub(super) fn retention_document(&self) -> VersionedDocument {
        VersionedDocument { collection: self.subscriptions.clone(), id: "retention".into() }
    }

    /// Stores the default retention if the store has none yet, and no events that the default could
    /// purge.
    pub(super) async fn begin_retention(&self) -> Result<()> {
        if self.subscriptions.find_one(doc! { "_id": "retention" }).await?.is_some()
            || self.events.find_one(doc! {}).projection(doc! { "_id": 1 }).await?.is_some()
        {
            return Ok(());
        }
        let default = EventRetention { revision: 1, retentions: Settings::of_new_store() };
        let first = doc! { "$setOnInsert": crate::mongo::encode(&default)? };
        let stored = self.subscriptions.update_one(doc! { "_id": "retention" }, first).upsert(true);
        match stored.await.map_err(Into::into) {
            // A read-only user cannot write the retention, and may still connect.
            Err(error) if is_read_only(&error) => Ok(()),
            stored => stored.map(drop),
        }
    }
}
