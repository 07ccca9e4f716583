//! A session that the crate owns, and that never leaves a transaction open.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

use super::transactor::{CommitError, Conn, Transactor};
use crate::common::task::{DATABASE_WAIT, detached, in_this_process, lock, unless_shutting_down};
use crate::{Error, Result, Retry};

/// The backoff between tries. Full jitter keeps the writers of one hot document from colliding
/// again.
pub(super) const BACKOFF: Retry =
    Retry::exponential(Duration::from_millis(4), Duration::from_millis(250))
        .factor(1.5)
        .jitter(1.0);

/// How long a caller waits for an abort. The abort itself goes on.
const ABORT_WAIT: Duration = Duration::from_secs(2);

/// How long a dropped session waits before it is reset. A program often drops a transaction just
/// before it drops its runtime, and the driver would panic if a call were in flight at that moment.
const RESET_DELAY: Duration = Duration::from_millis(50);

/// The idle sessions of a pool, oldest first.
pub(super) type Home<S> = Arc<Mutex<VecDeque<S>>>;

/// A session that cleans up after itself.
pub(crate) struct Session<S: Send + 'static> {
    transactor: Arc<dyn Transactor<S>>,
    /// `None` after a commit or an abort that timed out, since the background task still owns the
    /// session.
    raw: Option<S>,
    pub(super) in_transaction: bool,
    /// The pool that the session returns to when it is dropped. It is set once a lease may name the
    /// session.
    pub(super) home: Option<Home<S>>,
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

    pub(super) fn idle(transactor: &Arc<dyn Transactor<S>>, raw: S) -> Self {
        Self { transactor: transactor.clone(), raw: Some(raw), in_transaction: false, home: None }
    }

    /// The session's id on the server. Only [`LeaseSessions`](super::LeaseSessions) gives it out.
    pub(super) fn id(&self) -> Option<Uuid> {
        self.transactor.id(self.raw.as_ref()?)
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
    pub(super) async fn is_alive(&mut self) -> bool {
        let Some(raw) = self.raw.as_mut().filter(|_| self.in_transaction) else { return true };
        match tokio::time::timeout(ABORT_WAIT, self.transactor.is_alive(raw)).await {
            Ok(is_alive) => is_alive == Some(true),
            Err(_) => {
                self.reset().await;
                false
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

    pub(super) async fn commit(&mut self, limit: Duration) -> Result<(), CommitError> {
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

/// A session that has been handed to a background task. If the caller stops waiting and never takes
/// it back, a named session returns to its `home` pool on drop.
struct LentSession<S> {
    raw: Option<S>,
    home: Option<Home<S>>,
}

impl<S> LentSession<S> {
    fn take_back(mut self) -> Option<S> {
        self.raw.take()
    }
}

impl<S> Drop for LentSession<S> {
    fn drop(&mut self) {
        if let Some(home) = &self.home {
            lock(home).extend(self.raw.take());
        }
    }
}
