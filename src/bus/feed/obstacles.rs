//! Keys that look free to a scan, and that a claim has found it cannot take. Claims pass them over
//! until they are free, or they would fill every batch and starve the other keys.
//!
//! - A key is **contested** if its head was requeued while a later delivery runs.
//! - A row is **locked** if somebody's open transaction has written it: a cancellation, or the
//!   repair of an operator who died. A plain write waits for that, but a transaction's write fails
//!   at once. So locked rows are found by writing them in transactions that never commit.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::Feed;
use crate::Result;
use crate::session::{Conn, Session};
use crate::store::{Change, DeliveryState, Effect, Guard, Route, Target};
use crate::task::lock;

/// How long the search for locked rows may take. What it has not cleared by then counts as locked.
const SEARCH_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Obstacles {
    contested: HashSet<Route>,
    /// The first is known to be locked, and the others are let go with it.
    locked: Vec<Target>,
}

impl<S: Send + 'static> Feed<S> {
    /// The routes that are still in the way.
    pub(super) async fn obstructed(&self, conn: &mut Conn<'_, S>) -> Result<HashSet<Route>> {
        let Obstacles { mut contested, mut locked } = lock(&self.obstacles).clone();
        if !contested.is_empty() {
            let leased =
                self.bus.store().leased(conn, self.id(), &Vec::from_iter(&contested)).await?;
            contested = leased.into_iter().map(|row| row.target.route).collect();
        }
        if !locked.is_empty()
            && !self.is_locked(&mut self.bus.session().await?, &locked[..1]).await?
        {
            locked.clear();
        }
        let routes =
            contested.iter().chain(locked.iter().map(|target| &target.route)).cloned().collect();
        *lock(&self.obstacles) = Obstacles { contested, locked };
        Ok(routes)
    }

    pub(super) fn note_contested(&self, routes: HashSet<Route>) {
        lock(&self.obstacles).contested.extend(routes);
    }

    /// Finds out which of `targets` made a write wait too long.
    pub(super) async fn note_locked(&self, targets: &[Target]) -> Result<()> {
        let (started, mut session) = (Instant::now(), self.bus.session().await?);
        let (mut parts, mut locked) = (vec![targets], Vec::new());
        while let Some(part) = parts.pop() {
            if !locked.is_empty() && started.elapsed() > SEARCH_TIME {
                locked.extend_from_slice(part);
            } else if self.is_locked(&mut session, part).await? {
                match part {
                    [target] => locked.push(target.clone()),
                    _ => parts.extend(part.chunks(part.len().div_ceil(2))),
                }
            }
        }
        lock(&self.obstacles).locked.append(&mut locked);
        Ok(())
    }

    async fn is_locked(&self, session: &mut Session<S>, targets: &[Target]) -> Result<bool> {
        let touch = Change {
            targets: targets.into(),
            guard: Guard::In(DeliveryState::Pending),
            effect: Effect::Touch,
        };
        session.begin().await?;
        let written =
            self.bus.store().apply(&mut session.conn()?, &[touch], self.settings.clock.now()).await;
        session.abort().await;
        written
            .map(|_| false)
            .or_else(|error| if error.is_transient() { Ok(true) } else { Err(error) })
    }
}
