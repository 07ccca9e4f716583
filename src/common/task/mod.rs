//! Helpers for spawning tasks, sharing state and waiting on the database, and task-local context.

pub(crate) mod handling;
pub(crate) mod nesting;
pub(crate) mod per_runtime;
#[cfg(feature = "testing")]
pub(crate) mod process;
pub(crate) mod program;

use std::any::Any;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::common::failure;
use crate::{Error, Result, Retry};

/// How long one step waits for the database.
pub(crate) const DATABASE_WAIT: Duration = Duration::from_secs(15);

/// How long a call that nobody waits for any more may go on, before it is dropped after all.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a task. Whatever the simulation runs must start here, or pass through [`in_this_process`].
pub(crate) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> JoinHandle<T> {
    tokio::spawn(in_this_process(task))
}

/// In a simulation, makes a new task freeze and die with the current one. Otherwise it changes nothing.
pub(crate) fn in_this_process<F: Future>(task: F) -> impl Future<Output = F::Output> {
    #[cfg(feature = "testing")]
    let task = match process::Process::current() {
        Some(process) => futures::future::Either::Left(process.run(task)),
        None => futures::future::Either::Right(task),
    };
    task
}

/// Runs a database call in its own task, and waits at most `limit` for it.
///
/// The driver has no timeouts, and its futures must not be dropped halfway. So the call goes on
/// when its caller gives up or is cancelled, and a timeout does not mean that nothing was written.
pub(crate) async fn detached<T: Send + 'static>(
    limit: Duration,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let caller = Arc::new(());
    let call = unless_shutting_down(Arc::downgrade(&caller), call);
    let task = spawn(tokio::time::timeout(limit.saturating_add(ORPHAN_TIMEOUT), call));
    match tokio::time::timeout(limit, task).await {
        Ok(Ok(Ok(result))) => result,
        Ok(Err(ended)) => Err(Error::task(ended)),
        Ok(Ok(Err(_))) | Err(_) => Err(Error::Timeout { limit }),
    }
}

/// Like [`detached`], but the call runs in the caller's task. It moves to a task of its own only if
/// the caller times out or is cancelled.
pub(crate) async fn attached<T: Send + 'static>(
    limit: Duration,
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    /// Spawns the call on drop if it has not finished, so that it is not cancelled halfway.
    struct Unfinished<T: Send + 'static>(Option<BoxFuture<'static, T>>);

    impl<T: Send + 'static> Drop for Unfinished<T> {
        fn drop(&mut self) {
            if let (Some(call), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
                let call = unless_shutting_down(Weak::new(), call);
                runtime.spawn(async { tokio::time::timeout(ORPHAN_TIMEOUT, call).await });
            }
        }
    }

    let mut unfinished = Unfinished(None);
    let call = AssertUnwindSafe(in_this_process(call)).catch_unwind();
    let ended = tokio::time::timeout(limit, unfinished.0.insert(call.boxed())).await;
    let ended = ended.map_err(|_| Error::Timeout { limit })?;
    unfinished.0 = None;
    ended.unwrap_or_else(|panic| Err(Error::Task { problem: panic_text(&*panic) }))
}

/// Wraps a database call so that it is not polled if its `caller` is gone and the runtime is
/// shutting down.
///
/// A runtime that is shutting down drops some tasks while it still polls others, and the driver
/// panics if a call finds that the connection pool's task has been dropped.
pub(crate) fn unless_shutting_down<T>(
    caller: Weak<()>,
    call: impl Future<Output = T>,
) -> impl Future<Output = T> {
    let is_shutting_down = || {
        // A runtime that is shutting down cancels a newly spawned task at once.
        let witness = tokio::spawn(std::future::pending::<()>());
        let is_refused = witness.is_finished();
        witness.abort();
        is_refused
    };
    let mut call = Box::pin(call);
    poll_fn(move |cx| {
        if caller.strong_count() == 0 && is_shutting_down() {
            Poll::Pending
        } else {
            call.as_mut().poll(cx)
        }
    })
}

/// Like [`detached`], with retries, for an idempotent call that no outer loop would repeat. It is
/// retried after a failover or a dropped connection, for about as long as an election takes.
pub(crate) async fn retry_idempotent<T, Fut>(limit: Duration, call: impl Fn() -> Fut) -> Result<T>
where
    T: Send + 'static,
    Fut: Future<Output = Result<T>> + Send + 'static,
{
    const PAUSES: Retry = Retry::exponential(Duration::from_millis(20), Duration::from_millis(500));
    const RETRY_TIME: Duration = Duration::from_secs(12);
    let tries = async {
        let mut first_failure = None;
        let mut attempt = 1;
        loop {
            match detached(limit, call()).await {
                Err(error) if error.is_retryable() => {
                    if first_failure.get_or_insert_with(Instant::now).elapsed() > RETRY_TIME {
                        return Err(error);
                    }
                }
                result => return result,
            }
            tokio::time::sleep(PAUSES.delay(attempt)).await;
            attempt += 1;
        }
    };
    tokio::time::timeout(limit, tries).await.unwrap_or(Err(Error::Timeout { limit }))
}

/// Acquires the lock that lets one task make a database call on behalf of all. The wait has a
/// timeout, so that in an outage the waiters fail together, and not one after another.
pub(crate) async fn take_turn(
    turn: &tokio::sync::Mutex<()>,
) -> Result<tokio::sync::MutexGuard<'_, ()>> {
    let waited = tokio::time::timeout(DATABASE_WAIT, turn.lock()).await;
    waited.map_err(|_| Error::Timeout { limit: DATABASE_WAIT })
}

/// Locks a mutex whose data stays valid if a holder panics.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    failure::clip(text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("the handler panicked"))
}

/// Calls a user's hook. A panic has been reported by the panic handler, and must not end the work.
pub(crate) fn catch_panic<T>(hook: impl FnOnce() -> T) -> Option<T> {
    std::panic::catch_unwind(AssertUnwindSafe(hook)).ok()
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[test]
    fn an_orphaned_call_is_not_polled_once_its_runtime_drops_tasks() {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let (pool, pool_is_gone) = mpsc::channel::<()>();
        let (tell, answers) = mpsc::channel();
        runtime.spawn(async move {
            let _held = pool;
            std::future::pending::<()>().await;
        });
        runtime.spawn(async move {
            let call = || unless_shutting_down(Weak::new(), async {}).now_or_never();
            tell.send(call()).unwrap();
            pool_is_gone.recv().unwrap_err();
            tell.send(call()).unwrap();
        });
        assert_eq!(answers.recv().unwrap(), Some(()));
        drop(runtime);
        assert_eq!(answers.recv().unwrap(), None);
    }
}
