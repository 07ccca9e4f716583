//! Where events and deliveries are kept: every query about them, and no policy.
//!
//! A store offers a few reads, and one guarded write, [`Change`]. The protocols that provide the
//! guarantees are written once, in `bus`, on top of these. So the memory store and the MongoDB
//! store run under exactly the same protocol code.

mod arrival;
mod change;
mod document_id;
mod due;
mod intake;
mod limits;
#[cfg(feature = "testing")]
pub(crate) mod memory;
mod model;
pub(crate) mod mongo;
mod personal;
mod put_off;
mod query;
mod registry;
mod retention;
mod sealer;
mod timers;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

pub(crate) use self::change::{Change, DeadEnd, Effect, FinalState, FreedKeys, Guard};
pub(crate) use self::document_id::DocumentId;
pub(crate) use self::due::{
    DueItem, DueOrder, DueQueries, DueQuery, FiringLease, FiringLeases, Gap, LeaseRequest, Moment,
    Origin,
};
pub(crate) use self::intake::{
    ArrivalQuery, ArrivedEvent, IntakeCounts, IntakeDocument, IntakeQueries, SetAsideQuery,
    StoredSetAside,
};
pub(crate) use self::limits::{
    LimitQueries, LimitRecord, StartBooking, TenantChange, TenantPause, WHOLE,
};
pub use self::model::DeliveryState;
pub(crate) use self::model::{
    DeliveryLane, ErasedPart, Hint, KeyCounter, LeaseMark, Replayed, Route, Row, StoredEvent,
    Target, header_bytes, subscriber_of,
};
pub(crate) use self::personal::{
    ErasureNote, ErasureNotes, Owner, PersonalDataQueries, WaitingItem,
};
pub(crate) use self::put_off::{PutOff, PutOffCause, PutOffQuery};
pub(crate) use self::query::{
    EXACT_PREFIXES, EventPlace, EventQuery, Listing, PAYLOADS_AT_ONCE, RoutePage, RowKind, Scan,
    Soonest, TenantScan, UpTo,
};
pub(crate) use self::registry::{
    Amendment, BusHeartbeat, BusStatus, DownstreamOutage, HandlerPause, Pause, Rates, ReplayCursor,
    ReplayGate, ReplayPlan, Served, Subscription,
};
pub(crate) use self::retention::{EventPeriods, EventRetention};
pub(crate) use self::sealer::{Cipher, Sealer, Sealing, Unopened};
pub use self::timers::Missed;
pub(crate) use self::timers::{
    EventTemplate, Recurrence, ScheduleTerms, StoredSchedule, StoredTimer, TickTimes, TimerId,
    TimerQueries, TimerQuery,
};
use crate::Result;
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::session::{Conn, Transactor};
use crate::worker::ConnectionPool;

/// A place for events: [`MongoEventStore`](crate::MongoEventStore), or the memory store of the
/// test kit. It cannot be implemented outside this crate.
pub trait EventStore: Connect<<Self as EventStore>::Session> {
    /// What a transaction's own writes go through.
    type Session: Send + 'static;
}

/// This trait has no name outside the crate, which seals [`EventStore`].
pub trait Connect<S>: Send + 'static {
    fn connect(self) -> BoxFuture<'static, Result<Backend<S>>>;
}

/// Where there may be new work.
pub(crate) enum News<'a> {
    /// A change stream has opened, and any earlier change may have been missed. A stream that
    /// `is_prompt` reports a change within milliseconds.
    Opened {
        is_prompt: bool,
    },
    Inserted(Box<Row>),
    Subscriber(&'a str),
    Intake,
    Anywhere,
}

pub(crate) type Wake<'w> = &'w (dyn for<'a> Fn(News<'a>) + Sync);

/// How old a publisher's copy of the subscriptions may be. Every process that shares a database must agree on
/// this, so it is no setting.
const STALENESS: Duration = Duration::from_millis(500);

pub(crate) type IdGenerator = Arc<dyn Fn() -> String + Send + Sync>;

