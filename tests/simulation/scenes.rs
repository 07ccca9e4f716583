//! Scenes that are staged by themselves: what seeds have found, since a seed tells another story after every change to
//! the crate, and what would take a real clock long or depend on the machine's speed.

use std::future::pending;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use relaybus::mail::transport::{MemoryTransport, Prepared, SendError, Transport};
use relaybus::mail::{Message, Outbox};
use relaybus::testing::simulation::{Fate, MemoryDatabase, Network, Process};
use relaybus::{
    CancelOutcome, Context, Deliveries, DeliveryState, Draft, Result, Subscriber, TxSubscriber,
    async_trait,
};
use tokio::time::{Instant, sleep};

use crate::app::{Body, Bus, Tx, Typed, mail};
use crate::history::epoch;
use crate::run::seeded;
use crate::world::SimulatedClock;

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// A network without faults. Each way takes the same time, and a script says by how much a request is later.
struct Steady<F>(Duration, F);

/// Delays the first calls of one name, each by so many seconds.
fn delaying(
    slow: &'static str,
    seconds: &'static [u32],
) -> impl Fn(&str) -> Duration + Send + Sync {
    let left = Mutex::new(seconds.iter());
    move |call| {
        (call == slow)
            .then(|| left.lock().unwrap().next())
            .flatten()
            .map_or(Duration::ZERO, |it| *it * SECOND)
    }
}

impl<F: Fn(&str) -> Duration + Send + Sync + 'static> Network for Steady<F> {
    fn fate(&self, call: &'static str) -> Fate {
        Fate { there: self.0 + self.1(call), back: self.0, ..Fate::default() }
    }

    fn hint_delay(&self) -> Option<Duration> {
        Some(self.0)
    }

    fn may_kill_sessions(&self) -> bool {
        true
    }
}

fn database() -> MemoryDatabase {
    MemoryDatabase::new(SimulatedClock(Instant::now(), Arc::default()))
}

fn note() -> Draft {
    Typed::<0>(Body::default()).into()
}

/// Requeues a delayed event that an operator has cancelled. The requeue stalls at its `slow` call, and
/// `meanwhile` runs.
async fn requeue_beside(
    slow: &'static str,
    meanwhile: impl AsyncFnOnce(&Bus) -> Result<()>,
) -> Result<()> {
    let database = database();
    let bus = Bus::new(database.store()).await?;
    let subscriber = Subscriber::new("s", ()).on(async |(), _: Typed<0>, _| Ok(()));
    let _worker = bus.worker().subscribe(subscriber).register().await?;
    bus.transaction(async |tx| tx.publish(note()).id("e").key("k").delay(60 * SECOND).await)
        .await?;
    assert_eq!(bus.operator().cancel(&Deliveries::all()).await?.changed, 1);

    let other =
        Bus::new(database.through(Steady(MILLI, delaying(slow, &[1]))).store()).await?.operator();
    let cancelled = Deliveries::all().state(DeliveryState::Cancelled);
    let in_its_stall = async {
        sleep(SECOND / 2).await;
        meanwhile(&bus).await
    };
    let (requeued, ()) = tokio::try_join!(other.requeue(&cancelled).into_future(), in_its_stall)?;
    assert_eq!((requeued.changed, requeued.skipped), (0, 1));
    assert_eq!(bus.operator().stats("s").await?.cancelled, 1);
    Ok(())
}

#[test]
fn a_requeue_does_not_bring_back_what_is_erased_under_it() -> Result<()> {
    let erase =
        async |bus: &Bus| bus.operator().erase_key("k").await.map(|it| assert_eq!(it.events, 1));
    // Before its transaction has read anything, and before that writes.
    ["heads", "apply"].into_iter().try_for_each(|slow| seeded(1, requeue_beside(slow, erase)))
}

#[test]
fn a_requeue_does_not_bring_back_what_its_publisher_cancels_under_it() -> Result<()> {
    let cancel = async |bus: &Bus| {
        let outcome = bus.transaction(async |tx| tx.cancel("e").await).await;
        outcome.map(|it| assert_eq!(it, CancelOutcome::Cancelled))
    };
    ["heads", "apply"].into_iter().try_for_each(|slow| seeded(1, requeue_beside(slow, cancel)))
}

