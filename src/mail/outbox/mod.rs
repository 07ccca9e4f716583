//! The outbox: where mail is enqueued, looked up and repaired.

mod builder;
mod bulk;
mod enqueue;
mod erase;
mod gauges;
mod operate;
mod policy;
mod queues;
mod repair;
mod retention;
mod stats;
mod why;
mod withdraw;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use async_trait::async_trait;
use mongodb::ClientSession;

pub use self::builder::OutboxBuilder;
pub use self::enqueue::Enqueued;
pub(crate) use self::erase::{ErasableMail, QueueScan};
pub use self::repair::Resolution;
pub use self::retention::{MailPurged, MailRetention, StoredMailRetention};
pub use self::stats::MailStats;
pub use self::withdraw::Withdrawal;
use super::Address;
use super::audit::{AuditSink, Entry};
use super::ids::Ids;
use super::store::{MailPeriods, MailStatus, OutboxStore};
use super::vault::Vault;
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::Heartbeat;
use crate::{Error, Result};

/// A queue of mail. It is cheap to clone.
///
/// `S` is the session that a caller's transaction goes through.
pub struct Outbox<S = ClientSession>(pub(super) Arc<OutboxState<S>>);

pub(super) struct OutboxState<S> {
    pub store: Arc<dyn OutboxStore<Session = S>>,
    pub queue: String,
    pub vault: Vault,
    pub audit: Option<Arc<dyn AuditSink<S>>>,
    pub audit_is_strict: bool,
    /// This program's own setting. The retention in force is the one in the store.
    own_retention: Option<MailPeriods>,
    is_for_operator: bool,
    /// Whether this process ends the queue's sealing.
    ends_sealing: bool,
    /// When this process last found that the queue is not sealed, so that it may enqueue without a
    /// codec.
    unsealed_at: Mutex<Option<Timestamp>>,
    /// Whether the store is known to have this process's way to derive ids.
    has_agreed_ids: AtomicBool,
    sender: Option<Address>,
    ids: Ids,
    max_job_bytes: usize,
    max_attachment_bytes: usize,
}

impl<S: Send + 'static> Outbox<S> {
    /// Runs calls on the store in a task of their own, under a deadline.
    pub(super) async fn call<T: Send + 'static, Fut>(
        &self,
        calls: impl FnOnce(Arc<OutboxState<S>>) -> Fut,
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

    /// Writes audit entries in the caller's transaction.
    async fn record_in(&self, session: &mut S, entries: &[Entry]) -> Result<()> {
        let Some(sink) = &self.0.audit else { return Ok(()) };
        let Err(error) = sink.record(Some(session), entries).await else { return Ok(()) };
        // A failed database write has aborted the caller's transaction, so the error must be
        // returned even if the audit is not strict.
        let has_aborted =
            matches!(error, Error::Database(_) | Error::Write { .. } | Error::Conflict);
        if self.0.audit_is_strict || has_aborted {
            return Err(error);
        }
        warn_unrecorded(error);
        Ok(())
    }
}

impl<S: Send + 'static> OutboxState<S> {
    /// The heartbeats of the queue's workers that last beyond `time`.
    pub async fn live_workers(&self, time: SystemTime) -> Result<Vec<Heartbeat<MailStatus>>> {
        Ok(self.store.heartbeats(&self.queue, time).await?.into_iter().map(|it| it.0).collect())
    }
}

pub(super) fn warn_unrecorded(error: Error) {
    tracing::warn!(%error, "the audit sink failed, and entries are lost");
}

#[async_trait]
impl<S: Send + 'static> TimeSource for OutboxState<S> {
    fn now(&self) -> Timestamp {
        self.store.now().into()
    }

    async fn synced(&self) -> Result<Timestamp> {
        self.store.sync_clock().await?;
        Ok(self.now())
    }

    fn invalidate(&self) {
        self.store.invalidate_clock();
    }
}

impl<S> Clone for Outbox<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(Outbox<S>);
