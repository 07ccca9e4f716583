//! Asks in one query which of a worker's subscribers have work, so that the others need not look.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::shared::try_once;
use crate::common::pattern;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::RowKind;
use crate::worker::{Coalescer, Control, PATIENCE, Timing, WorkerPart};
use crate::{AnySubscriber, RelayBus, Result};

/// How long a new delivery is left to the replica whose partition it is in, which may be busy or
/// dead.
const PEER_WAIT: Duration = Duration::from_millis(250);
/// The most rows that one query of a poll reads.
const POLL_ROWS: usize = 64;

/// The rows that a poll looks for.
#[derive(Clone, Copy)]
pub(super) enum Poll {
    /// Pending, and due before the next poll.
    Ready,
    /// Pending, and due for longer than another replica should need to claim them.
    Overdue,
    Expired,
    Parked,
}

pub(in crate::bus) struct Poller<S> {
    bus: RelayBus<S>,
    subscribers: Vec<String>,
    /// The names and patterns that any of them has a handler for, sorted.
    types: Vec<String>,
    interval: Duration,
    /// One for each kind of [`Poll`].
    questions: [Coalescer<String, bool>; 4],
}

impl<S: Send + 'static> Poller<S> {
    pub fn new(bus: &RelayBus<S>, subscribers: &[AnySubscriber<S>], timing: Timing) -> Arc<Self> {
        let types = BTreeSet::from_iter(subscribers.iter().flat_map(|it| it.types.clone()));
        Arc::new(Self {
            bus: bus.clone(),
            subscribers: subscribers.iter().map(|it| it.policy.id.to_string()).collect(),
            types: Vec::from_iter(types),
            interval: timing.poll,
            questions: Default::default(),
        })
    }

    /// Whether `subscriber` may have rows of this kind. Returns `false` only if a query that
    /// several subscribers shared found none for it.
    pub(super) async fn may_find(self: &Arc<Self>, poll: Poll, subscriber: &str) -> bool {
        let answer_all = async |ids: Vec<String>| {
            let found = try_once(self.clone().subscribers_with(poll, ids.clone())).await?;
            Some(ids.iter().map(|id| found.contains(id)).collect())
        };
        self.questions[poll as usize].ask(subscriber.into(), answer_all).await != Some(false)
    }

    /// The subscribers among `ids` that have rows of the kind that `poll` looks for.
    async fn subscribers_with(
        self: Arc<Self>,
        poll: Poll,
        mut ids: Vec<String>,
    ) -> Result<Vec<String>> {
        let now = self.bus.backend().clock.synced().await?;
        let all = self.bus.last_subscriptions();
        let own = Vec::from_iter(all.iter().filter(|it| ids.contains(&it.id)));
        // A pattern also covers the names that other code has registered.
        let registered = own.iter().flat_map(|it| &it.types);
        let registered = registered.filter(|name| self.types.binary_search(name).is_err());
        let covered = registered.filter(|name| pattern::any_covers(&self.types, name));
        let types = BTreeSet::from_iter(covered.chain(&self.types));
        let types = &Vec::from_iter(types.into_iter().cloned());
        let mut queries = vec![match poll {
            Poll::Ready => RowKind::Ready { types, due_by: now + self.interval },
            Poll::Overdue => RowKind::Ready { types, due_by: now - PEER_WAIT },
            Poll::Expired => RowKind::Expired { by: now },
            Poll::Parked => RowKind::Parked,
        }];
        if matches!(queries[0], RowKind::Ready { .. }) && own.iter().any(|it| it.by_tenant) {
            queries.push(RowKind::InTenantLanes { types: Some(types) });
        }
        let (mut session, mut owners) = (self.bus.session().await?, Vec::new());
        while let Some(row_kind) = queries.pop().filter(|_| !ids.is_empty()) {
            let rows = self
                .bus
                .store()
                .subscribers_with(&mut session.conn()?, &ids, row_kind, POLL_ROWS)
                .await?;
            owners.extend(ids.extract_if(.., |id| rows.contains(id)));
            // One subscriber's rows may have filled the page, so repeat the query for the remaining
            // subscribers.
            queries.extend((rows.len() == POLL_ROWS).then_some(row_kind));
        }
        Ok(owners)
    }
}

/// Wakes the subscribers whose deliveries another replica should have claimed by now.
#[async_trait]
impl<S: Send + 'static> WorkerPart for Poller<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let wakes = &self.bus.0.wakes;
        let mut left = wakes.left_to_peer.subscribe();
        while !control.draining && control.stop.run_until_cancelled(left.changed()).await.is_some()
        {
            while control.rest(PEER_WAIT).await {
                // Rows are looked for until a poll has begun well after the last of them, which
                // allows for a publisher whose clock is ahead.
                let mut ids = self.subscribers.clone();
                ids.retain(|id| {
                    let signals = wakes.of(id);
                    let mut left_at = lock(&signals.left_to_peer_at);
                    left_at.take_if(|at| at.elapsed() > PATIENCE).or(*left_at).is_some()
                });
                if ids.is_empty() {
                    break;
                }
                let poll = self.clone().subscribers_with(Poll::Overdue, ids.clone());
                let found = control.stop.run_until_cancelled(detached(DATABASE_WAIT, poll)).await;
                // If the poll fails, each subscriber scans and reports its own error.
                found
                    .and_then(Result::ok)
                    .unwrap_or(ids)
                    .iter()
                    .for_each(|id| wakes.of(id).ask_for_scan());
            }
        }
        Ok(())
    }
}
