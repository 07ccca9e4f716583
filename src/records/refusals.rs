//! Records that cannot be written: the collection's validator or a unique index refuses them, or
//! somebody's open transaction has them. One of these fails a whole batch, and would be first in
//! every later one. So after such a failure, records are leased one by one until it is found, and it
//! is then passed over for a while.

use std::collections::VecDeque;
use std::time::Duration;

use mongodb::bson::Bson;
use tokio::time::Instant;

const SHUN_TIME: Duration = Duration::from_secs(30);
const MAX_SHUNNED: usize = 1024;
/// How many records a careful claim leases.
const CAREFUL_CLAIM: usize = 16;

#[derive(Default)]
pub(super) struct Refusals {
    shunned: VecDeque<(Instant, Bson)>,
    /// How many more records are to be leased one by one.
    careful_for: usize,
}

impl Refusals {
    /// The ids that claims pass over.
    pub fn shunned(&mut self) -> Vec<Bson> {
        self.shunned.retain(|(since, _)| since.elapsed() < SHUN_TIME);
        self.shunned.iter().map(|(_, id)| id.clone()).collect()
    }

    pub fn shun(&mut self, id: Bson) {
        self.shunned.truncate(MAX_SHUNNED - 1);
        self.shunned.push_front((Instant::now(), id));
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
}
