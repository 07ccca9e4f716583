//! A pool for the sessions whose ids are stored in leases.
//!
//! A process that dies in a transaction leaves its rows locked. So a lease names the session that may
//! lock its rows, and whoever finds the lease expired kills that session. Had the session gone back to
//! the driver's pool by then, the kill would end some transaction of the application.
//!
//! So [`LeaseSessions::name`] is the only way to get a session's id, and a named session returns to
//! this pool when it is dropped. From then on it is used only for work that treats a kill as a
//! transient error. `faults::groups::a_failover_or_a_stray_kill_under_a_publish_charges_nobody`
//! tests such a kill.

use std::sync::Arc;

use uuid::Uuid;

use super::owned::{Home, Session};
use super::transactor::Transactor;
use crate::Result;
use crate::common::task::lock;

/// A session is reused only after this many others have been returned after it. By then, any lease
/// that still names the session has usually been recovered, so the kill does not interrupt the
/// session's next user.
const RESTING: usize = 256;

/// The named sessions that are not in use, oldest first.
pub(crate) struct LeaseSessions<S>(Home<S>);

impl<S: Send + 'static> LeaseSessions<S> {
    /// A session whose id may be stored in a lease: one from this pool that has been idle long
    /// enough, or else a new one.
    pub async fn open(&self, transactor: &Arc<dyn Transactor<S>>) -> Result<Session<S>> {
        let Some(raw) = self.take_rested() else { return Session::open(transactor).await };
        let mut session = Session::idle(transactor, raw);
        session.home = Some(self.0.clone());
        Ok(session)
    }

    fn take_rested(&self) -> Option<S> {
        let mut idle = lock(&self.0);
        if idle.len() > RESTING { idle.pop_front() } else { None }
    }

    /// The id to store in a lease, if the store has sessions that can be killed.
    pub fn name(&self, session: &mut Session<S>) -> Option<Uuid> {
        session.home = Some(self.0.clone());
        session.id()
    }
}

impl<S> Default for LeaseSessions<S> {
    fn default() -> Self {
        Self(Home::default())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use async_trait::async_trait;
    use tokio::time::sleep;
    use uuid::Uuid;

    use super::*;
    use crate::Result;
    use crate::common::session::{CommitError, Transactor};

    /// Takes this long over each commit and abort.
    struct Slow(Duration);

    #[async_trait]
    impl Transactor<()> for Slow {
        async fn open(&self) -> Result<()> {
            Ok(())
        }
        async fn open_aborted(&self) -> Result<()> {
            Ok(())
        }
        async fn is_alive(&self, (): &mut ()) -> Option<bool> {
            None
        }
        fn id(&self, (): &()) -> Option<Uuid> {
            None
        }
        async fn begin(&self, (): &mut ()) -> Result<()> {
            Ok(())
        }
        async fn in_transaction(&self, (): &mut ()) -> bool {
            true
        }
        async fn commit(&self, (): &mut ()) -> Result<(), CommitError> {
            sleep(self.0).await;
            Ok(())
        }
        async fn abort(&self, (): &mut ()) {
            sleep(self.0).await;
        }
        async fn reset(&self, (): &mut ()) {}
        async fn kill(&self, _: &[Uuid]) -> Result<()> {
            Ok(())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_named_session_comes_back_even_if_its_commit_or_abort_outlasts_the_wait() -> Result<()>
    {
        for (seconds, lost) in [(1, 0), (30, 2), (3000, 2)] {
            let slow: Arc<dyn Transactor<()>> = Arc::new(Slow(Duration::from_secs(seconds)));
            let sessions = Arc::<LeaseSessions<()>>::default();
            let mut session = sessions.open(&slow).await?;
            sessions.name(&mut session);
            session.begin().await?;
            assert_eq!(session.commit(Duration::ZERO).await.is_ok(), lost == 0);
            session.begin().await?;
            session.abort().await;
            sleep(Duration::from_secs(100)).await;
            assert_eq!(lock(&sessions.0).len(), lost, "{seconds} s");
        }
        Ok(())
    }

    #[tokio::test]
    async fn only_a_named_session_is_kept_and_it_rests_before_it_is_used_again() -> Result<()> {
        let quick: Arc<dyn Transactor<()>> = Arc::new(Slow(Duration::ZERO));
        let sessions = Arc::<LeaseSessions<()>>::default();
        drop(sessions.open(&quick).await?);
        assert_eq!(lock(&sessions.0).len(), 0);
        for _ in 0..=RESTING {
            sessions.name(&mut sessions.open(&quick).await?);
        }
        assert_eq!(lock(&sessions.0).len(), RESTING + 1);
        let again = sessions.open(&quick).await?;
        assert_eq!(lock(&sessions.0).len(), RESTING);
        drop(again);
        assert_eq!(lock(&sessions.0).len(), RESTING + 1);
        Ok(())
    }
}
