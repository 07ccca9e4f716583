//! Tells whether the current task is doing the work of a transaction.
//!
//! That work runs again after each conflict, so whatever it commits by itself would happen twice.

tokio::task_local! {
    static IN_TRANSACTION: ();
}

/// Runs the closure of a transaction, or a transactional handler.
pub(crate) fn scope<F: Future>(work: F) -> impl Future<Output = F::Output> {
    IN_TRANSACTION.scope((), work)
}

pub(crate) fn is_in_transaction() -> bool {
    IN_TRANSACTION.try_get().is_ok()
}
