//! A queue's pauses, send rate, policy and heartbeats.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redis::Cmd;
use serde_json::json;

use super::connection::{Connection, FULL};
use super::stored::millis;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::store::{Gates, MailHeartbeat, MailPause, QueuePolicy};
use crate::mail::{Outage, Scope, codes};
use crate::worker::RESTART_TIME;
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
        let pause = |end| MailPause::new(Scope::Queue, since.map(time), end);
        Ok(Gates {
            pauses: pause_end.map(pause).into_iter().collect(),
            last_start: booked_micros.map(|micros| UNIX_EPOCH + Duration::from_micros(micros)),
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

    pub async fn book(&self, seen: Option<SystemTime>, last_start: SystemTime) -> Result<bool> {
        // These are passed as text, since Lua would write so large a number with an exponent.
        let micros = |time: SystemTime| {
            time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros().to_string()
        };
        let seen = micros(seen.unwrap_or(UNIX_EPOCH));
        self.run("book", json!({ "seen": seen, "lastStart": micros(last_start) })).await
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
    pub async fn beat(&self, heartbeat: &MailHeartbeat, now: SystemTime) -> Result<()> {
        let has_room: bool = self.run("has_room", json!({})).await?;
        let full_since = {
            let mut since = lock(&self.full_since);
            *since = since.or(Some(now)).filter(|_| !has_room);
            *since
        };
        let mut heartbeat = heartbeat.clone();
        if let Some(since) = full_since {
            let failure = Failure::new(codes::STORE_FULL, FULL, now.into());
            heartbeat.0.status.outages.push(Outage { transport: 0, since, failure });
            heartbeat.0.status.is_blocked = true;
        }
        let mut gone = self.heartbeats().await?;
        gone.retain(|(_, it)| {
            it.as_ref().is_none_or(|it| it.0.until <= Timestamp::from(now) - RESTART_TIME)
        });
        let arguments = json!({
            "worker": heartbeat.worker(),
            "heartbeat": json!(heartbeat).to_string(),
            "gone": Vec::from_iter(gone.iter().map(|(worker, _)| worker)),
        });
        self.run("beat", arguments).await
    }

    /// Each worker's id, with its heartbeat if that can be read.
    pub async fn heartbeats(&self) -> Result<Vec<(String, Option<MailHeartbeat>)>> {
        let all: HashMap<String, String> =
            self.command(&Cmd::hgetall(self.key(HEARTBEATS))).await?;
        Ok(all
            .into_iter()
            .map(|(worker, text)| (worker, serde_json::from_str(&text).ok()))
            .collect())
    }
}
