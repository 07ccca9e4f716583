//! A look at the front of the ready lane: what is due, and what stands before it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::Feed;
use super::obstacles::Obstacles;
use crate::Result;
use crate::clock::Timestamp;
use crate::session::Conn;
use crate::store::{DeliveryState, Route, Row, Scan, UpTo};

/// The most covered followers that a scan reads past. Any more are parked.
const MAX_COVERED: usize = 3072;

pub(super) struct Survey<'t> {
    pub now: Timestamp,
    types: &'t [String],
    obstacles: &'t Obstacles,
    /// Soonest due first.
    pub due: Vec<Row>,
    heads: HashMap<Route, Row>,
    /// Whether the scan stopped at its limit, so more may be due.
    pub is_full: bool,
    /// The wait until something that is not due yet will be.
    pub next_due_in: Option<Duration>,
}

/// The scanned rows that cannot run now.
#[derive(Default)]
pub(super) struct Blocked<'s> {
    /// How many may belong to a run, or meet an obstacle. A write to those could wait on a
    /// transaction, so the scan reads past them instead.
    pub covered: usize,
    pub parkable: Vec<&'s Row>,
    /// How many of the parkable ones wait for more than a run to end.
    pub stuck: usize,
    /// How many are no head, whether or not they are blocked.
    pub followers: usize,
}

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn survey<'t>(
        &self,
        conn: &mut Conn<'_, S>,
        types: &'t [String],
        obstacles: &'t Obstacles,
        with_suspects: bool,
        limit: usize,
    ) -> Result<Survey<'t>> {
        let (store, now) = (self.bus.store(), self.settings.clock.synced().await?);
        // Looking ahead tells when to come back, also for a publisher whose clock is a moment fast.
        let due_by = now + self.settings.timing.poll;
        let scan = Scan { subscriber: self.id(), types, with_suspects, due_by, limit };
        let mut due = store.scan(conn, &scan).await?;
        let later = due.split_off(due.partition_point(|row| row.due_at <= now));
        let heads = store.heads(conn, self.id(), &UpTo::first_of(&due)).await?;
        Ok(Survey {
            now,
            types,
            obstacles,
            heads: heads.into_iter().map(|head| (head.route().clone(), head)).collect(),
            is_full: due.len() >= limit,
            next_due_in: later.first().map(|row| row.due_at.since(now)),
            due,
        })
    }
}

impl Survey<'_> {
    /// Whether this process could run the row now, were it the row's turn.
    pub fn is_runnable(&self, row: &Row) -> bool {
        row.state == DeliveryState::Pending
            && row.due_at <= self.now
            && self.types.contains(&row.event_type)
    }

    /// The unkeyed rows and the runnable heads, in the order that the scan met them.
    pub fn candidates(&self) -> impl Iterator<Item = &Row> {
        let mut seen = HashSet::new();
        (self.due.iter().filter(move |row| seen.insert(row.route())))
            .filter_map(|row| {
                if row.route().is_keyed() { self.heads.get(row.route()) } else { Some(row) }
            })
            .filter(|row| self.is_runnable(row) && !self.obstacles.stops(row))
    }

    pub fn blocked(&self) -> Blocked<'_> {
        let mut blocked = Blocked::default();
        let mut rows: Vec<_> = self.due.iter().collect();
        rows.sort_by_key(|row| (row.route(), row.sequence));
        for key in rows.chunk_by(|a, b| a.route() == b.route()) {
            let head = self.heads.get(key[0].route()).unwrap_or(key[0]);
            let followers = &key[key.partition_point(|row| row.sequence <= head.sequence)..];
            blocked.followers += followers.len();
            let covered = if self.obstacles.stops(head) {
                blocked.covered += key.len() - followers.len();
                followers.len()
            } else if let Some(lease) = head.running() {
                lease.span.saturating_sub(1).min(followers.len())
            } else if !self.is_runnable(head) || head.suspect {
                blocked.stuck += followers.iter().filter(|row| !self.obstacles.locks(row)).count();
                0
            } else {
                continue;
            };
            let room = MAX_COVERED.saturating_sub(blocked.covered);
            let (covered, rest) = followers.split_at(covered.min(room));
            let (locked, free): (Vec<&Row>, Vec<_>) =
                rest.iter().partition(|row| self.obstacles.locks(row));
            blocked.covered += room.min(covered.len() + locked.len());
            blocked.parkable.extend(free);
        }
        blocked
    }

    pub fn types(&self) -> &[String] {
        self.types
    }

    pub fn obstacles(&self) -> &Obstacles {
        self.obstacles
    }
}
