//! What Redis or Valkey does to keep its keys.

use redis::InfoDict;

use crate::{Error, Result};

/// Below the client's wait for an answer.
const CONFIRM_MILLIS: u32 = 5000;

/// As far as the server lets a client ask.
#[derive(Clone, Default)]
pub(super) struct Durability {
    eviction_policy: Option<String>,
    has_append_only_file: Option<bool>,
    can_confirm_fsync: bool,
    has_replica: bool,
}

impl Durability {
    pub fn of(info: &InfoDict) -> Self {
        let version: String = info.get("redis_version").unwrap_or_default();
        let version = Vec::from_iter(version.split('.').map_while(|part| part.parse::<u32>().ok()));
        Self {
            eviction_policy: info.get("maxmemory_policy"),
            has_append_only_file: info.get("aof_enabled"),
            can_confirm_fsync: version >= vec![7, 2],
            has_replica: info.get::<u32>("connected_slaves").is_some_and(|count| count > 0),
        }
    }

    pub fn check_keeps_keys(&self) -> Result<()> {
        match self.eviction_policy.as_deref() {
            None | Some("noeviction") => Ok(()),
            Some(policy) => Err(Error::Schema {
                problem: format!(
                    "Redis may evict keys under its maxmemory-policy `{policy:.32}`, which would lose \
                     mail or send it twice; set the policy to `noeviction`"
                ),
            }),
        }
    }

    /// Whether a restart of the server may lose writes that it has answered.
    pub fn is_volatile(&self) -> bool {
        self.confirmations().is_empty()
    }

    /// The commands that wait until a connection's writes are as safe as this server can make them. The
    /// first number in each answer is 0 if they are not.
    pub fn confirmations(&self) -> Vec<redis::Cmd> {
        let mut commands = Vec::new();
        if self.has_append_only_file == Some(true) && self.can_confirm_fsync {
            commands.push(redis::cmd("WAITAOF").arg(&[1, 0, CONFIRM_MILLIS]).clone());
        }
        if self.has_replica {
            commands.push(redis::cmd("WAIT").arg(&[1, CONFIRM_MILLIS]).clone());
        }
        commands
    }
}
