//! The write that leases a claim's rows.
//!
//! The server changes many rows in a transaction at a third of the cost of one by one. But a process
//! that dies in it leaves them locked, so recovery must be able to find its session. The first row
//! is therefore leased beforehand, naming that session, and the commit gives it the usual mark. That
//! first write also decides between workers that scanned the same rows.

use std::collections::HashSet;

use super::Feed;
use super::claim::mark_for;
use crate::clock::Timestamp;
use crate::session::{Attempts, Session};
use crate::store::{Change, Effect, Guard, LeaseMark, Row};
use crate::task::DATABASE_WAIT;
use crate::{Error, Result};

/// From this many rows on, the two further round trips pay off.
const WORTH_A_TRANSACTION: usize = 128;

impl<S: Send + 'static> Feed<S> {
    /// Leases what it can of `rows`, and returns that.
    pub(super) async fn lease<'r>(
        &self,
        session: &mut Session<S>,
        rows: &[&'r Row],
        mark: LeaseMark,
        now: Timestamp,
    ) -> Result<Vec<&'r Row>> {
        let store = self.bus.store();
        let matched = match rows.len() {
            ..WORTH_A_TRANSACTION => {
                store.apply(&mut session.conn()?, &leases(rows, mark), now).await?
            }
            _ => self.lease_many(session, rows, mark, now).await?,
        };
        if matched == 0 || matched == rows.len() {
            return Ok(rows[..matched].to_vec());
        }
        let targets: Vec<_> = rows.iter().map(|row| row.target.clone()).collect();
        let stored = store.rows(&mut session.conn()?, &targets).await?;
        let ours = stored.iter().filter(|row| row.is_held_by(mark.token));
        let ours: HashSet<_> = ours.map(|row| &row.target.id).collect();
        Ok(rows.iter().copied().filter(|row| ours.contains(&row.target.id)).collect())
    }

    async fn lease_many(
        &self,
        session: &mut Session<S>,
        rows: &[&Row],
        mark: LeaseMark,
        now: Timestamp,
    ) -> Result<usize> {
        let (store, (first, others)) = (self.bus.store(), rows.split_at(1));
        let naming = leases(first, LeaseMark { session: session.id(), ..mark });
        if store.apply(&mut session.conn()?, &naming, now).await? == 0 {
            return Ok(0);
        }
        let mut changes = leases(others, mark);
        changes.push(Change {
            targets: vec![first[0].target.clone()],
            guard: Guard::Holder(mark.token),
            effect: Effect::Extend { until: mark.until, session: mark.session },
        });
        session.begin().await?;
        let result = store.apply(&mut session.conn()?, &changes, now).await.map_err(Into::into);
        match Attempts::within(DATABASE_WAIT / 3).at_most(1).conclude(session, result).await {
            // Somebody else is writing one of the rows. A plain write waits for them.
            None | Some(Err(Error::Deadline { .. })) => {
                store.apply(&mut session.conn()?, &changes, now).await
            }
            Some(outcome) => outcome,
        }
    }
}

fn leases(rows: &[&Row], mark: LeaseMark) -> Vec<Change> {
    Change::group(rows.iter().map(|row| {
        let guard = Guard::Due { suspect: row.suspect };
        (row.target.clone(), guard, Effect::Lease(mark_for(row, mark)))
    }))
}
