//! A model of a replica set: its tables, its open transactions, and the commits that have not
//! reached a majority yet.
//!
//! - A transaction reads from one snapshot. A write in it locks the row. The write fails at once,
//!   and aborts the transaction, if another writer has locked the row or has committed a change to
//!   it since the snapshot.
//! - A read outside a transaction sees what a majority has. A write outside a transaction sees the
//!   latest version, and must wait for a lock.
//! - A failover ends every transaction, and rolls back the commits that had not reached a majority.
//!
//! `contract::store_model` and `faults::store_model` hold this and MongoDB to the same behaviour.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;
use uuid::Uuid;

use super::table::{AnyRows, Observer, Rows, Snapshot, Table, Version, Writer};
use crate::Result;
use crate::common::task::lock;
use crate::common::task::process::Process;
use crate::common::versioned::Versioned;

/// The server ends a transaction of this age.
const TRANSACTION_LIFE: Duration = Duration::from_secs(60);

/// The writer of everything outside a transaction.
const PLAIN: Writer = 0;

#[derive(Default)]
pub(crate) struct Server {
    state: Mutex<State>,
    /// Told when a transaction has ended.
    pub(super) unlocked: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    tables: Vec<Box<dyn AnyRows>>,
    pub version: Version,
    last_writer: Writer,
    /// The oldest first.
    pub open: BTreeMap<Writer, OpenTransaction>,
    /// The commits that have not reached a majority, each with the time at which it will.
    unreplicated: VecDeque<(Version, Instant)>,
    /// The committed rows whose earlier versions are still kept, the oldest first.
    recent: VecDeque<(Version, RowId)>,
    /// The versions that each failover has rolled back.
    rolled_back: Vec<RangeInclusive<Version>>,
    /// The sessions whose ids have been given out, so that anybody may kill them.
    pub(super) named: BTreeSet<Uuid>,
    /// Whether a transaction of the application has run in one of the `named` sessions, where a
    /// kill could have hit it.
    pub has_exposed_application: bool,
}

/// A table's position, and the id of one of its rows.
type RowId = (usize, String);

pub(crate) struct OpenTransaction {
    session: Uuid,
    pub is_applications: bool,
    pub process: Option<Process>,
    pub began: Instant,
    at: Version,
    writes: Writes,
}

impl OpenTransaction {
    pub(super) fn has_written<V>(&self, table: Table<V>) -> bool {
        self.writes.rows.iter().any(|(written, _)| *written == table.0)
    }
}

#[derive(Default)]
struct Writes {
    rows: Vec<RowId>,
    effects: Vec<Box<dyn FnOnce() + Send>>,
}

/// The tables as one caller sees them, for one atomic step.
pub(crate) struct Step<'s> {
    tables: &'s mut [Box<dyn AnyRows>],
    snapshot: Snapshot,
    writes: &'s mut Writes,
}

impl Server {
    /// Adds a table. Rows that are `is_finished` are kept apart, so that reads of unfinished rows
    /// do not scan them.
    pub fn table<V: Send + 'static>(&self, is_finished: fn(&V) -> bool) -> Table<V> {
        let tables = &mut lock(&self.state).tables;
        tables.push(Box::new(Rows::new(is_finished)));
        Table(tables.len() - 1, PhantomData)
    }

    pub fn observe<V: 'static>(&self, table: Table<V>, observer: Observer<V>) {
        rows_mut(&mut lock(&self.state).tables, table).observer = Some(observer);
    }

    /// Locks the state, after bringing it up to the current time: commits replicate, and
    /// transactions that are too old are aborted.
    pub fn state(&self) -> MutexGuard<'_, State> {
        let mut state = lock(&self.state);
        if !state.open.is_empty() || !state.unreplicated.is_empty() {
            let now = Instant::now();
            while state.unreplicated.pop_front_if(|(_, at)| *at <= now).is_some() {}
            if state.open.values().next().is_some_and(|it| it.began + TRANSACTION_LIFE <= now) {
                tracing::debug!("the server ended a transaction for its age");
                state.abort_where(|it| it.began + TRANSACTION_LIFE <= now);
                self.unlocked.notify_waiters();
            }
        }
        state.prune();
        state
    }

    pub fn fail_over(&self) {
        let mut state = self.state();
        state.abort_where(|_| true);
        let kept = state.replicated();
        while let Some((_, (table, id))) = state.recent.pop_back_if(|(at, _)| *at > kept) {
            state.tables[table].roll_back(&id);
        }
        let lost = kept + 1..=state.version;
        if !lost.is_empty() {
            tracing::debug!("a failover rolled commits back");
        }
        state.rolled_back.push(lost);
        state.unreplicated.clear();
        // Skip a version, so that the current version is not one that was rolled back.
        state.version += 1;
        self.unlocked.notify_waiters();
    }

    pub(super) fn abort(&self, writer: Writer) {
        self.state().abort(writer);
        self.unlocked.notify_waiters();
    }

    /// Ends whatever transaction a session has open, as its own abort does.
    pub(super) fn end_session(&self, session: Uuid) {
        self.state().abort_where(|it| it.session == session);
        self.unlocked.notify_waiters();
    }

    pub fn kill(&self, sessions: &[Uuid]) {
        self.state().abort_where(|it| {
            let is_named = sessions.contains(&it.session);
            if is_named {
                tracing::debug!("an open transaction was killed");
            }
            is_named
        });
        self.unlocked.notify_waiters();
    }
}

