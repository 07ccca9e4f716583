//! Counts the users of database connections in each Tokio runtime. The driver does not tell whether
//! two clients share a pool, so all clients in a runtime are assumed to share one.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use tokio::runtime::{Handle, Id};

use super::lock;

pub(crate) struct RuntimeCount(LazyLock<Mutex<HashMap<Id, Weak<()>>>>);

impl RuntimeCount {
    pub const fn new() -> Self {
        Self(LazyLock::new(Mutex::default))
    }

    /// Adds a user, who counts until the returned handle is dropped. Returns `None` if there are
    /// `most` users already. The handle's strong count is the number of users.
    pub fn add(&self, most: usize) -> Option<Arc<()>> {
        let mut all = lock(&self.0);
        all.retain(|_, count| count.strong_count() > 0);
        let count = all.entry(Handle::current().id()).or_default();
        let one = count.upgrade().unwrap_or_default();
        *count = Arc::downgrade(&one);
        (Arc::strong_count(&one) <= most).then_some(one)
    }
}
