//! Lets a worker's idle subscribers share their polls.
//!
//! A subscriber whose own query found nothing is *covered*. The next of them to poll asks for them all,
//! and the others go by that answer. Whoever turns out to have work makes its own queries again.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, timeout};

use crate::common::task::lock;
use crate::store::Sought;
use crate::worker::Timing;
use crate::{AnySubscriber, RelayBus, Result};

/// An answer with this many rows may have left somebody out.
const MAX_ROWS: usize = 64;
/// Another's query may hang on a dead connection. Those who wait for it then ask for themselves.
const ANSWER_WAIT: Duration = Duration::from_secs(1);

/// One for each query that a subscriber repeats.
pub(crate) struct Lookouts<S> {
    pub(super) ready: Lookout<S>,
    pub(super) expired: Lookout<S>,
    pub(super) parked: Lookout<S>,
}

impl<S: Send + 'static> Lookouts<S> {
    pub fn new(bus: &RelayBus<S>, subscribers: &[AnySubscriber<S>], timing: Timing) -> Arc<Self> {
        let types = BTreeSet::from_iter(subscribers.iter().flat_map(|it| it.types.clone()));
        let lookout = |question, period| Lookout {
            bus: bus.clone(),
            question,
            period,
            is_shared: subscribers.len() > 1,
            covered: Mutex::default(),
            asking: tokio::sync::Mutex::default(),
        };
        Arc::new(Self {
            ready: lookout(Question::Ready(Vec::from_iter(types)), timing.poll),
            expired: lookout(Question::Expired, timing.recovery_interval()),
            parked: lookout(Question::Parked, timing.recovery_interval()),
        })
    }
}

enum Question {
    Ready(Vec<String>),
    Expired,
    Parked,
}

pub(super) struct Lookout<S> {
    bus: RelayBus<S>,
    question: Question,
    /// How long an answer holds. The question looks that far ahead.
    period: Duration,
    is_shared: bool,
    /// For each subscriber, the start of the latest shared query that found nothing for it.
    covered: Mutex<BTreeMap<String, Option<Instant>>>,
    asking: tokio::sync::Mutex<()>,
}

impl<S: Send + 'static> Lookout<S> {
    /// Says what the subscriber's own query has found.
    pub fn note(&self, subscriber: &str, found_nothing: bool) {
        let mut covered = lock(&self.covered);
        if found_nothing && self.is_shared {
            covered.insert(subscriber.into(), None);
        } else {
            covered.remove(subscriber);
        }
    }

    /// Until when the subscriber need not look. If this gives nothing, it must look now.
    pub async fn idle_until(&self, subscriber: &str) -> Option<Instant> {
        let answer = || lock(&self.covered).get(subscriber).copied();
        answer()?;
        let _alone = timeout(ANSWER_WAIT, self.asking.lock()).await.ok()?;
        if answer()?.is_none_or(|asked| asked.elapsed() >= self.period) {
            self.ask_for_all().await;
        }
        Some(answer()?? + self.period)
    }

    async fn ask_for_all(&self) {
        let asked = Instant::now();
        let subscribers = Vec::from_iter(lock(&self.covered).keys().cloned());
        // After an error each asks for itself, and reports its own.
        let owners = self.owners(&subscribers).await.ok().filter(|rows| rows.len() < MAX_ROWS);
        let busy = owners.map(HashSet::<String>::from_iter);
        let mut covered = lock(&self.covered);
        for id in subscribers {
            if busy.as_ref().is_none_or(|busy| busy.contains(&id)) {
                covered.remove(&id);
            } else {
                covered.entry(id).and_modify(|answer| *answer = Some(asked));
            }
        }
    }

    async fn owners(&self, subscribers: &[String]) -> Result<Vec<String>> {
        let by = self.bus.backend().clock.synced().await? + self.period;
        let sought = match &self.question {
            Question::Ready(types) => Sought::Ready { types, due_by: by },
            Question::Expired => Sought::Expired { by },
            Question::Parked => Sought::Parked,
        };
        let mut session = self.bus.session().await?;
        let (store, conn) = (self.bus.store(), &mut session.conn()?);
        let mut owners = store.owners(conn, subscribers, sought, MAX_ROWS).await?;
        if let Question::Ready(types) = &self.question
            && self
                .bus
                .last_subscriptions()
                .iter()
                .any(|it| it.by_tenant && subscribers.contains(&it.id))
        {
            let sought = Sought::InTenantLanes { types: Some(types) };
            owners.append(&mut store.owners(conn, subscribers, sought, MAX_ROWS).await?);
        }
        Ok(owners)
    }
}
