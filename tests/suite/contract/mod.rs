//! What every store must do. The parent module chooses the store.

mod batches;
mod dead_letter_hook;
mod downstream;
mod erasing;
mod explaining;
mod failures;
mod fencing;
mod firing;
mod intake;
mod isolation;
#[cfg(feature = "mail")]
mod mail;
mod misuse;
mod operating;
mod order;
mod patterns;
mod payloads;
mod property;
mod publishing;
mod purging;
mod rates;
mod repairing;
mod replaying;
mod schedules;
mod shutdown;
mod store_model;
#[cfg(feature = "mail")]
mod subjects;
mod subscribing;
mod tenants;
mod timers;
mod transactional;
mod waiting;

use relaybus::testing::{ManualClock, TestBus};
use relaybus::*;

use super::rig::{self, Place, Session};
use crate::support::*;

type Kit = TestBus<Session>;

async fn setup() -> (Place, Kit) {
    let place = Place::new().await;
    let kit = place.process(ManualClock::new()).await;
    (place, kit)
}

/// Another process, whose clock shows the same time and then moves by itself.
async fn peer(place: &Place, kit: &Kit) -> Kit {
    place.process(ManualClock::at(kit.clock().now())).await
}

async fn worker(kit: &Kit, subscriber: impl Into<AnySubscriber<Session>>) -> Worker {
    kit.bus().worker().subscribe(subscriber).poll_interval(50 * MILLI).register().await.unwrap()
}

/// Lets a worker measure that its handler is quick, so that it claims runs and forms groups.
async fn warm_up(kit: &Kit) -> Test {
    let before = kit.bus().operator().stats("s").await?.completed;
    publish(kit.bus(), series("", 200)).await?;
    eventually(before + 200, async || kit.bus().operator().stats("s").await.unwrap().completed)
        .await;
    Ok(())
}

/// A subscriber that writes down every note, and then does what `script` says.
fn scripted<Fut>(
    log: &Log,
    script: impl Fn(String, Context, Log) -> Fut + Clone + Send + Sync + 'static,
) -> Subscriber<Log>
where
    Fut: Future<Output = HandlerResult> + Send + 'static,
{
    Subscriber::new("s", log.clone()).on(move |log: Log, e: Note, cx| {
        log.push(&e.label);
        script(e.label, cx, log)
    })
}

/// The same for a transactional subscriber, which also writes the note in its transaction.
fn scripted_tx<Fut>(
    place: &Place,
    log: &Log,
    script: impl Fn(String, Context, Log) -> Fut + Clone + Send + Sync + 'static,
) -> TxSubscriber<(Place, Log), Session>
where
    Fut: Future<Output = HandlerResult> + Send + 'static,
{
    TxSubscriber::new("s", (place.clone(), log.clone())).on(
        async move |(place, log), e: Note, cx, tx| {
            place.write(tx.session(), &e.label).await?;
            log.push(&e.label);
            script(e.label, cx, log).await
        },
    )
}

async fn succeed(_: String, _: Context, _: Log) -> HandlerResult {
    Ok(())
}

async fn written_of_key(place: &Place, key: &str) -> Vec<String> {
    place
        .written()
        .await
        .into_iter()
        .filter(|label| key_of(label).as_deref() == Some(key))
        .collect()
}
