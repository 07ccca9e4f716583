//! What a store provides for sessions and transactions.

use async_trait::async_trait;
use uuid::Uuid;

use crate::{Error, Result};

/// The session and transaction operations that a store provides.
#[async_trait]
pub(crate) trait Transactor<S>: Send + Sync + 'static {
    /// A causally consistent session.
    async fn open(&self) -> Result<S>;
    /// A session that behaves as if the server had aborted its transaction.
    async fn open_aborted(&self) -> Result<S>;
    fn id(&self, session: &S) -> Option<Uuid>;
    /// Makes `session` see whatever `earlier` has committed, on any shard.
    fn follow(&self, _session: &mut S, _earlier: &S) {}
    async fn begin(&self, session: &mut S) -> Result<()>;
    async fn in_transaction(&self, session: &mut S) -> bool;
    /// Whether the server still has the transaction open. `None` if the server cannot be reached.
    async fn is_alive(&self, session: &mut S) -> Option<bool>;
    async fn commit(&self, session: &mut S) -> Result<(), CommitError>;
    async fn abort(&self, session: &mut S);
    /// Aborts, and makes sure that the transaction ends even if an operation is still in flight.
    async fn reset(&self, session: &mut S);
    /// Ends the transactions of other processes' sessions, where the server offers that.
    async fn kill(&self, sessions: &[Uuid]) -> Result<()>;
}

pub(crate) enum CommitError {
    /// The commit may have taken effect. The commit may be repeated, but the work must not be.
    Unknown(Error),
    /// The commit may have taken effect, and repeating it would not tell.
    Unconfirmed(Error),
    /// The server had already aborted the transaction.
    Aborted(Error),
    Refused(Error),
}

/// A session as a store's queries see it.
pub(crate) struct Conn<'s, S> {
    pub session: &'s mut S,
    pub in_transaction: bool,
}
