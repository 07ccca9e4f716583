//! Sessions and transactions in memory.

use std::collections::HashMap;
use std::fmt;

use async_trait::async_trait;
use uuid::Uuid;

use super::table::{self, Staged};
use crate::common::session::{CommitError, Transactor};
use crate::{Error, Result};

/// The session of a [`MemoryEventStore`](super::MemoryEventStore). Dropping it rolls back.
#[derive(Default)]
pub struct MemorySession {
    pub(super) transaction: Option<MemoryTransaction>,
}

pub(super) struct MemoryTransaction {
    pub began: u64,
    /// The writes to each table, by the table's address.
    pub tables: HashMap<usize, Box<dyn Staged>>,
    effects: Vec<Box<dyn FnOnce() + Send>>,
    starter: Starter,
}

/// Who began a transaction.
#[derive(Clone, Copy, PartialEq)]
enum Starter {
    Caller,
    Bus,
    /// The bus, which alone may commit it.
    Guard,
}

impl MemorySession {
    /// A session with no transaction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a transaction is open.
    pub fn in_transaction(&self) -> bool {
        self.transaction.is_some()
    }

    /// Begins a transaction, unless one is open.
    pub fn start_transaction(&mut self) {
        self.start(Starter::Caller);
    }

    fn start(&mut self, starter: Starter) {
        let began = *table::version();
        let fresh =
            MemoryTransaction { began, tables: HashMap::new(), effects: Vec::new(), starter };
        self.transaction.get_or_insert(fresh);
    }

    /// Takes the transaction for a commit. As on MongoDB, a handler cannot commit a guarded one, and
    /// nobody can commit one that it has started in the place of the bus's.
    fn take_if(&mut self, may_commit: impl Fn(Starter) -> bool) -> Result<MemoryTransaction> {
        self.transaction.take().filter(|it| may_commit(it.starter)).ok_or(Error::NoTransaction)
    }

    /// Commits, or rolls back with [`Error::Conflict`] if another transaction got there first.
    pub fn commit_transaction(&mut self) -> Result<()> {
        self.take_if(|starter| starter != Starter::Guard)?.commit()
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
}

impl MemoryTransaction {
    fn commit(self) -> Result<()> {
        {
            let mut version = table::version();
            if self.tables.values().any(|staged| staged.conflicts()) {
                return Err(Error::Conflict);
            }
            *version += 1;
            for staged in self.tables.into_values() {
                staged.commit(*version);
            }
        }
        for effect in self.effects {
            effect();
        }
        Ok(())
    }
}

impl fmt::Debug for MemorySession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemorySession")
            .field("in_transaction", &self.transaction.is_some())
            .finish()
    }
}

pub(super) struct MemoryTransactor {
    pub is_guarded: bool,
}

#[async_trait]
impl Transactor<MemorySession> for MemoryTransactor {
    async fn open(&self) -> Result<MemorySession> {
        Ok(MemorySession::new())
    }

    async fn open_aborted(&self) -> Result<MemorySession> {
        self.open().await
    }

    /// An open transaction blocks nobody here, so no session ever has to be found and killed.
    fn id(&self, _: &MemorySession) -> Option<Uuid> {
        None
    }

    async fn begin(&self, session: &mut MemorySession) -> Result<()> {
        session.start(if self.is_guarded { Starter::Guard } else { Starter::Bus });
        Ok(())
    }

    async fn in_transaction(&self, session: &mut MemorySession) -> bool {
        session.in_transaction()
    }

    async fn is_alive(&self, session: &mut MemorySession) -> Option<bool> {
        Some(session.in_transaction())
    }

    async fn commit(&self, session: &mut MemorySession) -> Result<(), CommitError> {
        let ours = session.take_if(|starter| starter != Starter::Caller);
        ours.and_then(MemoryTransaction::commit).map_err(CommitError::Refused)
    }

    async fn abort(&self, session: &mut MemorySession) {
        session.abort_transaction();
    }

    async fn reset(&self, session: &mut MemorySession) {
        session.abort_transaction();
    }

    async fn kill(&self, _: &[Uuid]) -> Result<()> {
        Ok(())
    }
}
