//! Tells the subscribers of this process that there may be work.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::task::lock;

#[derive(Default)]
pub(super) struct Wakes(Mutex<HashMap<String, Arc<Notify>>>);

impl Wakes {
    /// What the subscriber's loop waits on.
    pub fn of(&self, subscriber: &str) -> Arc<Notify> {
        lock(&self.0).entry(subscriber.into()).or_default().clone()
    }

    /// Wakes one subscriber if it runs here, or all that do.
    pub fn wake(&self, subscriber: Option<&str>) {
        let all = lock(&self.0);
        match subscriber {
            Some(subscriber) => all.get(subscriber).into_iter().for_each(|one| one.notify_one()),
            None => all.values().for_each(|one| one.notify_one()),
        }
    }
}
