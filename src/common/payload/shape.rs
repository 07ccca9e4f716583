//! A hash of everything that a value tells serde about itself.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Two hashes of a value. The order of a map's entries counts in neither.
///
/// Shapes are compared within one process and never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    /// A hash that depends on the order of each sequence, except that of a `HashSet`.
    pub(super) ordered: u64,
    /// A hash that ignores all order. Serde cannot tell a set from a list, and decoding reorders
    /// only sets.
    pub(super) unordered: u64,
}

impl Shape {
    pub fn same_but_for_order(self, other: Self) -> bool {
        self.unordered == other.unordered
    }

    pub(super) fn leaf(tag: &str, value: impl Hash) -> Self {
        let hash = hash((tag, value));
        Self { ordered: hash, unordered: hash }
    }

    pub(super) fn then(self, next: Self) -> Self {
        Self {
            ordered: hash((self.ordered, next.ordered)),
            unordered: hash((self.unordered, next.unordered)),
        }
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
