//! Keeps what an erasure needs in order to find all that handlers have stored.

#[cfg(feature = "mail")]
use std::collections::HashMap;
use std::time::Duration;

use async_trait::async_trait;

use super::RelayBus;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::lineage::{LineageRegistry, SharedLineage};
use crate::store::ErasureNote;

/// How long a shared lineage is kept after it was last seen in use. A purge cannot see whether mail
/// outside this database refers to it, but such mail has usually been deleted by then.
const SHARED_LIFE: Duration = Duration::from_hours(30 * 24);
const SHARED_PER_PAGE: usize = 50;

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

    /// Deletes the shared lineages that nothing refers to any more.
    pub(super) async fn purge_shared_lineages(&self, now: Timestamp) -> Result<()> {
        let operator = self.operator();
        let page = || {
            operator.atomically((), move |bus, conn, ()| {
                bus.store().purge_shared(conn, now - SHARED_LIFE, now, SHARED_PER_PAGE)
            })
        };
        while page().await? == SHARED_PER_PAGE {}
        Ok(())
    }
}
