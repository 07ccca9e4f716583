//! Requeueing, burying and cancelling by hand.
//!
//! Each page is one transaction, and pages go in key order, so a worker never sees a later dead
//! letter of a key requeued without the earlier ones.

use std::collections::HashSet;

use super::{Deliveries, Operator};
use crate::clock::Timestamp;
use crate::session::{Attempts, Conn, Setback};
use crate::store::{Amendment, Change, Effect, Guard, Row, State, UpTo};
use crate::task::{DATABASE_WAIT, detached};
use crate::{Failure, RelayBus, Result, limits};

const PAGE_ROWS: usize = 500;

const UNFINISHED: [State; 3] = [State::Pending, State::Running, State::Held];

/// What a repair did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Changed {
    /// The deliveries that were changed.
    pub changed: u64,
    /// The deliveries that were left alone, because a worker is running them or their key. Try
    /// again, or pause the subscriber first.
    pub busy: u64,
}

#[derive(Clone)]
enum Repair {
    Requeue,
    Finish(Effect),
    CancelRemoved,
}

impl<S: Send + 'static> Operator<S> {
    /// Makes the selected dead letters pending again, with fresh attempts.
    ///
    /// Each goes before whatever of its key is not yet claimed, and waits for what is.
    pub async fn requeue(&self, filter: &Deliveries) -> Result<Changed> {
        self.repair(filter.clone().dead(), Repair::Requeue).await
    }

    /// Makes the selected unfinished deliveries dead letters, which lets their keys go on.
    pub async fn bury(&self, filter: &Deliveries) -> Result<Changed> {
        let now = self.0.backend().clock.synced().await?;
        let bury = Effect::Bury(Failure::new("buried", "an operator buried it", now));
        self.repair(filter.clone().states(&UNFINISHED), Repair::Finish(bury)).await
    }

    /// Takes an event type from a subscriber, and cancels its unfinished deliveries of that type.
    ///
    /// Workers cancel what is busy or still uncommitted later. Registering a handler for the type
    /// adds it again.
    pub async fn remove_event_type(&self, subscriber: &str, event_type: &str) -> Result<Changed> {
        limits::check_name("event type", event_type)?;
        self.amend(subscriber, Amendment::RemoveType(event_type.into())).await?;
        let filter = Deliveries::of(subscriber).event_type(event_type).states(&UNFINISHED);
        self.repair(filter, Repair::CancelRemoved).await
    }

    async fn repair(&self, filter: Deliveries, repair: Repair) -> Result<Changed> {
        let mut total = Changed::default();
        for subscriber in self.subscribers_in(&filter).await? {
            let mut listing = filter.listing(&subscriber, PAGE_ROWS)?;
            loop {
                let rows = self.rows(listing.clone()).await?;
                let Some(last) = rows.last() else { break };
                listing.after = Some((last.route().clone(), last.sequence));
                let (bus, subscriber, repair) =
                    (self.0.clone(), subscriber.clone(), repair.clone());
                let page = async move {
                    match repair {
                        Repair::CancelRemoved => bus.cancel_removed(&subscriber, rows).await,
                        _ => bus.repair_page(&subscriber, &rows, &repair).await,
                    }
                };
                let page = detached(2 * DATABASE_WAIT, page).await?;
                total =
                    Changed { changed: total.changed + page.changed, busy: total.busy + page.busy };
            }
        }
        Ok(total)
    }
}

