//! What a claim reads before it writes: the due rows, and the head of each of their keys.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Bound;
use std::time::Duration;

use super::consumer::Consumer;
use super::skip::Skipped;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{DeliveryState, Hint, Route, Row, Scan, TenantScan, UpTo};
use crate::worker::Candidate;

/// The most rows that a scan reads past. Any more are parked.
const MAX_PASSED_OVER: usize = 3072;
/// The most blocked tenants that one query excludes. The rows of any further blocked tenants are
/// read, and then skipped.
const MAX_EXCEPTED: usize = 16_384;

/// What this process can take at the moment.
#[derive(Clone, Default)]
pub(super) struct Takeable {
    pub types: Vec<String>,
    pub skipped: Skipped,
    /// The tenants that can start nothing.
    pub blocked_tenants: BTreeSet<String>,
    /// Whether the subscriber is served by tenant. All rows of a run then have the same tenant.
    pub by_tenant: bool,
    /// Whether scans include suspects.
    pub with_suspects: bool,
}

impl Takeable {
    /// The first rows of the ready lane. The scan includes rows that come due within a poll
    /// interval, which tells the claim when to look again. That also covers a publisher whose clock
    /// is slightly ahead.
    pub async fn scan_ready<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let due_by = consumer.settings.clock.synced().await? + consumer.settings.timing.poll;
        let Self { ref types, with_suspects, .. } = *self;
        let scan = Scan { subscriber: consumer.id(), types, with_suspects, due_by, limit };
        consumer.bus.store().scan(conn, &scan).await
    }

    /// The first rows in the lanes of this range of `tenants`, except the blocked tenants.
    pub async fn scan_tenants<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        tenants: (Bound<&str>, Bound<&str>),
        limit: usize,
    ) -> Result<Vec<Row>> {
        let blocked_tenants = self.blocked_tenants.range::<str, _>((tenants.0, Bound::Unbounded));
        let except = &Vec::from_iter(blocked_tenants.map(String::as_str).take(MAX_EXCEPTED));
        let (subscriber, types, with_suspects) = (consumer.id(), &self.types, self.with_suspects);
        let scan = TenantScan { subscriber, types, with_suspects, tenants, except, limit };
        consumer.bus.store().scan_tenants(conn, &scan).await
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub now: Timestamp,
    pub takeable: Takeable,
    /// The scanned rows that are due.
    pub due: Vec<Row>,
    /// The rows that were found through hints or the walk.
    others: Vec<Row>,
    pub heads: HashMap<Route, Row>,
    /// Whether the scan stopped at its limit.
    pub is_full: bool,
    /// Whether the survey is sure to have seen all due work.
    pub saw_all: bool,
    /// When the first row beyond the scanned ones will be due.
    later: Option<Timestamp>,
}

/// The scanned rows that cannot run now.
#[derive(Default)]
pub(super) struct BlockedRows<'s> {
    /// How many rows may belong to a running run, or are on the skip list. Parking them could wait
    /// on a transaction, so the next scan reads past them instead.
    pub passed_over: usize,
    pub parkable: Vec<&'s Row>,
    /// How many parkable rows wait behind a head that cannot run or is a suspect, as opposed to one
    /// that is running.
    pub stuck: usize,
    /// How many scanned rows are followers, whether or not they are blocked.
    pub followers: usize,
}

/// Whether a scan of the ready lane stopped at its limit, with only due rows so far.
pub(super) fn is_cut_off(scanned: &[Row], limit: usize, now: Timestamp) -> bool {
    scanned.len() >= limit && scanned.last().is_some_and(|row| row.due_at <= now)
}

fn by_route(heads: impl IntoIterator<Item = Row>) -> HashMap<Route, Row> {
    heads.into_iter().map(|head| (head.route().clone(), head)).collect()
}

/// Clears `is_fresh` on heads that were read from the store. They may have followers, so they need
/// verification.
fn as_read(heads: Vec<Row>) -> impl Iterator<Item = Row> {
    heads.into_iter().map(|head| Row { is_fresh: false, ..head })
}

