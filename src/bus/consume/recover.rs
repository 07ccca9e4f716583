//! Cleans up after crashes and removed event types, independently of claims.
//!
//! The *sweep* finds heads that were left parked, by a crash between two steps or a step that
//! failed. It cycles through the parked keys, one page on each recovery. When such a head is
//! likely, it makes one full pass quickly: when a worker starts, and when
//! [the lanes](crate::bus::lanes) ask for it.

use std::collections::VecDeque;
use std::ops::Bound::Unbounded;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use tokio::time::Instant;

use super::consumer::Consumer;
use super::poll::{Poll, Poller};
use super::skip::{SEARCH_TIME, find_locked};
use crate::bus::expiry::{TakenBack, portions, session_of};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::common::task::{DATABASE_WAIT, lock};
use crate::store::{
    DeliveryState, Effect, FinalState, FreedKeys, Guard, Listing, Route, Row, Scan, TenantScan,
};
use crate::worker::Control;
use crate::{Failure, Result};

/// The most rows that one recovery takes back or cancels, and the most parked keys that one query
/// reads.
const PAGE_ROWS: usize = 512;

pub(super) struct Recovery<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    poller: Arc<Poller<S>>,
    cursor: Mutex<SweepCursor>,
}

struct SweepCursor {
    /// The last key that the sweep looked at.
    after: Option<Route>,
    /// How many more times the sweep must reach the last key before it slows down.
    hurried_ends: u8,
}

