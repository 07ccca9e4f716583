//! Sessions and transactions in memory.

use std::collections::HashMap;
use std::fmt;

use async_trait::async_trait;
use uuid::Uuid;

use super::table::{self, Staged};
use crate::session::{CommitError, Transactor};
use crate::{Error, Result};

/// The session of a [`MemoryEventStore`](super::MemoryEventStore). Dropping it rolls back.
#[derive(Default)]
pub struct MemorySession {
    pub(super) transaction: Option<Transaction>,
}

pub(super) struct Transaction {
    pub began: u64,
    /// The writes to each table, by the table's address.
    pub tables: HashMap<usize, Box<dyn Staged>>,
    effects: Vec<Box<dyn FnOnce() + Send>>,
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
        let began = *table::version();
        self.transaction.get_or_insert(Transaction {
            began,
            tables: HashMap::new(),
            effects: vec![],
        });
    }

    /// Commits, or rolls back with [`Error::Conflict`] if another transaction got there first.
    pub fn commit_transaction(&mut self) -> Result<()> {
        let Transaction { tables, effects, .. } =
            self.transaction.take().ok_or(Error::NoTransaction)?;
        {
            let mut version = table::version();
            if tables.values().any(|staged| staged.conflicts()) {
                return Err(Error::Conflict);
            }
            *version += 1;
            tables.into_values().for_each(|staged| staged.commit(*version));
        }
        effects.into_iter().for_each(|effect| effect());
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
}

impl fmt::Debug for MemorySession {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemorySession")
            .field("in_transaction", &self.transaction.is_some())
            .finish()
    }
}

pub(super) struct MemoryTransactor;

#[async_trait]
impl Transactor<MemorySession> for MemoryTransactor {
    async fn open(&self) -> Result<MemorySession> {
        Ok(MemorySession::new())
    }

    /// An open transaction blocks nobody here, so no session ever has to be found and killed.
    fn id(&self, _: &MemorySession) -> Option<Uuid> {
        None
    }

    async fn begin(&self, session: &mut MemorySession) -> Result<()> {
        session.start_transaction();
        Ok(())
    }

    async fn in_transaction(&self, session: &mut MemorySession) -> bool {
        session.in_transaction()
    }

    async fn commit(&self, session: &mut MemorySession) -> Result<(), CommitError> {
        session.commit_transaction().map_err(CommitError::Refused)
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