/// One slot serves one tenant at a time. A claim that booked starts for several would see the same ones lapse
/// in every round.
#[test]
fn tenants_take_turns_at_one_slot_of_a_limited_batch_subscriber() -> Result<()> {
    let scene = async |latency, tenants: usize, is_for_each: bool| {
        let bus = Bus::new(database().through(Steady(latency, delaying("", &[]))).store()).await?;
        let rate = if tenants > 16 { 200 } else { 20 };
        let served = Arc::<Mutex<Vec<String>>>::default();
        let subscriber = TxSubscriber::new("s", served.clone()).fair().concurrency(1);
        let subscriber = match is_for_each {
            true => subscriber.tenant_rate_limit(rate, SECOND),
            false => subscriber.rate_limit(rate, SECOND),
        };
        let subscriber = subscriber.on_batch(
            async |served: Arc<Mutex<Vec<String>>>,
                   events: Vec<(Typed<0>, Context)>,
                   _: &mut Tx| {
                served.lock().unwrap().extend(events[0].1.tenant().map(Into::into));
                Ok(())
            },
        );
        let worker = bus.worker().subscribe(subscriber).register().await?;
        let events =
            Vec::from_iter((0..100 * tenants).map(|n| note().tenant(format!("t{}", n % tenants))));
        bus.transaction(async |tx| tx.publish_all(events).await).await?;
        worker.run_until(sleep(10 * SECOND)).await?;

        let served = served.lock().unwrap().clone();
        let turns = |tenant| served.iter().filter(|it| **it == format!("t{tenant}")).count();
        let turns = Vec::from_iter((0..tenants).map(turns));
        // In a ring that one claim cannot read, a start that lapses costs its tenant a whole round.
        let least = if tenants > 16 { 1 } else { served.len() / tenants / 2 + 1 };
        assert!(turns.iter().all(|count| *count >= least), "{turns:?} at {latency:?}");
        Ok::<_, relaybus::Error>(())
    };
    for latency in [2, 4, 10, 20] {
        seeded(1, scene(latency * MILLI, 6, false))?;
        seeded(1, scene(latency * MILLI, 6, true))?;
    }
    // More deep lanes than one claim reads.
    for tenants in [20, 32] {
        seeded(1, scene(2 * MILLI, tenants, false))?;
    }
    Ok(())
}

#[test]
fn a_clock_that_is_set_ahead_during_a_claim_holds_no_work_up() -> Result<()> {
    seeded(1, async {
        let (database, skew) = (database(), Arc::<AtomicI64>::default());
        let host = Process::new(0, SimulatedClock(Instant::now(), skew.clone()));
        let jump = skew.clone();
        let network = Steady(MILLI, move |call: &str| {
            jump.fetch_max(if call == "limits" { 3_600_000 } else { 0 }, Relaxed);
            Duration::ZERO
        });
        let work = async {
            let bus = Bus::new(database.through(network).store()).await?;
            let subscriber = Subscriber::new("s", ())
                .rate_limit(10, SECOND)
                .on(async |(), _: Typed<0>, _| Ok(()));
            let worker = bus.worker().subscribe(subscriber).register().await?;
            bus.transaction(async |tx| tx.publish_all([note(), note(), note()]).await).await?;
            worker.run_until(sleep(10 * SECOND)).await
        };
        let report = host.run(work).await?;
        assert_eq!((skew.load(Relaxed), report.completed), (3_600_000, 3));
        Ok(())
    })
}

#[test]
fn elections_that_delay_the_measuring_of_the_clock_do_not_set_it_ahead() -> Result<()> {
    for seconds in [&[2, 4, 3], &[3, 3, 4]] {
        seeded(1, async {
            let (started, database) = (Instant::now(), database());
            let network = Steady(MILLI, delaying("hello", seconds));
            let bus = Bus::new(database.through(network).store()).await?;
            bus.transaction(async |tx| tx.publish(note()).id("e").await).await?;
            let published_at = bus.operator().event("e").await?.unwrap().published_at;
            assert!(published_at <= epoch() + started.elapsed());
            assert!(started.elapsed() > 9 * SECOND, "the delays were reached");
            Result::<()>::Ok(())
        })?;
    }
    Ok(())
}

