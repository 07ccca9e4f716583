//! Sessions and transactions in memory.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uuid::Uuid;

use super::network;
use super::server::{Server, Step};
use super::table::{Version, Writer};

use crate::common::task::lock;
use crate::{Error, Result};

/// The session of a [`MemoryEventStore`](super::MemoryEventStore). Dropping it rolls back.
pub struct MemorySession {
    pub(crate) id: Uuid,
    pub(super) transaction: Option<MemoryTransaction>,
    /// The pool that the session's id returns to on drop.
    pub(super) pool: Option<Arc<Mutex<Vec<Uuid>>>>,
}

/// A transaction as its session knows it. Dropping it rolls back.
pub(super) struct MemoryTransaction {
    pub(super) starter: Starter,
    /// Each server begins its part at the first call. An outbox may have another server than the bus.
    pub(super) parts: Vec<(Arc<Server>, Writer)>,
    /// Whether the transaction never started on any server, as when its first request was lost.
    /// Every later call in it fails.
    pub(super) is_stillborn: bool,
    /// The version of the commit, if the transaction has committed and the client has not received
    /// the answer yet.
    pub(super) committed: Option<Version>,
    effects: Vec<Box<dyn FnOnce() + Send>>,
}

/// Who began a transaction.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Starter {
    Caller,
    /// The bus, for the application.
    Business,
    Bus,
    /// The bus, which alone may commit it.
    Guard,
}

impl MemorySession {
    /// A session with no transaction.
    pub fn new() -> Self {
        static SESSIONS: AtomicU64 = AtomicU64::new(1);
        let id = Uuid::from_u64_pair(0, SESSIONS.fetch_add(1, Ordering::Relaxed));
        Self { id, transaction: None, pool: None }
    }

    /// Whether a transaction is open.
    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Begins a transaction, unless one is open.
    pub fn start_transaction(&mut self) {
        self.start(Starter::Caller);
    }

    pub(super) fn start(&mut self, starter: Starter) -> &mut MemoryTransaction {
        self.transaction.get_or_insert_with(|| MemoryTransaction {
            starter,
            parts: Vec::new(),
            is_stillborn: false,
            committed: None,
            effects: Vec::new(),
        })
    }

    /// Commits, or fails with [`Error::Conflict`] if the transaction has been rolled back, as it is when it
    /// writes what another one has written.
    pub fn commit_transaction(&mut self) -> Result<()> {
        // As on MongoDB, a handler cannot commit a guarded one.
        let allowed = self.transaction.take().filter(|it| it.starter != Starter::Guard);
        let mut transaction = allowed.ok_or(Error::NoTransaction)?;
        let servers = Vec::from_iter(transaction.parts.iter().map(|(server, _)| server.clone()));
        transaction.commit(Duration::ZERO).ok_or(Error::Conflict)?;
        // This call cannot wait for a majority.
        servers.iter().for_each(|server| server.state().catch_up());
        Ok(())
    }

    /// Rolls back.
    pub fn abort_transaction(&mut self) {
        self.transaction = None;
    }

    /// Stands in for a write of your own: `effect` runs if the transaction commits, and never if
    /// it rolls back. Outside a transaction it runs at once.
    pub fn on_commit(&mut self, effect: impl FnOnce() + Send + 'static) {
        match &mut self.transaction {
            Some(transaction) => transaction.effects.push(Box::new(effect)),
            None => effect(),
        }
    }

    /// Runs one call of the open transaction on a server.
    pub(super) fn work<T>(
        &mut self,
        server: &Arc<Server>,
        work: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Result<T> {
        let transaction = self.transaction.as_mut().filter(|it| !it.is_stillborn);
        let MemoryTransaction { starter, parts, .. } =
            transaction.ok_or_else(network::ended_transaction)?;
        let mut state = server.state();
        let part = parts.iter().find(|(known, _)| Arc::ptr_eq(known, server));
        let is_first = part.is_none();
        let writer = match part {
            Some((_, writer)) => *writer,
            None => {
                let writer =
                    state.begin(self.id, matches!(starter, Starter::Caller | Starter::Business));
                parts.push((server.clone(), writer));
                writer
            }
        };
        let result =
            state.work_in(writer, work).unwrap_or_else(|| Err(network::ended_transaction()));
        // Locks may have been released: an error aborts this transaction, and its first call aborts
        // the session's previous one.
        if result.is_err() || is_first {
            server.unlocked.notify_waiters();
        }
        result
    }

    /// Records a lost request, and returns whether it belonged to a transaction. Only the first
    /// request starts a transaction on the server, so losing that one dooms the transaction.
    pub(super) fn note_lost_request(&mut self) -> bool {
        self.transaction.as_mut().map(|it| it.is_stillborn |= it.parts.is_empty()).is_some()
    }
}

impl MemoryTransaction {
    /// Commits on all of its servers at once, unless any has ended it. Gives the latest version.
    pub(super) fn commit(&mut self, lag: Duration) -> Option<Version> {
        self.parts.sort_by_key(|(server, _)| Arc::as_ptr(server));
        let mut states = Vec::from_iter(self.parts.iter().map(|(it, writer)| (it.state(), writer)));
        if self.is_stillborn
            || states.iter().any(|(state, writer)| !state.open.contains_key(writer))
        {
            return None;
        }
        states.iter_mut().for_each(|(state, writer)| state.commit(**writer, lag));
        let version = states.iter().map(|(state, _)| state.version).max().unwrap_or_default();
        drop(states);
        self.parts.drain(..).for_each(|(server, _)| server.unlocked.notify_waiters());
        self.effects.drain(..).for_each(|effect| effect());
        Some(version)
    }
}

impl Drop for MemoryTransaction {
    fn drop(&mut self) {
        self.parts.iter().for_each(|(server, writer)| server.abort(*writer));
    }
}

impl Default for MemorySession {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for MemorySession {
    fn drop(&mut self) {
        self.transaction = None;
        if let Some(pool) = &self.pool {
            lock(pool).push(self.id);
        }
    }
}

impl fmt::Debug for MemorySession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemorySession")
            .field("in_transaction", &self.transaction.is_some())
            .finish()
    }
}
