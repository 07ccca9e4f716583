//! Checks that Redis or Valkey is configured not to lose keys.

use std::collections::HashMap;

use redis::{ErrorKind, InfoDict, RedisResult, Value};

use crate::{Error, Result};

/// The timeout of `WAITAOF` and `WAIT`. It is shorter than the client's own timeout for a response.
const CONFIRM_MILLIS: u32 = 5000;

/// The server's settings for eviction, persistence and replication, as far as it lets this client
/// read them.
#[derive(Clone)]
pub(super) struct Durability {
    eviction_policy: Option<String>,
    has_append_only_file: Option<bool>,
    appendfsync: Option<String>,
    can_confirm_fsync: bool,
    has_replica: bool,
}

impl Durability {
    /// From the answers to `INFO` and `CONFIG GET appendfsync`.
    pub fn of(info: Option<InfoDict>, config: Option<HashMap<String, String>>) -> Self {
        let info = info.unwrap_or_else(|| InfoDict::new(""));
        let version: String = info.get("redis_version").unwrap_or_default();
        let version = Vec::from_iter(version.split('.').map_while(|part| part.parse::<u32>().ok()));
        Self {
            eviction_policy: info.get("maxmemory_policy"),
            has_append_only_file: info.get("aof_enabled"),
            appendfsync: config.and_then(|mut config| config.remove("appendfsync")),
            can_confirm_fsync: version >= vec![7, 2],
            has_replica: info.get::<u32>("connected_slaves").is_some_and(|count| count > 0),
        }
    }

    pub fn check(&self, accepts_data_loss: bool) -> Result<()> {
        let eviction_policy = self.eviction_policy.as_deref().filter(|it| *it != "noeviction");
        let problem = match (eviction_policy, self.risk()) {
            (Some(policy), _) => format!(
                "Redis may evict keys under its maxmemory-policy `{policy:.32}`, which would lose mail \
                 or send it twice; set the policy to `noeviction`"
            ),
            (None, Some((cause, remedy))) if !accepts_data_loss => format!(
                "Redis {cause}, so a crash of it could lose mail or send it twice; {remedy}, or add \
                 ?accept_data_loss=true to its URL"
            ),
            (None, _) => return Ok(()),
        };
        Err(Error::Schema { problem })
    }

    /// Why a crash of the server may undo a write that it has confirmed, and the remedy.
    fn risk(&self) -> Option<(&'static str, &'static str)> {
        Some(match (self.has_append_only_file, self.appendfsync.as_deref()) {
            (None, _) => {
                ("does not tell whether it writes to its disk", "let this user run `INFO`")
            }
            (Some(false), _) => {
                ("has no append-only file", "set `appendonly yes` and `appendfsync always`")
            }
            (_, Some("no")) => ("has `appendfsync no`", "set `appendfsync always`"),
            (_, Some("always")) => return None,
            _ if self.can_confirm_fsync => return None,
            _ => (
                "cannot confirm that a write is on its disk before version 7.2",
                "set `appendfsync always` and let this user run `CONFIG GET`",
            ),
        })
    }

    pub fn hides_appendfsync(&self) -> bool {
        self.appendfsync.is_none()
    }

    /// The commands that wait until a connection's writes are as safe as this server can make them.
    pub fn confirmations(&self, accepts_data_loss: bool) -> Vec<redis::Cmd> {
        let mut commands = Vec::new();
        let may_never_sync = accepts_data_loss && self.hides_appendfsync();
        if self.can_confirm_fsync && self.risk().is_none() && !may_never_sync {
            commands.push(redis::cmd("WAITAOF").arg(&[1, 0, CONFIRM_MILLIS]).clone());
        }
        if self.has_replica {
            commands.push(redis::cmd("WAIT").arg(&[1, CONFIRM_MILLIS]).clone());
        }
        commands
    }
}

/// Judges the answer to one of the [confirmations](Durability::confirmations).
pub(super) fn check_confirmed(answer: Value) -> RedisResult<()> {
    let problem = match answer {
        Value::Array(counts) if matches!(counts[..], [Value::Int(1..), ..]) => return Ok(()),
        Value::Int(1..) => return Ok(()),
        Value::Array(_) => {
            "a write did not reach its disk in time, as happens with `appendfsync no`; set `appendfsync \
             always`, or add ?accept_data_loss=true to its URL"
        }
        _ => "a write did not reach its replica in time",
    };
    Err((ErrorKind::Io, problem).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_cannot_confirm_a_write_must_sync_each_one() {
        let passes = |appendfsync: Option<&str>| {
            let info = InfoDict::new("redis_version:6.2.14\naof_enabled:1");
            let config = appendfsync.map(|it| HashMap::from([("appendfsync".into(), it.into())]));
            Durability::of(Some(info), config).check(false).is_ok()
        };
        assert_eq!([Some("always"), Some("everysec"), None].map(passes), [true, false, false]);
    }
}
