//! How much one transaction publishes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::store::{DueItem, Route, Subscription};

/// The most events, about the most bytes, and about the most deliveries of one transaction.
pub(super) const PAGE_EVENTS: usize = 500;
pub(super) const PAGE_BYTES: usize = 1024 * 1024;
const PAGE_DELIVERIES: usize = 2500;
/// After this many failures in a row, a conflicting key is taken to be locked by an open
/// transaction, and not just busy.
const LOCKED_AFTER: u32 = 4;

/// Items that a read found due. They only select the keys to fire. The transaction reads each key's
/// first items again, since the first may belong to another tenant, or may have just been
/// committed.
pub(super) struct DuePage {
    pub items: Vec<DueItem>,
    /// The most events to publish. One schedule may have many ticks due, so this can exceed the
    /// number of items.
    pub most_events: usize,
    /// Whether the database has refused these keys, alone or among others.
    pub was_refused: bool,
    /// How often the page has failed since it became too small to split.
    pub failures: u32,
    /// Whether the latest failure was a write conflict.
    pub has_conflicted: bool,
}

impl DuePage {
    pub fn new(items: Vec<DueItem>, most_events: usize) -> Self {
        Self { items, most_events, was_refused: false, failures: 0, has_conflicted: false }
    }

    pub fn routes(&self) -> BTreeSet<&Route> {
        self.items.iter().map(|item| &item.route).collect()
    }

    /// In order, and each once.
    pub fn keys(&self) -> Vec<&str> {
        self.routes().into_iter().filter_map(Route::key).collect()
    }

    pub fn is_locked(&self) -> bool {
        self.has_conflicted && self.failures >= LOCKED_AFTER
    }

    /// Splits it into two with half of its keys each. A page with one key comes back whole.
    pub fn halves(mut self) -> Result<[Self; 2], Self> {
        let routes = Vec::from_iter(self.routes());
        if routes.len() < 2 {
            return Err(self);
        }
        let middle = routes[routes.len() / 2].clone();
        let later = self.items.extract_if(.., |item| item.route >= middle).collect();
        let second = Self { items: later, ..self };
        Ok([self, second])
    }

    /// Its [halves](Self::halves), or else itself.
    pub fn parts(self) -> Vec<Self> {
        self.halves().map_or_else(|whole| vec![whole], Vec::from)
    }

    /// Halves the page's limit on events. Returns `false` if it was already down to one event.
    pub fn shrink(&mut self) -> bool {
        // A single item may be a schedule with many ticks due, so its event limit counts.
        let before = match self.items.len() {
            1 => self.most_events,
            items => self.most_events.min(items),
        };
        self.most_events = (before / 2).max(1);
        self.items.truncate(self.most_events);
        before > 1
    }
}

/// The remaining budget of one transaction, in events, bytes and deliveries. The first event always
/// fits.
#[derive(Default)]
pub(super) struct PageBudget {
    most_events: usize,
    subscriptions: Arc<[Subscription]>,
    subscribers_by_type: HashMap<String, usize>,
    events: usize,
    bytes: usize,
    deliveries: usize,
    is_full: bool,
}

impl PageBudget {
    pub fn new(most_events: usize, subscriptions: Arc<[Subscription]>) -> Self {
        Self { most_events, subscriptions, ..Self::default() }
    }

    /// Reserves room for an event, and returns whether it fits. Once one event has not fitted, all
    /// later ones are refused too, so that none overtakes it.
    pub fn take(&mut self, event_type: &str, bytes: usize) -> bool {
        self.deliveries += self.subscribers_of(event_type);
        self.bytes = self.bytes.saturating_add(bytes);
        self.events += 1;
        self.is_full |= self.events > 1
            && (self.events > self.most_events
                || self.bytes > PAGE_BYTES
                || self.deliveries > PAGE_DELIVERIES);
        !self.is_full
    }

    /// Whether an event has not fitted.
    pub fn is_full(&self) -> bool {
        self.is_full
    }

    fn subscribers_of(&mut self, event_type: &str) -> usize {
        if let Some(count) = self.subscribers_by_type.get(event_type) {
            return *count;
        }
        let gets_it = |it: &&Subscription| {
            it.types.iter().any(|name| name == event_type) || it.pattern_for(event_type).is_some()
        };
        let count = self.subscriptions.iter().filter(gets_it).count();
        self.subscribers_by_type.insert(event_type.into(), count);
        count
    }
}

/// What a page's transaction has done.
#[derive(Default)]
pub(super) struct Fired {
    pub events: usize,
    /// The keys that made progress.
    pub served: BTreeSet<Route>,
    /// Keys that the transaction examined, even if the page was cut short. Those that are not also
    /// in `served` are blocked.
    pub examined: BTreeSet<Route>,
    /// Whether the transaction stopped at one of its limits, so that some keys may not have been
    /// examined.
    pub is_cut_short: bool,
    pub parked: usize,
    pub set_aside: usize,
    /// For each schedule that has missed ticks, its event type and their number.
    pub missed_ticks: Vec<(String, u64)>,
}

impl Fired {
    /// Whether a key of the page was examined and made no progress.
    pub fn is_stuck(&self, route: &Route) -> bool {
        !self.served.contains(route) && (!self.is_cut_short || self.examined.contains(route))
    }

    /// Whether the transaction stopped before it reached this key.
    pub fn is_left_over(&self, route: &Route) -> bool {
        !self.served.contains(route) && !self.is_stuck(route)
    }
}