impl State {
    /// The latest version that a majority has.
    pub fn replicated(&self) -> Version {
        self.unreplicated.front().map_or(self.version, |(first, _)| first - 1)
    }

    /// When all commits will have reached a majority. `None` if they already have.
    pub(super) fn replicated_at(&self) -> Option<Instant> {
        self.unreplicated.back().map(|(_, at)| *at)
    }

    pub(super) fn failovers(&self) -> usize {
        self.rolled_back.len()
    }

    pub(super) fn has_lost(&self, version: Version) -> bool {
        self.rolled_back.iter().any(|lost| lost.contains(&version))
    }

    /// Opens a transaction, which ends any earlier one of its session.
    pub(super) fn begin(&mut self, session: Uuid, is_applications: bool) -> Writer {
        self.abort_where(|it| it.session == session);
        self.has_exposed_application |= is_applications && self.named.contains(&session);
        let (process, began) = (Process::current(), Instant::now());
        let (at, writes) = (self.version, Writes::default());
        self.last_writer += 1;
        let fresh = OpenTransaction { session, is_applications, process, began, at, writes };
        self.open.insert(self.last_writer, fresh);
        self.last_writer
    }

    /// Works in a transaction, unless that has ended. An error aborts it.
    pub(super) fn work_in<T>(
        &mut self,
        writer: Writer,
        work: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Option<Result<T>> {
        let OpenTransaction { at, writes, .. } = self.open.get_mut(&writer)?;
        let snapshot = Snapshot { at: *at, writer };
        let result = work(&mut Step { tables: &mut self.tables, snapshot, writes });
        Some(result.inspect_err(|_| self.abort(writer)))
    }

    pub fn read<T>(&mut self, read: impl FnOnce(&Step<'_>) -> T) -> T {
        let snapshot = Snapshot { at: self.replicated(), writer: PLAIN };
        read(&Step { tables: &mut self.tables, snapshot, writes: &mut Writes::default() })
    }

    /// Writes outside a transaction, wholly or not at all. A majority has it after `lag`.
    pub(super) fn write<T>(
        &mut self,
        lag: Duration,
        write: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Result<T> {
        let snapshot = Snapshot { at: self.version, writer: PLAIN };
        let mut writes = Writes::default();
        let result = write(&mut Step { tables: &mut self.tables, snapshot, writes: &mut writes });
        match result {
            Ok(_) => self.apply(writes, lag),
            Err(_) => self.discard(&writes),
        }
        result
    }

    pub(super) fn commit(&mut self, writer: Writer, lag: Duration) {
        if let Some(transaction) = self.open.remove(&writer) {
            self.apply(transaction.writes, lag);
        }
    }

    /// Replicates all commits to a majority at once.
    pub(super) fn catch_up(&mut self) {
        self.unreplicated.clear();
    }

    fn apply(&mut self, Writes { rows, effects }: Writes, lag: Duration) {
        if rows.is_empty() {
            return;
        }
        self.version += 1;
        if !lag.is_zero() || !self.unreplicated.is_empty() {
            let own = Instant::now() + lag;
            self.unreplicated
                .push_back((self.version, self.replicated_at().unwrap_or(own).max(own)));
        }
        for (table, id) in rows {
            self.tables[table].commit(&id, self.version);
            self.recent.push_back((self.version, (table, id)));
        }
        effects.into_iter().for_each(|effect| effect());
    }

    fn abort(&mut self, writer: Writer) {
        if let Some(transaction) = self.open.remove(&writer) {
            self.discard(&transaction.writes);
        }
    }

    fn abort_where(&mut self, mut ends: impl FnMut(&OpenTransaction) -> bool) {
        for (_, transaction) in Vec::from_iter(self.open.extract_if(.., |_, it| ends(it))) {
            self.discard(&transaction.writes);
        }
    }

    fn discard(&mut self, writes: &Writes) {
        let oldest = self.oldest_snapshot();
        for (table, id) in &writes.rows {
            self.tables[*table].abort(id);
            self.tables[*table].prune(id, oldest);
        }
    }

    fn oldest_snapshot(&self) -> Version {
        self.open.values().next().map_or(Version::MAX, |it| it.at).min(self.replicated())
    }

    fn prune(&mut self) {
        let oldest = self.oldest_snapshot();
        while let Some((_, (table, id))) = self.recent.pop_front_if(|(at, _)| *at <= oldest) {
            self.tables[table].prune(&id, oldest);
        }
    }
}

impl Step<'_> {
    fn rows<V: 'static>(&self, table: Table<V>) -> &Rows<V> {
        let rows: &dyn Any = &*self.tables[table.0];
        rows.downcast_ref().expect("a table is used on the server that made it")
    }

    pub fn get<V: 'static>(&self, table: Table<V>, id: &str) -> Option<&V> {
        self.rows(table).get(id, self.snapshot)
    }

