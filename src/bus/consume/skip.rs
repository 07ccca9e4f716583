//! Tracks rows that look available to a scan, but can be neither leased nor parked. They are
//! skipped until they are free, or they would fill every claim and starve the other keys.
//!
//! - A key is **contested** if its head was requeued while a later delivery runs.
//! - A row is **locked** if an open transaction has written it, such as a cancellation or the
//!   repair of an operator who died. A plain write waits for the lock, but a write in a transaction
//!   fails at once. No query shows locks to a `readWrite` user, so locked rows are found by
//!   bisection, with writes in transactions that never commit.
//!
//! `contract::isolation` tests both.

use std::collections::HashSet;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::common::bisect::Bisect;
use crate::common::session::{Conn, Session};
use crate::common::task::lock;
use crate::store::{Change, DeliveryState, Effect, Guard, Route, Row, Target};
use crate::{RelayBus, Result};

/// How long a search for locked rows may take. Rows that it has not checked by then count as
/// locked.
pub(super) const SEARCH_TIME: Duration = Duration::from_secs(2);

const PENDING: Guard = Guard::In(DeliveryState::Pending);

#[derive(Clone, Default)]
pub(super) struct Skipped {
    contested: HashSet<Route>,
    /// The ids of the locked rows.
    locked: HashSet<String>,
    /// A row that is known to be locked. Only this row is checked again, and once it is unlocked,
    /// all of `locked` is cleared.
    witness: Option<Target>,
}

impl Skipped {
    pub fn is_locked(&self, row: &Row) -> bool {
        self.locked.contains(&row.target.id)
    }

    /// Whether the key of `head` must be skipped, even if the head looks runnable.
    pub fn stops(&self, head: &Row) -> bool {
        self.is_locked(head) || self.contested.contains(head.route())
    }
}

/// What the claims and the parking of one subscriber have learnt to skip.
pub(super) struct SkipList<S> {
    bus: RelayBus<S>,
    skipped: Mutex<Skipped>,
}

impl<S: Send + 'static> SkipList<S> {
    pub fn new(bus: &RelayBus<S>) -> Self {
        Self { bus: bus.clone(), skipped: Mutex::default() }
    }

    /// Removes the entries that are free again, and returns the rest.
    pub async fn refresh(&self, conn: &mut Conn<'_, S>, subscriber: &str) -> Result<Skipped> {
        let Self { bus, skipped } = self;
        let contested = lock(skipped).contested.clone();
        if !contested.is_empty() {
            let leased = bus.store().leased(conn, subscriber, &Vec::from_iter(&contested)).await?;
            lock(skipped).contested = leased.into_iter().map(|row| row.target.route).collect();
        }
        let witness = lock(skipped).witness.clone();
        if let Some(witness) = witness
            && !is_any_locked(bus, &mut bus.session().await?, &[(witness, PENDING)]).await?
        {
            let mut skipped = lock(skipped);
            skipped.locked.clear();
            skipped.witness = None;
        }
        Ok(lock(skipped).clone())
    }

    pub fn add_contested(&self, heads: &[Row]) {
        lock(&self.skipped).contested.extend(heads.iter().map(|head| head.route().clone()));
    }

    /// Finds and records which of these pending rows are locked, after a write to them has timed
    /// out.
    pub async fn add_locked(&self, rows: &[&Row]) -> Result<()> {
        let rows = Vec::from_iter(rows.iter().map(|row| (row.target.clone(), PENDING)));
        let locked = find_locked(&self.bus, rows, Instant::now() + SEARCH_TIME).await?;
        if !locked.is_empty() {
            tracing::debug!("claims pass over locked deliveries");
        }
        let mut skipped = lock(&self.skipped);
        if skipped.witness.is_none() {
            skipped.witness = locked.first().cloned();
        }
        skipped.locked.extend(locked.into_iter().map(|target| target.id));
        Ok(())
    }
}

/// Finds the locked ones among `rows` by bisection. The first result is certainly locked. After the
/// `deadline`, unchecked rows are returned too.
pub(super) async fn find_locked<S: Send + 'static>(
    bus: &RelayBus<S>,
    rows: Vec<(Target, Guard)>,
    deadline: Instant,
) -> Result<Vec<Target>> {
    let mut session = bus.session().await?;
    let mut parts = Bisect::new(rows);
    let mut locked = Vec::new();
    while let Some(part) = parts.next() {
        if !locked.is_empty() && Instant::now() > deadline {
            locked.extend(part.into_iter().map(|(target, _)| target));
        } else if is_any_locked(bus, &mut session, &part).await? {
            locked.extend(parts.split(part).map(|(target, _)| target));
        }
    }
    Ok(locked)
}

async fn is_any_locked<S: Send + 'static>(
    bus: &RelayBus<S>,
    session: &mut Session<S>,
    rows: &[(Target, Guard)],
) -> Result<bool> {
    let touches = rows.iter().map(|(target, guard)| (target.clone(), *guard, Effect::Touch));
    let touches = Change::group(touches);
    session.begin().await?;
    let written = bus.apply(&mut session.conn()?, &touches).await;
    session.abort().await;
    match written {
        Ok(_) => Ok(false),
        Err(error) if error.is_transient() => Ok(true),
        Err(error) => Err(error),
    }
}
