//! The documents that claims pass over for a while, because a write to them has failed.
//!
//! Such a document is still due. So every later claim would choose it again and fail with it.

use std::collections::VecDeque;
use std::time::Duration;

use crate::common::clock::Timestamp;

const SKIP_TIME: Duration = Duration::from_secs(30);
/// Each claim lists the skipped ids in its query, so their number is limited.
const MAX_SKIPPED: usize = 1024;

/// Each skipped id with the time until which it is skipped, the latest first.
pub(crate) struct SkippedIds<Id>(VecDeque<(Id, Timestamp)>);

impl<Id> Default for SkippedIds<Id> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<Id: Clone> SkippedIds<Id> {
    /// Skips `id` from `now` on. If the list is full, its oldest id is forgotten.
    pub fn add(&mut self, id: Id, now: Timestamp) {
        self.0.truncate(MAX_SKIPPED - 1);
        self.0.push_front((id, now + SKIP_TIME));
    }

    /// Forgets the ids whose time is over, and returns the others.
    pub fn current(&mut self, now: Timestamp) -> Vec<Id> {
        self.0.retain(|(_, until)| *until > now);
        self.0.iter().map(|(id, _)| id.clone()).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() == MAX_SKIPPED
    }
}
