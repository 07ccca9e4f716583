//! A queue's pauses, send rate, policy and heartbeats.

use std::collections::HashMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redis::Cmd;
use serde_json::json;

use super::connection::{Connection, bullmq_error};
use crate::common::clock::Timestamp;
use crate::mail::Scope;
use crate::mail::store::{Gates, Heartbeat, QueuePolicy};
use crate::{Error, Result};

const SETTINGS: &str = "relaybus:settings";
const HEARTBEATS: &str = "relaybus:heartbeats";

impl Connection {
    pub async fn gates(&self, now: SystemTime) -> Result<Gates> {
        let mut read = redis::cmd("HMGET");
        read.arg(self.key(SETTINGS)).arg("pausedUntil").arg("bookedUntil");
        let (times, is_paused) = tokio::join!(self.command(&read), self.queue.is_paused());
        let (pause_end, booked_micros): (Option<i64>, Option<u64>) = times?;
        let endless = is_paused.map_err(bullmq_error)?.then_some(Timestamp::NEVER);
        let pause_end = endless.or(pause_end.map(Timestamp)).map(SystemTime::from);
        Ok(Gates {
            pauses: Vec::from_iter(pause_end.filter(|end| *end > now).map(|it| (Scope::Queue, it))),
            paused_since: Default::default(),
            booked_until: booked_micros.map(|micros| UNIX_EPOCH + Duration::from_micros(micros)),
        })
    }

    /// A pause without an end is BullMQ's own, so its tools show it and can end it.
    pub async fn set_pause(&self, until: Option<SystemTime>) -> Result<()> {
        match until.map(Timestamp::from) {
            Some(Timestamp::NEVER) => self.queue.pause().await.map_err(bullmq_error),
            Some(Timestamp(end)) => self.run("extend_pause", json!({ "pauseEnd": end })).await,
            None => {
                self.command::<()>(&Cmd::hdel(self.key(SETTINGS), "pausedUntil")).await?;
                self.queue.resume().await.map_err(bullmq_error)
            }
        }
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
        self.run("replace_policy", arguments).await
    }

    pub async fn beat(&self, heartbeat: &Heartbeat) -> Result<()> {
        let text = json!(heartbeat).to_string();
        self.command(&Cmd::hset(self.key(HEARTBEATS), &heartbeat.worker, text)).await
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
