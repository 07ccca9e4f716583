//! The application: its events, and the subscribers that handle them well or badly.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relaybus::mail::{Mail, Outbox};
use relaybus::testing::MemorySession;
use relaybus::testing::simulation::MemoryDatabase;
use relaybus::{
    AnySubscriber, Context, Draft, Event, Failure, HandlerError, HandlerResult, RelayBus, Retry,
    Subscriber, TxSubscriber,
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::chance::{chance, millis, one_of};
use crate::history::{CallEnd, Deed, Fact, millis_of};
use crate::mix::{Kind, Service};
use crate::world::{Node, World};

pub type Bus = RelayBus<MemorySession>;
pub type Tx = relaybus::Tx<MemorySession>;

/// The earlier version of the program knows only the first two.
pub const TYPES: [&str; 3] = ["note", "tick", "memo"];

/// An event of the type at this position.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub struct Typed<const TYPE: usize>(pub Body);

impl<const TYPE: usize> Event for Typed<TYPE> {
    const NAME: &str = TYPES[TYPE];
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Body {
    pub label: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quirk: Option<Quirk>,
}

/// What an event makes its handlers do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quirk {
    FailsAtFirst,
    FailsForGood,
    Defers,
    PausesTenant,
    Panics,
    IsSlow,
    Hangs,
    KillsProcess,
    /// These are for transactional handlers.
    Publishes,
    SetsTimer,
    CancelsTimer,
}

impl Quirk {
    pub const ALL: &[(u32, Self)] = &[
        (6, Self::FailsAtFirst),
        (6, Self::FailsForGood),
        (2, Self::Defers),
        (1, Self::PausesTenant),
        (1, Self::Panics),
        (3, Self::IsSlow),
        (2, Self::Hangs),
        (1, Self::KillsProcess),
        (6, Self::Publishes),
        (4, Self::SetsTimer),
        (2, Self::CancelsTimer),
    ];

    pub fn is_gentle(self) -> bool {
        !matches!(self, Self::PausesTenant | Self::IsSlow | Self::Hangs | Self::KillsProcess)
    }
}

/// What a handler of a key publishes has the same key, or this before it.
pub const DERIVED: &str = "f-";

/// The field that makes a document of the intake malformed.
pub const MISSPELT: &str = "paylod";

pub const TIMER_NAMES: [&str; 2] = ["remind", "expire"];

/// One subscriber in one process.
#[derive(Clone)]
pub struct Handler {
    pub world: Arc<World>,
    pub node: Arc<Node>,
    pub database: MemoryDatabase,
    pub position: usize,
}

type Events = Vec<(Body, Context)>;

/// Gives any kind of subscriber its settings and its hook.
macro_rules! finish {
    ($handler:expr, $subscriber:expr) => {{
        let (service, mix) = ($handler.service(), &$handler.world.mix);
        let retry = Retry::exponential(Duration::from_millis(50), Duration::from_secs(1));
        let mut it =
            $subscriber.concurrency(service.concurrency).timeout(mix.timeout(service.kind));
        it = it.retry(retry.attempts(service.attempts));
        it = if service.holds_key { it.hold_key_when_dead() } else { it.release_key_when_dead() };
        it = if service.is_fair { it.fair() } else { it };
        it = if service.is_latecomer { it.with_history() } else { it };
        let second = Duration::from_secs(1);
        it = service.rate.into_iter().fold(it, |it, rate| it.rate_limit(rate, second));
        it =
            service.tenant_rate.into_iter().fold(it, |it, rate| it.tenant_rate_limit(rate, second));
        if service.has_hook { it.on_dead_letter(Handler::hook) } else { it.into() }
    }};
}

/// Adds the same handler for each type that a version of the program knows.
macro_rules! each_type {
    ($is_new:expr, $subscriber:expr, $on:ident($handler:ident)) => {{
        let subscriber = $subscriber.$on(Handler::$handler::<0>).$on(Handler::$handler::<1>);
        if $is_new { subscriber.$on(Handler::$handler::<2>) } else { subscriber }
    }};
}

impl Handler {
    pub fn subscriber(
        &self,
        is_new: bool,
        outbox: Option<&Outbox<MemorySession>>,
    ) -> AnySubscriber<MemorySession> {
        let Service { id, kind, batch_size, .. } = *self.service();
        let plain = || Subscriber::new(id, self.clone());
        let transactional = || TxSubscriber::new(id, self.clone());
        match kind {
            Kind::Plain => finish!(self, each_type!(is_new, plain(), on(one))),
            Kind::Batch => {
                finish!(self, each_type!(is_new, plain().batch_size(batch_size), on_batch(many)))
            }
            Kind::Tx => finish!(self, each_type!(is_new, transactional(), on(one_in))),
            Kind::TxBatch => finish!(
                self,
                each_type!(is_new, transactional().batch_size(batch_size), on_batch(many_in))
            ),
            Kind::Mail => finish!(
                self,
                each_type!(is_new, outbox.unwrap().subscriber(id, self.clone()), on_tx(mail))
            ),
        }
    }

    fn service(&self) -> &Service {
        &self.world.mix.services[self.position]
    }

    async fn one<const TYPE: usize>(self, event: Typed<TYPE>, cx: Context) -> HandlerResult {
        self.handle(vec![(event.0, cx)], None).await
    }

    async fn many<const TYPE: usize>(self, events: Vec<(Typed<TYPE>, Context)>) -> HandlerResult {
        self.handle(events.into_iter().map(|(event, cx)| (event.0, cx)).collect(), None).await
    }

    async fn one_in<const TYPE: usize>(
        self,
        event: Typed<TYPE>,
        cx: Context,
        tx: &mut Tx,
    ) -> HandlerResult {
        self.handle(vec![(event.0, cx)], Some(tx)).await
    }

    async fn many_in<const TYPE: usize>(
        self,
        events: Vec<(Typed<TYPE>, Context)>,
        tx: &mut Tx,
    ) -> HandlerResult {
        self.handle(events.into_iter().map(|(event, cx)| (event.0, cx)).collect(), Some(tx)).await
    }

    async fn mail<const TYPE: usize>(
        self,
        event: Typed<TYPE>,
        cx: Context,
        tx: &mut Tx,
    ) -> HandlerResult<Vec<Mail>> {
        let label = event.0.label;
        self.handle(vec![(event.0, cx)], Some(tx)).await?;
        Ok(Vec::from_iter(label.is_multiple_of(3).then(mail)))
    }

    async fn hook(self, _: Failure, cx: Context, tx: &mut Tx) -> HandlerResult {
        let deed = Deed::Hooked { service: self.position, event: cx.event_id().into() };
        self.world.witness(&self.database, tx.session(), deed).await?;
        if !self.world.is_calm() && !self.world.mix.is_gentle {
            sleep(millis(0..=300)).await;
            if chance(0.2) {
                return Err(HandlerError::retry("the hook fails"));
            }
        }
        Ok(())
    }

    async fn handle(&self, events: Events, tx: Option<&mut Tx>) -> HandlerResult {
        if self.node.process.is_dead() {
            return pending().await;
        }
        let named = events.iter().map(|(body, cx)| (cx.event_id().into(), body.label)).collect();
        let (cx, number) = (&events[0].1, self.world.number());
        let mut call = Call { world: &self.world, number, end: CallEnd::Dropped };
        let (service, generation) = (self.position, cx.generation());
        self.world.record(Fact::Call { call: number, service, events: named, generation });
        // It takes note of the request to stop, and does not obey.
        let listen = async {
            cx.cancellation().cancelled().await;
            self.world.record(Fact::AskedToStop { call: number });
            pending().await
        };
        let outcome = tokio::select! {
            biased;
            never = listen => never,
            outcome = self.work(&events, tx, &mut call) => outcome,
        };
        if call.end == CallEnd::Dropped {
            call.end = if outcome.is_ok() { CallEnd::Success } else { CallEnd::Failure };
        }
        outcome
    }

    async fn work(
        &self,
        events: &Events,
        tx: Option<&mut Tx>,
        call: &mut Call<'_>,
    ) -> HandlerResult {
        if let Some(tx) = tx {
            self.write(events, tx).await?;
        }
        if self.world.mix.handler_time > 0 && !self.world.is_calm() {
            sleep(millis(0..=self.world.mix.handler_time)).await;
        }
        if self.position == 0 && self.world.time_until(&self.world.outage_until).is_some() {
            self.world.record(Fact::Outage);
            call.end = CallEnd::PutOff;
            return Err(HandlerError::unavailable("the downstream is away"));
        }
        for (body, cx) in events {
            if let Some(quirk) =
                body.quirk.filter(|_| !(body.label + self.position as u64).is_multiple_of(3))
            {
                let outcome = self.misbehave(quirk, cx).await;
                if outcome.is_err() && matches!(quirk, Quirk::Defers | Quirk::PausesTenant) {
                    call.end = CallEnd::PutOff;
                }
                outcome?;
            }
        }
        Ok(())
    }

    async fn misbehave(&self, quirk: Quirk, cx: &Context) -> HandlerResult {
        let world = &self.world;
        match quirk {
            Quirk::FailsForGood if !world.is_mended.load(Relaxed) => {
                Err(HandlerError::fatal("never"))
            }
            _ if world.is_calm() => Ok(()),
            Quirk::FailsAtFirst if cx.attempt() < 3 => Err(HandlerError::retry("not yet")),
            Quirk::Defers if chance(0.6) => Err(HandlerError::defer(millis(10..=2000))),
            Quirk::PausesTenant if chance(0.6) => {
                Err(HandlerError::pause_tenant(millis(10..=2000)))
            }
            // This way of panicking does not call the hook that looks out for the crate's assertions.
            Quirk::Panics if cx.attempt() == 1 => {
                std::panic::resume_unwind(Box::new("a handler panics"))
            }
            Quirk::IsSlow => {
                sleep(millis(100..=2 * millis_of(world.mix.lease) as u64)).await;
                Ok(())
            }
            Quirk::Hangs if cx.attempt() == 1 => pending().await,
            Quirk::KillsProcess => {
                world.kill(&self.node);
                pending().await
            }
            _ => Ok(()),
        }
    }

    async fn write(&self, events: &Events, tx: &mut Tx) -> relaybus::Result<()> {
        let Self { world, database, position, .. } = self;
        let ids = events.iter().map(|(_, cx)| cx.event_id().into()).collect();
        world
            .witness(database, tx.session(), Deed::Handled { service: *position, events: ids })
            .await?;
        if world.mix.has_hot_document && !world.is_calm() {
            database.put(tx.session(), "total", "").await?;
        }
        for (body, cx) in events {
            let (Some(quirk), Some(key)) = (body.quirk, cx.key()) else { continue };
            let label = world.number();
            let event = Draft::from(Typed::<0>(Body { label, quirk: None }));
            let event = event.header("customer", key).caused_by(cx);
            let (name, began) = (one_of(&TIMER_NAMES), world.now());
            let deed = match quirk {
                Quirk::Publishes => {
                    let key = if chance(0.5) { key.into() } else { format!("{DERIVED}{key}") };
                    let is_muted = tx.publish(event.key(key)).await?.muted;
                    Deed::Published {
                        labels: Vec::from_iter((!is_muted).then_some(label)),
                        began,
                        is_certain: true,
                    }
                }
                Quirk::SetsTimer if !cx.is_replayed() => {
                    let delay = millis(1..=3000);
                    tx.set_timer(name, delay, event.key(key)).await?;
                    Deed::SetTimer {
                        timer: (key.into(), name),
                        label,
                        due: began + millis_of(delay),
                        service: Some(*position),
                    }
                }
                Quirk::CancelsTimer => Deed::CancelledTimer {
                    began: began - millis_of(world.mix.lease),
                    timer: (key.into(), name),
                    outcome: tx.cancel_timer(name, key).await?,
                },
                _ => continue,
            };
            world.witness(database, tx.session(), deed).await?;
        }
        Ok(())
    }
}

pub fn mail() -> Mail {
    Mail::with_subject("Your order").text("Thank you.").to("reader@example.com").build().unwrap()
}

/// Tells the history when a handler has ended, also if it was dropped.
struct Call<'w> {
    world: &'w World,
    number: u64,
    end: CallEnd,
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let end = if std::thread::panicking() { CallEnd::Failure } else { self.end };
        self.world.record(Fact::Return { call: self.number, end });
    }
}
