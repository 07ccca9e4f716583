//! Lets the transactions of one process take turns on a key, in the order in which they came.
//!
//! If several transactions publish on a key at once, the server lets only one commit. If the others
//! simply retried, some could keep losing until their deadline. They cannot wait inside their
//! transactions either, since their snapshots would be older than the winner's commit. So a
//! transaction that finds a key taken joins the key's queue, rolls back, and begins again when it
//! is first in the queue. Event order does not depend on these queues, but on the key's counter.

use std::collections::{BTreeMap, HashMap};
use std::pin::Pin;
use std::sync::{Arc, Mutex, Weak};

use futures::FutureExt;
use tokio::sync::OwnedMutexGuard;

use crate::common::task::lock;
use crate::{Error, Result};

/// The keys that some transaction has or waits for.
#[derive(Clone, Default)]
pub(in crate::bus) struct KeyQueues(Arc<Mutex<HashMap<String, Weak<KeyQueue>>>>);

struct KeyQueue {
    key: String,
    turn: Arc<tokio::sync::Mutex<()>>,
    all: KeyQueues,
}

impl KeyQueues {
    fn of(&self, key: &str) -> Arc<KeyQueue> {
        let mut all = lock(&self.0);
        all.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue =
                Arc::new(KeyQueue { key: key.into(), turn: Arc::default(), all: self.clone() });
            all.insert(key.into(), Arc::downgrade(&queue));
            queue
        })
    }
}

impl Drop for KeyQueue {
    fn drop(&mut self) {
        let mut all = lock(&self.all.0);
        if all.get(&self.key).is_some_and(|queue| queue.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}

/// A transaction that keeps failing for other reasons releases its keys after this many tries, so
/// that it does not block their queues.
const TRIES_IN_TURN: u32 = 3;

type Guards = Vec<OwnedMutexGuard<()>>;

/// The key locks of one transaction, which it keeps from try to try.
#[derive(Default)]
pub(super) struct KeyTurns {
    queues: KeyQueues,
    held: Guards,
    awaited: Option<Pin<Box<dyn Future<Output = Guards> + Send + Sync>>>,
    /// Every key that a try has published on.
    wanted: BTreeMap<String, Arc<KeyQueue>>,
    /// Whether this try has ended because a key was taken.
    has_queued: bool,
    failures: u32,
}

impl KeyTurns {
    pub fn new(queues: &KeyQueues) -> Self {
        Self { queues: queues.clone(), ..Self::default() }
    }

    /// Takes these keys too. If one is taken, this joins the queues and fails with a conflict.
    pub fn take<'k>(&mut self, keys: impl Iterator<Item = &'k str>) -> Result<()> {
        let mut is_any_taken = false;
        for key in keys {
            if !self.wanted.contains_key(key) {
                let queue = self.queues.of(key);
                match queue.turn.clone().try_lock_owned() {
                    Ok(guard) => self.held.push(guard),
                    Err(_) => is_any_taken = true,
                }
                self.wanted.insert(key.into(), queue);
            }
        }
        if is_any_taken {
            self.join_queues();
            return Err(Error::Conflict);
        }
        Ok(())
    }

    /// Releases all keys, and then locks all wanted keys in sorted order. No transaction waits for
    /// a key while it holds a later one, so there is no deadlock.
    fn join_queues(&mut self) {
        self.held.clear();
        self.has_queued = true;
        let turns = Vec::from_iter(self.wanted.values().map(|queue| queue.turn.clone()));
        let mut all = Box::pin(async move {
            let mut guards = Vec::new();
            for turn in turns {
                guards.push(turn.lock_owned().await);
            }
            guards
        });
        // The first poll takes its place in the queue.
        match all.as_mut().now_or_never() {
            Some(guards) => self.held = guards,
            None => self.awaited = Some(all),
        }
    }

    /// Counts a failed try, unless it failed only to join a queue. Call it before the backoff.
    pub fn note_failure(&mut self) {
        if std::mem::take(&mut self.has_queued) {
            return;
        }
        self.failures += 1;
        if self.failures >= TRIES_IN_TURN {
            self.held.clear();
            self.wanted.clear();
        }
    }

    /// Before a try: waits for the keys that the last one could not take.
    pub async fn wait(&mut self) {
        if let Some(all) = self.awaited.take() {
            self.held = all.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn turns_go_in_the_order_of_arrival_and_leave_nothing_behind() {
        let queues = KeyQueues::default();
        let [mut first, mut second, mut third] = [(); 3].map(|()| KeyTurns::new(&queues));
        assert!(first.take(["b"].into_iter()).is_ok());
        assert!(second.take(["a", "b"].into_iter()).is_err());
        assert!(third.take(["b"].into_iter()).is_err());
        drop(first);
        let mut last = Box::pin(third.wait());
        assert!(last.as_mut().now_or_never().is_none());
        second.wait().await;
        assert!(second.take(["a", "b"].into_iter()).is_ok());
        drop(second);
        last.await;
        drop(third);
        assert!(lock(&queues.0).is_empty());
    }
}
