//! What the worker that holds a mail tells a [`Failover`](super::Failover) about it.

use std::sync::Arc;
use std::time::SystemTime;

use crate::Failure;
use crate::common::clock::Timestamp;

/// The worker's context for a mail that it is sending. The default is for a mail that no worker
/// holds, as in a preview.
#[derive(Clone)]
pub(in crate::mail) struct SendContext {
    /// Whether the worker still holds the job.
    pub is_leased: Arc<dyn Fn() -> bool + Send + Sync>,
    /// The store's clock.
    pub now: Arc<dyn Fn() -> Timestamp + Send + Sync>,
    pub last_failure: Option<Failure>,
    /// Whether the mail has been waiting since `last_failure` for another mail to get through
    /// (`Need::evidence`).
    pub is_set_aside: bool,
    /// For a mail in doubt, the provider account that may already have it. The mail must not go
    /// through any other account.
    pub repeat_at: Option<String>,
    /// Whether a provider's rate limit is taken to be the tenant's, and not the transport's.
    pub is_throttled_by_tenant: bool,
}

impl Default for SendContext {
    fn default() -> Self {
        Self {
            is_leased: Arc::new(|| true),
            now: Arc::new(|| SystemTime::now().into()),
            last_failure: None,
            is_set_aside: false,
            repeat_at: None,
            is_throttled_by_tenant: false,
        }
    }
}
