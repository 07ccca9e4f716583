//! Queries about subscriptions, workers and the stored retention.

use std::collections::BTreeMap;
use std::time::Duration;

use async_trait::async_trait;
use mongodb::bson::{Binary, Document, doc};
use mongodb::options::ReturnDocument;
use serde::Deserialize;

use super::MongoStore;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::retention::Settings;
use crate::common::session::Conn;
use crate::mongo::{self, READ_TIME, Statement, VersionedDocument, encode, is_read_only};
use crate::store::{
    Amendment, BusHeartbeat, EventRetention, RegistryQueries, ReplayGate, STALENESS, Subscription,
};

#[derive(Default, Deserialize)]
struct SubscriptionsDocument {
    #[serde(default)]
    subscribers: BTreeMap<String, Subscription>,
    #[serde(rename = "keyCheck")]
    key_check: Option<Binary>,
}

pub(super) fn the_document() -> Document {
    doc! { "_id": "subscriptions" }
}

/// A subscriber's id as a field name. A dot would be read as a path, so it is replaced by a slash,
/// which no id contains.
fn field_name(subscriber: &str) -> String {
    subscriber.replace('.', "/")
}

/// Where a subscriber's entry is.
fn path(subscriber: &str) -> String {
    format!("subscribers.{}", field_name(subscriber))
}

#[async_trait]
impl RegistryQueries for MongoStore {
    fn staleness(&self) -> Duration {
        STALENESS
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        self.format_watch.check(|| self.format.clone()).await?;
        // A read could come from a deposed primary. A majority write cannot, and it is far
        // quicker than a linearizable read.
        let subscriptions = self.subscriptions.clone_with_type::<SubscriptionsDocument>();
        let read = (subscriptions
            .find_one_and_update(the_document(), doc! { "$inc": { "reads": 1_i64 } }))
        .upsert(true)
        .return_document(ReturnDocument::After)
        .max_time(READ_TIME);
        let SubscriptionsDocument { subscribers, key_check } = read.await?.unwrap_or_default();
        self.sealer.follow(key_check.map(|it| it.bytes)).await?;
        Ok(subscribers.into_values().collect())
    }

    async fn peek(&self) -> Result<Vec<Subscription>> {
        self.format_watch.check(|| self.format.clone()).await?;
        let subscriptions = self.subscriptions.clone_with_type::<SubscriptionsDocument>();
        let read = subscriptions.find_one(the_document()).max_time(READ_TIME);
        Ok(read.await?.unwrap_or_default().subscribers.into_values().collect())
    }

    async fn register(&self, subscriptions: &[Subscription]) -> Result<()> {
        let mut set = doc! {};
        let mut add = doc! {};
        let mut pull = doc! {};
        for it in subscriptions {
            let Subscription { id, types, hold_key_when_dead, registered_at, gate, .. } = it;
            let path = path(id);
            if let Some(ReplayGate { at, .. }) = gate {
                self.gate_if_new(id, types, *at).await?;
            }
            set.insert(format!("{path}.id"), id);
            set.insert(format!("{path}.removed"), false);
            set.insert(format!("{path}.holdKeyWhenDead"), hold_key_when_dead);
            set.insert(format!("{path}.registeredAt"), *registered_at);
            set.insert(format!("{path}.rates"), encode(&it.rates)?);
            if it.by_tenant {
                set.insert(format!("{path}.byTenant"), true);
            }
            add.insert(format!("{path}.types"), doc! { "$each": types });
            pull.insert(format!("{path}.removedTypes"), types);
        }
        let change = doc! { "$set": set, "$addToSet": add, "$pullAll": pull };
        self.subscriptions.update_one(the_document(), change).upsert(true).await?;
        Ok(())
    }

