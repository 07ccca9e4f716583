//! How fast one worker drains a backlog at default settings: `cargo bench --bench drain`.
//!
//! Each row publishes its events first, then times the drain, and checks that every event was
//! handled once and in order. Arguments select rows by name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Result, ensure};
use mongodb::bson::doc;
use relaybus::testing::TestDatabase;
use relaybus::{AnySubscriber, Context, Event, RelayBus, Subscriber, TxSubscriber};
use serde::{Deserialize, Serialize};

const EVENTS: u64 = 20_000;

#[derive(Clone, Serialize, Deserialize)]
struct Tick {
    key: Option<u64>,
    padding: String,
}

impl Event for Tick {
    const NAME: &str = "tick";

    fn key(&self) -> Option<String> {
        self.key.map(|key| key.to_string())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let chosen: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, keys) in [
        ("unkeyed", None),
        ("keys_1000", Some(1000)),
        ("keys_10", Some(10)),
        ("transactional", None),
    ] {
        if chosen.is_empty() || chosen.iter().any(|row| row == name) {
            let mut rates = Vec::new();
            for _ in 0..3 {
                rates.push(rate(keys, name == "transactional").await?);
            }
            rates.sort_unstable();
            println!("{name:14} {:6} a second (of {rates:?})", rates[1]);
        }
    }
    Ok(())
}

async fn rate(keys: Option<u64>, is_transactional: bool) -> Result<u64> {
    let db = TestDatabase::new().await?;
    let bus = RelayBus::mongo(&db).await?;
    db.create_collection("rows").await?;
    // The last sequence that each key, or each unkeyed event, has been seen with.
    let seen = Arc::new(Mutex::new(HashMap::<String, u64>::new()));
    let subscriber: AnySubscriber = if is_transactional {
        let insert = TxSubscriber::new("bench", db.collection("rows")).on(
            async |rows, _: Tick, cx: Context, tx| {
                rows.insert_one(doc! { "_id": cx.event_id() }).session(tx.session()).await?;
                Ok(())
            },
        );
        insert.into()
    } else {
        let check = Subscriber::new("bench", seen).on(
            async |seen: Arc<Mutex<HashMap<_, _>>>, _: Tick, cx: Context| {
                let sequence = cx.sequence().unwrap_or(1);
                let before =
                    seen.lock().unwrap().insert(cx.key().unwrap_or(cx.event_id()).into(), sequence);
                if before.unwrap_or(0) + 1 == sequence {
                    Ok(())
                } else {
                    Err("doubled or out of order".into())
                }
            },
        );
        check.into()
    };
    let worker = bus.worker().subscribe(subscriber).register().await?;
    for start in (0..EVENTS).step_by(1000) {
        let tick = |n: u64| Tick { key: keys.map(|keys| n % keys), padding: "x".repeat(175) };
        let ticks = Vec::from_iter((start..start + 1000).map(tick));
        bus.transaction(async |tx| tx.publish_all(ticks).await).await?;
    }

    let started = Instant::now();
    let report = worker.drain().await?;
    let elapsed = started.elapsed();
    ensure!((report.completed, report.retried) == (EVENTS, 0), "{report:?}");
    Ok((EVENTS as f64 / elapsed.as_secs_f64()) as u64)
}