/// A connected store.
pub struct Backend<S> {
    pub(crate) store: Arc<dyn Store<S>>,
    pub(crate) limits: Arc<dyn LimitQueries<S>>,
    pub(crate) clock: Arc<dyn TimeSource>,
    /// For `RelayBus::transaction`, with the user's options.
    pub(crate) business: Arc<dyn Transactor<S>>,
    /// For everything that the crate does by itself.
    pub(crate) own: Arc<dyn Transactor<S>>,
    /// For a handler's transaction that the handler must not commit, because the crate still has
    /// writes to add or because other handlers share it. Only the crate can commit it.
    pub(crate) guarded: Arc<dyn Transactor<S>>,
    /// For lease renewals, which may have connections of their own.
    pub(crate) renewals: Arc<dyn Transactor<S>>,
    /// The connections that handlers share with the crate, if there is a limit to them.
    pub(crate) pool: Option<Arc<dyn ConnectionPool>>,
    pub(crate) new_id: IdGenerator,
    pub(crate) sealer: Arc<Sealer>,
    pub(crate) home: Home,
}

/// Where a bus is, so that its erasures can find the outboxes beside it.
pub(crate) enum Home {
    Mongo {
        db: mongodb::Database,
        prefix: String,
    },
    /// With the stores of the outboxes that a test kit has made.
    #[cfg(feature = "testing")]
    Memory(
        #[cfg_attr(not(feature = "mail"), expect(dead_code))]
        std::sync::Mutex<Vec<Box<dyn std::any::Any + Send>>>,
    ),
}

impl Home {
    /// A name that distinguishes this bus from others. An outbox with the same database and prefix
    /// has the same location.
    #[cfg(feature = "mail")]
    pub fn location(&self) -> String {
        match self {
            Self::Mongo { db, prefix } => crate::mongo::outboxes::location(db, prefix),
            #[cfg(feature = "testing")]
            Self::Memory(_) => "memory-bus".into(),
        }
    }
}

opaque_debug!(Backend<S>);

pub(crate) fn uuid_v7() -> IdGenerator {
    Arc::new(|| Uuid::now_v7().to_string())
}

pub(crate) trait Store<S>:
    EventQueries<S>
    + DeliveryQueries<S>
    + HistoryQueries<S>
    + DueQueries<S>
    + TimerQueries<S>
    + IntakeQueries<S>
    + PersonalDataQueries<S>
    + RegistryQueries
{
}

