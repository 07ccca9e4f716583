//! Finds the items that make a batch fail, when the database does not say which they are.
//!
//! Bisection suits a write that fails at once, such as one in a transaction. A plain write to a
//! locked document fails only after its time limit, and bisection would wait that long at each
//! level. Such a batch is tried one item at a time instead.

/// The parts of a batch that have yet to be tried. The caller tries each part that the iterator
/// yields, and hands a part that has failed to [`Self::split`].
pub(crate) struct Bisect<T>(Vec<Vec<T>>);

impl<T> Bisect<T> {
    pub fn new(batch: Vec<T>) -> Self {
        Self(vec![batch])
    }

    /// Queues the halves of a part that has failed. If the part has only one item, that item is at
    /// fault, and is returned.
    pub fn split(&mut self, mut failed: Vec<T>) -> Option<T> {
        if failed.len() <= 1 {
            return failed.pop();
        }
        let later = failed.split_off(failed.len().div_ceil(2));
        self.0.extend([failed, later]);
        None
    }

    /// Queues a part whole, for a caller that has found and removed its bad items by other means.
    pub fn retry(&mut self, part: Vec<T>) {
        self.0.push(part);
    }
}

impl<T> Iterator for Bisect<T> {
    type Item = Vec<T>;

    fn next(&mut self) -> Option<Vec<T>> {
        std::iter::from_fn(|| self.0.pop()).find(|part| !part.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bad_items_are_found_and_each_other_passes_once() {
        let mut parts = Bisect::new(Vec::from_iter(0..11));
        let (mut bad, mut passed) = (Vec::new(), Vec::new());
        parts.retry(Vec::new());
        while let Some(part) = parts.next() {
            if part.contains(&3) || part.contains(&10) {
                bad.extend(parts.split(part));
            } else {
                passed.extend(part);
            }
        }
        passed.sort_unstable();
        assert_eq!((bad, passed), (vec![10, 3], vec![0, 1, 2, 4, 5, 6, 7, 8, 9]));
    }
}
