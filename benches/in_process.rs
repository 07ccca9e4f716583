//! The paths that wait for no server: `cargo bench --bench in_process`.

use std::hint::black_box;

use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use relaybus::mail::transport::MemoryTransport;
use relaybus::mail::{Mail, Outbox};
use relaybus::testing::{MemoryOutbox, TestBus};
use relaybus::{Draft, Event, Subscriber, Worker};
use serde::{Deserialize, Serialize};
use tokio::runtime::Runtime;

const ITEMS: u32 = 100;

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    id: u32,
    lines: Vec<(String, i64)>,
}

impl Event for Order {
    const NAME: &str = "order";

    fn key(&self) -> Option<String> {
        Some((self.id % 10).to_string())
    }
}

fn order(id: u32, lines: i64) -> Order {
    Order { id, lines: (0..lines).map(|line| (format!("article {line}"), line)).collect() }
}

fn runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}

/// Encoding includes the check that the payload decodes to the same value.
fn encode(c: &mut Criterion) {
    for (name, lines) in [("encode 200 bytes", 12), ("encode 200 kB", 10_000)] {
        let order = order(1, lines);
        c.bench_function(name, |b| b.iter(|| Draft::new(black_box(&order))));
    }
}

fn dispatch(c: &mut Criterion) {
    let runtime = runtime();
    let backlog = async || {
        let kit = TestBus::memory();
        kit.subscribe(Subscriber::new("s", ()).on(async |(), _: Order, _| Ok(()))).await?;
        let orders = Vec::from_iter((0..ITEMS).map(|id| order(id, 12)));
        kit.bus().transaction(async |tx| tx.publish_all(orders).await).await.map(|_| kit)
    };
    c.bench_function("dispatch 100 events from memory", |b| {
        let drain = |kit: TestBus| {
            assert_eq!(runtime.block_on(kit.drain()).unwrap().completed, u64::from(ITEMS))
        };
        b.iter_batched(|| runtime.block_on(backlog()).unwrap(), drain, BatchSize::SmallInput);
    });
}

fn mail(c: &mut Criterion) {
    let runtime = runtime();
    let round_trip = async || {
        let outbox = Outbox::builder(MemoryOutbox::new()).sender("shop@example.com").await?;
        let mail =
            Mail::with_subject("Hello").text("x".repeat(200)).to("ada@example.com").build()?;
        outbox.send_all(vec![mail; ITEMS as usize]).await?;
        Worker::from(outbox.worker(MemoryTransport::new())).drain().await
    };
    c.bench_function("enqueue and send 100 mails in memory", |b| {
        b.iter(|| assert_eq!(runtime.block_on(round_trip()).unwrap().completed, u64::from(ITEMS)));
    });
}

criterion_group!(benches, encode, dispatch, mail);
criterion_main!(benches);