impl Survey {
    /// Reads the heads of the scanned rows' keys. `is_full` says whether the scan stopped at its
    /// limit.
    pub async fn of_scan<S: Send + 'static>(
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        takeable: Takeable,
        scanned: Vec<Row>,
        is_full: bool,
    ) -> Result<Self> {
        let now = consumer.settings.clock.synced().await?;
        let (due, later): (Vec<_>, Vec<_>) = scanned.into_iter().partition(|row| row.due_at <= now);
        let mut rows_of = HashMap::<_, usize>::new();
        due.iter().for_each(|row| *rows_of.entry(row.route()).or_default() += 1);
        // A fresh row with followers in the scan is treated like any other head, so that its
        // followers join its run.
        let (alone, unsure): (Vec<_>, Vec<_>) =
            due.iter().partition(|row| row.is_fresh && rows_of[row.route()] == 1);
        let read = consumer.bus.store().heads(conn, consumer.id(), &UpTo::first_of(unsure)).await?;
        let alone = alone.into_iter().filter(|row| row.route().is_keyed()).cloned();
        Ok(Self {
            now,
            takeable,
            heads: by_route(as_read(read).chain(alone)),
            is_full,
            saw_all: !is_full,
            later: later.iter().map(|row| row.due_at).min(),
            due,
            others: Vec::new(),
        })
    }

    /// Builds a survey from hints. A fresh row needs no read. For the other hints, it reads the row
    /// itself if it has no key, and otherwise its key's head. It first asks `read_shared` for those
    /// heads, which may get them from a query that several subscribers share.
    pub async fn of_hints<S: Send + 'static, F: Future<Output = Option<Vec<Row>>>>(
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        takeable: Takeable,
        hints: Vec<Hint>,
        read_shared: impl FnOnce(Vec<Route>) -> F,
    ) -> Result<Self> {
        let (store, id) = (consumer.bus.store(), consumer.id());
        let (keyed, unkeyed): (Vec<&Hint>, Vec<_>) =
            hints.iter().filter(|it| it.fresh.is_none()).partition(|it| it.target.route.is_keyed());
        let mut read = Vec::new();
        if !keyed.is_empty() {
            let routes = keyed.iter().map(|it| it.target.route.clone()).collect();
            let keys =
                keyed.iter().map(|it| UpTo { route: &it.target.route, sequence: it.sequence });
            let keys = Vec::from_iter(keys);
            read = match read_shared(routes).await {
                Some(heads) => heads,
                None => store.heads(conn, id, &keys).await?,
            };
        }
        if !unkeyed.is_empty() {
            let targets = Vec::from_iter(unkeyed.iter().map(|hint| hint.target.clone()));
            read.append(&mut store.rows(conn, &targets).await?);
        }
        let fresh = hints.into_iter().filter_map(|hint| Some(*hint.fresh?));
        let mut others = Vec::from_iter(as_read(read).chain(fresh));
        others.sort_by(|a, b| (a.due_at, &a.target.id).cmp(&(b.due_at, &b.target.id)));
        let heads = by_route(others.iter().filter(|row| row.route().is_keyed()).cloned());
        let now = consumer.settings.clock.synced().await?;
        Ok(Self { now, takeable, others, heads, saw_all: true, ..Self::default() })
    }

    /// Adds pending rows of further keys, with the `heads` that were read for them.
    pub fn add(&mut self, mut rows: Vec<Row>, heads: Vec<Row>) {
        self.heads.extend(by_route(as_read(heads)));
        rows.sort_by_key(|row| row.due_at);
        self.others = rows;
    }

    /// The wait until something that is not due yet will be.
    pub fn next_due_in(&self) -> Option<Duration> {
        let pending = self.others.iter().filter(|row| row.state == DeliveryState::Pending);
        let times = pending.map(|row| row.due_at).filter(|due_at| *due_at > self.now);
        Some(times.chain(self.later).min()?.since(self.now))
    }

    pub fn has_running_head(&self) -> bool {
        self.heads.values().any(|head| head.running().is_some())
    }

    /// Whether this process could run the row now, were it the row's turn.
    pub fn is_runnable(&self, row: &Row) -> bool {
        row.state == DeliveryState::Pending
            && row.due_at <= self.now
            && self.takeable.types.iter().any(|it| it == row.subscribed_as())
            && !self.takeable.blocked_tenants.contains(row.tenant_name())
            // A row with a malformed id cannot be addressed by any write.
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

    /// The due rows that no run covers and no transaction holds, so that a write to them need not
    /// wait.
    pub fn movable(&self) -> impl Iterator<Item = &Row> {
        self.due.iter().filter(|row| {
            let head = self.heads.get(row.route()).unwrap_or(row);
            let span = head.running().map_or(0, |lease| lease.span as u64);
            row.sequence.abs_diff(head.sequence) >= span && !self.takeable.skipped.is_locked(row)
        })
    }

    pub fn blocked_rows(&self) -> BlockedRows<'_> {
        let skipped = &self.takeable.skipped;
        let mut blocked = BlockedRows::default();
        // A blocked tenant's rows are skipped, and not parked.
        let is_unblocked = |row: &&Row| !self.takeable.blocked_tenants.contains(row.tenant_name());
        let mut rows = Vec::from_iter(self.due.iter().filter(is_unblocked));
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
            heads: by_route(heads),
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
        let BlockedRows { passed_over, parkable, stuck, followers } = survey.blocked_rows();
        assert_eq!(ids(parkable), ["b2", "b3", "c3"]);
        assert_eq!((passed_over, stuck, followers), (1, 2, 6));
    }
}
