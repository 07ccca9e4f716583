//! A worker's cache of its queue's list of lanes.
//!
//! Reading the list costs one index key for each lane, while a claim serves only a few lanes. So a
//! long list is cached and used for many claims. Mail in a new lane then waits until the cache is
//! refreshed, which takes a second at most.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::common::task::lock;
use crate::mail::store::Lane;

/// A list of up to this many lanes is not cached, but read for every claim.
const FEW_LANES: usize = 64;
const LIFE_PER_LANE: Duration = Duration::from_micros(200);
const MAX_LIFE: Duration = Duration::from_secs(1);

pub(super) type Lanes = Vec<(Lane, SystemTime)>;

#[derive(Default)]
pub(super) struct LaneCache(Mutex<Option<Listed>>);

struct Listed {
    lanes: Lanes,
    read_at: Instant,
    life: Duration,
}

impl LaneCache {
    /// The cached lanes that are due, or `None` if nothing is cached or the cache has expired.
    pub fn due(&self, now: SystemTime) -> Option<Lanes> {
        let listed = lock(&self.0);
        let listed = listed.as_ref().filter(|it| it.read_at.elapsed() < it.life)?;
        Some(listed.lanes.iter().filter(|(_, due_at)| *due_at <= now).cloned().collect())
    }

    pub fn replace(&self, lanes: &Lanes) {
        *lock(&self.0) = (lanes.len() > FEW_LANES).then(|| Listed {
            lanes: lanes.clone(),
            read_at: Instant::now(),
            life: LIFE_PER_LANE.mul_f64(lanes.len() as f64).min(MAX_LIFE),
        });
    }

    /// Called when the cached lanes have nothing left to claim. Returns how long to wait before
    /// reading the list again, and clears the cache if that wait is zero. Unless `is_urgent`, the
    /// cache is kept for a quarter of its lifetime, so that a trickle of mail does not cost one
    /// read for each mail.
    pub fn expire(&self, is_urgent: bool) -> Duration {
        let mut listed = lock(&self.0);
        let wait = listed.as_ref().map(|it| (it.life / 4).saturating_sub(it.read_at.elapsed()));
        let wait = wait.filter(|_| !is_urgent).unwrap_or_default();
        listed.take_if(|_| wait.is_zero());
        wait
    }

    /// Removes lanes from the cached list, since they have no due mail left.
    pub fn remove(&self, emptied: &[&Lane]) {
        if let Some(listed) = lock(&self.0).as_mut() {
            listed.lanes.retain(|(lane, _)| !emptied.contains(&lane));
        }
    }
}
