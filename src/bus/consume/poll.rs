//! Asks in one query which of a worker's subscribers have work, so that the others need not look.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use crate::common::clock::Timestamp;
use crate::store::RowKind;
use crate::worker::{Coalescer, Timing, try_once};
use crate::{AnySubscriber, RelayBus, Result};

/// The most rows that one query of a poll reads.
const POLL_ROWS: usize = 64;

/// The rows that a poll looks for.
#[derive(Clone, Copy)]
pub(super) enum Poll {
    /// Pending, and due before the next poll.
    Ready,
    Expired,
    Parked,
}

pub(super) struct Poller<S> {
    bus: RelayBus<S>,
    /// The names and patterns that any of the worker's subscribers has a handler for.
    types: Vec<String>,
    interval: Duration,
    /// One for each kind of [`Poll`].
    questions: [Coalescer<String, bool>; 3],
}

impl<S: Send + 'static> Poller<S> {
    pub fn new(bus: &RelayBus<S>, subscribers: &[AnySubscriber<S>], timing: Timing) -> Arc<Self> {
        let types = BTreeSet::from_iter(subscribers.iter().flat_map(|it| it.types.clone()));
        Arc::new(Self {
            bus: bus.clone(),
            types: Vec::from_iter(types),
            interval: timing.poll,
            questions: Default::default(),
        })
    }

    /// Whether `subscriber` may have rows of this kind. Returns `false` only if a query that
    /// several subscribers shared found none for it.
    pub(super) async fn may_find(self: &Arc<Self>, poll: Poll, subscriber: &str) -> bool {
        let answer_all = async |ids: Vec<String>| {
            let found = try_once(self.clone().poll(poll, ids.clone())).await?;
            Some(ids.iter().map(|id| found.contains(id)).collect())
        };
        self.questions[poll as usize].ask(subscriber.into(), answer_all).await != Some(false)
    }

    async fn poll(self: Arc<Self>, poll: Poll, ids: Vec<String>) -> Result<Vec<String>> {
        let now = self.bus.backend().clock.synced().await?;
        match poll {
            Poll::Ready => self.with_due_rows(ids, now + self.interval).await,
            Poll::Expired => self.with_rows(ids, vec![RowKind::Expired { by: now }]).await,
            Poll::Parked => self.with_rows(ids, vec![RowKind::Parked]).await,
        }
    }

    /// The subscribers among `ids` that have a row which this worker could claim by `due_by`.
    pub(super) async fn with_due_rows(
        &self,
        ids: Vec<String>,
        due_by: Timestamp,
    ) -> Result<Vec<String>> {
        let all = self.bus.last_subscriptions();
        let own = Vec::from_iter(all.iter().filter(|it| ids.contains(&it.id)));
        // A pattern also covers the names that other code has registered.
        let mut types = BTreeSet::from_iter(&self.types);
        for subscription in &own {
            for name in &subscription.types {
                if !types.contains(name) && subscription.is_handled_by(&self.types, name) {
                    types.insert(name);
                }
            }
        }
        let types = &Vec::from_iter(types.into_iter().cloned());
        let mut queries = vec![RowKind::Ready { types, due_by }];
        if own.iter().any(|it| it.by_tenant) {
            queries.push(RowKind::InTenantLanes { types: Some(types) });
        }
        self.with_rows(ids, queries).await
    }

    /// The subscribers among `ids` that have rows of any of these kinds.
    async fn with_rows(
        &self,
        mut ids: Vec<String>,
        mut queries: Vec<RowKind<'_>>,
    ) -> Result<Vec<String>> {
        let (mut session, mut owners) = (self.bus.session().await?, Vec::new());
        while let Some(row_kind) = queries.pop().filter(|_| !ids.is_empty()) {
            let conn = &mut session.conn()?;
            let rows = self.bus.store().subscribers_with(conn, &ids, row_kind, POLL_ROWS).await?;
            owners.extend(ids.extract_if(.., |id| rows.contains(id)));
            // One subscriber's rows may have filled the page, so repeat the query for the remaining
            // subscribers.
            queries.extend((rows.len() == POLL_ROWS).then_some(row_kind));
        }
        Ok(owners)
    }
}
