//! Sessions, and the one way that transactions begin, commit and are tried again.
//!
//! Whoever runs a transaction writes the loop, and [`Attempts`] makes its decisions:
//!
//! ```text
//! loop {
//!     session.begin().await?;
//!     let result = work(&mut session).await;
//!     if let Some(outcome) = attempts.conclude(&mut session, result).await { break outcome }
//! }
//! ```
//!
//! Commits and aborts run in tasks of their own, and a session that is dropped in a transaction is
//! reset. So a cancelled caller never leaves a transaction open.

mod attempts;
mod lease_sessions;
mod tx_failure;

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio::time::Instant;
use uuid::Uuid;

pub(crate) use self::attempts::Attempts;
pub(crate) use self::lease_sessions::LeaseSessions;
use self::lease_sessions::LentSession;
pub(crate) use self::tx_failure::{Transient, TxFailure};
use crate::common::task::{DATABASE_WAIT, detached, in_this_process, unless_shutting_down};
use crate::{Error, Result, Retry};

/// The backoff between tries. Full jitter keeps the writers of one hot document from colliding
/// again.
const BACKOFF: Retry = Retry::exponential(Duration::from_millis(4), Duration::from_millis(250))
    .factor(1.5)
    .jitter(1.0);

/// How long a caller waits for an abort. The abort itself goes on.
const ABORT_WAIT: Duration = Duration::from_secs(2);

/// How long a dropped session waits before it is reset. A program often drops a transaction just
/// before it drops its runtime, and the driver would panic if a call were in flight at that moment.
const RESET_DELAY: Duration = Duration::from_millis(50);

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

/// A session that cleans up after itself.
pub(crate) struct Session<S: Send + 'static> {
    transactor: Arc<dyn Transactor<S>>,
    /// `None` after a commit or an abort that timed out, since the background task still owns the
    /// session.
    raw: Option<S>,
    in_transaction: bool,
    /// The pool that the session returns to when it is dropped. It is set once a lease may name the
    /// session.
    home: Option<Arc<LeaseSessions<S>>>,
}

