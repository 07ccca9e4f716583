//! Tells which subscriber's handler the current task runs, in whichever transaction that sets a timer.

use std::sync::Arc;

tokio::task_local! {
    static HANDLING: Handling;
}

#[derive(Clone)]
pub(crate) struct Handling {
    pub subscriber: Arc<str>,
    /// The ids of those of the call's events that timers became.
    pub timer_events: Vec<String>,
}

pub(crate) fn scope<F: Future>(handling: Handling, handler: F) -> impl Future<Output = F::Output> {
    HANDLING.scope(handling, handler)
}

pub(crate) fn current() -> Option<Handling> {
    HANDLING.try_get().ok()
}
