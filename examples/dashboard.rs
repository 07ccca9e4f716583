//! A busy shop with its dashboard, to look around in. Some of its work fails on purpose.

use std::time::Duration;

use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{Mail, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::{Dashboard, Event, HandlerError, HandlerResult, RelayBus, Subscriber, TxSubscriber};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Placed {
    order: u32,
    cents: u32,
}

#[derive(Serialize, Deserialize)]
struct Packable {
    order: u32,
}

impl Event for Placed {
    const NAME: &str = "order.placed";
    fn key(&self) -> Option<String> {
        Some(format!("order-{}", self.order))
    }
}

impl Event for Packable {
    const NAME: &str = "order.packable";
    fn key(&self) -> Option<String> {
        Some(format!("order-{}", self.order))
    }
}

/// It is too slow for the rush hour.
async fn call_partner() -> HandlerResult {
    tokio::time::sleep(Duration::from_millis(150)).await;
    match fastrand::u8(..) {
        0 => Err(HandlerError::fatal("status 422: no such postcode").code("rejected")),
        1..4 => Err(HandlerError::retry("status 503").code("unavailable")),
        _ => Ok(()),
    }
}

async fn take_orders(bus: &RelayBus, transport: &MemoryTransport) {
    for tick in 0_u32.. {
        let rush = (4.0 + 3.0 * (f64::from(tick) / 30.0).sin()) as u32;
        let orders = || (0..rush).map(|n| Placed { order: 1000 + 10 * tick + n, cents: 1250 });
        // A shop turns these customers away, and stays open.
        if let Err(error) = bus.transaction(async |tx| tx.publish_all(orders()).await).await {
            eprintln!("Some orders may not have been taken: {error}");
        }
        if tick % 200 == 50 {
            transport.fail_next(SendError::new(SendErrorKind::Unknown, "the server hung up"));
        }
        tokio::time::sleep(Duration::from_millis(150)).await;
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let db = TestDatabase::new().await?;
    let transport = MemoryTransport::new();
    let bus = RelayBus::mongo(&db).await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").audit(MongoAudit::new(&db)).await?;

    let stock = TxSubscriber::new("stock", ()).on(async |(), e: Placed, _, tx| {
        if e.order.is_multiple_of(2) {
            tx.publish(Packable { order: e.order }).await?;
        }
        Ok(())
    });
    let warehouse = Subscriber::new("warehouse", ()).on(async |(), _: Packable, _| Ok(()));
    let partner =
        Subscriber::new("partner", ()).on(|(), _: Placed, _| call_partner()).concurrency(4);
    let confirmation = outbox.subscriber("confirmation", ()).on(async |(), e: Placed, _| {
        let mail = Mail::with_subject(format!("Order {}", e.order)).text("Thank you.");
        Ok(vec![mail.to("customer@example.com").build()?])
    });
    let worker = bus
        .worker()
        .subscribe(stock)
        .subscribe(warehouse)
        .subscribe(partner)
        .subscribe(confirmation);
    let worker = worker.register().await?.and(outbox.worker(transport.clone()).build()?);

    // A service would read its token from its secrets, or call `behind_own_login`.
    let token = uuid::Uuid::new_v4().simple().to_string();
    let dashboard = Dashboard::new(&bus).outbox(&outbox).token(&token)?;
    let app = axum::Router::new().nest("/admin", dashboard.router());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("Open http://{}/admin, and sign in with {token}", listener.local_addr()?);
    println!("End this with Ctrl-C.");
    tokio::select! {
        served = axum::serve(listener, app) => served?,
        () = take_orders(&bus, &transport) => {}
        report = worker.run_until(tokio::signal::ctrl_c()) => println!("{:?}", report?),
    }
    Ok(())
}