impl<S: Send + 'static> Session<S> {
    pub async fn open(transactor: &Arc<dyn Transactor<S>>) -> Result<Self> {
        Ok(Self::idle(transactor, transactor.open().await?))
    }

    /// Takes over a caller's session that is in a transaction. Dropping the result resets it.
    pub fn from_open_transaction(transactor: &Arc<dyn Transactor<S>>, raw: S) -> Self {
        let mut session = Self::idle(transactor, raw);
        session.in_transaction = true;
        session
    }

    fn idle(transactor: &Arc<dyn Transactor<S>>, raw: S) -> Self {
        Self { transactor: transactor.clone(), raw: Some(raw), in_transaction: false, home: None }
    }

    /// Makes this session see whatever `earlier` has committed.
    pub fn follow(&mut self, earlier: &Self) {
        if let (Some(session), Some(earlier)) = (&mut self.raw, &earlier.raw) {
            self.transactor.follow(session, earlier);
        }
    }

    /// Replaces a session that was lost to a call which never answered. Its id then changes.
    pub async fn revive(&mut self) -> Result<()> {
        if self.raw.is_none() {
            self.raw = Some(self.transactor.open().await?);
        }
        Ok(())
    }

    pub fn conn(&mut self) -> Result<Conn<'_, S>> {
        let session = self.raw.as_mut().ok_or(Error::Timeout { limit: ABORT_WAIT })?;
        Ok(Conn { session, in_transaction: self.in_transaction })
    }

    /// The store's own session. Only for use between `begin` and the commit or abort.
    pub fn raw(&mut self) -> &mut S {
        self.raw.as_mut().expect("`begin` provides a session, and it stays until the commit")
    }

    pub async fn begin(&mut self) -> Result<()> {
        self.revive().await?;
        let transactor = self.transactor.clone();
        // A reset that was cut off may have left the driver in a transaction.
        if self.home.is_some() && !self.in_transaction {
            transactor.abort(self.raw()).await;
        }
        transactor.begin(self.raw()).await?;
        self.in_transaction = true;
        Ok(())
    }

    /// Begins a transaction with another transactor of the same store, which later transactions
    /// then use too.
    pub async fn begin_with(&mut self, transactor: &Arc<dyn Transactor<S>>) -> Result<()> {
        self.transactor = transactor.clone();
        self.begin().await
    }

    /// Whether the server still has the transaction open. If the server does not answer, the
    /// transaction counts as ended.
    async fn is_alive(&mut self) -> bool {
        let Some(raw) = self.raw.as_mut().filter(|_| self.in_transaction) else { return true };
        match tokio::time::timeout(ABORT_WAIT, self.transactor.is_alive(raw)).await {
            Ok(is_alive) => is_alive == Some(true),
            Err(_) => {
                self.reset().await;
                false
            }
        }
    }

    /// Runs the crate's own work in a transaction, and again after a transient error. The work
    /// borrows through `context`, since a closure cannot lend what it has captured.
    pub async fn transact<C: Sync, T>(
        &mut self,
        context: &C,
        work: impl for<'a> Fn(&'a C, &'a mut Self) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let mut attempts = Attempts::within(DATABASE_WAIT);
        loop {
            let result = match self.begin().await {
                Ok(()) => work(context, self).await,
                Err(error) => Err(error),
            };
            if let Some(outcome) = attempts.conclude(self, result.map_err(TxFailure::from)).await {
                return outcome;
            }
        }
    }

    pub async fn abort(&mut self) {
        self.end(false).await;
    }

    /// Aborts after work that was dropped halfway.
    pub async fn reset(&mut self) {
        self.end(true).await;
    }

    async fn end(&mut self, interrupted: bool) {
        let (transactor, mut lent) = self.hand_over();
        let ended = detached(ABORT_WAIT, async move {
            match &mut lent.raw {
                Some(raw) if interrupted => transactor.reset(raw).await,
                Some(raw) => transactor.abort(raw).await,
                None => {}
            }
            Ok(lent)
        });
        self.raw = ended.await.ok().and_then(LentSession::take_back);
    }

    async fn commit(&mut self, limit: Duration) -> Result<(), CommitError> {
        let (transactor, mut lent) = self.hand_over();
        let deadline = Instant::now() + limit;
        let committed = detached(limit + ABORT_WAIT, async move {
            let result = match &mut lent.raw {
                Some(raw) => commit_by(deadline, &*transactor, raw).await,
                None => Err(CommitError::Refused(Error::NoTransaction)),
            };
            Ok((lent, result))
        });
        let (lent, result) = committed.await.map_err(CommitError::Unknown)?;
        self.raw = lent.take_back();
        result
    }

    fn hand_over(&mut self) -> (Arc<dyn Transactor<S>>, LentSession<S>) {
        self.in_transaction = false;
        (self.transactor.clone(), LentSession { raw: self.raw.take(), home: self.home.clone() })
    }
}

impl<S: Send + 'static> Drop for Session<S> {
    fn drop(&mut self) {
        let was_in_transaction = self.in_transaction;
        let (transactor, mut lent) = self.hand_over();
        if was_in_transaction && let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(in_this_process(unless_shutting_down(Weak::new(), async move {
                tokio::time::sleep(RESET_DELAY).await;
                if let Some(raw) = &mut lent.raw {
                    let _ = tokio::time::timeout(DATABASE_WAIT, transactor.reset(raw)).await;
                }
                drop(lent);
            })));
        }
    }
}

/// Commits, and asks again for as long as the result is unknown and the deadline allows.
async fn commit_by<S: 'static>(
    deadline: Instant,
    transactor: &dyn Transactor<S>,
    raw: &mut S,
) -> Result<(), CommitError> {
    if !transactor.in_transaction(raw).await {
        return Err(CommitError::Refused(Error::NoTransaction));
    }
    let mut tries = 0;
    loop {
        tries += 1;
        match transactor.commit(raw).await {
            Err(CommitError::Unknown(_)) if Instant::now() < deadline => {
                tokio::time::sleep(BACKOFF.delay(tries)).await;
            }
            Ok(()) => return Ok(()),
            Err(error) => {
                // The driver will not abort once it has sent a commit.
                transactor.reset(raw).await;
                return Err(match error {
                    // An earlier try at the commit had an unknown result. It may have taken effect,
                    // even though this try was refused.
                    CommitError::Refused(error) if tries > 1 && !error.is_transient() => {
                        CommitError::Unknown(error)
                    }
                    other => other,
                });
            }
        }
    }
}
