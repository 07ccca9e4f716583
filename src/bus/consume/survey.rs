//! What a claim sees before it writes: what is due, and what stands before it.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::consumer::Consumer;
use super::skip::Skipped;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{DeliveryState, Hint, Route, Row, Scan, UpTo};
use crate::worker::Candidate;

/// The most rows that a scan reads past. Any more are parked.
const MAX_PASSED_OVER: usize = 3072;

/// What this process can take at the moment.
#[derive(Clone, Default)]
pub(super) struct Takeable {
    pub types: Vec<String>,
    pub skipped: Skipped,
}

#[derive(Default)]
pub(super) struct Survey {
    pub now: Timestamp,
    pub takeable: Takeable,
    /// What the scan met, soonest due first.
    pub due: Vec<Row>,
    /// What hints or the walk led to.
    others: Vec<Row>,
    heads: HashMap<Route, Row>,
    /// Whether the scan stopped at its limit.
    pub is_full: bool,
    /// Whether nothing that is due can have stayed hidden.
    pub saw_all: bool,
    /// When the first row beyond the scanned ones will be due.
    later: Option<Timestamp>,
}

/// The scanned rows that cannot run now.
#[derive(Default)]
pub(super) struct Blocked<'s> {
    /// How many may belong to a run, or are skipped. Parking those could wait on a transaction, so
    /// the next scan reads past them instead.
    pub passed_over: usize,
    pub parkable: Vec<&'s Row>,
    /// How many of the parkable ones wait for more than a run to end.
    pub stuck: usize,
    /// How many are no head, whether or not they are blocked.
    pub followers: usize,
}

