//! A bus that a test drives step by step.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use mongodb::{ClientSession, Database};
use tokio::sync::RwLock;

use super::faults::Faulty;
use super::{ManualClock, MemoryEventStore, MemorySession, TestDatabase};
use crate::bus::Firer;
use crate::common::event::names_of;
use crate::common::payload;
use crate::store::{Backend, StoredEvent};
use crate::worker::Timing;
use crate::{
    AnySubscriber, Clock, Event, EventStore, MongoEventStore, RelayBus, Report, Result, Schedule,
    Worker,
};

/// How many events a failed assertion shows.
const EVENTS_SHOWN: usize = 20;

/// Any subscriber whose session is the kit's. Every such subscriber implements this trait, which
/// exists so that the compiler can say what to do about one that does not fit.
#[diagnostic::on_unimplemented(
    message = "this subscriber does not fit this test kit",
    label = "its transactions are of another store than the kit's",
    note = "a handler that takes `&mut Tx` or uses MongoDB needs `TestBus::mongo().await?`",
    note = "to run it on `TestBus::memory()`, make it generic over the session, as in `&mut Tx<S>`"
)]
pub trait FitsKit<S: Send + 'static> {
    /// The subscriber, as a worker takes it.
    fn into_subscriber(self) -> AnySubscriber<S>;
}

#[diagnostic::do_not_recommend]
impl<S: Send + 'static, T: Into<AnySubscriber<S>>> FitsKit<S> for T {
    fn into_subscriber(self) -> AnySubscriber<S> {
        self.into()
    }
}

/// A bus on a [`ManualClock`], whose subscribers run only when the test says so.
pub struct TestBus<S = MemorySession> {
    bus: RelayBus<S>,
    clock: ManualClock,
    worker: RwLock<Worker>,
    failing_commits: Arc<AtomicU32>,
    /// The database of the store, if the kit created it. It is dropped with the kit.
    database: Option<TestDatabase>,
}

impl TestBus {
    /// A bus in memory.
    pub fn memory() -> Self {
        Self::on(MemoryEventStore::new().backend(), ManualClock::new())
    }
}

#[cfg(feature = "mail")]
impl TestBus {
    /// Begins an outbox in memory, on the kit's clock. [Add](Self::add) its worker to send.
    pub fn outbox(&self) -> crate::mail::OutboxBuilder<MemorySession> {
        let store = super::MemoryOutbox::new().clock(self.clock.clone());
        if let crate::store::Home::Memory(outboxes) = &self.bus.backend().home {
            crate::common::task::lock(outboxes).push(Box::new(store.clone()));
        }
        crate::mail::Outbox::builder(store)
    }
}

impl TestBus<ClientSession> {
    /// A bus in a [`TestDatabase`], for handlers that use their session.
    ///
    /// A transactional handler, or the closure of a transaction, panics if it writes through that database's
    /// client without `tx.session()`. To write outside the transaction on purpose, spawn a task.
    pub async fn mongo() -> Result<Self> {
        let database = TestDatabase::refusing_stray_writes().await?;
        let kit = Self::new(MongoEventStore::new(&database), ManualClock::new()).await?;
        Ok(Self { database: Some(database), ..kit })
    }

    /// Begins an outbox in the kit's database, on its clock. [Add](Self::add) its worker to send.
    ///
    /// # Panics
    /// As [`database`](Self::database) does.
    #[cfg(feature = "mail")]
    pub fn outbox(&self) -> crate::mail::OutboxBuilder {
        let store = crate::mail::store::MongoOutbox::new(self.database());
        crate::mail::Outbox::builder(store.clock(self.clock.clone()))
    }

    /// The database that [`mongo`](Self::mongo) made.
    ///
    /// # Panics
    /// If the kit was given its store through [`new`](Self::new).
    pub fn database(&self) -> &Database {
        self.database
            .as_ref()
            .expect("this kit was given its store, so it has no database of its own")
    }
}

