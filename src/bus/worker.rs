//! Registers subscribers, and puts together the worker that runs them.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use mongodb::ClientSession;
use uuid::Uuid;

use super::consume::{DeliverySource, SharedCalls, Takeover};
use super::fire::{Declarer, Firer, declared_terms};
use super::heartbeat::{BusHeartbeats, Observed};
use super::registration::Registration;
use super::{AnySubscriber, RelayBus, Retention, Schedule};
use crate::common::task::program;
use crate::store::{News, ReplayGate, Subscription};
use crate::worker::{
    Chore, ChoreFn, GAUGE_COUNT_LIMIT, LeaseLoop, Source, SourceSettings, Timing, chore,
    worker_settings,
};
use crate::{CancellationToken, Error, Result, Worker, limits};

/// Collects a process's subscribers. See [`RelayBus::worker`].
#[must_use]
pub struct WorkerBuilder<S: Send + 'static = ClientSession> {
    bus: RelayBus<S>,
    subscribers: Vec<AnySubscriber<S>>,
    schedules: Vec<Schedule>,
    program: String,
    timing: Timing,
    change_stream: bool,
    retention: Retention,
    purges: bool,
    purge_interval: Duration,
}

impl<S: Send + 'static> RelayBus<S> {
    /// Begins a worker. Any number of processes may run the same subscribers.
    ///
    /// ```no_run
    /// # async fn run(bus: relaybus::RelayBus, printer: relaybus::Subscriber<()>) -> relaybus::Result<()> {
    /// let worker = bus.worker().subscribe(printer).register().await?;
    /// worker.run_until(tokio::signal::ctrl_c()).await?;
    /// # Ok(()) }
    /// ```
    pub fn worker(&self) -> WorkerBuilder<S> {
        WorkerBuilder {
            bus: self.clone(),
            subscribers: Vec::new(),
            schedules: Vec::new(),
            program: program::name(),
            timing: Timing::default(),
            change_stream: true,
            retention: Retention::default(),
            purges: true,
            purge_interval: Duration::from_secs(600),
        }
    }

    async fn watch(&self, stop: CancellationToken) -> Result<()> {
        let Some(_turn) = stop.run_until_cancelled(self.0.watching.lock()).await else {
            return Ok(());
        };
        let watched = self.store().watch(&|news| self.0.wakes.tell(news), stop).await;
        self.0.wakes.stream.send_replace(None);
        // Scan everywhere, since publishers in this process sent no hints while the stream was
        // open.
        self.0.wakes.tell(News::Anywhere);
        watched
    }

    async fn watch_intake(&self, stop: CancellationToken) -> Result<()> {
        let turn = async {
            self.0.wakes.intake_in_use.cancelled().await;
            self.0.watching_intake.lock().await
        };
        let Some(_turn) = stop.run_until_cancelled(turn).await else { return Ok(()) };
        self.store().watch_intake(&|news| self.0.wakes.tell(news), stop).await
    }

    async fn purge_routinely(&self, retention: &Retention) -> Result<()> {
        let operator = self.operator();
        let mut purge = operator.purge(retention.clone());
        purge.is_routine = true;
        if purge.await?.awaits_retention {
            tracing::warn!(
                "nothing is purged, since the store has no retention yet; give a worker one, or \
                 set it with `relaybus retention`"
            );
        }
        Ok(())
    }
}

