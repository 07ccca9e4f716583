//! The outbox: where mail is enqueued, looked up and repaired.

mod builder;
mod enqueue;
mod ids;
mod operate;
mod resolve;
mod retention;
mod why;

use std::sync::Arc;

use async_trait::async_trait;
use mongodb::ClientSession;

pub use self::builder::OutboxBuilder;
pub use self::enqueue::Enqueued;
use self::ids::Ids;
pub use self::operate::{MailPause, MailStats};
pub use self::resolve::Resolution;
pub use self::retention::{KeepData, MailPurged, MailRetention};
use super::Address;
use super::audit::{AuditSink, Entry};
use super::store::OutboxStore;
use super::vault::Vault;
use crate::Result;
use crate::clock::{TimeSource, Timestamp};
use crate::task::{DATABASE_WAIT, detached};

/// A queue of mail. It is cheap to clone.
///
/// `S` is the session that a caller's transaction goes through.
pub struct Outbox<S = ClientSession>(pub(super) Arc<Shared<S>>);

pub(super) struct Shared<S> {
    pub store: Arc<dyn OutboxStore<Session = S>>,
    pub queue: String,
    pub vault: Vault,
    pub audit: Option<Arc<dyn AuditSink<S>>>,
    pub audit_is_strict: bool,
    pub retention: MailRetention,
    sender: Option<Address>,
    ids: Ids,
    max_job_bytes: usize,
    max_attachment_bytes: usize,
}

impl<S: Send + 'static> Outbox<S> {
    /// Runs calls on the store in a task of their own, under a deadline.
    pub(super) async fn call<T: Send + 'static, Fut>(
        &self,
        calls: impl FnOnce(Arc<Shared<S>>) -> Fut,
    ) -> Result<T>
    where
        Fut: Future<Output = Result<T>> + Send + 'static,
    {
        detached(DATABASE_WAIT, calls(self.0.clone())).await
    }

    /// Writes audit entries outside any transaction.
    pub(super) async fn record(&self, entries: Vec<Entry>) -> Result<()> {
        let Some(sink) = self.0.audit.clone().filter(|_| !entries.is_empty()) else {
            return Ok(());
        };
        detached(DATABASE_WAIT, async move { sink.record(None, &entries).await }).await
    }
}

pub(super) fn warn_unrecorded(error: crate::Error) {
    tracing::warn!(%error, "the audit sink failed, and entries are lost");
}

#[async_trait]
impl<S: Send + 'static> TimeSource for Shared<S> {
    fn now(&self) -> Timestamp {
        self.store.now().into()
    }

    async fn synced(&self) -> Result<Timestamp> {
        self.store.sync_clock().await?;
        Ok(self.now())
    }
}

impl<S> Clone for Outbox<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(Outbox<S>);
