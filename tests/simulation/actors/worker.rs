//! A worker, in the earlier or the later version of the program.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relaybus::{Draft, Error, Missed, Retention, Retry, Schedule};

use super::Program;
use super::provider::Provider;
use super::publisher::publish;
use crate::app::{Body, Handler, TYPES, Typed};
use crate::chance::{chance, millis};
use crate::history::Fact;

/// The declared schedule, which makes up for every missed tick. Those of the keys drop them.
pub const SCHEDULE: &str = "ticks";

/// It never says that it is done, so it is always started again.
pub async fn work(program: Program) -> relaybus::Result<bool> {
    if program.world.mix.is_monolith {
        tokio::spawn(program.node.process.clone().run(publish(program.clone())));
    }
    let Program { world, node, database, bus, outbox } = program;
    let mix = &world.mix;
    let is_new = world.is_calm() || mix.is_gentle || chance(0.4);
    node.is_outdated.store(!is_new, Relaxed);
    world.note(|| format!("starts the {} version", if is_new { "later" } else { "earlier" }));

    let mut builder =
        bus.worker().lease(mix.lease).poll_interval(mix.poll).purge_interval(millis(1000..=8000));
    let services = mix.services.iter().enumerate().filter(|(_, it)| is_new || !it.is_latecomer);
    let positions = Vec::from_iter(services.map(|(position, _)| position));
    for &position in &positions {
        let handler = Handler {
            world: world.clone(),
            node: node.clone(),
            database: database.clone(),
            position,
        };
        builder = builder.subscribe(handler.subscriber(is_new, outbox.as_ref()));
    }
    if is_new {
        builder = builder.retention(Retention::of(mix.retention / 2));
    }
    if mix.declares_schedule && !world.is_calm() {
        let tick = Draft::from(Typed::<1>(Body::default())).key("k0").header("customer", "k0");
        builder = builder
            .schedule(Schedule::every(SCHEDULE, mix.tick_interval, tick).missed(Missed::All));
    }
    let mut worker = builder.register().await?;
    let types = if is_new { &TYPES[..] } else { &TYPES[..2] };
    positions.into_iter().for_each(|service| world.record(Fact::Registered { service, types }));

    if let Some(outbox) = &outbox {
        let sender = outbox.worker(Provider { world: world.clone(), node: node.clone() });
        let retry =
            Retry::exponential(Duration::from_millis(200), Duration::from_secs(2)).attempts(50);
        let sender = sender.concurrency(mix.mail_concurrency);
        worker = worker.and(
            sender.lease(mix.lease).poll_interval(mix.poll).timeout(2 * mix.lease).retry(retry),
        );
    }
    let asked = async {
        node.stop.cancelled().await;
        world.record(Fact::ShutdownBegins);
    };
    let outcome = worker.grace(mix.grace).run_until(asked).await;
    world.record(Fact::ShutdownEnds);
    assert!(
        outcome.is_ok(),
        "a worker has stopped by itself: {:?}",
        outcome.err().as_ref().map(Error::to_string)
    );
    Ok(false)
}
