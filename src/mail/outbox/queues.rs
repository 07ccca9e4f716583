//! The other queues of an outbox's store, for whoever has to look at all of its mail.

use std::sync::Arc;

use super::{Outbox, OutboxState};
use crate::Result;

impl<S: Send + 'static> Outbox<S> {
    /// This outbox, followed by one for each other queue that has any job. The added outboxes are
    /// for inspecting and repairing, and cannot enqueue.
    pub(crate) async fn every_queue(&self) -> Result<Vec<Self>> {
        let names = self.call(|o| async move { o.store.queues().await }).await?;
        let other = |queue| {
            let (store, audit) = (self.0.store.clone(), self.0.audit.clone());
            let audit_is_strict = self.0.audit_is_strict;
            let defaults = OutboxState::on(store);
            Self(Arc::new(OutboxState {
                queue,
                audit,
                audit_is_strict,
                is_for_operator: true,
                ..defaults
            }))
        };
        let others = names.into_iter().filter(|name| name != self.queue()).map(other);
        Ok(std::iter::once(self.clone()).chain(others).collect())
    }

    /// The jobs of any queue that have this correlation id, if the store can search for them.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn of_correlation(&self, id: &str) -> Result<Option<Vec<crate::mail::Job>>> {
        let id = id.to_owned();
        self.call(|o| async move { o.store.of_correlation(&id, crate::limits::PAGE_ITEMS).await })
            .await
    }

    /// Whether an audit trail is kept.
    #[cfg(feature = "dashboard")]
    pub(crate) fn has_trail(&self) -> bool {
        self.0.audit.is_some()
    }
}
