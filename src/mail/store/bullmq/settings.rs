//! A queue's pauses, send rate, policy and heartbeats.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redis::Cmd;
use serde_json::json;

use super::connection::{Connection, FULL};
use super::stored::millis;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::store::{Gates, Heartbeat, QueuePolicy};
use crate::mail::{Outage, Scope, codes};
use crate::{Error, Failure, Result};

pub(super) const SETTINGS: &str = "relaybus:settings";
const HEARTBEATS: &str = "relaybus:heartbeats";

impl Connection {
    pub async fn gates(&self, now: SystemTime) -> Result<Gates> {
        let (is_paused, since, pause_end, booked_micros): (bool, Option<i64>, _, Option<u64>) =
            self.run("gates", json!({ "now": millis(now) })).await?;
        let time = |millis| SystemTime::from(Timestamp(millis));
        let pause_end = is_paused.then_some(Timestamp::NEVER.0).or(pause_end);
        let pause_end = pause_end.map(time).filter(|end| *end > now);
        let of_queue = |time| (Scope::Queue, time);
        Ok(Gates {
            pauses: pause_end.map(of_queue).into_iter().collect(),
            paused_since: pause_end.and(since).map(time).map(of_queue).into_iter().collect(),
            booked_until: booked_micros.map(|micros| UNIX_EPOCH + Duration::from_micros(micros)),
        })
    }

    /// A pause without an end is stored as BullMQ's own pause, so that BullMQ's tools show it and
    /// can end it.
    pub async fn set_pause(&self, until: Option<SystemTime>, now: SystemTime) -> Result<()> {
        let operation = match until.map(Timestamp::from) {
            Some(Timestamp::NEVER) => "pause",
            Some(_) => "extend_pause",
            None => "resume",
        };
        self.run(operation, json!({ "now": millis(now), "pauseEnd": until.map(millis) })).await
    }

    pub async fn book(&self, now: SystemTime, span: Duration) -> Result<SystemTime> {
        let from = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().to_string();
        let start = self.run("book", json!({ "from": from, "span": span.as_micros() })).await?;
        Ok(UNIX_EPOCH + Duration::from_micros(start))
    }

    pub async fn policy(&self) -> Result<QueuePolicy> {
        let stored: Option<String> = self.command(&Cmd::hget(self.key(SETTINGS), "policy")).await?;
        let policy = stored.as_deref().map(serde_json::from_str).transpose();
        Ok(policy.map_err(|error| Error::extension("queue's policy", error))?.unwrap_or_default())
    }

    pub async fn replace_policy(&self, policy: &QueuePolicy) -> Result<bool> {
        let arguments = json!({ "revision": policy.revision, "policy": json!(policy).to_string() });
        self.run_durably("replace_policy", arguments).await
    }

    /// Stores a heartbeat. A server at its `maxmemory` stops the worker just as a transport outage
    /// does, so the heartbeat reports it as an outage.
    pub async fn beat(&self, heartbeat: &Heartbeat, now: SystemTime) -> Result<()> {
        let has_room: bool = self.run("has_room", json!({})).await?;
        let full_since = {
            let mut since = lock(&self.full_since);
            *since = since.or(Some(now)).filter(|_| !has_room);
            *since
        };
        let mut heartbeat = heartbeat.clone();
        if let Some(since) = full_since {
            let failure = Failure::new(codes::STORE_FULL, FULL, now.into());
            heartbeat.outages.push(Outage { transport: 0, since, failure });
            heartbeat.is_blocked = true;
        }
        let text = json!(heartbeat).to_string();
        self.run("beat", json!({ "worker": heartbeat.worker, "heartbeat": text })).await
    }

    pub async fn heartbeats(&self) -> Result<Vec<Heartbeat>> {
        let all: HashMap<String, String> =
            self.command(&Cmd::hgetall(self.key(HEARTBEATS))).await?;
        Ok(all.values().filter_map(|text| serde_json::from_str(text).ok()).collect())
    }

    pub async fn purge_heartbeats(&self, cutoff: SystemTime) -> Result<()> {
        for heartbeat in self.heartbeats().await? {
            if heartbeat.until <= cutoff {
                self.command::<()>(&Cmd::hdel(self.key(HEARTBEATS), &heartbeat.worker)).await?;
            }
        }
        Ok(())
    }
}
