//! Records that cannot be written: the collection's validator or a unique index refuses them, or
//! somebody's open transaction has them. One of these fails a whole batch, and would be first in
//! every later one. So after such a failure, records are leased one by one until it is found, and it
//! is then passed over for a while.
//!
//! A validator may also refuse what a lease writes to a valid record. If it does so to every due
//! record, the worker is stuck, and its claims fail until one is leased again.

use std::collections::VecDeque;
use std::time::Duration;

use mongodb::bson::Bson;
use tokio::time::Instant;

const SKIP_TIME: Duration = Duration::from_secs(30);
const MAX_SKIPPED: usize = 1024;
/// How many records a careful claim leases.
const CAREFUL_CLAIM: usize = 16;

#[derive(Default)]
pub(super) struct Refusals {
    skipped: VecDeque<(Instant, Bson)>,
    /// How many more records are to be leased one by one.
    careful_for: usize,
    /// Since the last lease, the validator has refused the lease of a valid record.
    is_lease_invalid: bool,
    is_stuck: bool,
}

impl Refusals {
    /// The ids that claims pass over.
    pub fn skipped(&mut self) -> Vec<Bson> {
        self.skipped.retain(|(since, _)| since.elapsed() < SKIP_TIME);
        self.skipped.iter().map(|(_, id)| id.clone()).collect()
    }

    pub fn skip(&mut self, id: Bson) {
        self.skipped.truncate(MAX_SKIPPED - 1);
        self.skipped.push_front((Instant::now(), id));
    }

    pub fn suspect_batch(&mut self, records: usize) {
        self.careful_for = records;
    }

    /// How many of `wanted` records to lease one by one, if this is a time for care.
    pub fn take_care(&mut self, wanted: usize) -> Option<usize> {
        let count = wanted.min(CAREFUL_CLAIM);
        let is_due = self.careful_for > 0;
        self.careful_for = self.careful_for.saturating_sub(count);
        is_due.then_some(count)
    }

    pub fn is_lease_invalid(&self) -> bool {
        self.is_lease_invalid
    }

    pub fn note_invalid_lease(&mut self) {
        self.is_lease_invalid = true;
    }

    /// Notes what a claim found and leased, and says whether the worker is stuck.
    pub fn note_claim(&mut self, has_found: bool, has_leased: bool) -> bool {
        if has_leased || self.skipped.is_empty() && !has_found {
            self.is_lease_invalid = false;
            self.is_stuck = false;
        }
        let has_tried_all = !has_found || self.skipped.len() == MAX_SKIPPED;
        self.is_stuck |= self.is_lease_invalid && has_tried_all;
        self.is_stuck
    }
}
