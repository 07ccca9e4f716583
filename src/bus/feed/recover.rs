//! Repairs what crashes and removals leave behind, off the claim's path.
//!
//! Only the expiry of a suspect's lease counts as a crash.

use std::collections::VecDeque;

use tokio::time::Instant;

use super::Feed;
use super::obstacles::SEARCH_TIME;
use crate::bus::expiry::{TakenBack, portions, session_of};
use crate::clock::Timestamp;
use crate::session::Conn;
use crate::store::{DeliveryState, Effect, Guard, Listing, Row, Scan};
use crate::task::{DATABASE_WAIT, lock};
use crate::worker::{Control, MAX_CRASHES};
use crate::{Failure, Result};

const PAGE_ROWS: usize = 512;

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn repair(&self, control: &Control) -> Result<bool> {
        let parking_error = lock(&self.parking).error.take();
        parking_error.inspect(|error| control.report_error(self.id(), "park", error));
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        let recovered = self.recover_expired(conn, control).await?;
        let swept = self.sweep_parked(conn, control).await?;
        Ok(recovered + self.cancel_stragglers(conn).await? > 0 || swept)
    }

    async fn recover_expired(&self, conn: &mut Conn<'_, S>, control: &Control) -> Result<usize> {
        let (mut started, now) = (Instant::now(), self.settings.clock.synced().await?);
        let expired = self.bus.store().expired(conn, self.id(), now, PAGE_ROWS).await?;
        if expired.is_empty() {
            return Ok(0);
        }
        // Their worker may have died before it could unpark a head.
        self.sweep.hurry();
        // A transaction that its dead process left open blocks every write to its rows.
        let sessions = Vec::from_iter(expired.iter().filter_map(session_of));
        if let Err(error) = self.bus.backend().own.kill(&sessions).await {
            control.report_error(self.id(), "kill_sessions", &error);
        }
        let (mut left, mut total) = (VecDeque::from(portions(&expired)), TakenBack::default());
        // Once a write has waited for a transaction that could not be ended, the others go round it.
        let mut search_until = None;
        while let Some(mut heads) = left.pop_front() {
            let taken = async {
                if let Some(deadline) = search_until {
                    self.drop_locked(&mut heads, deadline).await?;
                }
                let effect_on = |row: &Row| self.after_expiry(row, now);
                self.bus.take_back(conn, &heads, now, effect_on, &mut total).await
            };
            if let Err(error) = taken.await {
                control.report_error(self.id(), "recover", &error);
                if error.waited_too_long() && search_until.is_none() {
                    started = Instant::now();
                    search_until = Some(started + SEARCH_TIME);
                    left.push_front(heads);
                }
            }
            // The next recovery follows at once.
            if total.pending > 0 && started.elapsed() > DATABASE_WAIT / 3 {
                break;
            }
        }
        control.count_recovery(&self.settings, total.pending, total.dead);
        Ok(total.pending + total.dead)
    }

    /// Whoever has a follower locked has written its head too.
    async fn drop_locked(&self, heads: &mut Vec<&Row>, deadline: Instant) -> Result<()> {
        let guarded = |head: &&Row| Some((head.target.clone(), Guard::Holder(head.lease?.token)));
        let rows = Vec::from_iter(heads.iter().filter_map(guarded));
        let locked = self.find_locked(&rows, deadline).await?;
        heads.retain(|head| locked.iter().all(|target| target.id != head.target.id));
        Ok(())
    }

    fn after_expiry(&self, row: &Row, now: Timestamp) -> Effect {
        let failure = Failure::new("crash", "its worker died or froze while it was running", now);
        if row.suspect && row.crashes.saturating_add(1) >= MAX_CRASHES {
            return Effect::Crash { hold: self.announce_dead(row), failure };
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
