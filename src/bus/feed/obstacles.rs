//! What looks free to a scan, but a claim cannot take or a pass cannot park. Both pass it over until
//! it is free, or it would fill every batch and starve the other keys.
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
use crate::store::{Change, DeliveryState, Effect, Guard, Route, Row, Target};
use crate::task::lock;

/// How long a search for locked rows may take. What it has not cleared by then counts as locked.
pub(super) const SEARCH_TIME: Duration = Duration::from_secs(2);

const PENDING: Guard = Guard::In(DeliveryState::Pending);

#[derive(Clone, Default)]
pub(super) struct Obstacles {
    contested: HashSet<Route>,
    /// By the rows' ids.
    locked: HashSet<String>,
    /// This one is known to be locked, and the others are let go with it.
    witness: Option<Target>,
}

impl Obstacles {
    pub fn locks(&self, row: &Row) -> bool {
        self.locked.contains(&row.target.id)
    }

    /// Whether the route of `head` cannot be taken, whatever the head says.
    pub fn stops(&self, head: &Row) -> bool {
        self.locks(head) || self.contested.contains(head.route())
    }
}

impl<S: Send + 'static> Feed<S> {
    /// What is still in the way.
    pub(super) async fn remaining_obstacles(&self, conn: &mut Conn<'_, S>) -> Result<Obstacles> {
        let (contested, witness) = {
            let known = lock(&self.obstacles);
            (known.contested.clone(), known.witness.clone())
        };
        if !contested.is_empty() {
            let leased =
                self.bus.store().leased(conn, self.id(), &Vec::from_iter(&contested)).await?;
            lock(&self.obstacles).contested =
                leased.into_iter().map(|row| row.target.route).collect();
        }
        if let Some(witness) = witness
            && !self.is_locked(&mut self.bus.session().await?, &[(witness, PENDING)]).await?
        {
            let mut obstacles = lock(&self.obstacles);
            (obstacles.locked, obstacles.witness) = Default::default();
        }
        Ok(lock(&self.obstacles).clone())
    }

    pub(super) fn note_contested(&self, routes: HashSet<Route>) {
        lock(&self.obstacles).contested.extend(routes);
    }

    /// Finds out which of these pending rows made a write wait too long.
    pub(super) async fn note_locked(&self, targets: impl Iterator<Item = Target>) -> Result<()> {
        let rows = Vec::from_iter(targets.map(|target| (target, PENDING)));
        let locked = self.find_locked(&rows, Instant::now() + SEARCH_TIME).await?;
        let mut obstacles = lock(&self.obstacles);
        obstacles.witness = obstacles.witness.take().or_else(|| locked.first().cloned());
        obstacles.locked.extend(locked.into_iter().map(|target| target.id));
        Ok(())
    }

    /// Those of `rows` that are locked, the first of them for certain.
    pub(super) async fn find_locked(
        &self,
        rows: &[(Target, Guard)],
        deadline: Instant,
    ) -> Result<Vec<Target>> {
        let (mut parts, mut locked) = (vec![rows], Vec::new());
        let mut session = self.bus.session().await?;
        while let Some(part) = parts.pop() {
            if !locked.is_empty() && Instant::now() > deadline {
                locked.extend(part.iter().map(|(target, _)| target.clone()));
            } else if self.is_locked(&mut session, part).await? {
                match part {
                    [(target, _)] => locked.push(target.clone()),
                    _ => parts.extend(part.chunks(part.len().div_ceil(2))),
                }
            }
        }
        Ok(locked)
    }

    async fn is_locked(&self, session: &mut Session<S>, rows: &[(Target, Guard)]) -> Result<bool> {
        let touches = rows.iter().map(|(target, guard)| (target.clone(), *guard, Effect::Touch));
        let (touches, now) = (Change::group(touches), self.settings.clock.now());
        session.begin().await?;
        let written = self.bus.store().apply(&mut session.conn()?, &touches, now).await;
        session.abort().await;
        written
            .map(|_| false)
            .or_else(|error| if error.is_transient() { Ok(true) } else { Err(error) })
    }
}
