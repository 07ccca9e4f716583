//! What the workers run.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use mongodb::bson::{Document, doc};
use mongodb::{Collection, Database};
use relaybus::mail::Message;
use relaybus::mail::transport::{Prepared, Receipt, SendError, Transport};
use relaybus::records::{RecordQueue, RecordWorker};
use relaybus::{AnySubscriber, Context, HandlerResult, Subscriber, Tx, TxSubscriber};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::interfaces::Interface;
use crate::tick::{Seen, Tick};

pub const SLOW_HANDLER: Duration = Duration::from_millis(200);
pub const SLOW_CONCURRENCY: usize = 64;
pub const OUTAGE: Duration = Duration::from_secs(12);
const SLOW_MEMBER: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Kind {
    Plain,
    /// Plain, on a store that seals its events.
    Sealed,
    /// Plain, and it serves tenants in turn.
    Fair,
    Transactional,
    Batch,
    TransactionalBatch,
    Mail,
    /// Mail on BullMQ, in the Valkey on this port.
    #[cfg(feature = "bullmq")]
    BullMq(u16),
    Records,
    /// Plain subscribers that have nothing to do.
    Idle,
    /// Plain subscribers of the same events, beside an application that shares their client.
    Many {
        subscribers: u32,
        events: u32,
    },
    /// Subscribers of the same events, which come while they run.
    Live {
        subscribers: u32,
        events: u32,
        work: Work,
    },
    /// The worker of another interface, whose work comes while it runs.
    Through(Interface, Work),
    /// Plain and slow, at a high concurrency.
    Slow,
    /// Plain and slow. The items of key 0 do not count.
    SlowFirstKey,
    /// Transactional, and the first attempt at some events fails.
    Failing {
        percent: u32,
    },
    /// Transactional, and a few events take long.
    SlowMember,
    /// Transactional, and every event adds to one document.
    SharedDocument {
        is_alone: bool,
    },
    /// A plain batch handler that fails for as long as the outage lasts.
    BatchOutage,
}

/// What each of several subscribers does with an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Work {
    Nothing,
    /// It takes five milliseconds.
    Wait,
    /// It inserts a document in its transaction.
    Insert,
}

/// Notes an item and does its work, as a plain handler, a transport or an endpoint.
#[derive(Clone)]
pub struct Handler(pub Seen, pub Work);

impl Handler {
    pub async fn handle(&self, n: u32) {
        self.0.note(n);
        if self.1 == Work::Wait {
            sleep(Duration::from_millis(5)).await;
        }
    }
}

type DeliveryState = (Seen, Collection<Document>);

pub fn subscriber(id: &str, kind: Kind, db: &Database, seen: &Seen) -> AnySubscriber {
    let state: DeliveryState = (seen.clone(), db.collection("rows"));
    let plain = Subscriber::new(id, seen.clone());
    let transactional = TxSubscriber::new(id, state);
    match kind {
        Kind::Transactional => transactional
            .on(async |(seen, rows): DeliveryState, e: Tick, _, tx: &mut Tx| {
                rows.insert_one(doc! { "_id": e.n }).session(tx.session()).await?;
                seen.note(e.n);
                Ok(())
            })
            .into(),
        Kind::TransactionalBatch => transactional
            .on_batch(
                async |(seen, rows): DeliveryState, batch: Vec<(Tick, Context)>, tx: &mut Tx| {
                    let documents = Vec::from_iter(batch.iter().map(|(e, _)| doc! { "_id": e.n }));
                    rows.insert_many(documents).session(tx.session()).await?;
                    batch.iter().for_each(|(e, _)| seen.note(e.n));
                    Ok(())
                },
            )
            .into(),
        Kind::Batch => plain
            .on_batch(async |seen: Seen, batch: Vec<(Tick, Context)>| {
                batch.iter().for_each(|(e, _)| seen.note(e.n));
                Ok(())
            })
            .into(),
        Kind::Fair => plain.on(quick).fair().into(),
        Kind::Slow => plain.on(slow).concurrency(SLOW_CONCURRENCY).into(),
        Kind::SlowFirstKey => plain.on(slow_for_first_key).into(),
        Kind::Failing { percent } => transactional
            .on(async move |(seen, rows): DeliveryState, e: Tick, cx: Context, tx: &mut Tx| {
                seen.call(e.n);
                rows.insert_one(doc! { "_id": e.n }).session(tx.session()).await?;
                if scatter(e.n) % 100 < percent && cx.attempt() == 1 {
                    return Err("the first attempt fails".into());
                }
                seen.succeed(e.n);
                Ok(())
            })
            .into(),
        Kind::SlowMember => transactional.on(now_and_then_slow).into(),
        Kind::SharedDocument { is_alone: true } => transactional.on(add_up).concurrency(1).into(),
        Kind::SharedDocument { is_alone: false } => transactional.on(add_up).into(),
        Kind::BatchOutage => {
            let back_at = Instant::now() + OUTAGE;
            let post = async move |seen: Seen, batch: Vec<(Tick, Context)>| {
                batch.iter().for_each(|(e, _)| seen.call(e.n));
                if Instant::now() < back_at {
                    return Err("the downstream is away".into());
                }
                batch.iter().for_each(|(e, _)| seen.succeed(e.n));
                Ok(())
            };
            plain.on_batch(post).into()
        }
        _ => plain.on(quick).into(),
    }
}

