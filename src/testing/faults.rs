//! Commits that fail on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use async_trait::async_trait;
use uuid::Uuid;

use crate::common::session::{CommitError, Transactor};
use crate::{Error, Result};

/// Makes the next `failures` commits roll back with a conflict.
pub(super) struct Faulty<S> {
    pub real: Arc<dyn Transactor<S>>,
    pub failures: Arc<AtomicU32>,
}

#[async_trait]
impl<S: Send + 'static> Transactor<S> for Faulty<S> {
    async fn commit(&self, session: &mut S) -> Result<(), CommitError> {
        let one_less = |left: u32| left.checked_sub(1);
        match self.failures.fetch_update(Ordering::AcqRel, Ordering::Acquire, one_less) {
            Ok(_) => Err(CommitError::Refused(Error::Conflict)),
            Err(_) => self.real.commit(session).await,
        }
    }

    async fn open(&self) -> Result<S> {
        self.real.open().await
    }

    async fn open_aborted(&self) -> Result<S> {
        self.real.open_aborted().await
    }

    async fn is_alive(&self, session: &mut S) -> Option<bool> {
        self.real.is_alive(session).await
    }

    fn id(&self, session: &S) -> Option<Uuid> {
        self.real.id(session)
    }

    fn follow(&self, session: &mut S, earlier: &S) {
        self.real.follow(session, earlier);
    }

    async fn begin(&self, session: &mut S) -> Result<()> {
        self.real.begin(session).await
    }

    async fn in_transaction(&self, session: &mut S) -> bool {
        self.real.in_transaction(session).await
    }

    async fn abort(&self, session: &mut S) {
        self.real.abort(session).await;
    }

    async fn reset(&self, session: &mut S) {
        self.real.reset(session).await;
    }

    async fn kill(&self, sessions: &[Uuid]) -> Result<()> {
        self.real.kill(sessions).await
    }
}