/// The events themselves.
#[async_trait]
pub(crate) trait EventQueries<S>: Send + Sync + 'static {
    /// Reserves the next `count` sequence numbers of each key, and returns each key's counter,
    /// which holds the last of them. Transactions that advance the same key conflict, which makes
    /// sequence order equal commit order.
    async fn advance_keys(
        &self,
        conn: &mut Conn<'_, S>,
        counts: &[(&str, i64)],
        now: Timestamp,
    ) -> Result<Vec<KeyCounter>>;

    /// Conflicts with every transaction that publishes to the key.
    async fn touch_key(&self, conn: &mut Conn<'_, S>, key: &str) -> Result<()>;

    async fn insert(
        &self,
        conn: &mut Conn<'_, S>,
        events: &[StoredEvent],
        rows: &[Row],
    ) -> Result<()>;

    /// Those of the events that exist, in any order.
    async fn events(&self, conn: &mut Conn<'_, S>, ids: &[&str]) -> Result<Vec<StoredEvent>>;

    /// Like [`events`](Self::events), for a handler. The lists of subscribers may be left out,
    /// since each can have hundreds of entries.
    async fn contents(&self, conn: &mut Conn<'_, S>, ids: &[&str]) -> Result<Vec<StoredEvent>>;

    /// Like [`contents`](Self::contents), but the payloads and headers may be left out too.
    async fn envelopes_of(&self, conn: &mut Conn<'_, S>, ids: &[&str]) -> Result<Vec<StoredEvent>>;

    async fn mark_cancelled(&self, conn: &mut Conn<'_, S>, id: &str, now: Timestamp) -> Result<()>;

    /// Stores the payload, the headers and any mark of erasure of each event in place of its former ones.
    async fn store_contents(&self, conn: &mut Conn<'_, S>, events: &[StoredEvent]) -> Result<()>;

    /// One type's events whose `quiet_since` is at or before `cutoff`, ordered by that time and their id,
    /// without their payloads.
    async fn quiet_events(
        &self,
        conn: &mut Conn<'_, S>,
        event_type: &str,
        cutoff: Timestamp,
        after: Option<(Timestamp, &str)>,
        limit: usize,
    ) -> Result<Vec<StoredEvent>>;

    async fn set_quiet_since(
        &self,
        conn: &mut Conn<'_, S>,
        times: &[(&str, Timestamp)],
    ) -> Result<()>;

    async fn delete(&self, conn: &mut Conn<'_, S>, events: &[&str], rows: &[Target]) -> Result<()>;
}

/// Queries about deliveries, of which there is one row for each event and subscriber. Only `list`
/// and `full_rows` are sure to return a row's failures.
#[async_trait]
pub(crate) trait DeliveryQueries<S>: Send + Sync + 'static {
    /// Applies each change to those of its targets that pass its guard, and returns how many
    /// passed. Outside a transaction, each row is changed independently and durably, so some rows
    /// may have changed even if the call fails.
    async fn apply(
        &self,
        conn: &mut Conn<'_, S>,
        changes: &[Change],
        now: Timestamp,
    ) -> Result<usize>;

    async fn rows(&self, conn: &mut Conn<'_, S>, targets: &[Target]) -> Result<Vec<Row>>;

    async fn full_rows(&self, conn: &mut Conn<'_, S>, targets: &[Target]) -> Result<Vec<Row>>;

    /// Rows of the ready lane, soonest due first.
    async fn scan(&self, conn: &mut Conn<'_, S>, scan: &Scan<'_>) -> Result<Vec<Row>>;

    /// Rows of tenants' lanes, by tenant, and soonest due first for each.
    async fn scan_tenants(&self, conn: &mut Conn<'_, S>, scan: &TenantScan<'_>)
    -> Result<Vec<Row>>;

    /// The unfinished row with the lowest sequence of each key that has one. It may leave out a head
    /// that lies beyond its key's bound.
    async fn heads(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>>;

    /// For the key of each of `heads`, its first unfinished rows in order: at most `span`, and at
    /// least one. The whole result may be empty if some key has a row before its supposed head.
    async fn prefixes(
        &self,
        conn: &mut Conn<'_, S>,
        heads: &[&Row],
        span: usize,
    ) -> Result<Vec<Row>>;

    /// The unfinished rows that any of these subscribers has of these keys, by subscriber, route and sequence.
    async fn open_rows(
        &self,
        conn: &mut Conn<'_, S>,
        subscribers: &[&str],
        routes: &[&Route],
        limit: usize,
    ) -> Result<Vec<Row>>;

    /// The first pending row of each route after the given one, for up to `limit` routes. Its cost does
    /// not grow with their backlogs.
    async fn first_pending(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        after: Option<&Route>,
        limit: usize,
    ) -> Result<RoutePage>;

    /// Finds up to `limit` rows of the `row_kind` kind among these subscribers, and returns the
    /// subscriber of each row.
    async fn subscribers_with(
        &self,
        conn: &mut Conn<'_, S>,
        subscribers: &[String],
        row_kind: RowKind<'_>,
        limit: usize,
    ) -> Result<Vec<String>>;

    /// Every leased row of these keys, whether or not its lease has expired.
    async fn leased(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>>;

    /// Leased rows whose lease has expired, in the order of their routes. A group commit relies on
    /// that order: among leases that expire at the same time, it stores its session id only in the
    /// first.
    async fn expired(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Row>>;

    /// The keys of the first so many parked `rows` whose keys come `after` this one, in order.
    async fn parked_routes(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        after: Option<&Route>,
        rows: usize,
    ) -> Result<Vec<Route>>;

    /// The rows that are put off, with their failures, the longest wait first.
    async fn put_off(&self, conn: &mut Conn<'_, S>, query: &PutOffQuery<'_>) -> Result<Vec<Row>>;

    /// Rows in the order of their route and sequence.
    async fn list(&self, conn: &mut Conn<'_, S>, listing: &Listing) -> Result<Vec<Row>>;

    async fn count(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        row_kind: RowKind<'_>,
        limit: u64,
    ) -> Result<u64>;

    /// The earliest due times, with at least one entry for each type that has pending rows. If very
    /// many rows are parked, only a sample of them may be read.
    async fn soonest(&self, conn: &mut Conn<'_, S>, subscriber: &str) -> Result<Vec<Soonest>>;

    /// Counts the first `sample` pending rows by tenant.
    async fn backlogs(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        sample: usize,
    ) -> Result<Vec<(String, u64)>>;

    /// Calls `wake` with each piece of news, until its stream of changes ends or `stop` is cancelled.
    async fn watch(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()>;
}

/// What operators ask about events, and what replays and purges keep.
#[async_trait]
pub(crate) trait HistoryQueries<S>: Send + Sync + 'static {
    /// The events may come without their payloads and headers.
    async fn search(&self, conn: &mut Conn<'_, S>, query: &EventQuery) -> Result<Vec<StoredEvent>>;

    async fn add_subscriber(
        &self,
        conn: &mut Conn<'_, S>,
        events: &[&str],
        subscriber: &str,
    ) -> Result<()>;

    async fn replay_mark(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
    ) -> Result<Option<ReplayCursor>>;

    async fn set_replay_mark(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        mark: &ReplayCursor,
    ) -> Result<()>;

    /// Whether any client has a transaction that has been open for at least `age`. `None` if the
    /// database user may not check that.
    async fn has_transaction_older_than(&self, age: Duration) -> Result<Option<bool>>;

    /// The types that the retained events have, in order.
    async fn event_types(&self, conn: &mut Conn<'_, S>) -> Result<Vec<String>>;

    /// For each event type, the time of its latest purged event. Purges before format 3 did not note
    /// the type, and count under `*`.
    async fn purged_through(&self, conn: &mut Conn<'_, S>) -> Result<Vec<(String, Timestamp)>>;

    async fn note_purged(
        &self,
        conn: &mut Conn<'_, S>,
        event_type: &str,
        through: Timestamp,
    ) -> Result<()>;

    /// Up to `limit` ids of events, in order.
    async fn event_ids(
        &self,
        conn: &mut Conn<'_, S>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>>;

    /// The key after which the workers' next purge looks for idle counters.
    async fn key_cursor(&self, conn: &mut Conn<'_, S>) -> Result<String>;

    async fn set_key_cursor(&self, conn: &mut Conn<'_, S>, after: &str) -> Result<()>;

    /// In the order of their keys.
    async fn counters(
        &self,
        conn: &mut Conn<'_, S>,
        after: &str,
        limit: usize,
    ) -> Result<Vec<KeyCounter>>;

    /// The counters of those of these keys that have one.
    async fn counters_of(&self, conn: &mut Conn<'_, S>, keys: &[&str]) -> Result<Vec<KeyCounter>>;

    /// Events with a key, by key and sequence, from the given pair on. They may come without their
    /// payloads and headers.
    async fn keyed_events(
        &self,
        conn: &mut Conn<'_, S>,
        from: (&str, i64),
        limit: usize,
    ) -> Result<Vec<StoredEvent>>;

    /// Stores each event's sequence in it and in its deliveries.
    async fn renumber(&self, conn: &mut Conn<'_, S>, events: &[StoredEvent]) -> Result<()>;

    /// Deletes the counters whose key has no event and that have not changed since they were read.
    /// Returns how many were deleted.
    async fn delete_unused(&self, conn: &mut Conn<'_, S>, counters: &[KeyCounter]) -> Result<u64>;
}

/// Subscriptions, and the workers that serve them.
#[async_trait]
pub(crate) trait RegistryQueries: Send + Sync + 'static {
    /// How old a publisher's copy of the subscriptions may be. It is part of the stored format.
    fn staleness(&self) -> Duration;

    /// The subscriptions, with every change that was made before the call.
    async fn subscriptions(&self) -> Result<Vec<Subscription>>;

    /// The subscriptions by a plain read, which may be stale after a failover. Use it for
    /// inspection. It also works for a read-only user, and while majority writes are unavailable.
    async fn peek(&self) -> Result<Vec<Subscription>>;

    /// Adds subscribers and their event types, and sets their hold policy and declared rates. It
    /// removes nothing. A gate is stored only with a subscriber that is new.
    async fn register(&self, subscriptions: &[Subscription]) -> Result<()>;

    /// Stores a subscription that has been lost, with its pauses, generation and gate, unless the
    /// subscriber has all of the `lost_types` again or has been removed.
    async fn restore(&self, subscription: &Subscription, lost_types: &[String]) -> Result<()>;

    /// It does nothing if there is no such subscriber.
    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<()>;

    /// Stores a heartbeat, and forgets those that ran out before `now`.
    async fn beat(&self, heartbeat: &BusHeartbeat, now: Timestamp) -> Result<()>;

    /// Notes that these subscribers have a worker.
    async fn note_served(&self, subscribers: &[String], now: Timestamp) -> Result<()>;

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<BusHeartbeat>>;

    /// If the store is sealed, seals its key check again with the current key. From then on, a
    /// process needs that key to connect, and no earlier one.
    async fn renew_key_check(&self) -> Result<()>;

    async fn retention(&self) -> Result<EventRetention>;

    /// Stores the retention if its revision follows the stored one, and says whether it did.
    async fn replace_retention(&self, retention: &EventRetention) -> Result<bool>;
}
