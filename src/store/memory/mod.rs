//! A store in memory, for tests. It runs on a [model](server) of MongoDB, to which a simulation adds a
//! [network].

mod client;
mod deliveries;
mod due;
mod effects;
mod events;
mod heartbeats;
mod history;
mod intake;
mod limits;
mod network;
mod personal;

mod registry;
mod server;
mod session;
mod table;
mod timers;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::time::SystemTime;

use futures::future::BoxFuture;
use mongodb::bson::Document;
use tokio::sync::broadcast;

pub(crate) use self::client::Client;
use self::client::MemoryTransactor;
pub(crate) use self::heartbeats::HeartbeatTable;
pub(crate) use self::limits::LimitTable;
pub use self::network::{Cut, Fate, Network};
pub(crate) use self::server::Step;
pub use self::session::MemorySession;
use self::session::Starter;
pub(crate) use self::table::Table;

use super::{
    Backend, BusStatus, ErasureNotes, EventRetention, EventStore, EventTemplate, FiringLeases,
    IdGenerator, KeyCounter, LimitRecord, ReplayCursor, Row, Store, StoredEvent, StoredSchedule,
    StoredTimer, Subscription, uuid_v7,
};
use crate::common::clock::Timestamp;
use crate::common::lineage::SharedLineage;
use crate::{Clock, Result};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

/// A watcher that falls further behind learns only that it has missed something.
const KEPT_CHANGES: usize = 512;

/// Keeps events in memory, for tests. Clones share their contents, as processes share a database.
///
/// Its reads look at every row, so it suits thousands of events and not millions.
#[derive(Clone)]
pub struct MemoryEventStore {
    pub(crate) tables: Tables,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) new_id: IdGenerator,
}

#[derive(Clone)]
pub(crate) struct Tables {
    pub client: Client,
    pub events: Table<StoredEvent>,
    pub deliveries: Table<Row>,
    keys: Table<KeyCounter>,
    timers: Table<(StoredTimer, EventTemplate)>,
    pub schedules: Table<StoredSchedule>,
    pub intake: Table<Document>,
    firing: Table<FiringLeases>,
    replays: Table<ReplayCursor>,
    /// Each event type, with the time of its latest purged event.
    purged: Table<(String, Timestamp)>,
    key_cursor: Table<String>,
    /// Each with the time at which it was last known to be in use.
    lineages: Table<(SharedLineage, Timestamp)>,
    erasure_notes: Table<ErasureNotes>,
    limits: Table<(String, LimitRecord)>,
    subscriptions: Table<Subscription>,
    workers: HeartbeatTable<BusStatus>,
    retention: Table<EventRetention>,
    /// A new delivery, or else the subscriber of one that has come due by an operator's hand.
    delivery_changes: broadcast::Sender<Result<Box<Row>, String>>,
    intake_changes: broadcast::Sender<()>,
    intake_inserts: Arc<AtomicU32>,
}

impl Store<MemorySession> for Tables {}

/// The id of the row in a table that has only one.
const ONLY: &str = "";

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

impl MemoryEventStore {
    /// An empty store that follows the system's clock.
    pub fn new() -> Self {
        let client = Client::default();
        let server = &client.server;
        let tables = Tables {
            events: server.table(|_| false),
            deliveries: server.table(|row| row.state.is_finished()),
            keys: server.table(|_| false),
            timers: server.table(|_| false),
            schedules: server.table(|_| false),
            intake: server.table(|_| false),
            firing: server.table(|_| false),
            replays: server.table(|_| false),
            purged: server.table(|_| false),
            key_cursor: server.table(|_| false),
            lineages: server.table(|_| false),
            erasure_notes: server.table(|_| false),
            limits: server.table(|_| false),
            subscriptions: server.table(|_| false),
            workers: server.table(|_| false),
            retention: server.table(|_| false),
            delivery_changes: broadcast::Sender::new(KEPT_CHANGES),
            intake_changes: broadcast::Sender::new(1),
            intake_inserts: Arc::default(),
            client,
        };
        Self { tables, clock: Arc::new(SystemClock), new_id: uuid_v7() }
    }

    /// Follows `clock` instead.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    pub(crate) fn backend(self) -> Backend<MemorySession> {
        let client = self.tables.client.clone();
        let transactor = |starter| Arc::new(MemoryTransactor { client: client.clone(), starter });
        Backend {
            limits: Arc::new(LimitTable { client: client.clone(), limits: self.tables.limits }),
            store: Arc::new(self.tables),
            clock: client.time_source(self.clock),
            business: transactor(Starter::Business),
            own: transactor(Starter::Bus),
            guarded: transactor(Starter::Guard),
            renewals: transactor(Starter::Bus),
            pool: None,
            new_id: self.new_id,
            sealer: Arc::default(),
            home: super::Home::Memory(Default::default()),
        }
    }
}

impl Default for MemoryEventStore {
    fn default() -> Self {
        Self::new()
    }
}

impl EventStore for MemoryEventStore {
    type Session = MemorySession;
}

impl super::Connect<MemorySession> for MemoryEventStore {
    fn connect(self) -> BoxFuture<'static, Result<Backend<MemorySession>>> {
        Box::pin(std::future::ready(Ok(self.backend())))
    }
}

opaque_debug!(MemoryEventStore);
