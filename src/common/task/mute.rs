//! Keeps a replayed handler from repeating its effects.
//!
//! One mark lies on the handler's task, so it reaches every bus and outbox that the handler holds, in
//! whichever transaction. Another lies on its session, so it goes along to any task that borrows that.

use std::collections::BTreeSet;
use std::sync::Mutex;

use crate::common::task::lock;

tokio::task_local! {
    static IS_MUTED: bool;
}

/// The addresses of the muted sessions. An outbox is given nothing but the store's own session, which
/// has no room for a mark.
static SESSIONS: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());

/// Mutes a session until it is dropped. The session must not move meanwhile.
pub(crate) struct MutedSession(usize);

impl MutedSession {
    pub fn new<S>(session: &S) -> Self {
        lock(&SESSIONS).insert(address(session));
        Self(address(session))
    }
}

impl Drop for MutedSession {
    fn drop(&mut self) {
        lock(&SESSIONS).remove(&self.0);
    }
}

fn address<S>(session: &S) -> usize {
    std::ptr::from_ref(session).addr()
}

/// Runs a handler. If it is muted, it publishes nothing and enqueues no mail.
pub(crate) fn scope<F: Future>(is_muted: bool, handler: F) -> impl Future<Output = F::Output> {
    IS_MUTED.scope(is_muted, handler)
}

/// Whether the current task is muted.
pub(crate) fn is_muted() -> bool {
    IS_MUTED.try_get().unwrap_or(false)
}

/// Whether the current task or this session is muted.
pub(crate) fn is_muted_in<S>(session: &S) -> bool {
    is_muted() || lock(&SESSIONS).contains(&address(session))
}
