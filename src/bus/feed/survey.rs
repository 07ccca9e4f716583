//! A look at the front of the ready lane: what is due, and what stands before it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::Feed;
use crate::Result;
use crate::clock::Timestamp;
use crate::session::Conn;
use crate::store::{Route, Row, Scan, State};

/// The most covered followers that a scan reads past. Any more are parked.
const MAX_COVERED: usize = 3072;

pub(super) struct Survey<'t> {
    pub now: Timestamp,
    types: &'t [String],
    /// Soonest due first.
    pub due: Vec<Row>,
    heads: HashMap<Route, Row>,
    /// Whether the scan stopped at its limit, so more may be due.
    pub is_full: bool,
    /// The wait until something that is not due yet will be.
    pub next_due_in: Option<Duration>,
}

/// The scanned followers that cannot run now.
#[derive(Default)]
pub(super) struct Blocked<'s> {
    /// How many may belong to a run. Parking those would collide with the run's transaction.
    pub covered: usize,
    pub parkable: Vec<&'s Row>,
    /// How many of the parkable ones wait for more than a run to end.
    pub stuck: usize,
}

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn survey<'t>(
        &self,
        conn: &mut Conn<'_, S>,
        types: &'t [String],
        with_suspects: bool,
        limit: usize,
    ) -> Result<Survey<'t>> {
        let (store, now) = (self.bus.store(), self.settings.clock.synced().await?);
        // Looking ahead tells when to come back, also for a publisher whose clock is a moment fast.
        let due_by = now + self.settings.timing.poll;
        let scan = Scan { subscriber: self.id(), types, with_suspects, due_by, limit };
        let mut due = store.scan(conn, &scan).await?;
        let later = due.split_off(due.partition_point(|row| row.due_at <= now));
        let keys: HashSet<_> =
            due.iter().map(Row::route).filter(|route| route.is_keyed()).collect();
        let mut heads = Vec::new();
        if !keys.is_empty() {
            heads = store.heads(conn, self.id(), &Vec::from_iter(keys)).await?;
        }
        Ok(Survey {
            now,
            types,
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
        row.state == State::Pending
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
            .filter(|row| self.is_runnable(row))
    }

    /// `contested` names the keys whose head is runnable, but has to wait for another lease.
    pub fn blocked(&self, contested: &HashSet<Route>) -> Blocked<'_> {
        let mut blocked = Blocked::default();
        let mut followers: Vec<_> = (self.due.iter())
            .filter_map(|row| Some((self.heads.get(row.route())?, row)))
            .filter(|(head, row)| row.sequence > head.sequence)
            .collect();
        followers.sort_by_key(|(_, row)| (row.route(), row.sequence));
        for key in followers.chunk_by(|a, b| a.1.route() == b.1.route()) {
            let (head, rows) = (key[0].0, key.iter().map(|(_, row)| *row));
            if let Some(lease) = head.running() {
                let covered =
                    lease.span.saturating_sub(1).min(key.len()).min(MAX_COVERED - blocked.covered);
                blocked.covered += covered;
                blocked.parkable.extend(rows.skip(covered));
            } else if !self.is_runnable(head) || head.suspect || contested.contains(head.route()) {
                blocked.stuck += key.len();
                blocked.parkable.extend(rows);
            }
        }
        blocked
    }
}
