//! Lets code that publishes, enqueues mail or sets a timer find out which handler called it.
//!
//! The handler is recorded in two places. A task-local reaches every bus and outbox that the
//! handler's task uses, in any transaction. A mark on the handler's session reaches any other task
//! that borrows the session.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use crate::Result;
use crate::common::lineage::{Ancestor, Lineage, LineageRegistry, SharedLineage};
use crate::common::task::lock;

tokio::task_local! {
    static HANDLING: Arc<Handling>;
}

/// The handler of each marked session, by the session's address. An outbox receives only the
/// store's raw session, which has no field to hold a mark.
static SESSIONS: Mutex<BTreeMap<usize, Arc<Handling>>> = Mutex::new(BTreeMap::new());

/// One call of a handler or a hook.
pub(crate) struct Handling {
    pub subscriber: Arc<str>,
    pub events: Vec<Arc<dyn Ancestor>>,
    /// Whether the handler takes batches, however many events this one has.
    pub is_batch: bool,
    /// The ids of the handled events that were published by a timer.
    pub timer_events: Vec<String>,
    /// The tenant of the events, if they all have the same.
    pub tenant: Option<String>,
    /// Whether a replay suppresses the handler's side effects. A muted handler publishes nothing,
    /// and enqueues no mail.
    pub is_muted: bool,
    pub registry: Arc<dyn LineageRegistry>,
    /// The lineage that the handler's output inherits, computed on first use.
    pub lineage: OnceCell<Lineage>,
}

impl Handling {
    /// The id of the handled event, which becomes the causation id of the handler's output. `None`
    /// for a batch handler.
    pub fn event_id(&self) -> Option<&str> {
        self.events.first().filter(|_| !self.is_batch).map(|event| event.id())
    }

    /// The lineage that the handler's output inherits. If the output of a batch handler
    /// `names_its_cause`, it inherits from that cause alone, and nothing from the batch.
    pub async fn inheritance(&self, names_its_cause: bool) -> Result<Lineage> {
        if self.is_batch && names_its_cause {
            return Ok(Lineage::new());
        }
        self.lineage.get_or_try_init(|| self.lineage_of_events()).await.cloned()
    }

    /// The labels that all the events have in common, plus a reference to a mixed shared lineage
    /// with the labels that only some of them have.
    async fn lineage_of_events(&self) -> Result<Lineage> {
        let mut counts = BTreeMap::<String, usize>::new();
        for label in self.events.iter().flat_map(|event| event.passed_on()) {
            *counts.entry(label).or_default() += 1;
        }
        let of_all = counts.extract_if(.., |_, count| *count == self.events.len());
        let mut lineage = Lineage::from_iter(of_all.map(|(label, _)| label));
        if !counts.is_empty() {
            let mixed = SharedLineage::new(counts.into_keys().collect(), true);
            lineage.insert(mixed.label.clone());
            self.registry.share(mixed).await?;
        }
        Ok(lineage)
    }
}

/// Ties a session to a handler until this guard is dropped. The session must not move meanwhile,
/// since it is identified by its address.
pub(crate) struct MarkedSession(usize);

impl MarkedSession {
    pub fn new<S>(session: &S, handling: &Arc<Handling>) -> Self {
        lock(&SESSIONS).insert(address(session), handling.clone());
        Self(address(session))
    }
}

impl Drop for MarkedSession {
    fn drop(&mut self) {
        lock(&SESSIONS).remove(&self.0);
    }
}

fn address<S>(session: &S) -> usize {
    std::ptr::from_ref(session).addr()
}

pub(crate) fn scope<F: Future>(
    handling: Arc<Handling>,
    handler: F,
) -> impl Future<Output = F::Output> {
    HANDLING.scope(handling, handler)
}

/// The handler that the current task runs.
pub(crate) fn current() -> Option<Arc<Handling>> {
    HANDLING.try_get().ok()
}

/// The handler that this session belongs to, or else the one that the current task runs.
pub(crate) fn of_session<S>(session: &S) -> Option<Arc<Handling>> {
    lock(&SESSIONS).get(&address(session)).cloned().or_else(current)
}

/// Whether the current task is muted.
pub(crate) fn is_muted() -> bool {
    current().is_some_and(|handling| handling.is_muted)
}

/// Whether the current task or this session is muted.
pub(crate) fn is_muted_in<S>(session: &S) -> bool {
    is_muted() || of_session(session).is_some_and(|handling| handling.is_muted)
}