    /// Every row. They are in the order of their ids, unless the table has finished ones.
    pub fn all<V: 'static>(&self, table: Table<V>) -> impl Iterator<Item = &V> {
        self.active(table).chain(self.rows(table).finished())
    }

    /// Every unfinished row and perhaps some others, in the order of their ids.
    pub fn active<V: 'static>(&self, table: Table<V>) -> impl Iterator<Item = &V> {
        self.rows(table).active(self.snapshot)
    }

    /// Whether a write to this row would have to wait, or conflict.
    #[cfg(feature = "mail")]
    pub fn is_locked<V: 'static>(&self, table: Table<V>, id: &str) -> bool {
        self.rows(table).conflicts(id, self.snapshot)
    }

    pub fn put<V: 'static>(&mut self, table: Table<V>, id: &str, value: V) -> Result<()> {
        self.stage(table, id, Some(value))
    }

    /// Stores a document if its revision follows the stored one, and says whether it did.
    pub fn replace<V: Versioned>(&mut self, table: Table<V>, id: &str, new: &V) -> Result<bool> {
        let stored = self.get(table, id).cloned().map_or(0, |mut old| *old.revision());
        let mut new = new.clone();
        if *new.revision() != stored + 1 {
            return Ok(false);
        }
        self.put(table, id, new).map(|()| true)
    }

    /// Returns whether the row existed.
    pub fn delete<V: 'static>(&mut self, table: Table<V>, id: &str) -> Result<bool> {
        if self.get(table, id).is_none() {
            return Ok(false);
        }
        self.stage(table, id, None).map(|()| true)
    }

    /// Replaces a row, if there is one and `edit` gives a new value. Says whether it did.
    pub fn edit<V: 'static>(
        &mut self,
        table: Table<V>,
        id: &str,
        edit: impl FnOnce(&V) -> Option<V>,
    ) -> Result<bool> {
        let Some(edited) = self.get(table, id).and_then(edit) else { return Ok(false) };
        self.put(table, id, edited).map(|()| true)
    }

    /// Runs `effect` when this step's writes commit.
    pub fn on_commit(&mut self, effect: impl FnOnce() + Send + 'static) {
        self.writes.effects.push(Box::new(effect));
    }

    fn stage<V: 'static>(&mut self, table: Table<V>, id: &str, value: Option<V>) -> Result<()> {
        if rows_mut(self.tables, table).stage(id, value, self.snapshot)? {
            self.writes.rows.push((table.0, id.into()));
        }
        Ok(())
    }
}

fn rows_mut<V: 'static>(tables: &mut [Box<dyn AnyRows>], table: Table<V>) -> &mut Rows<V> {
    let rows: &mut dyn Any = &mut *tables[table.0];
    rows.downcast_mut().expect("a table is used on the server that made it")
}
