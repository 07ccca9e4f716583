//! The wake-ups and hints that the parts of one process send to its workers.
//!
//! Every process that runs a subscriber hears of each new delivery. So that they do not race for
//! it, each has a [`Partition`] of the keys. Partitions are only advisory: any process may claim a
//! delivery that has waited a moment, and the lease decides who runs it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::CancellationToken;
use crate::common::task::lock;
use crate::store::{Hint, News, Origin, Route, Row, subscriber_of};

/// Beyond this many routes, a scan is cheaper than a look at each.
const MAX_HINTS: usize = 256;

#[derive(Default)]
pub(super) struct Wakes {
    subscribers: Mutex<BTreeMap<String, Arc<Signals>>>,
    /// Wakes the firing loop of each origin.
    firing: [Notify; Origin::ALL.len()],
    /// Cancelled when the intake is first seen to hold a document. Until then no change stream is
    /// opened for the intake.
    pub intake_in_use: CancellationToken,
    /// A random id of the change stream that reports new deliveries promptly, while one is open.
    pub stream: watch::Sender<Option<String>>,
    /// Changes whenever a new delivery is left to the replica whose partition it is in.
    pub left_to_peer: watch::Sender<()>,
}

#[derive(Default)]
pub(super) struct Signals {
    /// Notified when there may be work.
    pub wake: Arc<Notify>,
    hints: Mutex<Hints>,
    pub partition: Mutex<Partition>,
    /// When a new delivery was last left to another replica.
    pub left_to_peer_at: Mutex<Option<Instant>>,
    /// The head of some key may have been left parked.
    pub wants_sweep: Arc<AtomicBool>,
}

/// Where there may be work.
#[derive(Default)]
pub(super) struct Hints {
    pub routes: BTreeMap<Route, Hint>,
    /// From this time on the routes are incomplete, so that a claim must scan.
    pub scan_at: Option<Instant>,
}

impl Hints {
    fn scan_by(&mut self, time: Instant) {
        self.scan_at = Some(self.scan_at.map_or(time, |planned| planned.min(time)));
    }
}

/// The routes whose new deliveries a process takes at once. The default has them all.
#[derive(Clone, Copy, Default)]
pub(super) struct Partition {
    pub position: usize,
    pub others: usize,
}

impl Partition {
    fn has(self, route: &Route) -> bool {
        // Every process must compute the same hash, whichever compiler or version built it.
        let hash = || usize::from(Sha256::digest(route.as_str())[0]);
        self.others == 0 || hash() * (self.others + 1) / 256 == self.position
    }
}

impl Signals {
    /// Takes the hints that have arrived since the last call.
    pub fn take_hints(&self) -> Hints {
        std::mem::take(&mut lock(&self.hints))
    }

    pub fn hint(&self, hint: Hint) {
        let mut hints = lock(&self.hints);
        let is_full = hints.routes.len() >= MAX_HINTS;
        match hints.routes.entry(hint.target.route.clone()) {
            Entry::Vacant(_) if is_full => hints.scan_by(Instant::now()),
            Entry::Vacant(place) => drop(place.insert(hint)),
            Entry::Occupied(mut known) => {
                let known = known.get_mut();
                known.sequence = known.sequence.max(hint.sequence);
                known.fresh = None;
            }
        }
        drop(hints);
        self.wake.notify_one();
    }

    /// Makes the first claim at or after `time` scan. It does not wake the loop.
    pub fn scan_by(&self, time: Instant) {
        lock(&self.hints).scan_by(time);
    }

    /// Wakes the loop for a claim that scans.
    pub fn ask_for_scan(&self) {
        self.scan_by(Instant::now());
        self.wake.notify_one();
    }
}

impl Wakes {
    pub fn of(&self, subscriber: &str) -> Arc<Signals> {
        lock(&self.subscribers).entry(subscriber.into()).or_default().clone()
    }

    /// The signal that a timer or a schedule may be due sooner than was known, or that the intake
    /// has a document.
    pub fn firing(&self, origin: Origin) -> &Notify {
        &self.firing[origin as usize]
    }

    /// Wakes the subscribers in this process that the news concerns.
    pub fn tell(&self, news: News<'_>) {
        match news {
            News::Opened { is_prompt } => {
                self.stream.send_replace(is_prompt.then(|| format!("{:016x}", fastrand::u64(..))));
                self.tell(News::Anywhere);
            }
            // The stream lags, and a publisher in this process may have announced the row long ago.
            // So the row may no longer be fresh.
            News::Inserted(row) if !self.has_prompt_stream() => self.hint(Hint::of(&row)),
            News::Inserted(row) => match self.running(&row.subscriber) {
                // Nobody knows which replicas will be there when a delayed row comes due.
                Some(it) if row.due_at > row.created_at || lock(&it.partition).has(row.route()) => {
                    it.hint(Hint::of_new(*row));
                }
                Some(it) => {
                    *lock(&it.left_to_peer_at) = Some(Instant::now());
                    self.left_to_peer.send_replace(());
                }
                None => {}
            },
            News::Subscriber(id) => self.running(id).iter().for_each(|it| it.ask_for_scan()),
            News::Intake => self.firing(Origin::Intake).notify_one(),
            News::Anywhere => lock(&self.subscribers).values().for_each(|it| it.ask_for_scan()),
        }
    }

    /// Sends hints for deliveries that this process has committed, unless a prompt change stream
    /// will report them just as soon.
    pub fn tell_published(&self, rows: Vec<Row>) {
        if !self.has_prompt_stream() {
            rows.into_iter().for_each(|row| self.hint(Hint::of_new(row)));
        }
    }

    pub fn hint(&self, hint: Hint) {
        if let Some(signals) = subscriber_of(&hint.target.id).and_then(|id| self.running(id)) {
            signals.hint(hint);
        }
    }

    fn has_prompt_stream(&self) -> bool {
        self.stream.borrow().is_some()
    }

    fn running(&self, subscriber: &str) -> Option<Arc<Signals>> {
        lock(&self.subscribers).get(subscriber).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fresh(label: &str) -> Row {
        Row { is_fresh: true, ..Row::example(label) }
    }

    #[test]
    fn hints_merge_by_route_until_they_are_too_many() {
        let signals = Signals::default();
        let rows = [fresh("a1"), Row::example("a3"), Row::example("a2"), fresh("b1")];
        rows.into_iter().for_each(|row| signals.hint(Hint::of_new(row)));
        let hints = signals.take_hints().routes.into_values();
        let hints = Vec::from_iter(hints.map(|hint| (hint.sequence, hint.fresh.is_some())));
        assert_eq!(hints, [(3, false), (1, true)]);
        (0..=MAX_HINTS).for_each(|n| signals.hint(Hint::of_new(fresh(&n.to_string()))));
        assert!(signals.take_hints().scan_at.is_some());
        assert!(signals.take_hints().scan_at.is_none());
    }

    #[test]
    fn each_route_is_in_one_partition_and_they_are_about_as_large() {
        let routes = Vec::from_iter((0..3000).map(|n| Route::of_key(&format!("order-{n}"))));
        let size = |position| {
            routes.iter().filter(|route| Partition { position, others: 2 }.has(route)).count()
        };
        let sizes = [0, 1, 2].map(size);
        assert_eq!(sizes.iter().sum::<usize>(), routes.len());
        assert!(sizes.iter().all(|size| (900..1100).contains(size)), "{sizes:?}");
    }
}
