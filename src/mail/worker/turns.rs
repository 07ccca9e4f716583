//! Fair scheduling of mail: by priority, and within a priority round-robin over the tenants.
//! Low-priority mail gets a tenth of the starts, so that a busy queue cannot starve a newsletter.

use std::collections::HashMap;

use crate::mail::store::Lane;
use crate::mail::{Job, Priority};
use crate::worker::in_turn;

/// The most lanes of one priority in one claim, each of which costs a query.
const MAX_LANES: usize = 16;

/// While low-priority mail waits, one such mail starts for every this many others.
const OTHERS_PER_LOW: usize = 9;

#[derive(Default)]
pub(super) struct FairScheduler {
    /// The tenant that was served last in each priority.
    served: HashMap<Priority, Option<String>>,
    /// How many mails have overtaken the waiting low-priority mail. Each low-priority start uses up
    /// `OTHERS_PER_LOW` of this credit.
    ahead_of_low: usize,
    probed: Option<Lane>,
}

impl FairScheduler {
    /// Picks the lane of the next probe, round-robin and regardless of priority. Otherwise a
    /// high-priority mail that always fails would be every probe, and a working transport would
    /// count as down for ever.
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
        // The low-priority lanes come first in the claim. Otherwise large mails could use up the
        // claim's byte budget before those lanes are reached.
        let mut shares = self.share_by_tenant(low, count.min(self.ahead_of_low / OTHERS_PER_LOW));
        let for_low: usize = shares.iter().map(|(_, count)| count).sum();
        self.ahead_of_low -= for_low * OTHERS_PER_LOW;
        shares.extend(self.share_by_tenant(others, count - for_low));
        shares
    }

    /// Credits low-priority mail for the other jobs that a claim got. It counts the leased jobs and
    /// not the requested ones, because a lane may hold fewer jobs than its share.
    pub fn note_claimed(&mut self, jobs: &[Job]) {
        self.ahead_of_low += jobs.iter().filter(|job| job.priority != Priority::Low).count();
    }

    /// Divides `count` evenly among the tenants whose turn it is. All `lanes` must have the same
    /// priority.
    fn share_by_tenant(&mut self, mut lanes: Vec<Lane>, count: usize) -> Vec<(Lane, usize)> {
        let Some(priority) = lanes.first().map(|lane| lane.priority) else { return Vec::new() };
        // Keep one lane for each tenant, and prefer a lane with a need. Another worker has already
        // failed to send its jobs, so they have waited longest.
        lanes.sort_by_cached_key(|lane| (lane.tenant.clone(), lane.need.is_none()));
        lanes.dedup_by(|later, first| later.tenant == first.tenant);
        let last = self.served.get(&priority);
        let served = lanes.partition_point(|lane| Some(&lane.tenant) <= last);
        lanes.rotate_left(served);
        let waiting = lanes.len();
        lanes.truncate(count.min(MAX_LANES));
        // Even if every tenant fits into the claim, rotate which one comes first, because the
        // claim's byte budget may run out before the last ones.
        let turn = if lanes.len() < waiting { lanes.last() } else { lanes.first() };
        self.served.extend(turn.map(|lane| (priority, lane.tenant.clone())));
        let each = count / lanes.len().max(1);
        lanes.into_iter().map(|lane| (lane, each)).collect()
    }
}

/// Sorts jobs by priority. Within a priority the tenants alternate round-robin, in the order of the
/// claim's lanes.
pub(super) fn in_order(mut jobs: Vec<Job>, lanes: &[(Lane, usize)]) -> Vec<Job> {
    jobs.sort_by_cached_key(|job| lanes.iter().position(|(lane, _)| lane.tenant == job.tenant));
    let mut jobs = in_turn(jobs, |job| job.tenant.as_deref().unwrap_or_default());
    jobs.sort_by_key(|job| job.priority);
    jobs
}
