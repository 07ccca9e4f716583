//! Claiming a batch of runs.
//!
//! 1. Survey the ready lane for unkeyed rows and the heads of keys.
//! 2. [Lease](super::lease) them in one guarded write. If that fails it may still have landed, so run nothing and
//!    give back by token.
//! 3. *After* that write, read each leased key again. Give way if a row is earlier than the head,
//!    or if any other is leased: a dead letter was requeued. Of two racing claims, the one that
//!    reads later sees the other's lease, so they never both go on.
//!
//! All steps share one causally consistent session.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use uuid::Uuid;

use super::survey::Survey;
use super::{Feed, Hold, Item, Run};
use crate::session::Conn;
use crate::store::{LeaseMark, Route, Row, Subscription};
use crate::task::lock;
use crate::worker::{
    Budget, Choice, Claimed, Lease, Leased, MAX_SUSPECTS, Permit, Probation, Suspicion,
};
use crate::{Error, Result};

/// A scan reads at least this many rows, so that a few blocked ones hide nothing.
const MIN_SCAN: usize = 64;
/// How far a key may be served ahead of others that have waited longer.
const MAX_DEPTH: usize = 16;

/// The rows of the runs that a claim won.
#[derive(Default)]
struct Won {
    runs: Vec<Vec<Row>>,
    /// The keys on which it gave way.
    contested: HashSet<Route>,
}

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn claim_runs(
        self: &Arc<Self>,
        budget: Budget,
        probation: Probation,
    ) -> Result<Claimed<Self>> {
        let subscription = self.bus.subscription(self.id()).await?;
        let types = self.claimable_types(&subscription);
        if types.is_empty() {
            return Ok(Claimed::nothing());
        }
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        let depth = self.depth.load(Ordering::Relaxed).min(budget.items_per_run);
        let most_runs = (budget.items / depth).max(budget.items.min(MIN_SCAN));
        let limit = most_runs.max(MIN_SCAN) + lock(&self.parking).covered;
        let with_suspects = probation.is_free();
        let obstacles = self.remaining_obstacles(conn).await?;
        let survey = self.survey(conn, &types, &obstacles, with_suspects, limit).await?;
        let candidates = survey.candidates().map(|row| (row, row.bytes, row.suspicion()));
        let Choice { items: rows, permit, left_some } =
            probation.choose(candidates, Budget { items: most_runs, ..budget });

        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: self.settings.clock.now() + self.settings.timing.lease,
            worker: self.worker,
            span: span(&rows, budget),
            session: self.settler.writer.session_id(),
        };
        let taken = async {
            let leased = self.lease(&mut session, &rows, mark, survey.now).await?;
            let conn = &mut session.conn()?;
            if !leased.is_empty() && self.has_met_a_replay(&subscription).await? {
                let leases = leased.iter().map(|row| (row.target.clone(), mark.token)).collect();
                return self.release(conn, leases).await.map(|()| Default::default());
            }
            let won = self.read_runs(conn, leased, mark, &survey, budget).await?;
            let depth = if survey.is_full { next_depth(&won.runs, mark.span) } else { 1 };
            self.depth.store(depth, Ordering::Relaxed);
            let runs = self.with_events(conn, won.runs, mark, permit, subscription.generation);
            Ok::<_, Error>((runs.await?, won.contested))
        };
        let (runs, contested) = match taken.await {
            Ok(taken) => taken,
            Err(error) => {
                let leases = rows.iter().map(|row| (row.target.clone(), mark.token)).collect();
                session.retire();
                // If this fails too, the leases expire.
                let _ = self.release(&mut self.bus.session().await?.conn()?, leases).await;
                if error.waited_too_long() {
                    self.note_locked(rows.iter().map(|row| row.target.clone())).await?;
                }
                return Err(error);
            }
        };
        self.note_contested(contested);

        let clog_wait = self.watch_for_clog(&survey, left_some);
        let again_in = [clog_wait, survey.next_due_in].into_iter().flatten().min();
        Ok(Claimed { runs, backlog: survey.is_full || left_some, again_in })
    }

    /// The types that this process knows, less what an operator has paused or removed.
    fn claimable_types(&self, stored: &Subscription) -> Vec<String> {
        // A subscription that has been lost may have been paused, so it waits until it is back.
        let is_stopped = stored.id.is_empty() || stored.gate.is_some();
        let is_open = |name: &&String| {
            !is_stopped && stored.pause_of(name).is_none() && !stored.has_removed(name)
        };
        self.types.iter().filter(is_open).cloned().collect()
    }

    /// Asked after the lease is written. A replay looks for leases after it has closed the gate, so
    /// one of the two sees the other.
    async fn has_met_a_replay(&self, before: &Subscription) -> Result<bool> {
        let all = self.bus.subscriptions().await?;
        let now = all.iter().find(|it| it.id == self.id());
        Ok(now.is_some_and(|now| now.gate.is_some() || now.generation != before.generation))
    }

    async fn read_runs(
        &self,
        conn: &mut Conn<'_, S>,
        leased: Vec<&Row>,
        mark: LeaseMark,
        survey: &Survey<'_>,
        budget: Budget,
    ) -> Result<Won> {
        let (mut won, store) = (Won::default(), self.bus.store());
        let heads: Vec<_> = leased.iter().copied().filter(|row| row.route().is_keyed()).collect();
        let mut prefixes = HashMap::<Route, Vec<Row>>::new();
        if !heads.is_empty() {
            for row in store.prefixes(conn, &heads, mark.span).await? {
                prefixes.entry(row.route().clone()).or_default().push(row);
            }
            let routes: Vec<_> = heads.iter().map(|head| head.route()).collect();
            for rival in store.leased(conn, self.id(), &routes).await? {
                if !rival.is_held_by(mark.token) {
                    prefixes.remove(rival.route());
                }
            }
        }
        let mut spare_bytes = budget.bytes.saturating_sub(leased.iter().map(|row| row.bytes).sum());
        let mut given_up = Vec::new();
        for head in leased {
            let mut rows = match head.route().is_keyed() {
                true => prefixes.remove(head.route()).unwrap_or_default(),
                false => vec![head.clone()],
            };
            let is_first = rows
                .first()
                .is_some_and(|first| !first.route().is_keyed() || first.is_held_by(mark.token));
            if !is_first {
                won.contested.insert(head.route().clone());
                given_up.push((head.target.clone(), mark.token));
                continue;
            }
            let (mut length, mut run_bytes) = (1, 0);
            for row in rows.iter().take(mark_for(head, mark).span).skip(1) {
                run_bytes += row.bytes;
                let fits = row.bytes <= spare_bytes && run_bytes <= budget.bytes_per_run;
                if !fits
                    || !survey.is_runnable(row)
                    || row.suspicion() != head.suspicion()
                    || row.delayed
                {
                    break;
                }
                (length, spare_bytes) = (length + 1, spare_bytes - row.bytes);
            }
            rows.truncate(length);
            won.runs.push(rows);
        }
        self.release(conn, given_up).await?;
        Ok(won)
    }

    async fn with_events(
        &self,
        conn: &mut Conn<'_, S>,
        runs: Vec<Vec<Row>>,
        mark: LeaseMark,
        permit: Option<Permit>,
        generation: u32,
    ) -> Result<Vec<Leased<Self>>> {
        if runs.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = runs.iter().flatten().map(|row| row.event_id.as_str()).collect();
        let events = self.bus.store().events(conn, &ids).await?;
        let mut events: HashMap<_, _> =
            events.into_iter().map(|event| (event.id.clone(), Arc::new(event))).collect();
        let leased = runs.into_iter().map(|rows| {
            let (head, alone) = (&rows[0], rows[0].suspicion() == Suspicion::Strong);
            let permit = permit.clone().filter(|_| head.suspect);
            let hold = Hold { target: head.target.clone(), mark: mark_for(head, mark) };
            let (length, bytes) = (rows.len(), rows.iter().map(|row| row.bytes).sum());
            let items = rows.into_iter().map(|row| Item {
                event: events.remove(&row.event_id),
                row,
                generation,
            });
            let run = Run { items: items.collect(), _permit: permit };
            let lease = Lease::new(hold, mark.until, &self.settings);
            Leased { lease, run, items: length, bytes, alone }
        });
        Ok(leased.collect())
    }
}

