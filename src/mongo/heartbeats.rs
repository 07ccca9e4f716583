//! Workers' heartbeats in MongoDB.

use futures::TryStreamExt;
use mongodb::Collection;
use mongodb::bson::{Document, doc};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{READ_TIME, decode, encode, int};
use crate::common::clock::Timestamp;
use crate::worker::{Heartbeat, RESTART_TIME};
use crate::{Result, limits};

/// The heartbeats in a collection whose ids begin with a prefix. The worker's id follows that.
pub(crate) struct Heartbeats {
    pub collection: Collection<Document>,
    pub prefix: String,
}

impl Heartbeats {
    /// Stores a heartbeat in place of its worker's last one, and deletes those of workers that are
    /// long gone.
    pub async fn beat(&self, heartbeat: &Heartbeat<impl Serialize>, now: Timestamp) -> Result<()> {
        let own = doc! { "_id": format!("{}{}", self.prefix, heartbeat.worker) };
        // Use `find_one_and_update`, because `update_one` takes no time limit.
        let beat = self.collection.find_one_and_update(own, doc! { "$set": encode(heartbeat)? });
        beat.upsert(true).max_time(READ_TIME).await?;
        self.collection.delete_many(self.ending(doc! { "$lte": now - RESTART_TIME })).await?;
        Ok(())
    }

    /// The heartbeats that last beyond `time`. A malformed one is skipped, so that it cannot make
    /// claims fail. Its worker will overwrite it.
    pub async fn live<T: DeserializeOwned>(&self, time: Timestamp) -> Result<Vec<Heartbeat<T>>> {
        let query = self.collection.find(self.ending(doc! { "$gt": time }));
        let found = query.limit(int(limits::PAGE_ITEMS)).max_time(READ_TIME).await?;
        let found: Vec<Document> = found.try_collect().await?;
        Ok(found.into_iter().filter_map(|document| decode(document).ok()).collect())
    }

    fn ending(&self, until: Document) -> Document {
        // A tilde sorts after every character of a worker's id.
        doc! { "_id": { "$gt": &self.prefix, "$lt": format!("{}~", self.prefix) }, "until": until }
    }
}
