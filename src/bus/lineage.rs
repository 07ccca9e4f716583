//! Keeps what an erasure needs in order to find all that handlers have stored.

#[cfg(feature = "mail")]
use std::collections::HashMap;

use async_trait::async_trait;

use super::RelayBus;
use crate::Result;

use crate::common::lineage::{LineageRegistry, SharedLineage};
use crate::store::ErasureNote;

/// When this process last told the store of each outbox.
#[cfg(feature = "mail")]
pub(super) type NotedOutboxes = std::sync::Mutex<HashMap<String, crate::common::clock::Stopwatch>>;

#[async_trait]
impl<S: Send + 'static> LineageRegistry for RelayBus<S> {
    async fn share(&self, shared: SharedLineage) -> Result<()> {
        let now = self.backend().clock.synced().await?;
        self.retry((shared, now), |bus, (shared, now)| bus.store().share_lineage(shared, *now))
            .await
    }

    /// The note is written again periodically, in case an operator has removed it in the belief
    /// that the outbox is retired.
    #[cfg(feature = "mail")]
    async fn note_outbox(&self, location: &str) -> Result<String> {
        use crate::common::clock::Stopwatch;
        use crate::common::lineage::Label;
        use crate::common::retention::RENEWAL;
        use crate::common::task::lock;

        let (noted, home) = (&self.0.noted_outboxes, self.backend().home.location());
        let is_noted = location == home
            || lock(noted).get(location).is_some_and(|since| since.elapsed() < RENEWAL);
        if !is_noted {
            self.add_erasure_note(ErasureNote::AddOutbox(location.into())).await?;
            lock(noted).insert(location.into(), Stopwatch::start());
        }
        Ok(Label::Bus.of(&home))
    }
}

impl<S: Send + 'static> RelayBus<S> {
    pub(super) async fn add_erasure_note(&self, note: ErasureNote) -> Result<()> {
        self.retry(note, |bus, note| bus.store().add_erasure_note(note)).await
    }
}