    async fn restore(&self, it: &Subscription, lost_types: &[String]) -> Result<()> {
        // The whole collection may have been dropped. These two calls recreate the format stamp and
        // the subscriptions document. The update below cannot be an upsert, since its filter is a
        // guard.
        self.format.stamp().await?;
        self.subscriptions().await?;
        let field = |name: &str| format!("{}.{name}", path(&it.id));
        let mut filter = the_document();
        filter.insert(field("removed"), doc! { "$ne": true });
        filter.insert(field("types"), doc! { "$not": { "$all": lost_types } });
        let mut set = doc! {
            field("id"): &it.id,
            field("removed"): false,
            field("holdKeyWhenDead"): it.hold_key_when_dead,
            field("registeredAt"): it.registered_at,
            field("pauses"): encode(&it.pauses)?,
            field("handlerPause"): encode(&it.handler_pause)?,
            field("rates"): encode(&it.rates)?,
            field("operatorRates"): encode(&it.operator_rates)?,
        };
        if let Some(gate) = &it.gate {
            set.insert(field("gate"), encode(gate)?);
        }
        let change = doc! {
            "$set": set,
            "$max": { field("generation"): i64::from(it.generation), field("byTenant"): it.by_tenant },
            "$addToSet": {
                field("types"): { "$each": &it.types },
                field("removedTypes"): { "$each": &it.removed_types },
            },
        };
        Ok(self.subscriptions.update_one(filter, change).await.map(drop)?)
    }

    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<()> {
        let path = path(subscriber);
        let mut filter = the_document();
        let field = |name: &str| format!("{path}.{name}");
        filter.insert(field("removed"), false);
        let change = match amendment {
            Amendment::Pause(pause) => {
                filter.insert(
                    field("pauses"),
                    doc! { "$not": { "$elemMatch": { "type": &pause.event_type } } },
                );
                doc! { "$push": { field("pauses"): encode(pause)? } }
            }
            Amendment::PauseForHandler(pause) => {
                filter
                    .insert(field("handlerPause.until"), doc! { "$not": { "$gte": pause.until } });
                doc! { "$set": { field("handlerPause"): encode(pause)? } }
            }
            Amendment::ResumeAll => {
                doc! { "$unset": { field("pauses"): "", field("handlerPause"): "" } }
            }
            Amendment::Resume(None) => doc! {
                "$pull": { field("pauses"): { "type": null } },
                "$unset": { field("handlerPause"): "" },
            },
            Amendment::Resume(name) => doc! { "$pull": { field("pauses"): { "type": name } } },
            Amendment::RemoveType(name) => doc! {
                "$pull": { field("types"): name, field("pauses"): { "type": name } },
                "$addToSet": { field("removedTypes"): name },
            },
            Amendment::Remove(types) => doc! {
                "$set": { field("removed"): true },
                "$unset": { field("types"): "", field("pauses"): "", field("handlerPause"): "", field("gate"): "" },
                "$addToSet": { field("removedTypes"): { "$each": types } },
            },
            Amendment::BeginReplay(at, plan) => {
                filter.insert(field("gate.plan"), doc! { "$exists": false });
                doc! {
                    "$set": { field("gate.plan"): encode(plan)? },
                    "$min": { field("gate.at"): *at },
                    "$inc": { field("generation"): i32::from(plan.rerun) },
                }
            }
            Amendment::EndReplay(plan) => {
                filter.insert(field("gate.plan.id"), plan);
                doc! { "$unset": { field("gate"): "" } }
            }
            Amendment::SkipReplay => {
                filter.insert(field("gate.plan"), doc! { "$exists": false });
                doc! { "$unset": { field("gate"): "" } }
            }
            Amendment::ServeByTenant => doc! { "$set": { field("byTenant"): true } },
            Amendment::NoteTenantChange => doc! { "$inc": { field("tenantChanges"): 1_i64 } },
            Amendment::SetRate(rate) => doc! { "$set": { field("operatorRates.all"): *rate } },
            Amendment::SetTenantRate(rate) => {
                doc! { "$set": { field("operatorRates.eachTenant"): *rate } }
            }
        };
        Ok(self.subscriptions.update_one(filter, change).await.map(drop)?)
    }

    async fn beat(&self, heartbeat: &BusHeartbeat, now: Timestamp) -> Result<()> {
        self.heartbeats.beat(heartbeat, now).await
    }

    async fn note_served(&self, subscribers: &[String], now: Timestamp) -> Result<()> {
        let note = |id: &String| {
            let mut registered = the_document();
            registered.insert(format!("{}.id", path(id)), id);
            Statement::one(registered, doc! { "$max": { format!("{}.servedAt", path(id)): now } })
        };
        let mut session = mongo::causal_session(self.subscriptions.client()).await?;
        let conn = &mut Conn { session: &mut session, in_transaction: false };
        let notes = subscribers.iter().map(note).collect();
        mongo::update(conn, self.namespace(&self.subscriptions), notes).await.map(drop)
    }

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<BusHeartbeat>> {
        self.heartbeats.live(now).await
    }

    async fn renew_key_check(&self) -> Result<()> {
        self.write_key_check().await
    }

    async fn retention(&self) -> Result<EventRetention> {
        self.retention_document().read(None).await
    }

    async fn replace_retention(&self, retention: &EventRetention) -> Result<bool> {
        self.retention_document().replace(retention.revision, retention).await
    }
}

impl MongoStore {
    fn retention_document(&self) -> VersionedDocument {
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
        let first = doc! { "$setOnInsert": encode(&default)? };
        let stored = self.subscriptions.update_one(doc! { "_id": "retention" }, first).upsert(true);
        match stored.await.map_err(Into::into) {
            // A read-only user cannot write the retention, and may still connect.
            Err(error) if is_read_only(&error) => Ok(()),
            stored => stored.map(drop),
        }
    }

    async fn gate_if_new(&self, subscriber: &str, types: &[String], at: Timestamp) -> Result<()> {
        // This creates the subscriptions document if it is missing. The update below cannot be an
        // upsert, since its filter is a guard.
        self.subscriptions().await?;
        let path = path(subscriber);
        let mut filter = the_document();
        filter.insert(format!("{path}.removed"), doc! { "$ne": false });
        let entry = doc! {
            format!("{path}.id"): subscriber,
            format!("{path}.removed"): false,
            format!("{path}.types"): types,
            format!("{path}.registeredAt"): at,
            format!("{path}.gate"): { "at": at },
        };
        let change = doc! { "$set": entry, "$pullAll": { format!("{path}.removedTypes"): types } };
        Ok(self.subscriptions.update_one(filter, change).await.map(drop)?)
    }
}
