//! What the parts of one process tell a subscriber's workers in it.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::common::task::lock;

#[derive(Default)]
pub(super) struct Wakes(Mutex<HashMap<String, Signals>>);

#[derive(Clone, Default)]
pub(super) struct Signals {
    /// There may be work.
    pub wake: Arc<Notify>,
    /// The head of some key may have been left parked.
    pub wants_sweep: Arc<AtomicBool>,
}

impl Wakes {
    pub fn of(&self, subscriber: &str) -> Signals {
        lock(&self.0).entry(subscriber.into()).or_default().clone()
    }

    /// Wakes one subscriber if it runs here, or all that do.
    pub fn wake(&self, subscriber: Option<&str>) {
        let all = lock(&self.0);
        match subscriber.map(|id| all.get(id)) {
            Some(Some(signals)) => signals.wake.notify_one(),
            Some(None) => {}
            None => all.values().for_each(|signals| signals.wake.notify_one()),
        }
    }
}
