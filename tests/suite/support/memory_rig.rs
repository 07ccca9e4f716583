//! What the contract needs of the memory store.

use relaybus::testing::{ManualClock, MemoryEventStore, MemorySession, TestBus};

use super::Log;

pub type Session = MemorySession;

/// How many random histories the property test tries.
pub const HISTORIES: u32 = 200;

/// A store, and somewhere for a transaction's own writes.
#[derive(Clone, Default)]
pub struct Place {
    store: MemoryEventStore,
    writes: Log,
    #[cfg(feature = "mail")]
    outbox: relaybus::testing::MemoryOutbox,
}

impl Place {
    pub async fn new() -> Self {
        Self::default()
    }

    /// A bus of its own, as another process would have.
    pub async fn process(&self, clock: ManualClock) -> TestBus<Session> {
        TestBus::new(self.store.clone(), clock).await.unwrap()
    }

    /// An open transaction blocks nobody here.
    pub async fn end_what_cannot_be_killed(&self) {}

    pub async fn write(&self, session: &mut Session, label: &str) -> relaybus::Result<()> {
        let writes = self.writes.clone();
        let label = label.to_owned();
        session.on_commit(move || writes.push(label));
        Ok(())
    }

    pub async fn written(&self) -> Vec<String> {
        self.writes.all()
    }

    pub async fn session(&self) -> Session {
        Session::new()
    }
}

pub async fn begin(session: &mut Session) {
    session.start_transaction();
}

/// Begins one if that is possible, perhaps with options of its own.
pub async fn try_begin(session: &mut Session, _with_options: bool) {
    session.start_transaction();
}

pub async fn commit(session: &mut Session) -> relaybus::Result<()> {
    session.commit_transaction()
}

pub async fn abort(session: &mut Session) {
    session.abort_transaction();
}

/// How long writes that are on their way may take to land.
pub const QUIET: std::time::Duration = super::SECOND;

/// Nothing here waits for a socket, so time can skip ahead whenever all tasks are idle.
pub fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

/// Whether a write waits for an open transaction that has written the same row.
pub const TRANSACTIONS_LOCK: bool = false;

#[cfg(feature = "mail")]
impl Place {
    pub fn outbox_store(&self, clock: &ManualClock) -> relaybus::testing::MemoryOutbox {
        self.outbox.clone().clock(clock.clone())
    }

    pub fn audit_sink(&self) -> relaybus::mail::audit::MemoryAudit {
        relaybus::mail::audit::MemoryAudit::new()
    }
}