impl Survey {
    pub async fn scan<S: Send + 'static>(
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        takeable: Takeable,
        with_suspects: bool,
        limit: usize,
    ) -> Result<Self> {
        let store = consumer.bus.store();
        let subscriber = consumer.id();
        let now = consumer.settings.clock.synced().await?;
        // Looking ahead tells when to come back, also for a publisher whose clock is a moment fast.
        let due_by = now + consumer.settings.timing.poll;
        let scan = Scan { subscriber, types: &takeable.types, with_suspects, due_by, limit };
        let mut due = store.scan(conn, &scan).await?;
        let later = due.split_off(due.partition_point(|row| row.due_at <= now));
        let heads = store.heads(conn, subscriber, &UpTo::first_of(&due)).await?;
        Ok(Self {
            now,
            takeable,
            heads: heads.into_iter().map(|head| (head.route().clone(), head)).collect(),
            is_full: due.len() >= limit,
            saw_all: due.len() < limit,
            later: later.first().map(|row| row.due_at),
            due,
            others: Vec::new(),
        })
    }

    /// Reads the hinted rows that have no key, and the heads of the others. It leaves `takeable` empty.
    pub async fn of_hints<S: Send + 'static>(
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        hints: &[Hint],
    ) -> Result<Self> {
        let store = consumer.bus.store();
        let (keyed, unkeyed): (Vec<_>, Vec<_>) =
            hints.iter().partition(|hint| hint.target.route.is_keyed());
        let keys = keyed.iter().map(|it| UpTo { route: &it.target.route, sequence: it.sequence });
        let mut others = store.heads(conn, consumer.id(), &Vec::from_iter(keys)).await?;
        let heads = others.iter().map(|head| (head.route().clone(), head.clone())).collect();
        if !unkeyed.is_empty() {
            let targets = Vec::from_iter(unkeyed.iter().map(|hint| hint.target.clone()));
            others.append(&mut store.rows(conn, &targets).await?);
        }
        others.sort_by(|a, b| (a.due_at, &a.target.id).cmp(&(b.due_at, &b.target.id)));
        let now = consumer.settings.clock.synced().await?;
        Ok(Self { now, others, heads, saw_all: true, ..Self::default() })
    }

    /// Takes in pending rows of further keys, and reads their heads.
    pub async fn add<S: Send + 'static>(
        &mut self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        mut rows: Vec<Row>,
    ) -> Result<()> {
        rows.retain(|row| !self.heads.contains_key(row.route()));
        let heads = consumer.bus.store().heads(conn, consumer.id(), &UpTo::first_of(&rows)).await?;
        self.heads.extend(heads.into_iter().map(|head| (head.route().clone(), head)));
        rows.sort_by_key(|row| row.due_at);
        self.others = rows;
        Ok(())
    }

    /// The wait until something that is not due yet will be.
    pub fn next_due_in(&self) -> Option<Duration> {
        let pending = self.others.iter().filter(|row| row.state == DeliveryState::Pending);
        let times = pending.map(|row| row.due_at).filter(|due_at| *due_at > self.now);
        Some(times.chain(self.later).min()?.since(self.now))
    }

    /// Whether the scan met nothing, even by looking ahead.
    pub fn is_empty(&self) -> bool {
        self.due.is_empty() && self.later.is_none()
    }

    /// Whether this process could run the row now, were it the row's turn.
    pub fn is_runnable(&self, row: &Row) -> bool {
        row.state == DeliveryState::Pending
            && row.due_at <= self.now
            && self.takeable.types.contains(&row.event_type)
            // No write could name a row whose id is mangled.
            && !row.target.id.is_empty()
    }

    /// The unkeyed rows and the runnable heads, in the order in which they were met.
    pub fn candidates(&self) -> impl Iterator<Item = Candidate<&Row>> {
        let mut seen = HashSet::new();
        let firsts =
            self.due.iter().chain(&self.others).filter(move |row| seen.insert(row.route()));
        let heads = firsts.filter_map(|row| {
            if row.route().is_keyed() { self.heads.get(row.route()) } else { Some(row) }
        });
        heads
            .filter(|row| self.is_runnable(row) && !self.takeable.skipped.stops(row))
            .map(|row| Candidate { item: row, bytes: row.bytes, suspicion: row.suspicion() })
    }

    pub fn blocked(&self) -> Blocked<'_> {
        let skipped = &self.takeable.skipped;
        let mut blocked = Blocked::default();
        let mut rows: Vec<_> = self.due.iter().collect();
        rows.sort_by_key(|row| (row.route(), row.sequence));
        for key in rows.chunk_by(|a, b| a.route() == b.route()) {
            let head = self.heads.get(key[0].route()).unwrap_or(key[0]);
            let followers = &key[key.partition_point(|row| row.sequence <= head.sequence)..];
            blocked.followers += followers.len();
            let to_pass_over = if skipped.stops(head) {
                blocked.passed_over += key.len() - followers.len();
                followers.len()
            } else if let Some(lease) = head.running() {
                lease.span.saturating_sub(1).min(followers.len())
            } else if !self.is_runnable(head) || head.suspect {
                blocked.stuck += followers.iter().filter(|row| !skipped.is_locked(row)).count();
                0
            } else {
                continue;
            };
            let room = MAX_PASSED_OVER.saturating_sub(blocked.passed_over);
            let (passed_over, rest) = followers.split_at(to_pass_over.min(room));
            let (locked, free): (Vec<&Row>, Vec<_>) =
                rest.iter().partition(|row| skipped.is_locked(row));
            blocked.passed_over += room.min(passed_over.len() + locked.len());
            blocked.parkable.extend(free);
        }
        blocked
    }

    /// A survey that met these rows, under these heads.
    #[cfg(test)]
    pub fn example(due: &str, heads: Vec<Row>) -> Self {
        Self {
            takeable: Takeable { types: vec!["note".into()], ..Takeable::default() },
            due: due.split_whitespace().map(Row::example).collect(),
            heads: heads.into_iter().map(|head| (head.route().clone(), head)).collect(),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_free_heads_are_candidates_and_only_uncovered_followers_are_parked() {
        let delayed = Row { due_at: Timestamp(1), ..Row::example("b1") };
        let heads = vec![Row::example("a1"), delayed, Row::example("c1").leased(1, 2)];
        let survey = Survey::example("a2 b2 b3 7 c2 c3 a3", heads);
        let ids = |rows: Vec<&Row>| Vec::from_iter(rows.iter().map(|row| row.event_id.clone()));
        assert_eq!(ids(survey.candidates().map(|it| it.item).collect()), ["a1", "7"]);
        let Blocked { passed_over, parkable, stuck, followers } = survey.blocked();
        assert_eq!(ids(parkable), ["b2", "b3", "c3"]);
        assert_eq!((passed_over, stuck, followers), (1, 2, 6));
    }
}
