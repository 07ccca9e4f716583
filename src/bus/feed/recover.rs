//! Repairs what crashes and removals leave behind, off the claim's path.
//!
//! An expired lease does not tell which of the deliveries in the process killed it, if any did. So
//! all that it covered become *suspects*, uncharged. A suspect runs by itself, and a process runs
//! one at a time. Only the expiry of a suspect's lease counts as a crash.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::Feed;
use crate::clock::Timestamp;
use crate::session::Conn;
use crate::store::{Among, Change, EXACT_PREFIXES, Effect, Guard, Row, Scan, State};
use crate::task::lock;
use crate::worker::{Control, MAX_CRASHES};
use crate::{Failure, Result};

const PAGE_ROWS: usize = 512;

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn repair(&self, control: &Control) -> Result<bool> {
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        let recovered = self.recover_expired(conn, control).await?;
        Ok(recovered + self.sweep_parked(conn).await? + self.cancel_stragglers(conn).await? > 0)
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
                kind = "crash",
                "a handler failed for good"
            );
            control.count(|report| report.dead += died as u64);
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
        let mut by_span = BTreeMap::<usize, Vec<&Row>>::new();
        for head in heads {
            by_span.entry(head.lease.map_or(1, |lease| lease.span)).or_default().push(head);
        }
        for (&span, heads) in by_span.range(2..) {
            for heads in heads.chunks(EXACT_PREFIXES) {
                let covered = self.bus.store().prefixes(conn, heads, span).await?;
                let targets = covered.into_iter().map(|row| row.target).collect();
                let change =
                    Change { targets, guard: Guard::In(State::Pending), effect: Effect::Suspect };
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

    async fn sweep_parked(&self, conn: &mut Conn<'_, S>) -> Result<usize> {
        let (store, after) = (self.bus.store(), lock(&self.swept_to).clone());
        let page = |after| Among::Page { after, rows: PAGE_ROWS };
        let mut routes = store.parked_routes(conn, self.id(), page(after.as_ref())).await?;
        if routes.is_empty() && after.is_some() {
            routes = store.parked_routes(conn, self.id(), page(None)).await?;
        }
        *lock(&self.swept_to) = routes.last().cloned();
        self.bus.unpark_heads_of_parked(conn, self.id(), &routes).await
    }

    /// Cancels deliveries of removed types, from transactions that were open during the removal.
    async fn cancel_stragglers(&self, conn: &mut Conn<'_, S>) -> Result<usize> {
        let subscriptions = self.bus.subscriptions().await?;
        let stored = subscriptions.iter().find(|subscription| subscription.id == self.id());
        let Some(types) = stored.map(|s| &s.removed_types).filter(|types| !types.is_empty()) else {
            return Ok(0);
        };
        let due_by = Timestamp(i64::MAX);
        let scan =
            Scan { subscriber: self.id(), types, with_suspects: true, due_by, limit: PAGE_ROWS };
        let rows = self.bus.store().scan(conn, &scan).await?;
        let changed = self.bus.finish_by_hand(self.id(), &rows, &Effect::Cancel).await?;
        Ok(changed.changed as usize)
    }
}
