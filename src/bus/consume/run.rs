//! What a claim lends to the lease loop, and which of its deliveries a handler gets next.

use std::sync::Arc;

use super::blocked_tenants::LimitTerms;
use super::leases::RunLease;
use crate::bus::subscriber::HandlerTable;
use crate::store::{Replayed, Row, StoredEvent};
use crate::worker::{LeasedWork, Permit};

/// A head, and the followers under its lease.
pub(crate) struct Run {
    pub(super) items: Vec<Item>,
    /// Whether the run was found through hints instead of a scan, which means that its subscriber
    /// is keeping up.
    pub(super) was_hinted: bool,
    /// The probation permit, which is held until the run's suspects have been settled.
    pub(super) permit: Option<Permit>,
}

impl LeasedWork for Run {
    type LeaseId = RunLease;
}

/// A delivery and its event, unless somebody deleted that.
pub(super) struct Item {
    pub(super) row: Row,
    pub(super) event: Option<Arc<StoredEvent>>,
    /// The subscription's generation and limit terms at the time of the claim.
    pub(super) generation: u32,
    pub(super) terms: LimitTerms,
}

impl Item {
    pub fn has_type_of(&self, other: &Self) -> bool {
        self.row.subscribed_as() == other.row.subscribed_as()
    }
}

/// The deliveries for one call of a handler.
pub(super) struct Batch<'i, 'h, H: ?Sized> {
    /// Absent if this process has no handler for the type.
    pub handler: Option<&'h H>,
    /// Whether the handler takes batches, however many this one has.
    pub is_for_many: bool,
    /// For each run in the batch, its position and the prefix of its remaining deliveries that the
    /// batch takes.
    pub parts: Vec<(usize, &'i [Item])>,
}

impl<'i, 'h, H: ?Sized> Batch<'i, 'h, H> {
    /// The next batch, which begins with the first remaining delivery. If its handler takes
    /// batches, the deliveries for that handler at the front of each run are added, up to `limit`.
    /// Taking only prefixes keeps each key in order across event types.
    pub fn next(handlers: &'h HandlerTable<H>, runs: &[&'i [Item]], limit: usize) -> Option<Self> {
        let entry_of = |item: &Item| handlers.find(&item.row.event_type);
        let first = runs.iter().position(|run| !run.is_empty())?;
        let entry = entry_of(&runs[first][0]);
        let handler = entry.map(|it| &*it.call);
        // An event that this worker cannot unseal goes alone, so that it holds up no other.
        let is_open = |item: &Item| item.event.as_ref().is_none_or(|event| event.sealed.is_none());
        let is_for_many = entry.is_some_and(|it| it.takes_batches) && is_open(&runs[first][0]);
        let mut parts = vec![(first, &runs[first][..1])];
        if let Some(entry) = entry.filter(|_| is_for_many) {
            let mut room = limit.max(1);
            let replayed = runs[first][0].row.replayed;
            // A call is muted as a whole, so all its deliveries must have the same replay mode.
            let belongs = |item: &&Item| {
                item.row.replayed == replayed
                    && is_open(item)
                    && entry_of(item).is_some_and(|it| it.is(entry))
            };
            let prefixes = runs.iter().enumerate().skip(first).map(|(position, run)| {
                let length = run.iter().take(room).take_while(belongs).count();
                room -= length;
                (position, &run[..length])
            });
            parts = prefixes.filter(|(_, prefix)| !prefix.is_empty()).collect();
        }
        Some(Self { handler, is_for_many, parts })
    }

    pub fn items(&self) -> impl Iterator<Item = &'i Item> {
        self.parts.iter().flat_map(|(_, items)| *items)
    }

    pub fn has_several_tenants(&self) -> bool {
        let first = self.items().next().map(|item| &item.row.tenant);
        self.items().any(|item| Some(&item.row.tenant) != first)
    }

    pub fn only_tenant(&self) -> Option<&'i str> {
        self.items().next().filter(|_| !self.has_several_tenants())?.row.tenant.as_deref()
    }

    pub fn is_muted(&self) -> bool {
        self.items().any(|item| item.row.replayed == Some(Replayed::Muted))
    }

    pub fn len(&self) -> usize {
        self.items().count()
    }

    /// Removes this batch's deliveries from the front of each run.
    pub fn take_from(&self, runs: &mut [&'i [Item]]) {
        for (run, items) in &self.parts {
            runs[*run] = &runs[*run][items.len()..];
        }
    }
}
