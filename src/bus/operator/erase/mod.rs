//! The steps of an erasure on the bus. Each handles one page, and `crate::erasure` calls them in
//! order.

mod contents;
mod events;
mod waiting;

use std::collections::BTreeMap;

use super::Operator;
use crate::store::{ErasureNote, ErasureNotes, PAYLOADS_AT_ONCE};
use crate::{Error, Result};

impl<S: Send + 'static> Operator<S> {
    /// Lets erasures by key or tenant succeed although there are [orphans](crate::Erased::orphans),
    /// and returns the number of orphans.
    ///
    /// Orphans are documents written by release 2 whose causing event had been purged before the
    /// upgrade, so no erasure can tell whose data they hold. An erasure still finds an orphan by
    /// the orphan's own key and tenant, and finds mail by its address.
    pub async fn acknowledge_orphans(&self) -> Result<u64> {
        let notes = self.erasure_notes().await?;
        self.bus.add_erasure_note(ErasureNote::AcknowledgeOrphans).await.map(|()| notes.orphans)
    }

    /// Lets erasures succeed without an outbox that is
    /// [gone for good](crate::Erased::missing_outboxes). If a handler goes on using that outbox,
    /// the bus records it again within ten minutes.
    pub async fn forget_outbox(&self, location: &str) -> Result<()> {
        let known = self.erasure_notes().await?.outboxes;
        if !known.iter().any(|it| it == location.trim()) {
            let problem = format!("the bus knows no such outbox; it knows {known:?}");
            return Err(Error::invalid("outbox", problem));
        }
        self.bus.add_erasure_note(ErasureNote::RemoveOutbox(location.trim().into())).await
    }

    pub(crate) async fn erasure_notes(&self) -> Result<ErasureNotes> {
        self.bus.retry((), |bus, ()| bus.store().erasure_notes()).await
    }

    /// Returns `label`, and the label of every shared lineage that contains it, directly or through
    /// other shared lineages. Each label maps to whether it is mixed. A label is mixed if every
    /// path from it to `label` goes through the shared lineage of a batch.
    pub(crate) async fn labels_from(&self, label: String) -> Result<BTreeMap<String, bool>> {
        let mut labels = BTreeMap::from([(label.clone(), false)]);
        // Labels that are not mixed are followed first, so a label that has an unmixed path is
        // found by that path.
        let mut open = [vec![label], Vec::new()];
        while let Some(way) = open.iter().position(|labels| !labels.is_empty()) {
            let page = open[way].split_off(open[way].len().saturating_sub(PAYLOADS_AT_ONCE));
            let shared = self.query(page, |bus, conn, page| bus.store().shared_with(conn, page));
            for (label, is_mixed) in shared.await? {
                let is_mixed = is_mixed || way > 0;
                if labels.get(&label).is_none_or(|was_mixed| *was_mixed && !is_mixed) {
                    labels.insert(label.clone(), is_mixed);
                    open[usize::from(is_mixed)].push(label);
                }
            }
        }
        Ok(labels)
    }

    /// Returns the given event ids and labels of shared lineages that have not been purged.
    #[cfg(feature = "mail")]
    pub(crate) async fn still_stored(
        &self,
        events: Vec<String>,
        shared: Vec<String>,
    ) -> Result<Vec<String>> {
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let ids = Vec::from_iter(events.iter().map(String::as_str));
            let events = bus.store().envelopes_of(conn, &ids).await?;
            let shared = bus.store().shared_among(conn, &shared).await?;
            Ok(events.into_iter().map(|event| event.id).chain(shared).collect())
        })
        .await
    }
}
