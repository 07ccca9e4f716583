//! Listens to the crate's log and to its assertions. The log tells which rare branches a run has reached.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::{Debug, Write};
use std::sync::{Arc, Once, Weak};

use tracing::field::Field;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::world::World;

/// The long run must reach each of these. They are the messages of the crate's log.
pub const RARE_BRANCHES: &[&str] = &[
    "a booked start has lapsed",
    "a claim gives way on a contested key",
    "a claim lost some of its heads to another",
    "a claim met a replay, and gives its leases back",
    "a commit of several runs did not match, and is split",
    "a dead letter was taken from under its hook",
    "a dead letter's hook failed, and will be called again",
    "a failover rolled commits back",
    "a group did not commit, and forms anew",
    "a handler was dropped at the end of its lease",
    "a handler was dropped at the end of the grace period",
    "a head finished while its followers were being parked",
    "a key conflicts with its publishers, and fires later",
    "a mail lost its lease before its checkpoint",
    "a mail transport is down, and mail waits for it",
    "a mail's outcome could not be stored",
    "a plain write waits for an open transaction",
    "a publish stopped halfway, so the transaction of its caller is rolled back",
    "a settlement did not match, and is read back",
    "a shared claim has failed, and each subscriber goes on by itself",
    "a slow publish has missed a new subscriber, and is rolled back",
    "a sweep brought parked heads back",
    "a transaction for many leases failed, so they are taken one by one",
    "an open transaction was killed",
    "another claim booked the same starts first",
    "another worker has taken some keys of a page",
    "claimed work has found no slot, and is given back",
    "claims pass over locked deliveries",
    "documents of the intake were set aside; `relaybus intake list` gives the reasons",
    "due deliveries were sorted into the lanes of their tenants",
    "gave up work that its workers keep dying in",
    "items that cannot fire yet were parked",
    "its downstream is back",
    "recovery goes round a transaction that it could not end",
    "some leases could not be extended",
    "the commit of a group has an unknown result",
    "the server ended a transaction for its age",
    "ticks were dropped, since no worker was running at their time",
    "took back a mail whose lease had expired",
    "took back expired leases",
    "took over a firing lease that had run out",
];

/// What the run on this thread has been heard to do.
#[derive(Default)]
pub struct Heard {
    world: Weak<World>,
    /// How often each message has come.
    pub messages: BTreeMap<String, u64>,
    pub panic: Option<String>,
}

thread_local! {
    static HEARD: RefCell<Option<Heard>> = const { RefCell::new(None) };
}

pub fn listen(world: &Arc<World>) {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Listener))
            .unwrap();
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            // The runtime catches a task's panic, and the crate may live through it.
            HEARD.with_borrow_mut(|heard| {
                heard.as_mut().map(|it| _ = it.panic.get_or_insert(panic.to_string()))
            });
            usual(panic);
        }));
    });
    HEARD.set(Some(Heard { world: Arc::downgrade(world), ..Heard::default() }));
}

pub fn first_panic() -> Option<String> {
    HEARD.with_borrow(|heard| heard.as_ref()?.panic.clone())
}

pub fn stop_listening() -> Heard {
    HEARD.take().unwrap()
}

struct Listener;

impl<S: Subscriber> Layer<S> for Listener {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        metadata.is_event()
    }

    fn register_callsite(
        &self,
        metadata: &'static Metadata<'static>,
    ) -> tracing::subscriber::Interest {
        if metadata.is_event() {
            tracing::subscriber::Interest::always()
        } else {
            tracing::subscriber::Interest::never()
        }
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(world) = HEARD.with_borrow(|heard| heard.as_ref()?.world.upgrade()) else {
            return;
        };
        let (mut message, mut fields) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => write!(message, "{value:?}").unwrap(),
            name if world.is_traced => write!(fields, " {name}={value:?}").unwrap(),
            _ => {}
        });
        world.note(|| format!("logs \"{message}\"{fields}"));
        HEARD.with_borrow_mut(|heard| {
            heard.as_mut().map(|it| *it.messages.entry(message).or_default() += 1)
        });
    }
}
