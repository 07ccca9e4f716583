//! Counts the users of connections in each runtime. The driver does not tell whether two clients are one, so all in a
//! runtime are taken to share a pool.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use tokio::runtime::{Handle, Id};

use super::lock;

pub(crate) struct RuntimeCount(LazyLock<Mutex<HashMap<Id, Weak<()>>>>);

impl RuntimeCount {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// Counts one more until the result is dropped, unless there are `most` already. Its strong count is their number.
    pub fn add(&self, most: usize) -> Option<Arc<()>> {
        let mut all = lock(&self.0);
        all.retain(|_, count| count.strong_count() > 0);
        let count = all.entry(Handle::current().id()).or_default();
        let one = count.upgrade().unwrap_or_default();
        *count = Arc::downgrade(&one);
        (Arc::strong_count(&one) <= most).then_some(one)
    }
}
