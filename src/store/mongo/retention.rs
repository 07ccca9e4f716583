//! Queries about the stored retention.

use std::collections::BTreeMap;
use std::time::Duration;

use mongodb::bson::{Document, doc};
use serde::Deserialize;

use super::MongoStore;
use super::registry::field_name;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mongo::{READ_TIME, UNAUTHORIZED, code_of};
use crate::store::{Periods, RetentionPolicy, RetentionSetting};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicyDocument {
    default_applies: bool,
    settings: BTreeMap<String, SettingDocument>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SettingDocument {
    finished_millis: u64,
    dead_millis: Option<u64>,
    idle_keys_millis: Option<u64>,
    set_by: String,
    declared_at: Option<Timestamp>,
}

fn the_document() -> Document {
    doc! { "_id": "retention" }
}

fn millis(period: Duration) -> i64 {
    period.as_millis().try_into().unwrap_or(i64::MAX)
}

impl MongoStore {
    /// Turns the default retention on if the store has no policy yet, and no events that the
    /// default could purge.
    pub(super) async fn begin_retention(&self) -> Result<()> {
        if self.subscriptions.find_one(the_document()).await?.is_some()
            || self.events.find_one(doc! {}).projection(doc! { "_id": 1 }).await?.is_some()
        {
            return Ok(());
        }
        let default = doc! { "$setOnInsert": { "defaultApplies": true } };
        match self.subscriptions.update_one(the_document(), default).upsert(true).await {
            // A read-only user cannot write the policy, and may still connect.
            Err(error) if code_of(&error) == Some(UNAUTHORIZED) => Ok(()),
            stored => Ok(stored.map(drop)?),
        }
    }

    pub(super) async fn read_retention(&self) -> Result<RetentionPolicy> {
        let policies = self.subscriptions.clone_with_type::<PolicyDocument>();
        let stored = policies.find_one(the_document()).max_time(READ_TIME).await?;
        let PolicyDocument { default_applies, settings } = stored.unwrap_or_default();
        let settings = settings.into_iter().map(|(owner, setting)| {
            let periods = Periods {
                finished: Duration::from_millis(setting.finished_millis),
                idle_keys: setting.idle_keys_millis.map(Duration::from_millis),
                dead: setting.dead_millis.map(Duration::from_millis),
            };
            (
                owner,
                RetentionSetting {
                    periods,
                    set_by: setting.set_by,
                    declared_at: setting.declared_at,
                },
            )
        });
        Ok(RetentionPolicy { default_applies, settings: settings.collect() })
    }

    pub(super) async fn write_retention(
        &self,
        owners: &[String],
        RetentionSetting { periods, set_by, declared_at }: &RetentionSetting,
        replaces_all: bool,
    ) -> Result<()> {
        let setting = doc! {
            "finishedMillis": millis(periods.finished),
            "deadMillis": periods.dead.map(millis),
            "idleKeysMillis": periods.idle_keys.map(millis),
            "setBy": set_by,
            "declaredAt": *declared_at,
        };
        let under = |path: &str| -> Document {
            let field = |owner: &String| format!("{path}{}", field_name(owner));
            owners.iter().map(|owner| (field(owner), setting.clone().into())).collect()
        };
        let fields = if replaces_all {
            doc! { "settings": under("") }
        } else {
            under("settings.")
        };
        self.subscriptions.update_one(the_document(), doc! { "$set": fields }).upsert(true).await?;
        Ok(())
    }
}
