//! Runs users' code, which may panic or never return.

use std::panic::AssertUnwindSafe;
use std::sync::OnceLock;
use std::time::Duration;

use futures::FutureExt;

use crate::HandlerError;
use crate::common::task::panic_text;

/// The failure code of a handler that ran out of time.
const TIMEOUT: &str = "timeout";

/// Why a handler did not return.
#[derive(Debug)]
pub(crate) enum HandlerStopped {
    /// It panicked or ran out of time, which costs an attempt.
    Failed(HandlerError),
    /// The lease or the grace period ended, or the downstream is unavailable. The handler is not
    /// charged.
    Interrupted,
}

impl HandlerStopped {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Failed(error) if error.code == TIMEOUT)
    }
}

/// Runs `handler` until it returns, panics, has taken `limit`, or `interruption` resolves. The text
/// of a panic goes into `first_panic`, unless that is set already.
pub(crate) async fn guard<T>(
    handler: impl Future<Output = T>,
    limit: Duration,
    interruption: impl Future<Output = ()>,
    first_panic: &OnceLock<String>,
) -> Result<T, HandlerStopped> {
    tokio::select! {
        biased;
        returned = AssertUnwindSafe(handler).catch_unwind() => returned.map_err(|panic| {
            let text = panic_text(&*panic);
            first_panic.get_or_init(|| text.clone());
            HandlerStopped::Failed(HandlerError::retry(text).code("panic"))
        }),
        () = tokio::time::sleep(limit) => {
            let text = format!("the handler did not return within {limit:.1?}");
            Err(HandlerStopped::Failed(HandlerError::retry(text).code(TIMEOUT)))
        }
        () = interruption => Err(HandlerStopped::Interrupted),
    }
}