impl<S: Send + 'static> TestBus<S> {
    /// A bus on a store of your own, which is made to follow `clock`.
    pub async fn new(store: impl EventStore<Session = S>, clock: ManualClock) -> Result<Self> {
        Ok(Self::on(store.connect().await?, clock))
    }

    fn on(mut backend: Backend<S>, clock: ManualClock) -> Self {
        let failing_commits = Arc::<AtomicU32>::default();
        for transactor in [&mut backend.business, &mut backend.own, &mut backend.guarded] {
            *transactor =
                Arc::new(Faulty { real: transactor.clone(), failures: failing_commits.clone() });
        }
        backend.clock = Arc::new(Arc::new(clock.clone()) as Arc<dyn Clock>);
        let bus = RelayBus::on(backend);
        let worker = RwLock::new(Worker::new(Firer::all(&bus, Timing::default())));
        Self { bus, clock, worker, failing_commits, database: None }
    }

    /// The bus, to hand to the code under test.
    pub fn bus(&self) -> &RelayBus<S> {
        &self.bus
    }

    /// The bus's clock.
    pub fn clock(&self) -> &ManualClock {
        &self.clock
    }

    /// Registers a subscriber, for [`drain`](Self::drain) to run.
    ///
    /// One whose handlers use MongoDB does not compile on the kit in memory:
    ///
    /// ```compile_fail,E0277
    /// # async fn test() {
    /// let on_mongodb: relaybus::TxSubscriber<()> = relaybus::TxSubscriber::new("totals", ());
    /// relaybus::testing::TestBus::memory().subscribe(on_mongodb).await;
    /// # }
    /// ```
    pub async fn subscribe(&self, subscriber: impl FitsKit<S>) -> Result<()> {
        self.add(self.bus.worker().subscribe(subscriber.into_subscriber()).register().await?).await;
        Ok(())
    }

    /// Declares a schedule, for [`drain`](Self::drain) to fire.
    pub async fn schedule(&self, schedule: Schedule) -> Result<()> {
        self.add(self.bus.worker().schedule(schedule).register().await?).await;
        Ok(())
    }

    /// Adds any worker, such as a mail worker, for [`drain`](Self::drain) to run.
    pub async fn add(&self, worker: impl Into<Worker>) {
        let mut all = self.worker.write().await;
        *all = std::mem::replace(&mut *all, Worker::new(Vec::new())).and(worker);
    }

    /// Runs everything that is due, and whatever that gives rise to. Retries, delays, timers and
    /// schedules wait for the clock.
    ///
    /// # Panics
    /// If a handler or a hook has panicked, so that a failed assertion in one fails the test.
    pub async fn drain(&self) -> Result<Report> {
        match self.worker.read().await.drain_noting_panic().await {
            (_, Some(text)) => panic!("a handler panicked: {text}"),
            (report, None) => report,
        }
    }

    /// Like [`drain`](Self::drain), but a panic counts as a failed attempt, as it does in
    /// production.
    pub async fn drain_allowing_panics(&self) -> Result<Report> {
        self.worker.read().await.drain().await
    }

    /// Makes the bus's next `count` commits roll back with a transient error.
    pub fn fail_next_commits(&self, count: u32) {
        self.failing_commits.store(count, Ordering::Release);
    }

    /// The committed events of type `E` that are not cancelled, erased or purged. Those of one key are
    /// in order.
    ///
    /// # Panics
    /// If the store cannot be read, or one of them does not decode.
    pub async fn published<E: Event>(&self) -> Vec<E> {
        of_type(&self.events().await).collect()
    }

    /// Asserts that exactly one [published](Self::published) event of type `E` matches.
    pub async fn assert_published_once<E: Event>(&self, matches: impl Fn(&E) -> bool) {
        self.assert_count(1, matches).await;
    }

    /// Asserts that no [published](Self::published) event of type `E` matches.
    pub async fn assert_not_published<E: Event>(&self, matches: impl Fn(&E) -> bool) {
        self.assert_count(0, matches).await;
    }

    async fn assert_count<E: Event>(&self, expected: usize, matches: impl Fn(&E) -> bool) {
        let events = self.events().await;
        let found = of_type(&events).filter(matches).count();
        let show = |event: &StoredEvent| format!("\n  {} {:.200}", event.event_type, event.payload);
        assert!(
            found == expected,
            "expected {expected} matching `{}`, but found {found} among {} published events:{}",
            E::NAME,
            events.len(),
            String::from_iter(events.iter().take(EVENTS_SHOWN).map(show)),
        );
    }

    async fn events(&self) -> Vec<StoredEvent> {
        let read = async {
            let store = self.bus.store();
            let mut session = self.bus.session().await?;
            let conn = &mut session.conn()?;
            let all = store.search(conn, &crate::store::EventQuery::latest(usize::MAX)).await?;
            let mut events = store
                .events(conn, &Vec::from_iter(all.iter().map(|event| event.id.as_str())))
                .await?;
            for event in &mut events {
                self.bus.sealer().open_event(event).await?;
            }
            Ok::<_, crate::Error>(events)
        };
        let mut events =
            read.await.unwrap_or_else(|error| panic!("cannot read the events: {error}"));
        events.retain(|event| !event.cancelled && !event.is_erased());
        events.sort_by(|a, b| (a.at, a.sequence, &a.id).cmp(&(b.at, b.sequence, &b.id)));
        events
    }
}

fn of_type<E: Event>(events: &[StoredEvent]) -> impl Iterator<Item = E> {
    let named = events.iter().filter(|event| names_of::<E>().any(|name| name == event.event_type));
    named.map(|event| {
        let decoded = payload::decode_for_handler(&event.payload);
        decoded
            .unwrap_or_else(|problem| panic!("a stored `{}` does not decode: {problem}", E::NAME))
    })
}

opaque_debug!(TestBus<S>);
