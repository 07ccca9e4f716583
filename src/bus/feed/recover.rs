//! Repairs what crashes and removals leave behind, off the claim's path.
//!
//! All that an expired lease covered becomes suspect. Only the expiry of a suspect's lease counts
//! as a crash.

use std::collections::{BTreeMap, HashSet};

use uuid::Uuid;

use super::Feed;
use crate::clock::Timestamp;
use crate::session::Conn;
use crate::store::{Change, DeliveryState, EXACT_PREFIXES, Effect, Guard, Listing, Row, Scan};
use crate::worker::{Control, MAX_CRASHES};
use crate::{Failure, Result};

const PAGE_ROWS: usize = 512;

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn repair(&self, control: &Control) -> Result<bool> {
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        let recovered = self.recover_expired(conn, control).await?;
        let swept = self.sweep_parked(conn, control).await?;
        Ok(recovered + self.cancel_stragglers(conn).await? > 0 || swept)
    }

    async fn recover_expired(&self, conn: &mut Conn<'_, S>, control: &Control) -> Result<usize> {
        let now = self.settings.clock.synced().await?;
        let expired = self.bus.store().expired(conn, self.id(), now, PAGE_ROWS).await?;
        let mut by_session = BTreeMap::<Option<Uuid>, Vec<&Row>>::new();
        for row in &expired {
            by_session.entry(row.lease.and_then(|lease| lease.session)).or_default().push(row);
        }
        // A transaction that its dead process left open blocks every write to its rows.
        let sessions: Vec<_> = by_session.keys().flatten().copied().collect();
        if let Err(error) = self.bus.backend().own.kill(&sessions).await {
            control.report_error(self.id(), "kill sessions", &error);
        }
        // Session by session, so that one which could not be killed holds up no other.
        let mut recovered = 0;
        for heads in by_session.values() {
            match self.recover_heads(conn, heads, now, control).await {
                Ok(count) => recovered += count,
                Err(error) => control.report_error(self.id(), "recover", &error),
            }
        }
        if recovered > 0 {
            self.sweep.hurry();
            tracing::warn!(subscriber = self.id(), recovered, "took back expired leases");
        }
        Ok(recovered)
    }

    async fn recover_heads(
        &self,
        conn: &mut Conn<'_, S>,
        heads: &[&Row],
        now: Timestamp,
        control: &Control,
    ) -> Result<usize> {
        // The followers first: once a head is back, nothing tells what its lease covered.
        self.suspect_followers(conn, heads, now).await?;
        let changes = Change::group(heads.iter().filter_map(|head| {
            let guard = Guard::ExpiredHolder(head.lease?.token);
            Some((head.target.clone(), guard, self.after_expiry(head, now)))
        }));
        let (dead, back): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|change| matches!(change.effect, Effect::Crash { .. }));
        let store = self.bus.store();
        let (back, died) =
            (store.apply(conn, &back, now).await?, store.apply(conn, &dead, now).await?);
        if died > 0 {
            tracing::error!(
                subscriber = self.id(),
                died,
                code = "crash",
                "a handler failed for good"
            );
            control.count(&self.settings.meter, |report| report.dead += died as u64);
            let routes: Vec<_> = dead.iter().flat_map(|c| &c.targets).map(|t| &t.route).collect();
            self.bus.unpark_heads(conn, self.id(), &routes).await?;
        }
        Ok(back + died)
    }

    async fn suspect_followers(
        &self,
        conn: &mut Conn<'_, S>,
        heads: &[&Row],
        now: Timestamp,
    ) -> Result<()> {
        let mut by_span = BTreeMap::<(usize, bool), Vec<&Row>>::new();
        for head in heads {
            by_span
                .entry((head.lease.map_or(1, |lease| lease.span), head.suspect))
                .or_default()
                .push(head);
        }
        for (&(span, again), heads) in by_span.range((2, false)..) {
            for heads in heads.chunks(EXACT_PREFIXES) {
                let (prefixes, mut ended) =
                    (self.bus.store().prefixes(conn, heads, span).await?, HashSet::new());
                // No run goes past a delayed follower, and a suspect could not be cancelled.
                let covered = prefixes.iter().filter(|row| {
                    ended.extend((row.delayed && row.running().is_none()).then_some(row.route()));
                    !ended.contains(row.route())
                });
                let targets = covered.map(|row| row.target.clone()).collect();
                let change = Change {
                    targets,
                    guard: Guard::In(DeliveryState::Pending),
                    effect: Effect::Suspect { again },
                };
                self.bus.store().apply(conn, &[change], now).await?;
            }
        }
        Ok(())
    }

    fn after_expiry(&self, row: &Row, now: Timestamp) -> Effect {
        let failure = Failure::new("crash", "its worker died or froze while it was running", now);
        if row.suspect && row.crashes.saturating_add(1) >= MAX_CRASHES {
            return Effect::Crash { hold: self.holds_key_of(row), failure };
        }
        Effect::Recover { crash: row.suspect.then_some(failure) }
    }

    /// Cancels deliveries of removed types that were running or uncommitted during the removal.
    async fn cancel_stragglers(&self, conn: &mut Conn<'_, S>) -> Result<usize> {
        let (store, types) =
            (self.bus.store(), &self.bus.subscription(self.id()).await?.removed_types);
        if types.is_empty() {
            return Ok(0);
        }
        let due_by = Timestamp(i64::MAX);
        let scan =
            Scan { subscriber: self.id(), types, with_suspects: true, due_by, limit: PAGE_ROWS };
        let mut rows = store.scan(conn, &scan).await?;
        if self.policy.hold_key_when_dead {
            let held = Listing::of(self.id(), &[DeliveryState::Held], PAGE_ROWS);
            rows.append(
                &mut store.list(conn, &Listing { types: Some(types.clone()), ..held }).await?,
            );
        }
        Ok(self.bus.cancel_removed(self.id(), rows).await?.changed as usize)
    }
}
