//! What a mail worker tells operators and the other workers about itself.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::worker::Heartbeat;
use crate::{Failure, Rate};

/// A mail worker's sign of life. Store it through `serde`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct MailHeartbeat(pub(in crate::mail) Heartbeat<MailStatus>);

impl MailHeartbeat {
    /// The worker's id, which is new with each start.
    pub fn worker(&self) -> &str {
        &self.0.worker
    }

    /// When the worker counts as gone, unless it beats again.
    pub fn until(&self) -> SystemTime {
        self.0.until.into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::mail) struct MailStatus {
    /// The send rate limit that the worker was configured with.
    pub rate_limit: Option<Rate>,
    /// Those of its transports that are down.
    pub outages: Vec<Outage>,
    /// Whether all of its transports are down.
    #[serde(rename = "blocked")]
    pub is_blocked: bool,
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
