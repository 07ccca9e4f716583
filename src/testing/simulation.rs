//! The parts of a deterministic simulation: processes, a database that they reach through a network, and a view of
//! each commit. This crate's own simulation is built on them. They follow the stored format, and so change with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use mongodb::bson::Document;

use super::{MemoryEventStore, MemorySession};
pub use crate::common::task::process::Process;
use crate::store::memory::{Client, Table};
pub use crate::store::memory::{Cut, Fate, Network};
use crate::store::{Row, StoredEvent};
use crate::{Clock, DeliveryState, Result};

/// A database in memory, as one process reaches it. It holds a bus, an outbox and the application's documents.
#[derive(Clone)]
pub struct MemoryDatabase {
    store: MemoryEventStore,
    #[cfg(feature = "mail")]
    outbox: super::MemoryOutbox,
    documents: Table<String>,
}

/// One write of a commit, with the id of the document written. A value of `None` is a deletion.
#[derive(Debug)]
pub enum Write {
    /// To an event.
    Event(String, Option<EventView>),
    /// To a delivery.
    Delivery(String, Option<DeliverySeen>),
    /// To a schedule, with the payload of its ticks.
    Schedule(String, Option<String>),
    /// To a document of the intake.
    Intake(String, Option<Document>),
    /// To a mail job.
    #[cfg(feature = "mail")]
    Job(String, Option<Box<crate::mail::Job>>),
    /// To a document of the application.
    Document(String, String),
}

/// An event as it is stored.
#[derive(Clone, Debug)]
#[expect(missing_docs)]
pub struct EventView {
    pub event_type: String,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub sequence: i64,
    pub cause: Option<String>,
    pub planned_at: Option<SystemTime>,
    pub payload: String,
    pub has_headers: bool,
    pub is_cancelled: bool,
    pub is_erased: bool,
}

/// A delivery as it is stored.
#[derive(Clone, Debug)]
#[expect(missing_docs)]
pub struct DeliverySeen {
    pub state: DeliveryState,
    pub due_at: SystemTime,
    pub finished_at: Option<SystemTime>,
    pub attempts: u32,
    pub is_suspect: bool,
    /// The token and the end of the lease that it is running under.
    pub lease: Option<(u128, SystemTime)>,
    /// Whether it is a dead letter whose hook has yet to commit.
    pub awaits_hook: bool,
    /// The code of its latest failure.
    pub failure: Option<String>,
    /// The texts of its failures, and that of its handler's last answer.
    pub failure_texts: Vec<String>,
}

impl MemoryDatabase {
    /// An empty database, which is reached without a network. Its events' ids are consecutive
    /// numbers.
    pub fn new(clock: impl Clock) -> Self {
        let events = AtomicU64::new(0);
        let new_id = Arc::new(move || format!("e{:06}", events.fetch_add(1, Ordering::Relaxed)));
        let store = MemoryEventStore { new_id, ..MemoryEventStore::new().clock(clock) };
        Self {
            documents: store.tables.client.server.table(|_| false),
            #[cfg(feature = "mail")]
            outbox: super::MemoryOutbox::on(store.tables.client.clone(), store.clock.clone()),
            store,
        }
    }

    /// The same database, as another process reaches it.
    pub fn through(&self, network: impl Network) -> Self {
        let mut other = self.clone();
        other.store.tables.client = self.client().through(Arc::new(network));
        #[cfg(feature = "mail")]
        other.outbox.connect_through(other.store.tables.client.clone(), self.store.clock.clone());
        other
    }

    /// The store of its bus.
    pub fn store(&self) -> MemoryEventStore {
        self.store.clone()
    }

    /// The store of its outbox.
    #[cfg(feature = "mail")]
    pub fn outbox(&self) -> super::MemoryOutbox {
        self.outbox.clone()
    }

    /// Writes a document of the application.
    pub async fn put(&self, session: &mut MemorySession, id: &str, value: &str) -> Result<()> {
        self.client().write(session, "put", |db| db.put(self.documents, id, value.into())).await
    }

    /// Reads a document of the application.
    pub async fn get(&self, session: &mut MemorySession, id: &str) -> Result<Option<String>> {
        self.client().read(session, "get", |db| db.get(self.documents, id).cloned()).await
    }

