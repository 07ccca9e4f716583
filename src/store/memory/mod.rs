//! A store in memory, for tests. Its transactions roll back and conflict as MongoDB's do.

mod deliveries;
mod events;
mod history;
mod intake;
mod limits;
mod put_off;
mod registry;
mod session;
mod table;
mod timers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use futures::future::BoxFuture;

pub use self::session::MemorySession;
use self::session::MemoryTransactor;
pub(crate) use self::table::Table;
use super::{
    Backend, EventStore, EventTemplate, FiringLease, KeyCounter, LimitRecord, ReplayMark,
    RetentionSetting, Row, StoredEvent, StoredSchedule, StoredTimer, Subscription, WorkerHeartbeat,
    uuid_v7,
};
use crate::common::clock::Timestamp;
use crate::{Clock, Result};

/// Keeps events in memory, for tests. Clones share their contents, as processes share a database.
///
/// Its reads look at every row, so it suits thousands of events and not millions.
#[derive(Clone)]
pub struct MemoryEventStore {
    tables: Arc<Tables>,
    clock: Arc<dyn Clock>,
}

#[derive(Default)]
struct Tables {
    events: Table<StoredEvent>,
    deliveries: Table<Row>,
    keys: Table<KeyCounter>,
    timers: Table<(StoredTimer, EventTemplate)>,
    schedules: Table<StoredSchedule>,
    firing: Mutex<Option<FiringLease>>,
    replays: Table<ReplayMark>,
    purged: Table<Timestamp>,
    /// By subscriber and tenant.
    limits: Mutex<BTreeMap<(String, String), LimitRecord>>,
    subscriptions: Mutex<Vec<Subscription>>,
    workers: Mutex<Vec<WorkerHeartbeat>>,
    retention: Mutex<BTreeMap<String, RetentionSetting>>,
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> SystemTime {
        SystemTime::now()
    }
}

impl MemoryEventStore {
    /// An empty store that follows the system's clock.
    pub fn new() -> Self {
        Self { tables: Arc::default(), clock: Arc::new(SystemClock) }
    }

    /// Follows `clock` instead.
    #[must_use]
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Arc::new(clock), ..self }
    }

    pub(crate) fn backend(self) -> Backend<MemorySession> {
        let transactor = Arc::new(MemoryTransactor { is_guarded: false });
        Backend {
            store: self.tables,
            clock: Arc::new(self.clock),
            business: transactor.clone(),
            own: transactor.clone(),
            guarded: Arc::new(MemoryTransactor { is_guarded: true }),
            renewals: transactor,
            pool: None,
            new_id: uuid_v7(),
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

    fn connect(self) -> BoxFuture<'static, Result<Backend<MemorySession>>> {
        Box::pin(std::future::ready(Ok(self.backend())))
    }
}

opaque_debug!(MemoryEventStore);