impl<S: Send + 'static> RelayBus<S> {
    /// Cancels those of `rows` whose type is removed. That is looked up after they were read, or
    /// they might have been published for a handler that has brought the type back.
    pub(in crate::bus) async fn cancel_removed(
        &self,
        subscriber: &str,
        mut rows: Vec<Row>,
    ) -> Result<Changed> {
        let removed = self.removed_types(subscriber).await?;
        rows.retain(|row| removed.contains(&row.event_type));
        if rows.is_empty() {
            return Ok(Changed::default());
        }
        self.repair_page(subscriber, &rows, &Repair::CancelRemoved).await
    }

    async fn repair_page(
        &self,
        subscriber: &str,
        rows: &[Row],
        repair: &Repair,
    ) -> Result<Changed> {
        let (mut session, mut attempts) = (self.session().await?, Attempts::within(DATABASE_WAIT));
        let changed = loop {
            let result = async {
                let now = self.backend().clock.synced().await?;
                session.begin().await?;
                match repair {
                    Repair::CancelRemoved => {
                        self.finish_rows(
                            &mut session.conn()?,
                            subscriber,
                            rows,
                            &Effect::Cancel,
                            now,
                        )
                        .await
                    }
                    Repair::Requeue => {
                        self.requeue_rows(&mut session.conn()?, subscriber, rows, now).await
                    }
                    Repair::Finish(effect) => {
                        self.finish_rows(&mut session.conn()?, subscriber, rows, effect, now).await
                    }
                }
            };
            let result: Result<_, Setback<crate::Error>> = result.await.map_err(Setback::from);
            if let Some(outcome) = attempts.conclude(&mut session, result).await {
                break outcome?;
            }
        };
        let routes: Vec<_> = rows.iter().map(Row::route).collect();
        self.unpark_heads(&mut session.conn()?, subscriber, &routes).await?;
        self.0.wakes.wake(Some(subscriber));
        Ok(changed)
    }

    /// It touches the heads that it will replace, since other repairs count on those.
    async fn requeue_rows(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        rows: &[Row],
        now: Timestamp,
    ) -> Result<Changed> {
        let keys = Vec::from_iter(UpTo::first_of(rows).iter().map(|key| UpTo::end(key.route)));
        let mut heads = self.store().heads(conn, subscriber, &keys).await?;
        heads.retain(|head| !head.is_live(now));
        self.store().apply(conn, &each(&heads, &Effect::Touch), now).await?;
        let changes = Change::group(rows.iter().map(|row| {
            let effect = Effect::Requeue { keyed: row.route().is_keyed() };
            (row.target.clone(), Guard::In(row.state), effect)
        }));
        Ok(Changed { changed: self.store().apply(conn, &changes, now).await? as u64, busy: 0 })
    }

    /// Followers carry no lease, so a key with any live lease is left alone. Touching the heads
    /// makes a claim that slips in after this look conflict with the transaction.
    async fn finish_rows(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        listed: &[Row],
        effect: &Effect,
        now: Timestamp,
    ) -> Result<Changed> {
        let store = self.store();
        let targets: Vec<_> = listed.iter().map(|row| row.target.clone()).collect();
        let mut rows = store.rows(conn, &targets).await?;
        let was: HashSet<_> = listed.iter().map(|row| (&row.target.id, row.state)).collect();
        let leased =
            store.leased(conn, subscriber, &Vec::from_iter(listed.iter().map(Row::route))).await?;
        let live = leased.iter().filter(|row| row.is_live(now));
        let busy_routes: HashSet<_> = live.map(Row::route).collect();
        let busy = rows.extract_if(.., |row| busy_routes.contains(row.route()));
        let busy = busy.filter(|row| !row.state.is_finished()).count() as u64;
        // One that has changed since it was listed may no longer be what the operator selected.
        rows.retain(|row| was.contains(&(&row.target.id, row.state)));

        let heads = store.heads(conn, subscriber, &UpTo::first_of(&rows)).await?;
        store.apply(conn, &each(&heads, &Effect::Touch), now).await?;
        Ok(Changed { changed: store.apply(conn, &each(&rows, effect), now).await? as u64, busy })
    }
}

/// The effect on each row that is still in the state that it was read in.
fn each(rows: &[Row], effect: &Effect) -> Vec<Change> {
    Change::group(rows.iter().map(|row| (row.target.clone(), Guard::In(row.state), effect.clone())))
}
