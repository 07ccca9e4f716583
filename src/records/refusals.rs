//! Tracks records that cannot be written, because the collection's validator or a unique index
//! refuses them, or because an open transaction has locked them. One such record fails its whole
//! batch, and would be first in every later batch. So after a batch has failed, records are leased
//! one by one until the bad record is found, and claims then skip it for a while.
//!
//! A validator may also refuse the fields that a lease writes to a valid record. If it does so for
//! every due record, the worker is stuck, and its claims return an error until some record is
//! leased again.

use mongodb::bson::Bson;

use crate::common::skipped::SkippedIds;

/// The most records that one claim takes while records are leased one by one.
const CAREFUL_CLAIM: usize = 16;

#[derive(Default)]
pub(super) struct Refusals {
    pub skipped: SkippedIds<Bson>,
    /// How many more records are to be leased one by one.
    single_leases_left: usize,
    /// Whether the validator has refused to let a valid record be leased, since the last successful
    /// lease.
    is_lease_invalid: bool,
    is_stuck: bool,
}

impl Refusals {
    pub fn suspect_batch(&mut self, records: usize) {
        self.single_leases_left = records;
    }

    /// How many of `wanted` records this claim should lease one by one, or `None` if it may lease
    /// them as a batch.
    pub fn take_single_leases(&mut self, wanted: usize) -> Option<usize> {
        let count = wanted.min(CAREFUL_CLAIM);
        let is_due = self.single_leases_left > 0;
        self.single_leases_left = self.single_leases_left.saturating_sub(count);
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
        let has_tried_all = !has_found || self.skipped.is_full();
        self.is_stuck |= self.is_lease_invalid && has_tried_all;
        self.is_stuck
    }
}
