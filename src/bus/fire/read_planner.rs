//! Decides which part of an origin to read next, and how much of it.
//!
//! There are three *read orders*. Most pages hold the oldest items. While those pages
//! are full, further pages go round-robin through the tenants, so that one tenant's backlog delays
//! no other tenant. Parked items are read key by key, to check whether they can fire yet.
//!
//! A read can be expensive and still find little, as when it scans many tenants with nothing due.
//! So every read that is not needed for the oldest items is throttled: it is not repeated for a
//! multiple of the time that it took.

use std::time::Duration;

use mongodb::bson::Bson;
use tokio::time::Instant;

use super::page::PAGE_EVENTS;
use crate::store::{DueOrder, Moment};

/// After a read, a throttled read order waits this many times as long as the read took.
const REST_FACTOR: u32 = 8;
/// How often to look for parked items if the last pass found none. A worker that parks an item goes
/// back to looking at every poll.
const EMPTY_PARKED_REST: Duration = Duration::from_secs(5);
/// A read's limit is twice what the previous page used, plus this many items.
const SPARE_ITEMS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadOrder {
    Oldest,
    Tenants,
    Parked,
}

/// The result of reading and firing one page.
pub(super) struct Visit {
    /// No item in this read order that could fire was older than this.
    pub floor: Moment,
    /// The cursor for the next page, if this page was full.
    pub next: Option<Bson>,
    pub keys: usize,
    /// Whether the read excluded keys that other workers have leased or that are in the retry
    /// queue.
    pub has_left_out: bool,
    pub read_time: Duration,
    pub fire_time: Duration,
    pub totals: FireTotals,
}

/// The combined result of some firing transactions.
#[derive(Clone, Copy, Default)]
pub(super) struct FireTotals {
    /// The number of events published, or of keys that made progress, whichever is larger.
    pub fired: usize,
    pub parked: usize,
    /// Whether a page was refused for another reason than a conflict.
    pub has_failed: bool,
}

/// The state of one pass over all tenants, or over all keys with parked items.
struct PassCursor {
    after: Option<Bson>,
    /// When to read the next page. `None` once a draining worker has completed the pass.
    due_at: Option<Instant>,
}

pub(super) struct ReadPlanner {
    poll: Duration,
    is_draining: bool,
    limit: usize,
    parked_limit: usize,
    /// The due time at which reads of the oldest items begin, and when that shortcut expires.
    /// Before the floor lie the items of excluded keys, which every read from the start would have
    /// to scan past. Each time the floor expires, one read begins at the start again, to find the
    /// items whose transactions were slow to commit.
    floor: Option<(Moment, Instant)>,
    has_skipped_to_floor: bool,
    tenants: PassCursor,
    parked: PassCursor,
}

impl ReadPlanner {
    pub fn new(poll: Duration, is_draining: bool) -> Self {
        let cursor = || PassCursor { after: None, due_at: Some(Instant::now()) };
        Self {
            poll,
            is_draining,
            limit: PAGE_EVENTS,
            parked_limit: PAGE_EVENTS,
            floor: None,
            has_skipped_to_floor: false,
            tenants: cursor(),
            parked: cursor(),
        }
    }

    /// The order and the limit for the next read, or `None` while `read_order` is throttled.
    pub fn open(&mut self, read_order: ReadOrder) -> Option<(DueOrder, usize)> {
        let now = Instant::now();
        let is_due = |cursor: &PassCursor| cursor.due_at.is_some_and(|at| at <= now);
        match read_order {
            ReadOrder::Oldest => {
                self.floor.take_if(|(_, until)| *until <= now);
                self.has_skipped_to_floor = self.floor.is_some();
                Some((DueOrder::Oldest { from: self.floor.map(|(floor, _)| floor) }, self.limit))
            }
            ReadOrder::Tenants => is_due(&self.tenants)
                .then(|| (DueOrder::ByTenant { after: self.tenants.after.clone() }, self.limit)),
            ReadOrder::Parked => is_due(&self.parked).then(|| {
                (DueOrder::Parked { after: self.parked.after.clone() }, self.parked_limit)
            }),
        }
    }

    pub fn learn(&mut self, read_order: ReadOrder, visit: Visit) {
        let rested_at = Instant::now() + REST_FACTOR * visit.read_time;
        self.note(visit.totals);
        match read_order {
            ReadOrder::Oldest => {
                self.floor = Some((visit.floor, self.floor.map_or(rested_at, |(_, until)| until)));
                self.limit = next_limit(self.limit, &visit);
            }
            ReadOrder::Tenants => {
                self.tenants = PassCursor { after: visit.next, due_at: Some(rested_at) }
            }
            ReadOrder::Parked => {
                self.parked_limit = next_limit(self.parked_limit, &visit);
                // A page that has fired is read again at once, since its keys may have more.
                if visit.totals.fired == 0 {
                    self.parked =
                        PassCursor { due_at: self.next_parked_page(&visit), after: visit.next };
                }
            }
        }
    }

    /// If any items were parked, makes sure that the parked items are read within one poll
    /// interval.
    pub fn note(&mut self, totals: FireTotals) {
        if totals.parked > 0 && !self.is_draining {
            self.parked.due_at = self.parked.due_at.min(Some(Instant::now() + self.poll));
        }
    }

    /// Makes a drain go round the parked items once more.
    pub fn revisit_parked(&mut self, at: Instant) {
        self.parked.due_at.get_or_insert(at);
    }

    /// When to read again although the last read found nothing.
    pub fn next_due(&mut self) -> Option<Instant> {
        if self.is_draining && self.has_skipped_to_floor {
            self.floor = None;
            return Some(Instant::now());
        }
        let from_the_start =
            self.floor.filter(|_| self.has_skipped_to_floor).map(|(_, until)| until);
        from_the_start.into_iter().chain(self.parked.due_at).min()
    }

    fn next_parked_page(&self, visit: &Visit) -> Option<Instant> {
        if self.is_draining {
            return visit.next.is_some().then(Instant::now);
        }
        let has_any = visit.keys > 0 || visit.has_left_out || self.parked.after.is_some();
        let least_rest = match visit.next {
            Some(_) => Duration::ZERO,
            None if has_any => self.poll,
            None => self.poll.max(EMPTY_PARKED_REST),
        };
        Some(Instant::now() + least_rest.max(REST_FACTOR * (visit.read_time + visit.fire_time)))
    }
}

/// The limit for the next read. It stays close to what the last page could hold, so that large
/// items which do not fit are not read over and over.
fn next_limit(limit: usize, Visit { keys, totals, .. }: &Visit) -> usize {
    if totals.has_failed {
        return (limit / 2).max(1);
    }
    (2 * totals.fired.max(totals.parked).max(*keys) + SPARE_ITEMS).min(PAGE_EVENTS)
}
