//! One page of a repair.

use std::collections::HashSet;

use futures::FutureExt;

use crate::Changed;
use crate::bus::lanes::Lanes;
use crate::common::clock::Timestamp;
use crate::common::session::{Conn, Session};
use crate::store::{
    Change, DeliveryState, Effect, FinalState, FreedKeys, Guard, News, PAYLOADS_AT_ONCE, Row,
    Subscription, UpTo,
};
use crate::{Error, Failure, RelayBus, Result};

/// The most keys whose heads a repair unparks inside its transaction. On a sharded cluster each key
/// can cost a query, and a transaction that exceeds its deadline repairs nothing.
const KEYS_UNPARKED_AT_COMMIT: usize = 16;

#[derive(Clone, Copy)]
pub(in crate::bus::operator) enum RepairAction {
    Requeue,
    RunNow,
    Bury,
    Cancel,
    CancelRemoved,
}

/// Applies one action to pages of one subscriber's deliveries.
pub(in crate::bus::operator) struct Repairer<S> {
    bus: RelayBus<S>,
    subscriber: String,
    action: RepairAction,
}

impl RepairAction {
    /// Whether the action finishes deliveries, which lets the later deliveries of their keys run.
    pub fn frees_keys(self) -> bool {
        !matches!(self, Self::Requeue | Self::RunNow)
    }
}

