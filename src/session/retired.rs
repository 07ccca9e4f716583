//! Sessions that a lease may still name. Whoever finds that lease expired kills the session, so it
//! must not go back to the driver's pool and serve other work.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::task::lock;

const MAX_KEPT: usize = 256;

pub(crate) struct Retired<S>(Mutex<VecDeque<S>>);

impl<S> Retired<S> {
    fn keep(&self, session: S) {
        let mut kept = lock(&self.0);
        kept.truncate(MAX_KEPT - 1);
        kept.push_front(session);
    }
}

impl<S> Default for Retired<S> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// A session in the hands of a task. It retires if nobody waits long enough to take it back.
pub(super) struct Lent<S> {
    pub raw: Option<S>,
    pub retired: Option<Arc<Retired<S>>>,
}

impl<S> Lent<S> {
    pub fn take_back(mut self) -> Option<S> {
        self.raw.take()
    }
}

impl<S> Drop for Lent<S> {
    fn drop(&mut self) {
        if let (Some(raw), Some(retired)) = (self.raw.take(), &self.retired) {
            retired.keep(raw);
        }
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
    use crate::session::{CommitError, Session, Transactor};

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
    async fn a_session_retires_if_its_commit_or_abort_outlasts_the_wait() -> Result<()> {
        for (seconds, lost) in [(1, 0), (30, 2), (3000, 2)] {
            let slow: Arc<dyn Transactor<()>> = Arc::new(Slow(Duration::from_secs(seconds)));
            let retired = Arc::<Retired<()>>::default();
            let mut session = Session::open(&slow).await?.retiring_to(&retired);
            session.begin().await?;
            assert_eq!(session.commit(Duration::ZERO).await.is_ok(), lost == 0);
            session.begin().await?;
            session.abort().await;
            sleep(Duration::from_secs(100)).await;
            assert_eq!(lock(&retired.0).len(), lost, "{seconds} s");
        }
        Ok(())
    }
}
