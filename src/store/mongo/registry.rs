//! Queries about subscriptions and workers.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::options::ReturnDocument;
use serde::Deserialize;

use super::MongoStore;
use crate::Result;
use crate::clock::Timestamp;
use crate::mongo::READ_TIME;
use crate::store::{Amendment, Heartbeat, Registry, Subscription};

/// Every process that shares a database must agree on this, so it is no setting.
const STALENESS: Duration = Duration::from_millis(500);

#[derive(Default, Deserialize)]
struct SubscriptionsDocument {
    #[serde(default)]
    subscribers: BTreeMap<String, Subscription>,
}

fn the_document() -> Document {
    doc! { "_id": "subscriptions" }
}

/// Where a subscriber's entry is. A dot would nest, and an id holds no slash.
fn path(subscriber: &str) -> String {
    format!("subscribers.{}", subscriber.replace('.', "/"))
}

#[async_trait]
impl Registry for MongoStore {
    fn staleness(&self) -> Duration {
        STALENESS
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        // A read could come from a deposed primary. A majority write cannot, and it is far
        // quicker than a linearizable read.
        let subscriptions = self.subscriptions.clone_with_type::<SubscriptionsDocument>();
        let read = (subscriptions
            .find_one_and_update(the_document(), doc! { "$inc": { "reads": 1_i64 } }))
        .upsert(true)
        .return_document(ReturnDocument::After)
        .max_time(READ_TIME);
        Ok(read.await?.unwrap_or_default().subscribers.into_values().collect())
    }

    async fn register(&self, subscriptions: &[Subscription]) -> Result<()> {
        let (mut set, mut add, mut pull) = (doc! {}, doc! {}, doc! {});
        for Subscription { id, types, hold_key_when_dead, .. } in subscriptions {
            let path = path(id);
            set.insert(format!("{path}.id"), id);
            set.insert(format!("{path}.holdKeyWhenDead"), hold_key_when_dead);
            add.insert(format!("{path}.types"), doc! { "$each": types });
            pull.insert(format!("{path}.removedTypes"), types);
        }
        let change =
            doc! { "$set": set, "$addToSet": add, "$pullAll": pull, "$inc": { "revision": 1_i64 } };
        self.subscriptions.update_one(the_document(), change).upsert(true).await?;
        Ok(())
    }

    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<bool> {
        let path = path(subscriber);
        let mut change = match amendment {
            Amendment::Pause(paused) => doc! { "$set": { format!("{path}.paused"): paused } },
            Amendment::RemoveType(name) => doc! {
                "$pull": { format!("{path}.types"): name },
                "$addToSet": { format!("{path}.removedTypes"): name },
            },
        };
        change.insert("$inc", doc! { "revision": 1_i64 });
        let mut filter = the_document();
        filter.insert(path, doc! { "$exists": true });
        Ok(self.subscriptions.update_one(filter, change).await?.matched_count > 0)
    }

    async fn beat(&self, heartbeat: &Heartbeat, now: Timestamp) -> Result<()> {
        let subscribers =
            heartbeat.subscribers.iter().map(|s| doc! { "id": &s.id, "types": &s.types });
        let fields = doc! { "until": heartbeat.until, "subscribers": Vec::from_iter(subscribers) };
        let own = doc! { "_id": &heartbeat.worker };
        self.workers.update_one(own, doc! { "$set": fields }).upsert(true).await?;
        self.workers.delete_many(doc! { "until": { "$lte": now } }).await?;
        Ok(())
    }

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<Heartbeat>> {
        let workers = self.workers.clone_with_type::<Heartbeat>();
        let live = workers.find(doc! { "until": { "$gt": now } }).max_time(READ_TIME).await?;
        Ok(live.try_collect().await?)
    }
}