impl<S: Send + 'static> Recovery<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, poller: &Arc<Poller<S>>) -> Self {
        let cursor = Mutex::new(SweepCursor { after: None, hurried_ends: 1 });
        Self { consumer: consumer.clone(), poller: poller.clone(), cursor }
    }

    /// Returns whether it did anything.
    pub async fn run(&self, control: &Control) -> Result<bool> {
        let mut session = self.consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let recovered = self.take_back_expired(conn, control).await?;
        let swept = self.sweep(conn, control.draining).await?;
        let cancelled = self.cancel_removed(conn).await?;
        let did_something = recovered > 0 || swept || cancelled > 0;
        if did_something {
            self.consumer.signals.ask_for_scan();
        }
        Ok(did_something)
    }

    async fn take_back_expired(&self, conn: &mut Conn<'_, S>, control: &Control) -> Result<usize> {
        let Consumer { bus, signals, settings, .. } = &*self.consumer;
        let id = self.consumer.id();
        if !control.draining && !self.poller.may_find(Poll::Expired, id).await {
            return Ok(0);
        }
        let mut started = Instant::now();
        let now = settings.clock.synced().await?;
        let expired = bus.store().expired(conn, id, now, PAGE_ROWS).await?;
        if expired.is_empty() {
            return Ok(0);
        }
        // Their worker may have died before it could unpark a head.
        signals.wants_sweep.store(true, Ordering::Release);
        // A transaction that its dead process left open blocks every write to its rows.
        let sessions = Vec::from_iter(expired.iter().filter_map(session_of));
        if let Err(error) = bus.backend().own.kill(&sessions).await {
            control.report_error(id, "kill_sessions", &error);
        }
        let mut left = VecDeque::from(portions(&expired));
        let mut total = TakenBack::default();
        // Once a write has timed out on a transaction that could not be killed, later writes first
        // find the locked rows and skip them.
        let mut search_until = None;
        while let Some(mut heads) = left.pop_front() {
            let taken = async {
                if let Some(deadline) = search_until {
                    self.drop_locked(&mut heads, deadline).await?;
                }
                let effect_on = |row: &Row, freed: &mut _| self.after_expiry(row, now, freed);
                bus.take_back(conn, &heads, now, effect_on, &mut total).await
            };
            if let Err(error) = taken.await {
                control.report_error(id, "recover", &error);
                if error.waited_too_long() && search_until.is_none() {
                    tracing::debug!("recovery goes round a transaction that it could not end");
                    started = Instant::now();
                    search_until = Some(started + SEARCH_TIME);
                    left.push_front(heads);
                }
            }
            // Stop before the timeout. Since this recovery made progress, the next one follows at
            // once.
            if total.pending > 0 && started.elapsed() > DATABASE_WAIT / 3 {
                break;
            }
        }
        if total.dead > 0 {
            self.consumer.new_dead_letter.notify_one();
        }
        control.count_recovery(settings, total.pending, total.dead);
        Ok(total.pending + total.dead)
    }

    /// Removes the heads that an open transaction has locked. Checking the heads is enough, since a
    /// transaction that has locked a follower has written its head too.
    async fn drop_locked(&self, heads: &mut Vec<&Row>, deadline: Instant) -> Result<()> {
        let guarded = |head: &&Row| Some((head.target.clone(), Guard::Holder(head.lease?.token)));
        let rows = Vec::from_iter(heads.iter().filter_map(guarded));
        let locked = find_locked(&self.consumer.bus, rows, deadline).await?;
        heads.retain(|head| locked.iter().all(|target| target.id != head.target.id));
        Ok(())
    }

    fn after_expiry(&self, row: &Row, now: Timestamp, freed: &mut FreedKeys) -> Effect {
        let failure = Failure::new("crash", "its worker died or froze while it was running", now);
        let after = row.suspicion().after_expiry(row.crashes);
        if after.is_given_up {
            self.consumer.announce_dead(row);
            let end = self.consumer.dead_end(row);
            return freed.finish(&row.target, FinalState::Crash { end, failure });
        }
        Effect::Recover { crash: after.is_crash.then_some(failure) }
    }

    /// Continues the sweep. Returns `true` if it unparked a head, or if a drain must wait for more
    /// of the sweep.
    async fn sweep(&self, conn: &mut Conn<'_, S>, is_draining: bool) -> Result<bool> {
        let Self { consumer, poller, .. } = self;
        if consumer.signals.wants_sweep.swap(false, Ordering::AcqRel) {
            // Finish this pass and make a whole further one, since the head may be behind the
            // cursor.
            lock(&self.cursor).hurried_ends = 2;
        }
        if !is_draining && !poller.may_find(Poll::Parked, consumer.id()).await {
            *lock(&self.cursor) = SweepCursor { after: None, hurried_ends: 0 };
            return Ok(false);
        }
        let started = Instant::now();
        let mut unparked = 0;
        loop {
            let after = lock(&self.cursor).after.clone();
            let (store, id) = (consumer.bus.store(), consumer.id());
            let mut keys = store.parked_routes(conn, id, after.as_ref(), PAGE_ROWS).await?;
            unparked += consumer.lanes.unpark_heads(conn, &Vec::from_iter(&keys)).await?;

            let mut cursor = lock(&self.cursor);
            cursor.after = keys.pop();
            if cursor.after.is_none() {
                cursor.hurried_ends = cursor.hurried_ends.saturating_sub(1);
            }
            let is_hurried = cursor.hurried_ends > 0;
            let starts_over = after.is_some() && cursor.after.is_none();
            let has_time = started.elapsed() < consumer.settings.timing.recovery_interval() / 20;
            if !(starts_over || is_hurried && has_time) {
                if unparked > 0 {
                    tracing::debug!("a sweep brought parked heads back");
                }
                return Ok(unparked > 0 || is_hurried && is_draining);
            }
        }
    }

    /// Cancels deliveries of removed types that were running or uncommitted during the removal.
    async fn cancel_removed(&self, conn: &mut Conn<'_, S>) -> Result<u64> {
        let bus = &self.consumer.bus;
        let subscriber = self.consumer.id();
        let subscription = bus.subscription(subscriber).await?;
        let types = &subscription.removed_types;
        if types.is_empty() {
            return Ok(0);
        }
        let (due_by, limit) = (Timestamp(i64::MAX), PAGE_ROWS);
        let scan = Scan { subscriber, types, with_suspects: true, due_by, limit };
        let mut rows = bus.store().scan(conn, &scan).await?;
        if subscription.by_tenant {
            let (tenants, except) = ((Unbounded, Unbounded), &[]);
            let scan =
                TenantScan { subscriber, types, with_suspects: true, tenants, except, limit };
            rows.extend(bus.store().scan_tenants(conn, &scan).await?);
        }
        let held = Listing::of(subscriber, &[DeliveryState::Held], PAGE_ROWS);
        rows.extend(bus.store().list(conn, &Listing { types: Some(types.clone()), ..held }).await?);
        Ok(bus.operator().cancel_if_removed(subscriber, rows).await?.changed)
    }
}
