//! What one pass of an erasure has found, and its walk over the bus's data.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::scope::{ErasureScope, ErasureTarget};
use crate::common::erasure::{ErasureTally, ErasureTerms};
use crate::common::lineage::Label;
use crate::store::{DocumentId, EventPlace, Origin, Owner, PAYLOADS_AT_ONCE};
use crate::{Operator, Result};

pub(super) struct ErasurePass {
    pub terms: Arc<ErasureTerms>,
    pub findings: ErasureTally,
    /// The labels that lead to the person's data, each with whether it is mixed.
    pub labels: BTreeMap<String, bool>,
}

impl ErasurePass {
    pub fn new(terms: ErasureTerms) -> Self {
        Self { terms: Arc::new(terms), findings: ErasureTally::default(), labels: BTreeMap::new() }
    }

    /// Finds the labels of the person's data, and handles what has them on the bus, if the scope
    /// has a bus.
    pub async fn walk_bus<S: Send + 'static>(&mut self, scope: &ErasureScope<'_, S>) -> Result<()> {
        let (kind, name, operator) = match (&scope.target, scope.operator) {
            (ErasureTarget::Named(kind, name), Some(operator)) => (*kind, name, operator),
            (ErasureTarget::Named(kind, name), None) => {
                self.labels.insert(kind.of(name), false);
                return Ok(());
            }
            #[cfg(feature = "mail")]
            (ErasureTarget::Address(_), _) => return Ok(()),
        };
        let notes = operator.erasure_notes().await?;
        let erased = &mut self.findings.erased;
        erased.missing_outboxes = scope.outboxes.missing(notes.outboxes);
        // Release 2 had no subjects.
        erased.orphans =
            if notes.acknowledged || kind == Label::Subject { 0 } else { notes.orphans };

        self.labels = operator.labels_from(kind.of(name)).await?;
        let own = match kind {
            Label::Key => Some(Owner::Key(name.into())),
            Label::Tenant => Some(Owner::Tenant(name.into())),
            _ => None,
        };
        // Mixed labels come last, so an item counts as mixed only if it has not already been found
        // as the person's.
        let owners = Vec::from_iter(own.map(|it| (it, false)).into_iter().chain(
            self.pages_of_labels().map(|(labels, is_mixed)| (Owner::Labels(labels), is_mixed)),
        ));
        // Timers, schedules and the intake come before the events, since each of their items can
        // become an event meanwhile.
        for origin in Origin::ALL {
            self.waiting(operator, origin, &owners).await?;
        }
        self.events(operator, &owners).await
    }

    /// Splits the labels into pages that each fit one query. Each page comes with whether its
    /// labels are mixed, and the mixed pages come last.
    pub fn pages_of_labels(&self) -> impl Iterator<Item = (Vec<String>, bool)> + use<> {
        let pages = [false, true].map(|is_mixed| {
            let labels = Vec::from_iter(
                self.labels
                    .iter()
                    .filter(|(_, it)| **it == is_mixed)
                    .map(|(label, _)| label.clone()),
            );
            Vec::from_iter(labels.chunks(PAYLOADS_AT_ONCE).map(|page| (page.to_vec(), is_mixed)))
        });
        pages.into_iter().flatten()
    }

    async fn waiting<S: Send + 'static>(
        &mut self,
        operator: &Operator<S>,
        origin: Origin,
        owners: &[(Owner, bool)],
    ) -> Result<()> {
        let mut seen = HashSet::new();
        for (owner, is_mixed) in owners {
            let mut ids = operator.owned(origin, owner.clone()).await?;
            ids.retain(|id: &DocumentId| seen.insert(id.as_str().to_owned()));
            for ids in ids.chunks(PAYLOADS_AT_ONCE) {
                let page = operator.erase_waiting(
                    (origin, owner.clone()),
                    ids.into(),
                    *is_mixed,
                    self.terms.clone(),
                );
                self.findings.add(page.await?)?;
            }
        }
        Ok(())
    }

    /// Handles the owners' events, latest first. So when cancelling a delivery unblocks its key,
    /// the person's later deliveries of that key are already cancelled, and cannot run.
    async fn events<S: Send + 'static>(
        &mut self,
        operator: &Operator<S>,
        owners: &[(Owner, bool)],
    ) -> Result<()> {
        // An event stores no label for its own key or tenant, so it can be found a second time only
        // through a shared lineage.
        let (mut seen, may_repeat) = (HashSet::new(), self.labels.len() > 1);
        for (owner, is_mixed) in owners {
            let mut query = owner.events();
            loop {
                let events = operator.search(query.clone()).await?;
                query.after = events.get(query.limit - 1).map(EventPlace::of);
                let ids = Vec::from_iter(
                    events
                        .into_iter()
                        .map(|event| event.id)
                        .filter(|id| !may_repeat || seen.insert(id.clone())),
                );
                if !ids.is_empty() {
                    self.findings
                        .add(operator.erase_events(ids, *is_mixed, self.terms.clone()).await?)?;
                }
                if query.after.is_none() {
                    break;
                }
            }
        }
        Ok(())
    }
}