impl<S: Send + 'static> Repairer<S> {
    pub fn new(bus: &RelayBus<S>, subscriber: &str, action: RepairAction) -> Self {
        Self { bus: bus.clone(), subscriber: subscriber.into(), action }
    }

    /// Finds the rows that are stored under a removed event type or pattern, but that another of
    /// the subscriber's types or patterns still covers. Moves them under that one, and returns
    /// their number.
    pub async fn refile(&self, rows: &[Row]) -> Result<u64> {
        let subscription = self.bus.subscription(&self.subscriber).await?;
        let is_misfiled = |row: &&Row| {
            subscription.has_removed(row.subscribed_as()) && subscription.covers(&row.event_type)
        };
        let misfiled = Vec::from_iter(rows.iter().filter(is_misfiled).cloned());
        if misfiled.is_empty() {
            return Ok(0);
        }
        let changes = each(&misfiled, |row| Effect::Refile {
            event_type: row.event_type.clone(),
            pattern: subscription.pattern_for(&row.event_type),
        });
        let refiled = self.bus.apply(&mut self.bus.session().await?.conn()?, &changes).await?;
        self.bus.0.wakes.tell(News::Subscriber(&self.subscriber));
        Ok(refiled as u64)
    }

    pub async fn dry_run(&self, rows: Vec<Row>) -> Result<Changed> {
        let (mut rows, skipped) = self.concerned(rows).await?;
        let mut busy = 0;
        if self.action.frees_keys() {
            let mut session = self.bus.session().await?;
            let now = self.bus.backend().clock.now();
            busy = self.drop_busy(&mut session.conn()?, &mut rows, now).await?;
        }
        Ok(Changed { changed: rows.len() as u64, busy, skipped })
    }

    /// Changes at most `room` of the rows.
    pub async fn repair(&self, rows: Vec<Row>, room: u64) -> Result<Changed> {
        let (mut rows, skipped) = self.concerned(rows).await?;
        rows.truncate(room.try_into().unwrap_or(usize::MAX));
        if rows.is_empty() {
            return Ok(Changed { skipped, ..Changed::default() });
        }
        let mut session = self.bus.session().await?;
        let page = (self, &rows);
        let acted =
            session.transact(&page, |(this, rows), session| this.act(session, rows).boxed());
        let (changed, freed) = acted.await?;
        Lanes::of(&self.bus, &self.subscriber).unpark(&mut session.conn()?, freed).await?;
        self.bus.0.wakes.tell(News::Subscriber(&self.subscriber));
        Ok(Changed { skipped: skipped + changed.skipped, ..changed })
    }

    /// Returns the `rows` that the action applies to, and the number of rows that it has to
    /// [skip](Changed::skipped).
    async fn concerned(&self, mut rows: Vec<Row>) -> Result<(Vec<Row>, u64)> {
        let mut skipped = 0;
        match self.action {
            RepairAction::RunNow => {
                let now = self.bus.backend().clock.synced().await?;
                rows.retain(|row| row.due_at > now);
            }
            // The subscription must be read after the rows. Otherwise a worker might have
            // subscribed to the type again in between, and rows that were published for it would be
            // cancelled.
            RepairAction::CancelRemoved => {
                let subscription = self.bus.subscription(&self.subscriber).await?;
                rows.retain(|row| is_unwanted(&subscription, row));
            }
            RepairAction::Requeue => skipped = self.retain_requeueable(&mut rows).await?,
            RepairAction::Bury | RepairAction::Cancel => {}
        }
        Ok((rows, skipped))
    }

    /// Drops from `rows` the deliveries whose event is erased or was cancelled by its publisher,
    /// and returns their number. Fails if the event type of any row has been removed from the
    /// subscriber, since that row would only be cancelled again.
    async fn retain_requeueable(&self, rows: &mut Vec<Row>) -> Result<u64> {
        let subscriptions = self.bus.store().peek().await?;
        let subscription = subscriptions.iter().find(|it| it.id == self.subscriber);
        let is_removed = |row: &&Row| subscription.is_some_and(|it| is_unwanted(it, row));
        if let Some(Row { event_type, .. }) = rows.iter().find(is_removed) {
            let problem = format!(
                "`{event_type}` has been removed from `{}`; start a worker that handles it, \
                 and requeue then",
                self.subscriber
            );
            return Err(Error::invalid("requeue", problem));
        }
        self.drop_withdrawn(&mut self.bus.session().await?.conn()?, rows).await
    }

    async fn drop_withdrawn(&self, conn: &mut Conn<'_, S>, rows: &mut Vec<Row>) -> Result<u64> {
        // Only a delayed event can be cancelled by its publisher, and an erased one has no dead letter.
        let doubtful =
            rows.iter().filter(|row| row.delayed || row.state == DeliveryState::Cancelled);
        let ids = Vec::from_iter(doubtful.map(|row| row.event_id.as_str()));
        let mut withdrawn = HashSet::new();
        for ids in ids.chunks(PAYLOADS_AT_ONCE) {
            let events = self.bus.store().events(conn, ids).await?;
            withdrawn.extend(
                events.into_iter().filter(|it| it.cancelled || it.is_erased()).map(|it| it.id),
            );
        }
        Ok(rows.extract_if(.., |row| withdrawn.contains(&row.event_id)).count() as u64)
    }

    async fn act(&self, session: &mut Session<S>, rows: &[Row]) -> Result<(Changed, FreedKeys)> {
        let now = self.bus.backend().clock.synced().await?;
        let conn = &mut session.conn()?;
        let mut freed = Lanes::of(&self.bus, &self.subscriber).freed_keys();
        let changed = match self.action {
            RepairAction::Requeue => self.requeue_rows(conn, rows, now).await?,
            RepairAction::RunNow => {
                let changed =
                    self.bus.store().apply(conn, &each(rows, |_| Effect::RunNow), now).await?;
                Changed { changed: changed as u64, ..Changed::default() }
            }
            RepairAction::Bury => {
                let final_state =
                    FinalState::Bury(Failure::new("buried", "an operator buried it", now));
                self.finish_rows(conn, rows, final_state, &mut freed).await?
            }
            RepairAction::Cancel | RepairAction::CancelRemoved => {
                self.finish_rows(conn, rows, FinalState::Cancel, &mut freed).await?
            }
        };
        Ok((changed, freed))
    }

    /// Requeues the rows. It also touches each key's current head, which a requeued row may
    /// displace, unless that head has a live lease. Other repairs rely on the head that they have
    /// read, and the touch makes them conflict with this one.
    async fn requeue_rows(
        &self,
        conn: &mut Conn<'_, S>,
        rows: &[Row],
        now: Timestamp,
    ) -> Result<Changed> {
        // An event may have been erased or cancelled since the check before the transaction. An
        // erasure or a cancellation that comes after this check conflicts with the transaction.
        let rows = &mut rows.to_vec();
        let skipped = self.drop_withdrawn(conn, rows).await?;
        let keys =
            Vec::from_iter(UpTo::first_of(rows.iter()).iter().map(|key| UpTo::end(key.route)));
        let mut heads = self.bus.store().heads(conn, &self.subscriber, &keys).await?;
        heads.retain(|head| !head.is_live(now));
        self.bus.store().apply(conn, &each(&heads, |_| Effect::Touch), now).await?;

        let changes = each(rows, |row| {
            // Once a delivery has run, its due time is not its original delay, but the time of a
            // retry or of a call of its dead-letter hook.
            let has_run = row.attempts > 0 || row.crashes > 0;
            let keeps_delay = row.delayed && !has_run && row.due_at > now;
            Effect::Requeue { keyed: row.route().is_keyed(), keeps_delay }
        });
        let changed = self.bus.store().apply(conn, &changes, now).await? as u64;
        Ok(Changed { changed, skipped, busy: 0 })
    }

    /// Moves the listed rows to `final_state`. It also touches the head of each key, so that a
    /// claim that comes after the check for leases conflicts with the transaction.
    async fn finish_rows(
        &self,
        conn: &mut Conn<'_, S>,
        listed: &[Row],
        final_state: FinalState,
        freed: &mut FreedKeys,
    ) -> Result<Changed> {
        let store = self.bus.store();
        let now = self.bus.backend().clock.now();
        let targets: Vec<_> = listed.iter().map(|row| row.target.clone()).collect();
        let mut rows = store.rows(conn, &targets).await?;
        let busy = self.drop_busy(conn, &mut rows, now).await?;
        // A row whose state has changed since it was listed may no longer be what the operator
        // selected.
        let was: HashSet<_> = listed.iter().map(|row| (&row.target.id, row.state)).collect();
        rows.retain(|row| was.contains(&(&row.target.id, row.state)));

        let unfinished = rows.iter().filter(|row| !row.state.is_finished());
        let heads = store.heads(conn, &self.subscriber, &UpTo::first_of(unfinished)).await?;
        store.apply(conn, &each(&heads, |_| Effect::Touch), now).await?;
        let endings = each(&rows, |row| freed.finish(&row.target, final_state.clone()));
        let changed = store.apply(conn, &endings, now).await? as u64;
        // `repair` unparks the new heads after the commit. They are unparked here as well,
        // because if this process died just after the commit, they would stay parked until a sweep
        // found them.
        if heads.len() <= KEYS_UNPARKED_AT_COMMIT {
            let routes = Vec::from_iter(heads.iter().map(Row::route));
            Lanes::of(&self.bus, &self.subscriber).unpark_heads(conn, &routes).await?;
        }
        Ok(Changed { changed, busy, skipped: 0 })
    }

    /// Drops from `rows` the unfinished deliveries of every key that has a live lease, and returns
    /// their number. The whole key is left alone, because followers run under their head's lease
    /// and carry none of their own.
    async fn drop_busy(
        &self,
        conn: &mut Conn<'_, S>,
        rows: &mut Vec<Row>,
        now: Timestamp,
    ) -> Result<u64> {
        let routes = Vec::from_iter(rows.iter().map(Row::route));
        let leased = self.bus.store().leased(conn, &self.subscriber, &routes).await?;
        let busy: HashSet<_> =
            leased.iter().filter(|row| row.is_live(now)).map(Row::route).collect();
        let is_busy = |row: &mut Row| !row.state.is_finished() && busy.contains(row.route());
        Ok(rows.extract_if(.., is_busy).count() as u64)
    }
}

fn is_unwanted(subscription: &Subscription, row: &Row) -> bool {
    subscription.has_removed(row.subscribed_as()) && !subscription.covers(&row.event_type)
}

/// Builds the changes that apply `effect` to each row, guarded by the state in which the row was
/// read.
fn each(rows: &[Row], mut effect: impl FnMut(&Row) -> Effect) -> Vec<Change> {
    Change::group(rows.iter().map(|row| (row.target.clone(), Guard::In(row.state), effect(row))))
}
