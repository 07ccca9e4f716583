//! What a mail worker tells operators and the other workers about itself.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Failure, Rate};

/// A mail worker's sign of life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Heartbeat {
    /// The worker's id, which is new with each start.
    pub worker: String,
    /// The name of its executable.
    pub program: String,
    /// When the worker counts as gone, unless it beats again.
    pub until: SystemTime,
    /// The send rate limit that it was configured with.
    pub rate_limit: Option<Rate>,
    /// Those of its transports that are down.
    pub outages: Vec<Outage>,
    /// Whether all of its transports are down.
    pub is_blocked: bool,
    /// Whether its process has a recorder of metrics.
    #[serde(default)]
    pub has_metrics: bool,
}

/// A transport that takes no mail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outage {
    /// The transport's place in its [`Failover`](crate::mail::transport::Failover), from 0. A
    /// transport by itself is at 0.
    pub transport: u32,
    /// When it went down.
    pub since: SystemTime,
    /// Its latest failure.
    pub failure: Failure,
}
