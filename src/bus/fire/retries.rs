//! The retry queue of a firing loop: the pages that it has yet to finish. The loop's other reads
//! exclude their keys, so they delay nothing else.
//!
//! MongoDB does not say which document a transaction conflicted on. So a refused page is bisected,
//! and its halves are tried in turn, until each key at fault is alone in its page. Each such key is
//! then retried with a backoff.

use std::time::Duration;

use tokio::time::Instant;

use super::page::{DuePage, PAGE_EVENTS};
use super::transaction::PageRefusal;
use crate::store::Route;
use crate::{Error, Retry};

/// The backoff for a key that is refused by itself. It has no jitter, so that keys which failed
/// together are retried in the same round.
const BACKOFF: Retry = Retry::exponential(Duration::from_millis(4), Duration::from_millis(500))
    .factor(1.5)
    .jitter(0.0);
/// A draining worker gives up on a key after this many failures, which take about a third of a
/// second.
const DRAIN_FAILURES: u32 = 10;
/// A locked key waits at least this long for each page in the queue. However many keys are locked,
/// their retries then take a fixed share of the loop's time.
const PAUSE_PER_KEY: Duration = Duration::from_millis(8);
/// If this many pages of several keys fail in a row with errors other than conflicts, the cause is
/// taken to be an outage, and not a single key.
const OUTAGE_AFTER: u32 = 16;
/// No new page is read while the queue holds this many keys. Each read lists them all in order to
/// exclude them, and that list must fit into a query.
const MOST_KEYS: usize = 20_000;

struct Waiting {
    page: DuePage,
    due_at: Instant,
    /// The error of the page's single event, unless the failure was a conflict.
    error: Option<Error>,
}

pub(super) struct Retries {
    waiting: Vec<Waiting>,
    is_draining: bool,
    /// How many pages of several keys have failed since the last success, other than by a conflict.
    failures_in_a_row: u32,
}

impl Retries {
    pub fn new(is_draining: bool) -> Self {
        Self { waiting: Vec::new(), is_draining, failures_in_a_row: 0 }
    }

    /// Takes a page that can be tried at once.
    pub fn add(&mut self, page: DuePage) {
        self.waiting.push(Waiting { page, due_at: Instant::now(), error: None });
    }

    /// Records that a page has fired. When one locked key is released, the others usually are too.
    /// If there are many, they are dropped from the queue, so that the normal reads find them and
    /// fire them in whole pages.
    pub fn note_success(&mut self, page: &DuePage) {
        self.failures_in_a_row = 0;
        if page.is_locked() && self.pause_of_locked() > BACKOFF.delay(u32::MAX) {
            self.waiting.retain(|it| !it.page.is_locked());
        }
    }

    /// Records a failure other than a conflict, and returns whether so many pages have failed in a
    /// row that it looks like an outage.
    pub fn all_fail(&mut self, page: &DuePage) -> bool {
        let has_several_keys = page.routes().len() > 1;
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(has_several_keys.into());
        has_several_keys && self.failures_in_a_row >= OUTAGE_AFTER
    }

    fn most_failures(&self) -> u32 {
        if self.is_draining { DRAIN_FAILURES } else { u32::MAX }
    }

    fn pause_of_locked(&self) -> Duration {
        PAUSE_PER_KEY * u32::try_from(self.waiting.len()).unwrap_or(u32::MAX)
    }

    /// Handles a page that was refused in a try that began at `tried_at`. If the page can be split
    /// or shrunk, the smaller pages are returned, to be tried next. Otherwise it is queued with a
    /// backoff.
    pub fn add_refused(
        &mut self,
        page: DuePage,
        refusal: PageRefusal,
        tried_at: Instant,
    ) -> Vec<DuePage> {
        let mut page = match (DuePage { was_refused: true, ..page }).halves() {
            Ok(halves) => return halves.into(),
            Err(whole) => whole,
        };
        let error = match refusal {
            PageRefusal::Conflict => {
                tracing::debug!("a key conflicts with its publishers, and fires later");
                None
            }
            PageRefusal::Other(_) if page.shrink() => return vec![page],
            PageRefusal::Other(error) => Some(error),
        };
        page.has_conflicted = error.is_none();
        self.add_failed(page, error, tried_at);
        Vec::new()
    }

    /// Takes a page that cannot be split, and counts one more failure for it.
    pub fn add_failed(&mut self, mut page: DuePage, error: Option<Error>, tried_at: Instant) {
        page.failures = page.failures.saturating_add(1);
        let mut pause = BACKOFF.delay(page.failures);
        if page.is_locked() && !self.is_draining {
            pause = pause.max(self.pause_of_locked());
        }
        let due_at = tried_at + pause;
        self.waiting.push(Waiting { page, due_at, error });
    }

    /// Removes and returns the pages that are due, up to about `PAGE_EVENTS` keys. Keys that have
    /// already failed by themselves come last.
    pub fn take_due(&mut self) -> Vec<DuePage> {
        self.waiting.sort_by_key(|it| (it.page.is_locked(), it.page.failures > 0, it.due_at));
        let (now, most_failures, mut keys) = (Instant::now(), self.most_failures(), 0);
        let due = self.waiting.extract_if(.., |it| {
            let is_due = it.due_at <= now && it.page.failures < most_failures && keys < PAGE_EVENTS;
            keys += if is_due { it.page.routes().len() } else { 0 };
            is_due
        });
        due.map(|it| it.page).collect()
    }

    pub fn next_due(&self) -> Option<Instant> {
        let live = self.waiting.iter().filter(|it| it.page.failures < self.most_failures());
        live.map(|it| it.due_at).min()
    }

    pub fn routes(&self) -> Vec<&Route> {
        self.waiting.iter().flat_map(|it| it.page.routes()).collect()
    }

    pub fn is_full(&self) -> bool {
        self.routes().len() >= MOST_KEYS
    }

    /// Up to `PAGE_EVENTS` of the keys that are locked.
    pub fn locked(&self) -> Vec<Route> {
        let locked =
            self.waiting.iter().filter(|it| it.page.is_locked()).flat_map(|it| it.page.routes());
        locked.take(PAGE_EVENTS).cloned().collect()
    }

    /// The error of a key that keeps failing for another reason than a conflict.
    pub fn into_error(self) -> Option<Error> {
        self.waiting.into_iter().find_map(|it| it.error)
    }
}