/// The same network, to a server that refuses to kill sessions.
struct WithoutKills<N>(N);

impl<N: Network> Network for WithoutKills<N> {
    fn fate(&self, call: &'static str) -> Fate {
        self.0.fate(call)
    }

    fn hint_delay(&self) -> Option<Duration> {
        self.0.hint_delay()
    }

    fn may_kill_sessions(&self) -> bool {
        false
    }
}

fn host() -> Process {
    Process::new(0, SimulatedClock(Instant::now(), Arc::default()))
}

#[test]
fn where_sessions_cannot_be_killed_a_replay_outlasts_the_transaction_of_a_dead_one() -> Result<()> {
    seeded(1, async {
        let (database, victim) = (database(), host());
        let network = WithoutKills(Steady(MILLI, delaying("", &[])));
        let bus = Bus::new(database.through(network).store()).await?;
        bus.transaction(async |tx| tx.publish_all([note(), note()]).await).await?;
        let subscriber =
            Subscriber::new("s", ()).with_history().on(async |(), _: Typed<0>, _| Ok(()));
        let worker = bus.worker().subscribe(subscriber).register().await?;
        // Or the replay would wait for that transaction as for a slow publisher's.
        sleep(300 * SECOND).await;

        let doomed = victim.clone();
        let dies_in_its_page = Steady(MILLI, move |call: &str| {
            if call == "add_subscriber" {
                doomed.kill();
            }
            Duration::ZERO
        });
        let store = database.through(dies_in_its_page).store();
        tokio::spawn(victim.run(async { Bus::new(store).await?.operator().replay("s").await }));
        sleep(2 * SECOND).await;
        assert_eq!(database.open_transactions().len(), 1);

        let started = Instant::now();
        assert_eq!(bus.operator().replay("s").await?.added, 2);
        assert!(started.elapsed() > 55 * SECOND, "the server's minute was waited for");
        assert_eq!(worker.drain().await?.completed, 2);
        Ok(())
    })
}

struct Unanswered;

#[async_trait]
impl Transport for Unanswered {
    async fn prepare<'a>(&'a self, _: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        pending().await
    }
}

/// Runs a plain subscriber, a transactional one and a mail worker for two leases. Gives how much they have completed.
async fn work_for_two_leases(
    database: MemoryDatabase,
    transport: impl Transport,
    hangs: bool,
) -> Result<u64> {
    const LEASE: Duration = Duration::from_secs(5);
    let database = database.through(Steady(MILLI, delaying("", &[])));
    let plain = Subscriber::new("plain", hangs)
        .on(async |hangs: bool, _: Typed<0>, _| if hangs { pending().await } else { Ok(()) });
    let transactional = TxSubscriber::new("transactional", hangs).on(
        async |hangs: bool, _: Typed<0>, _, _: &mut Tx| {
            if hangs { pending().await } else { Ok(()) }
        },
    );
    let end = sleep(2 * LEASE);
    let bus = Bus::new(database.store()).await?;
    let events = bus.worker().subscribe(plain).subscribe(transactional).lease(LEASE);
    let mail = Outbox::builder(database.outbox()).await?.worker(transport).lease(LEASE);
    Ok(events.register().await?.and(mail).run_until(end).await?.completed)
}

#[test]
fn work_resumes_within_two_leases_of_a_kill_in_an_open_transaction() -> Result<()> {
    let scene = async || {
        let (database, victim) = (database(), host());
        tokio::spawn(victim.clone().run(work_for_two_leases(database.clone(), Unanswered, true)));
        sleep(SECOND).await;
        let bus = Bus::new(database.store()).await?;
        bus.transaction(async |tx| tx.publish(note()).key("k").await).await?;
        let outbox = Outbox::builder(database.outbox()).sender("shop@example.com").await?;
        outbox.send(mail()).await?;
        sleep(SECOND / 10).await;
        victim.kill();
        let running = (bus.operator().stats("plain").await?.running, outbox.stats().await?.running);
        assert_eq!((running, database.open_transactions().len()), ((1, 1), 1));

        assert_eq!(work_for_two_leases(database, MemoryTransport::new(), false).await?, 3);
        Ok(())
    };
    (1..=5).try_for_each(|seed| seeded(seed, scene()))
}
