//! The lease that a worker takes on the keys that it fires.
//!
//! Other workers skip those keys, so the workers share the work and do not conflict. The lease also
//! names the worker's sessions. If the worker's process dies in a transaction, the publishers of
//! those keys would wait a minute for the server to abort it. So whoever finds an expired lease
//! kills its sessions.

use std::collections::BTreeSet;
use std::time::Duration;

use uuid::Uuid;

use super::ticks::{GRACE, TickClock};
use crate::store::{FiringLease, LeaseRequest, Origin, Route};
use crate::worker::{Control, Timing};
use crate::{RelayBus, Result, Tx};

/// The longest firing lease. It is well below `GRACE`, so that a dead worker's lease expires before
/// a tick counts as missed.
const MAX_LEASE: Duration = Duration::from_secs(5);

/// One loop's leases. Each replaces the one before.
pub(super) struct LeaseHolder<S> {
    bus: RelayBus<S>,
    origin: Origin,
    pub duration: Duration,
    /// The tokens of the stored leases that the next write removes. Besides this loop's current
    /// lease, these can be leases whose write got no answer, and other workers' expired leases.
    tokens: Vec<Uuid>,
}

pub(super) struct TakenKeys<S: Send + 'static> {
    /// One for each session that the lease names.
    pub transactions: Vec<Tx<S>>,
    /// The keys of this origin that other workers have leased. The new lease excludes them.
    pub of_others: BTreeSet<Route>,
    pub clock: TickClock,
}

impl<S: Send + 'static> LeaseHolder<S> {
    pub fn new(bus: &RelayBus<S>, origin: Origin, timing: Timing) -> Self {
        Self { bus: bus.clone(), origin, duration: timing.lease.min(MAX_LEASE), tokens: Vec::new() }
    }

    /// Leases `routes`, and opens sessions for `count` concurrent transactions. The `locked` keys
    /// are recorded in the lease for operators to see.
    pub async fn take(
        &mut self,
        routes: Vec<Route>,
        locked: Vec<Route>,
        count: usize,
        control: &Control,
    ) -> Result<TakenKeys<S>> {
        let (store, token) = (self.bus.store(), Uuid::new_v4());
        let (mut transactions, mut sessions) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let mut tx = Tx::new(&self.bus, self.bus.lease_session().await?);
            sessions.extend(tx.name_session().await?);
            transactions.push(tx);
        }
        let now = self.bus.backend().clock.synced().await?;
        let lease = FiringLease {
            token,
            until: now + self.duration,
            sessions,
            origin: self.origin,
            routes,
            locked,
        };
        let replaces = self.tokens.clone();
        self.tokens.push(token);
        let request =
            LeaseRequest { lease: &lease, replaces: &replaces, now, gap_before: now - GRACE };
        let leases = store.take_firing_lease(&request).await?;
        self.tokens = vec![token];

        let others = leases.all.into_iter().filter(|it| it.token != token);
        let (live, expired): (Vec<_>, Vec<_>) = others.partition(|it| it.until > now);
        if !expired.is_empty() {
            tracing::debug!("took over a firing lease that had run out");
            let sessions = Vec::from_iter(expired.iter().flat_map(|it| it.sessions.clone()));
            match self.bus.backend().own.kill(&sessions).await {
                // The next call of `take` or `end` then removes the expired leases together with
                // this one.
                Ok(()) => self.tokens.extend(expired.iter().map(|it| it.token)),
                Err(error) => control.report_error("worker", "kill_sessions", &error),
            }
        }
        let of_others = live
            .into_iter()
            .filter(|it| it.origin == self.origin)
            .flat_map(|it| it.routes)
            .collect();
        Ok(TakenKeys { transactions, of_others, clock: TickClock { now, gaps: leases.gaps } })
    }

    pub async fn end(&mut self) -> Result<()> {
        if !self.tokens.is_empty() {
            self.bus.store().end_firing_leases(&self.tokens).await?;
            self.tokens.clear();
        }
        Ok(())
    }
}
