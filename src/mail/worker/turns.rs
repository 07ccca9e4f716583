//! Whose mail goes next: by priority, and within each the tenants in turn. Low mail keeps a tenth of the
//! starts, so that a busy queue cannot hold a newsletter back for ever.

use std::collections::HashMap;

use crate::mail::store::Lane;
use crate::mail::{Job, Priority};

/// The most lanes of one priority in one claim, each of which costs a query.
const MAX_LANES: usize = 16;

/// So many other mails go for each low one that waits.
const OTHERS_PER_LOW: usize = 9;

#[derive(Default)]
pub(super) struct Turns {
    /// The tenant that was served last in each priority.
    served: HashMap<Priority, Option<String>>,
    /// How many mails have gone ahead of the low mail that waits, and have not yet earned it a start.
    ahead_of_low: usize,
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
    pub fn share(&mut self, lanes: Vec<Lane>, count: usize) -> Vec<(Lane, usize)> {
        let (low, mut others): (Vec<_>, Vec<_>) =
            lanes.into_iter().partition(|lane| lane.priority == Priority::Low);
        let first = others.iter().map(|lane| lane.priority).min();
        others.retain(|lane| Some(lane.priority) == first);
        if low.is_empty() || others.is_empty() {
            self.ahead_of_low = 0;
            return self.share_by_tenant(if low.is_empty() { others } else { low }, count);
        }
        // The low lanes come first in the claim, or large mails could use up its bytes before them.
        let mut shares = self.share_by_tenant(low, count.min(self.ahead_of_low / OTHERS_PER_LOW));
        let for_low: usize = shares.iter().map(|(_, count)| count).sum();
        self.ahead_of_low -= for_low * OTHERS_PER_LOW;
        shares.extend(self.share_by_tenant(others, count - for_low));
        shares
    }

    /// A lane may hold fewer jobs than its share, so low mail earns its starts by what was really taken.
    pub fn note_claimed(&mut self, jobs: &[Job]) {
        self.ahead_of_low += jobs.iter().filter(|job| job.priority != Priority::Low).count();
    }

    /// All the lanes have one priority.
    fn share_by_tenant(&mut self, mut lanes: Vec<Lane>, count: usize) -> Vec<(Lane, usize)> {
        let Some(priority) = lanes.first().map(|lane| lane.priority) else { return Vec::new() };
        // One lane of each tenant. Jobs that another worker could not send have waited longest.
        lanes.sort_by_cached_key(|lane| (lane.tenant.clone(), lane.need.is_none()));
        lanes.dedup_by(|later, first| later.tenant == first.tenant);
        let last = self.served.get(&priority);
        let served = lanes.partition_point(|lane| Some(&lane.tenant) <= last);
        lanes.rotate_left(served);
        let waiting = lanes.len();
        lanes.truncate(count.min(MAX_LANES));
        // If all fit, the first place still moves on, since a claim's bytes may run out early.
        let turn = if lanes.len() < waiting { lanes.last() } else { lanes.first() };
        self.served.extend(turn.map(|lane| (priority, lane.tenant.clone())));
        let each = count / lanes.len().max(1);
        lanes.into_iter().map(|lane| (lane, each)).collect()
    }
}