/// How long the next claim's runs should be. Only a head needs a lease, so a backlog is cheaper to
/// take from a few keys at length than from many keys one row each.
fn next_depth(runs: &[Vec<Row>], span: usize) -> usize {
    let rows = runs.iter().map(Vec::len).sum::<usize>();
    let keyed = runs.iter().filter(|run| run[0].route().is_keyed()).map(Vec::len).sum::<usize>();
    let are_full = 4 * keyed > 3 * span * runs.len();
    (if are_full { 2 * span } else { rows / runs.len().max(1) }).clamp(1, MAX_DEPTH)
}

/// Each key's share of the budget.
fn span(rows: &[&Row], budget: Budget) -> usize {
    let keys = rows.iter().filter(|row| row.route().is_keyed()).count();
    let for_keys = budget.items.saturating_sub(rows.len() - keys);
    let suspects = rows.iter().filter(|row| row.suspect).count();
    let most = MAX_SUSPECTS.checked_div(suspects).unwrap_or(usize::MAX).min(budget.items_per_run);
    for_keys.checked_div(keys).unwrap_or(1).clamp(1, most)
}

pub(super) fn mark_for(row: &Row, mark: LeaseMark) -> LeaseMark {
    let is_single = row.suspicion() == Suspicion::Strong || !row.route().is_keyed();
    if is_single { LeaseMark { span: 1, ..mark } } else { mark }
}
