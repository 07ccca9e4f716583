//! Whose mail goes next: any tenant's high priority first, then the tenants in turn.

use crate::mail::Priority;
use crate::mail::store::Lane;

/// The most lanes in one claim, each of which costs a query.
const MAX_LANES: usize = 16;

#[derive(Default)]
pub(super) struct Turns {
    /// The tenant that was served last, among the high lanes and among the others.
    served: [Option<Option<String>>; 2],
    probed: Option<Lane>,
}

impl Turns {
    /// The lane that the next probe comes from. All take turns, whatever their priority: an urgent
    /// mail that always fails would otherwise be every probe, and keep a sound transport down.
    pub fn probe(&mut self, lanes: Vec<Lane>) -> Vec<(Lane, usize)> {
        let next = lanes.iter().filter(|lane| Some(*lane) > self.probed.as_ref()).min();
        self.probed = next.or(lanes.iter().min()).cloned();
        self.probed.iter().map(|lane| (lane.clone(), 1)).collect()
    }

    /// Shares `count` jobs among lanes that have due ones.
    pub fn share(&mut self, mut lanes: Vec<Lane>, count: usize) -> Vec<(Lane, usize)> {
        let is_high = |lane: &Lane| lane.priority == Priority::High;
        let any_high = lanes.iter().any(is_high);
        lanes.retain(|lane| is_high(lane) == any_high);
        // By tenant, and each tenant's most urgent lane only. Among those, jobs that another worker
        // could not send have waited longest.
        lanes.sort_by_cached_key(|lane| (lane.tenant.clone(), lane.priority, lane.need.is_none()));
        lanes.dedup_by(|later, first| later.tenant == first.tenant);
        let last = &mut self.served[usize::from(any_high)];
        let served = lanes.partition_point(|lane| Some(&lane.tenant) <= last.as_ref());
        lanes.rotate_left(served);
        let waiting = lanes.len();
        lanes.truncate(count.min(MAX_LANES));
        // If all fit, the first place still moves on, since a claim's bytes may run out early.
        let turn = if lanes.len() < waiting { lanes.last() } else { lanes.first() };
        *last = turn.map(|lane| lane.tenant.clone()).or(last.take());
        let each = count / lanes.len().max(1);
        lanes.into_iter().map(|lane| (lane, each)).collect()
    }
}