    /// Inserts into the intake, as a program in another language does.
    pub async fn insert_arrival(
        &self,
        session: &mut MemorySession,
        document: Document,
    ) -> Result<()> {
        self.store.tables.insert_arrival(session, document, || self.store.clock.now().into()).await
    }

    /// Ends the transaction of a session.
    pub fn kill(&self, session: &MemorySession) {
        self.client().server.kill(&[session.id]);
    }

    /// Whether a transaction of the application has run in a session whose id was given out for
    /// leases, so that another worker could kill it.
    pub fn has_exposed_application(&self) -> bool {
        self.client().server.state().has_exposed_application
    }

    /// Ends every transaction, and takes back the commits that no majority has.
    pub fn fail_over(&self) {
        self.client().server.fail_over();
    }

    /// The number of the latest commit that a majority has.
    pub fn replicated(&self) -> u64 {
        self.client().server.state().replicated()
    }

    /// The age of each open transaction, with its process unless it is one of the application.
    pub fn open_transactions(&self) -> Vec<(Option<Process>, Duration)> {
        let state = self.client().server.state();
        state
            .open
            .values()
            .map(|it| (it.process.clone().filter(|_| !it.is_applications), it.began.elapsed()))
            .collect()
    }

    /// Calls `observer` with each row of each commit, and the number of that commit. It runs on the writer's task,
    /// and must not call the database.
    pub fn observe(&self, observer: impl Fn(u64, Write) + Clone + Send + 'static) {
        let tables = &self.store.tables;
        self.observe_table(tables.events, observer.clone(), |id, it| {
            Write::Event(id, it.map(event_view))
        });
        self.observe_table(tables.deliveries, observer.clone(), |id, it| {
            Write::Delivery(id, it.map(delivery_view))
        });
        self.observe_table(tables.schedules, observer.clone(), |name, it| {
            Write::Schedule(name, it.map(|it| it.terms.event.payload.clone()))
        });
        self.observe_table(tables.intake, observer.clone(), |id, it| {
            Write::Intake(id, it.cloned())
        });
        #[cfg(feature = "mail")]
        self.observe_table(self.outbox.jobs, observer.clone(), |id, it| {
            Write::Job(id, it.cloned().map(Box::new))
        });
        self.observe_table(self.documents, observer, |id, it| {
            Write::Document(id, it.cloned().unwrap_or_default())
        });
    }

    fn observe_table<V: 'static>(
        &self,
        table: Table<V>,
        observer: impl Fn(u64, Write) + Send + 'static,
        describe: fn(String, Option<&V>) -> Write,
    ) {
        let tell =
            move |commit, id: &str, value: Option<&V>| observer(commit, describe(id.into(), value));
        self.client().server.observe(table, Box::new(tell));
    }

    fn client(&self) -> &Client {
        &self.store.tables.client
    }
}

fn event_view(event: &StoredEvent) -> EventView {
    EventView {
        event_type: event.event_type.clone(),
        key: event.key.clone(),
        tenant: event.tenant.clone(),
        sequence: event.sequence,
        cause: event.causation_id.clone(),
        planned_at: event.delayed_until.map(Into::into),
        payload: event.payload.clone(),
        has_headers: !event.headers.is_empty(),
        is_cancelled: event.cancelled,
        is_erased: event.is_erased(),
    }
}

fn delivery_view(row: &Row) -> DeliverySeen {
    let answer = row.put_off.as_ref().and_then(|it| it.answer.as_ref());
    DeliverySeen {
        state: row.state,
        due_at: row.due_at.into(),
        finished_at: row.finished_at.map(Into::into),
        attempts: row.attempts,
        is_suspect: row.suspect,
        lease: row.running().map(|lease| (lease.token.as_u128(), lease.until.into())),
        awaits_hook: row.put_off_for(crate::store::PutOffCause::Hook).is_some(),
        failure: row.failures.last().map(|failure| failure.code.clone()),
        failure_texts: row.failures.iter().chain(answer).map(|it| it.message.clone()).collect(),
    }
}

opaque_debug!(MemoryDatabase);