/// One of several subscribers, each of which counts the `events` as items of its own.
pub fn numbered_subscriber(
    number: u32,
    events: u32,
    work: Work,
    db: &Database,
    seen: &Seen,
) -> AnySubscriber {
    let (id, first) = (format!("bench{number}"), number * events);
    let note = async move |seen: Seen, e: Tick, _| {
        Handler(seen, work).handle(first + e.n).await;
        Ok(())
    };
    let insert = async move |(seen, effects): DeliveryState, e: Tick, _, tx: &mut Tx| {
        effects.insert_one(doc! { "_id": first + e.n }).session(tx.session()).await?;
        seen.note(first + e.n);
        Ok(())
    };
    match work {
        Work::Insert => {
            TxSubscriber::new(id, (seen.clone(), db.collection("effects"))).on(insert).into()
        }
        _ => Subscriber::new(id, seen.clone()).on(note).into(),
    }
}

async fn quick(seen: Seen, e: Tick, _: Context) -> HandlerResult {
    seen.note(e.n);
    Ok(())
}

async fn slow(seen: Seen, e: Tick, _: Context) -> HandlerResult {
    seen.call(e.n);
    sleep(SLOW_HANDLER).await;
    seen.succeed(e.n);
    Ok(())
}

async fn slow_for_first_key(seen: Seen, e: Tick, _: Context) -> HandlerResult {
    if e.key != Some(0) {
        seen.note(e.n);
    }
    sleep(SLOW_HANDLER).await;
    Ok(())
}

pub fn is_slow_member(n: u32) -> bool {
    n % 500 == 250
}

async fn now_and_then_slow(
    state: DeliveryState,
    e: Tick,
    _: Context,
    tx: &mut Tx,
) -> HandlerResult {
    let (seen, rows) = state;
    seen.call(e.n);
    if is_slow_member(e.n) {
        sleep(SLOW_MEMBER).await;
    }
    rows.insert_one(doc! { "_id": e.n }).session(tx.session()).await?;
    seen.succeed(e.n);
    Ok(())
}

async fn add_up((seen, rows): DeliveryState, e: Tick, _: Context, tx: &mut Tx) -> HandlerResult {
    seen.call(e.n);
    let add = doc! { "$inc": { "items": 1 } };
    rows.update_one(doc! { "_id": "total" }, add).upsert(true).session(tx.session()).await?;
    seen.succeed(e.n);
    Ok(())
}

/// The same in every run, and with no pattern that a group's size could match.
fn scatter(n: u32) -> u32 {
    fastrand::Rng::with_seed(n.into()).u32(..)
}

pub fn record_worker(db: &Database, seen: &Seen) -> RecordWorker<Tick> {
    RecordQueue::new(db.collection("records")).worker(
        seen.clone(),
        async |seen: Seen, e: Tick, _| {
            seen.note(e.n);
            Ok(())
        },
    )
}

/// Accepts every mail.
#[async_trait]
impl Transport for Handler {
    async fn prepare<'a>(&'a self, mail: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Ok(Box::new(Ready(self, mail)))
    }
}

struct Ready<'a>(&'a Handler, &'a Message);

#[async_trait]
impl Prepared for Ready<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        self.0.handle(self.1.subject.parse().unwrap()).await;
        Ok(Receipt::new("bench"))
    }
}
