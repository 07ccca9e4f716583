//! A shop: an order commits, and its projection, its webhook and its mail follow.
//!
//! `MONGODB_URI` names the database, or else a throwaway server is started. Mail goes to
//! `SMTP_URL`, such as `smtp://127.0.0.1:1025`, or else to the console.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use mongodb::bson::{Document, doc, oid::ObjectId};
use mongodb::{Collection, Database};
use relaybus::mail::transport::Transport;
use relaybus::mail::{Console, Mail, Outbox, Smtp};
use relaybus::testing::MongoServer;
use relaybus::{Context, Event, HandlerResult, RelayBus, Retry, Subscriber, Tx, TxSubscriber};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
struct Order {
    #[serde(rename = "_id")]
    id: ObjectId,
    email: String,
    cents: i64,
}

#[derive(Serialize, Deserialize)]
struct Placed {
    order: ObjectId,
    email: String,
    cents: i64,
}

impl Event for Placed {
    const NAME: &str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(self.order.to_hex())
    }
}

/// The order and its event commit together, or neither does.
async fn place(bus: &RelayBus, db: &Database, order: Order) -> Result<()> {
    bus.transaction(async |tx| {
        db.collection::<Order>("orders").insert_one(&order).session(tx.session()).await?;
        tx.publish(Placed { order: order.id, email: order.email, cents: order.cents }).await?;
        ensure!(order.cents < 100_000, "the card was declined");
        Ok(())
    })
    .await
}

/// Takes effect exactly once, since its write commits with the delivery.
async fn add_up(totals: Collection<Document>, e: Placed, _: Context, tx: &mut Tx) -> HandlerResult {
    let add = doc! { "$inc": { "cents": e.cents } };
    totals.update_one(doc! { "_id": "revenue" }, add).upsert(true).session(tx.session()).await?;
    Ok(())
}

/// Stands in for a webhook whose first call fails.
async fn notify(is_down: Arc<AtomicBool>, e: Placed, cx: Context) -> HandlerResult {
    if is_down.swap(false, Ordering::Relaxed) {
        println!("warehouse: no answer about {}, to be retried", e.order);
        return Err("the warehouse is down".into());
    }
    println!("warehouse: told about {} on attempt {}", e.order, cx.attempt());
    Ok(())
}

async fn confirm((): (), e: Placed, _: Context) -> HandlerResult<Vec<Mail>> {
    let text = format!("Thank you. We have charged ${}.{:02}.", e.cents / 100, e.cents % 100);
    Ok(vec![Mail::with_subject(format!("Your order {}", e.order)).text(text).to(e.email).build()?])
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = MongoServer::shared().await?.client().await?;
    let db = client.default_database().unwrap_or_else(|| client.database("shop"));
    let transport: Box<dyn Transport> = match std::env::var("SMTP_URL") {
        Ok(url) if !url.is_empty() => Box::new(Smtp::from_url(&url)?),
        _ => Box::new(Console::new()),
    };
    let bus = RelayBus::mongo(&db).await?;
    let outbox = Outbox::mongo(&db).sender("Shop <shop@example.com>").await?;
    let totals = db.collection::<Document>("totals");

    let warehouse = Subscriber::new("warehouse", Arc::new(AtomicBool::new(true))).on(notify);
    let worker = (bus.worker())
        .subscribe(TxSubscriber::new("totals", totals.clone()).on(add_up))
        .subscribe(warehouse.retry(Retry::fixed(Duration::from_millis(100))))
        .subscribe(outbox.subscriber("confirmation", ()).on(confirm))
        .register()
        .await?
        .and(outbox.worker(transport).build()?);

    // The database may hold earlier runs.
    let revenue = async || {
        Ok::<_, anyhow::Error>(match totals.find_one(doc! {}).await? {
            Some(total) => total.get_i64("cents")?,
            None => 0,
        })
    };
    let revenue_before = revenue().await?;
    let mail_before = outbox.stats().await?;

    for (name, cents) in [("ada", 1250), ("grace", 4999), ("alan", 500_000), ("edsger", 751)] {
        let order = Order { id: ObjectId::new(), email: format!("{name}@example.com"), cents };
        match place(&bus, &db, order.clone()).await {
            Ok(()) => println!("order {} for {name}: committed", order.id),
            Err(error) => println!("order {} for {name}: rolled back, {error}", order.id),
        }
    }

    // A service would call `worker.run_until(shutdown_signal)` instead.
    worker.drain().await?;
    tokio::time::sleep(Duration::from_millis(200)).await;
    worker.drain().await?;

    let revenue = revenue().await? - revenue_before;
    let mails = outbox.stats().await?.accepted - mail_before.accepted;
    let waiting = bus.operator().stats("warehouse").await?.pending;
    println!("revenue: {revenue} cents; mails sent: {mails}; waiting for the warehouse: {waiting}");
    ensure!(
        (revenue, waiting) == (1250 + 4999 + 751, 0),
        "a subscriber missed or doubled an order"
    );
    ensure!(mails == 3, "expected 3 mails; is the server in SMTP_URL running?");
    Ok(())
}