impl<S: Send + 'static> WorkerBuilder<S> {
    /// Adds a subscriber.
    pub fn subscribe(mut self, subscriber: impl Into<AnySubscriber<S>>) -> Self {
        self.subscribers.push(subscriber.into());
        self
    }

    /// Declares a schedule, which registering stores. Any worker of the bus then fires it.
    ///
    /// Changed terms take effect at once, and a process with the earlier ones changes nothing while
    /// a worker with the later ones runs. A schedule that no code declares any more goes on until
    /// it is [removed](crate::Operator::remove_schedule).
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.schedules.push(schedule);
        self
    }

    worker_settings!();

    /// What operators know this service as. The default is the name of its executable. If programs
    /// of different names run one subscriber, the log and `relaybus doctor` say so.
    pub fn program(self, name: impl Into<String>) -> Self {
        Self { program: name.into(), ..self }
    }

    /// How long finished work is kept. Registering stores it, and every process obeys it from then
    /// on. Where services set different ones, the longest counts.
    pub fn retention(self, retention: Retention) -> Self {
        Self { retention, ..self }
    }

    /// How often this worker purges. The default is 10 minutes.
    pub fn purge_interval(self, purge_interval: Duration) -> Self {
        Self { purge_interval, ..self }
    }

    /// Leaves purging to others.
    pub fn without_purge(self) -> Self {
        Self { purges: false, ..self }
    }

    /// Stores the subscriptions. Every event published after this returns reaches them, from any
    /// process, whether or not the worker is running. On MongoDB it takes half a second.
    ///
    /// It only ever adds event types, so a rolling deploy drops nothing.
    pub async fn register(self) -> Result<Worker> {
        self.check()?;
        let Self { bus, subscribers, program, timing, retention, .. } = self;
        let declarations = declared_terms(self.schedules)?;
        let now = bus.backend().clock.synced().await?;
        let subscriptions: Vec<_> = (subscribers.iter())
            .map(|subscriber| Subscription {
                id: subscriber.policy.id.to_string(),
                types: subscriber.types.clone(),
                hold_key_when_dead: subscriber.policy.hold_key_when_dead,
                registered_at: now,
                gate: subscriber.policy.with_history.then_some(ReplayGate { at: now, plan: None }),
                by_tenant: subscriber.policy.is_fair
                    || subscriber.policy.rates.each_tenant.is_some(),
                rates: subscriber.policy.rates,
                ..Subscription::default()
            })
            .collect();
        let registration = Registration {
            bus: bus.clone(),
            subscriptions,
            retention: retention.clone(),
            program: program.clone(),
        };
        let monitor = registration.store().await?;
        // Declare the schedules after the subscriptions are stored, so that the subscribers get the
        // first tick.
        let declarer = Declarer::register(&bus, timing, declarations).await?;
        let worker = Uuid::now_v7();
        let mut parts = bus.history_waits(&subscribers).await?;
        let mut observed = Vec::new();
        let mut sources = Vec::new();
        let shared = SharedCalls::new(&bus, &subscribers, timing).await?;
        for subscriber in subscribers {
            let types = subscriber.types.clone();
            let source = DeliverySource::new(&bus, subscriber, timing, worker, &shared).await?;
            let SourceSettings { name, meter, downstream, .. } = source.settings();
            let (meter, downstream) = (meter.clone(), downstream.clone());
            observed.push(Observed { id: name.clone(), types, meter, downstream });
            parts.extend(source.hook_runner());
            sources.push(Arc::new(source));
        }
        if !sources.is_empty() {
            let ids = sources.iter().map(|source| source.settings().name.clone()).collect();
            parts.push(Arc::new(LeaseLoop(sources)));
            parts.push(Arc::new(Takeover::new(&bus, &shared, ids)));
            let watch = Chore::Watch(|bus: &RelayBus<S>, stop| bus.watch(stop).boxed());
            parts.extend(self.change_stream.then(|| chore(bus.clone(), watch)));
        }
        if self.change_stream {
            parts
                .push(chore(bus.clone(), Chore::Watch(|bus, stop| bus.watch_intake(stop).boxed())));
        }
        if self.purges {
            let work: ChoreFn<(RelayBus<S>, _), _> =
                |(bus, kept)| bus.purge_routinely(kept).boxed();
            let purge = Chore::Periodic { step: "purge", interval: self.purge_interval, work };
            parts.push(chore((bus.clone(), retention.as_stored()), purge));
        }
        let reader = (bus.operator().count_up_to(GAUGE_COUNT_LIMIT), worker.to_string());
        parts.extend([
            monitor,
            chore(reader, Chore::Gauges(|(operator, own)| operator.gauge_values(own).boxed())),
            chore(bus.clone(), Chore::Ping("worker".into(), |bus| bus.ping().boxed())),
        ]);
        parts.extend(Firer::all(&bus, timing).into_iter().chain(declarer));
        parts.push(Arc::new(BusHeartbeats::new(bus, worker, program, observed, timing.lease)));
        Ok(Worker::new(parts))
    }

    fn check(&self) -> Result<()> {
        self.bus.sealer().sealing_cipher()?;
        self.timing.check()?;
        limits::check_id("program name", &self.program, limits::ID_BYTES)?;
        limits::check_wait("purge interval", self.purge_interval)?;
        self.retention.check()?;
        for (position, subscriber) in self.subscribers.iter().enumerate() {
            subscriber.check(self.timing)?;
            let id = &subscriber.policy.id;
            if self.subscribers[..position].iter().any(|other| other.policy.id == *id) {
                let problem = format!("`{id}` is subscribed twice; give each subscriber its own");
                return Err(Error::invalid("subscriber id", problem));
            }
        }
        Ok(())
    }
}

opaque_debug!(WorkerBuilder<S> where S: Send + 'static);
