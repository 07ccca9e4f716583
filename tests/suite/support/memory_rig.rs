//! What the contract needs of the memory store.

use mongodb::bson::Document;
use relaybus::testing::simulation::MemoryDatabase;
use relaybus::testing::{ManualClock, MemorySession, TestBus};

use super::Log;

pub type Session = MemorySession;

/// How many random histories the property test tries.
pub const HISTORIES: u32 = 60;

/// A store, and somewhere for a transaction's own writes.
#[derive(Clone)]
pub struct Place {
    database: MemoryDatabase,
    writes: Log,
}

impl Place {
    pub async fn new() -> Self {
        Self { database: MemoryDatabase::new(ManualClock::new()), writes: Log::default() }
    }

    /// A bus of its own, as another process would have.
    pub async fn process(&self, clock: ManualClock) -> TestBus<Session> {
        TestBus::new(self.database.store(), clock).await.unwrap()
    }

    /// Every session can be killed here.
    pub async fn end_what_cannot_be_killed(&self) {}

    pub async fn put(&self, session: &mut Session, id: &str, value: &str) -> relaybus::Result<()> {
        self.database.put(session, id, value).await
    }

    pub async fn get(&self, session: &mut Session, id: &str) -> relaybus::Result<Option<String>> {
        self.database.get(session, id).await
    }

    pub async fn insert_arrival(
        &self,
        session: &mut Session,
        document: Document,
    ) -> relaybus::Result<()> {
        self.database.insert_arrival(session, document).await
    }

    pub async fn kill(&self, session: &Session) {
        self.database.kill(session);
    }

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

pub async fn begin_at_snapshot(session: &mut Session) {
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

#[cfg(feature = "mail")]
impl Place {
    pub fn outbox_store(&self, clock: &ManualClock) -> relaybus::testing::MemoryOutbox {
        self.database.outbox().clock(clock.clone())
    }

    pub fn audit_sink(&self) -> relaybus::mail::audit::MemoryAudit {
        relaybus::mail::audit::MemoryAudit::new()
    }
}
