//! Tells which handler the current task runs, in whichever transaction that publishes, mails or sets a timer.

use std::sync::Arc;

tokio::task_local! {
    static HANDLING: Handling;
}

#[derive(Clone)]
pub(crate) struct Handling {
    pub subscriber: Arc<str>,
    /// The id of the call's event, unless it is a batch handler's.
    pub event_id: Option<String>,
    /// The ids of those of the call's events that timers became.
    pub timer_events: Vec<String>,
    /// The tenant of the call's events, if they all have the same.
    pub tenant: Option<String>,
}

pub(crate) fn scope<F: Future>(handling: Handling, handler: F) -> impl Future<Output = F::Output> {
    HANDLING.scope(handling, handler)
}

pub(crate) fn current() -> Option<Handling> {
    HANDLING.try_get().ok()
}

/// The tenant that the running handler passes on.
pub(crate) fn tenant() -> Option<String> {
    HANDLING.try_with(|handling| handling.tenant.clone()).ok().flatten()
}

/// The event that the running handler passes on as a cause.
pub(crate) fn event_id() -> Option<String> {
    HANDLING.try_with(|handling| handling.event_id.clone()).ok().flatten()
}
