//! The claimed runs that wait for a slot, and which of them goes next.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;

use super::{Leased, LeasedWork};
use crate::common::clock::Timestamp;

type Tenant = Option<Arc<str>>;

/// Each run with the time of its claim.
type Line<R> = VecDeque<(Instant, Leased<R>)>;

pub(super) struct RunQueue<R: LeasedWork> {
    /// Runs that go alone, and then runs with a booked start, in the order of their starts. They go
    /// before all other runs.
    urgent: Line<R>,
    /// All other runs, by tenant. No line is empty.
    lines: BTreeMap<Tenant, Line<R>>,
    /// The tenants in `lines`, in round-robin order with the next one first.
    turns: VecDeque<Tenant>,
}

/// Where the run that goes next is.
#[derive(Clone, Copy)]
pub(super) enum Next {
    Urgent(usize),
    Turn(usize),
}

fn has_come<R: LeasedWork>(run: &Leased<R>) -> bool {
    run.start.is_none_or(|start| start.from <= Instant::now())
}

impl<R: LeasedWork> RunQueue<R> {
    pub fn new() -> Self {
        Self { urgent: Line::new(), lines: BTreeMap::new(), turns: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.urgent.is_empty() && self.turns.is_empty()
    }

    pub fn runs(&self) -> usize {
        self.urgent.len() + self.lines.values().map(Line::len).sum::<usize>()
    }

    pub fn urgent_items(&self) -> usize {
        self.urgent.iter().map(|(_, run)| run.items).sum()
    }

    pub fn items_by_tenant(&self) -> HashMap<&str, usize> {
        let mut items = HashMap::new();
        for (_, run) in self.lines.values().flatten().chain(&self.urgent) {
            *items.entry(run.tenant.as_deref().unwrap_or_default()).or_default() += run.items;
        }
        items
    }

    pub fn push(&mut self, claimed_at: Instant, run: Leased<R>) {
        if run.alone || run.start.is_some() {
            let from = |run: &Leased<R>| run.start.map(|start| start.from);
            let place = self.urgent.partition_point(|(_, other)| from(other) <= from(&run));
            return self.urgent.insert(place, (claimed_at, run));
        }
        let line = self.lines.entry(run.tenant.clone()).or_default();
        if line.is_empty() {
            self.turns.push_back(run.tenant.clone());
        }
        line.push_back((claimed_at, run));
    }

    /// The first run whose time has come, and whose tenant `may_start`.
    pub fn next(&self, may_start: impl Fn(&Tenant) -> bool) -> Option<Next> {
        let mut come = self.urgent.iter().take_while(|(_, run)| has_come(run));
        let urgent = come.position(|(_, run)| may_start(&run.tenant)).map(Next::Urgent);
        urgent.or_else(|| self.turns.iter().position(may_start).map(Next::Turn))
    }

    /// The earliest booked start that is still in the future.
    pub fn next_start(&self) -> Option<Instant> {
        let waiting = self.urgent.partition_point(|(_, run)| has_come(run));
        Some(self.urgent.get(waiting)?.1.start?.from)
    }

    /// Takes the `next` run, and as many more runs of its tenant as fit into `most_items`.
    pub fn take(&mut self, next: Next, most_items: usize) -> Vec<Leased<R>> {
        match next {
            Next::Urgent(place) => take_slice(&mut self.urgent, place, most_items),
            Next::Turn(place) => {
                let Some(tenant) = self.turns.remove(place) else { return Vec::new() };
                let line = self.lines.entry(tenant.clone()).or_default();
                let slice = take_slice(line, 0, most_items);
                if line.is_empty() {
                    self.lines.remove(&tenant);
                } else {
                    self.turns.push_back(tenant);
                }
                slice
            }
        }
    }

    pub fn take_lapsed(&mut self, now: impl FnOnce() -> Timestamp) -> Vec<Leased<R>> {
        if self.urgent.is_empty() {
            return Vec::new();
        }
        let now = now();
        let has_lapsed = |run: &Leased<R>| run.start.is_some_and(|start| start.has_lapsed(now));
        extract(&mut self.urgent, |_, run| has_lapsed(run))
    }

    /// Removes the runs for which `is_stale` is true. It is given the time of each run's claim.
    pub fn take_stale(&mut self, is_stale: impl Fn(Instant, &Leased<R>) -> bool) -> Vec<Leased<R>> {
        let lines = self.lines.values_mut().chain([&mut self.urgent]);
        let stale = lines.flat_map(|line| extract(line, &is_stale)).collect();
        self.lines.retain(|_, line| !line.is_empty());
        self.turns.retain(|tenant| self.lines.contains_key(tenant));
        stale
    }
}

fn take_slice<R: LeasedWork>(
    line: &mut Line<R>,
    place: usize,
    most_items: usize,
) -> Vec<Leased<R>> {
    let mut slice = Vec::<Leased<R>>::new();
    let mut items = 0;
    while let Some((_, next)) = line.get(place) {
        let fits = |first: &Leased<R>| {
            let is_alike = !first.alone && !next.alone && first.tenant == next.tenant;
            is_alike && items + next.items <= most_items && has_come(next)
        };
        if !slice.first().is_none_or(fits) {
            break;
        }
        items += next.items;
        slice.extend(line.remove(place).map(|(_, run)| run));
    }
    slice
}

fn extract<R: LeasedWork>(
    line: &mut Line<R>,
    goes: impl Fn(Instant, &Leased<R>) -> bool,
) -> Vec<Leased<R>> {
    if !line.iter().any(|(claimed, run)| goes(*claimed, run)) {
        return Vec::new();
    }
    let (gone, kept): (Line<R>, _) = line.drain(..).partition(|(claimed, run)| goes(*claimed, run));
    *line = kept;
    gone.into_iter().map(|(_, run)| run).collect()
}
