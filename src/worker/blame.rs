//! Decides what caused an unclear failure: the item, its group, or the downstream service.
//!
//! An *item* is an event or a mail. A *group* is something that can make several items fail
//! together, such as a tenant or a recipient. The relay and the mail worker handle clear replies
//! themselves, and ask this module about the rest. The answer depends on which other items have
//! succeeded:
//!
//! - An item is itself at fault if it fails twice in the same way, and other work succeeded in
//!   between.
//! - Three different items that fail with no success between them make an outage. If they come from
//!   fewer than three groups, only those groups wait, so that the others can show whether they get
//!   through.
//!
//! This module only decides who is charged and who waits. The caller decides whether an item may be
//! sent again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use crate::common::clock::Timestamp;

/// This many different items that fail with no success between them make an outage.
const SEVERAL: usize = 3;

/// Once this many different groups have failed with no success between them, the remaining groups
/// are assumed to fail too.
const MANY: usize = 8;

/// How long a success counts as a sign that work gets through.
const RECENT: Duration = Duration::from_secs(10);

/// The most failures that are remembered. The oldest is forgotten first.
const MAX_REMEMBERED: usize = 10_000;

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Blame {
    /// Other work gets through, so the item is charged.
    Item,
    /// There is not enough evidence yet. The item is charged an attempt, but the failure is not
    /// final.
    Undecided,
    /// Nothing gets through, but only a group or two have tried. The item's group waits uncharged.
    Group,
    /// Nothing gets through, so all work waits uncharged.
    Downstream,
}

/// One unclear failure. It holds only hashes, and so no address or id.
#[derive(Clone, Copy)]
pub(crate) struct UnclearFailure {
    item: u64,
    group: u64,
    /// The item together with the way in which it failed.
    symptom: u64,
}

impl UnclearFailure {
    /// `reply` distinguishes one kind of failure from another. An HTTP status is an example.
    pub fn new(item: impl Hash, reply: impl Hash) -> Self {
        let item = hash(item);
        Self { item, group: item, symptom: hash((item, reply)) }
    }

    /// Without a group, each item is a group of its own.
    pub fn in_group(self, group: Option<impl Hash>) -> Self {
        Self { group: group.map_or(self.group, |group| hash(("group", group))), ..self }
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// What one process has seen of one downstream. It reads no clock and takes no lock.
#[derive(Default)]
pub(crate) struct Evidence {
    successes: u64,
    last_success: Option<Timestamp>,
    /// For each symptom, how many successes there had been when it was last seen.
    seen: HashMap<u64, u64>,
    seen_in_order: VecDeque<u64>,
    /// The first few items that have failed since the last success, and their groups.
    failed_items: HashSet<u64>,
    failed_groups: HashSet<u64>,
}

impl Evidence {
    /// Notes that an item has got through.
    pub fn succeed(&mut self, now: Timestamp) {
        self.successes += 1;
        self.last_success = Some(now);
        self.failed_items.clear();
        self.failed_groups.clear();
    }

    /// Notes a failure, and says whose fault it is.
    pub fn fail(&mut self, failure: UnclearFailure) -> Blame {
        if self.remember(failure.symptom).is_some_and(|before| before < self.successes) {
            return Blame::Item;
        }
        for (set, member) in
            [(&mut self.failed_items, failure.item), (&mut self.failed_groups, failure.group)]
        {
            if set.len() < MANY {
                set.insert(member);
            }
        }
        self.shared_blame().unwrap_or(Blame::Undecided)
    }

    /// Reconsiders an undecided failure, after the caller has waited a moment for concurrent work
    /// to end. An isolated failure among recent successes is blamed on its item.
    pub fn review(&self, now: Timestamp) -> Blame {
        let is_among_successes = self.last_success.is_some_and(|at| now.since(at) < RECENT);
        let alone = if is_among_successes { Blame::Item } else { Blame::Undecided };
        self.shared_blame().unwrap_or(alone)
    }

    /// Whether the item has already failed in this way since the last success. If so, it reveals
    /// nothing new as a probe, and untried work should probe soon.
    pub fn is_known(&self, failure: UnclearFailure) -> bool {
        self.seen.get(&failure.symptom) == Some(&self.successes)
    }

    /// Whether so many groups have failed since the last success that the rest need not try.
    #[cfg(feature = "relay")]
    pub fn have_many_groups_failed(&self) -> bool {
        self.failed_groups.len() >= MANY
    }

    fn shared_blame(&self) -> Option<Blame> {
        match (self.failed_groups.len(), self.failed_items.len()) {
            (SEVERAL.., _) => Some(Blame::Downstream),
            (_, SEVERAL..) => Some(Blame::Group),
            _ => None,
        }
    }

    /// Returns how many successes there had been when the symptom was seen before.
    fn remember(&mut self, symptom: u64) -> Option<u64> {
        let before = self.seen.insert(symptom, self.successes);
        if before.is_none() {
            self.seen_in_order.push_back(symptom);
        }
        if self.seen_in_order.len() > MAX_REMEMBERED
            && let Some(oldest) = self.seen_in_order.pop_front()
        {
            self.seen.remove(&oldest);
        }
        before
    }
}
