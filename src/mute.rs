//! Keeps a replayed handler from repeating its effects.
//!
//! The mark lies on the handler's task, so it reaches every bus and outbox that the handler holds,
//! in whichever transaction.

tokio::task_local! {
    static IS_MUTED: bool;
}

/// Runs a handler. If it is muted, it publishes nothing and enqueues no mail.
pub(crate) fn scope<F: Future>(is_muted: bool, handler: F) -> impl Future<Output = F::Output> {
    IS_MUTED.scope(is_muted, handler)
}

pub(crate) fn is_muted() -> bool {
    IS_MUTED.try_get().unwrap_or(false)
}
