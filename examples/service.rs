//! An order service: one transaction stores an order and publishes its event, which then feeds a
//! total for each customer and a confirmation mail, printed to the console. It needs
//! a replica set in `MONGODB_URI` or on localhost, as `docker compose up -d` gives.
//!
//! ```sh
//! cargo run --example service
//! curl localhost:3000/orders --json '{"customer": "ada@example.com", "cents": 1250}'
//! curl localhost:3000/totals/ada@example.com
//! curl localhost:3000/ready
//! ```

use axum::extract::{Path, State};
use axum::routing::{get, post};
use axum::{Json, Router, http::StatusCode};
use relaybus::mail::{Console, Mail, Outbox, Templates};
use relaybus::mongodb::{Client, Collection, Database, bson::doc};
use relaybus::{Context, Event, HandlerResult, RelayBus, Tx, TxSubscriber};
use serde::{Deserialize, Serialize};

const SENDER: &str = "Shop <shop@example.com>";
const TEMPLATES: [(&str, &str); 2] = [
    ("confirmation.subject", "Your order"),
    ("confirmation.txt", "Thank you for your order of {{ cents }} cents."),
];

#[derive(Serialize, Deserialize)]
struct Order {
    customer: String,
    cents: u32,
}

impl Event for Order {
    const NAME: &str = "order.placed";
    fn key(&self) -> Option<String> {
        Some(self.customer.clone())
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Total {
    cents: i64,
}

type Reply<T> = Result<T, (StatusCode, String)>;
type App = State<(RelayBus, Database)>;

fn internal(error: impl std::fmt::Display) -> (StatusCode, String) {
    eprintln!("{error:#}");
    (StatusCode::INTERNAL_SERVER_ERROR, "internal error".into())
}

async fn place(State((bus, db)): App, Json(order): Json<Order>) -> Reply<StatusCode> {
    // Otherwise the order would commit, and its mail become a dead letter.
    confirmation(&order).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))?;
    bus.transaction(async |tx| {
        db.collection::<Order>("orders").insert_one(&order).session(tx.session()).await?;
        tx.publish(&order).await
    })
    .await
    .map_err(internal)?;
    Ok(StatusCode::CREATED)
}

async fn total(State((_, db)): App, Path(customer): Path<String>) -> Reply<Json<Total>> {
    let found = db.collection("totals").find_one(doc! { "_id": customer }).await;
    Ok(Json(found.map_err(internal)?.unwrap_or_default()))
}

fn router(bus: RelayBus, db: Database) -> Router {
    Router::new()
        .route("/orders", post(place))
        .route("/totals/{customer}", get(total))
        .with_state((bus, db))
}

async fn add_up(totals: Collection<Total>, order: Order, _: Context, tx: &mut Tx) -> HandlerResult {
    let add = doc! { "$inc": { "cents": i64::from(order.cents) } };
    let customer = doc! { "_id": order.customer };
    totals.update_one(customer, add).upsert(true).session(tx.session()).await?;
    Ok(())
}

fn confirmation(order: &Order) -> relaybus::Result<Mail> {
    Mail::template("confirmation", order).to(&order.customer).build()
}

async fn confirm((): (), order: Order, _: Context) -> HandlerResult<Vec<Mail>> {
    Ok(vec![confirmation(&order)?])
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let uri = std::env::var("MONGODB_URI");
    let uri = uri.as_deref().unwrap_or("mongodb://localhost/?directConnection=true");
    let db = Client::with_uri_str(uri).await?.database("orders");
    let bus = RelayBus::mongo(&db).await?;
    let outbox = Outbox::mongo(&db).sender(SENDER).await?;

    let worker = bus
        .worker()
        .subscribe(TxSubscriber::new("totals", db.collection("totals")).on(add_up))
        .subscribe(outbox.subscriber("confirmation", ()).on(confirm))
        .register()
        .await?
        .and(outbox.worker(Console::new()).templates(Templates::embedded(TEMPLATES)?).build()?);

    let health = worker.health();
    let ready = async move || {
        health.check().map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, error.to_string()))
    };
    let app = router(bus, db).route("/ready", get(ready));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    let server = axum::serve(listener, app).with_graceful_shutdown(async {
        tokio::signal::ctrl_c().await.ok();
    });
    // The worker stops after the server, so that it still works while the last requests finish.
    worker.run_until(server).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use axum::{body::Body, body::to_bytes, http::Request};
    use relaybus::{mail::transport::MemoryTransport, testing::TestBus};
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn the_confirmation_is_rendered_and_sent_once() -> anyhow::Result<()> {
        let kit = TestBus::memory();
        let outbox = kit.outbox().sender(SENDER).await?;
        let transport = MemoryTransport::new();
        kit.subscribe(outbox.subscriber("confirmation", ()).on(confirm)).await?;
        kit.add(outbox.worker(transport.clone()).templates(Templates::embedded(TEMPLATES)?)).await;

        let order = Order { customer: "ada@example.com".into(), cents: 1250 };
        kit.bus().transaction(async |tx| tx.publish(&order).await).await?;
        kit.fail_next_commits(2);
        kit.drain().await?;

        let sent = transport.sent();
        assert_eq!(sent.len(), 1);
        assert_eq!(sent[0].text.as_deref(), Some("Thank you for your order of 1250 cents."));
        Ok(())
    }

    #[tokio::test]
    async fn orders_add_up_to_a_total() -> anyhow::Result<()> {
        let kit = TestBus::mongo().await?;
        let db = kit.database();
        kit.subscribe(TxSubscriber::new("totals", db.collection("totals")).on(add_up)).await?;
        let app = router(kit.bus().clone(), db.clone());

        for (customer, status) in [("ada@example.com", 201), ("ada@example.com", 201), ("x", 400)] {
            let body = format!(r#"{{"customer": "{customer}", "cents": 1250}}"#);
            let request = Request::post("/orders").header("content-type", "application/json");
            assert_eq!(app.clone().oneshot(request.body(body)?).await?.status(), status);
        }
        kit.drain().await?;

        let reply =
            app.oneshot(Request::get("/totals/ada@example.com").body(Body::empty())?).await?;
        assert_eq!(to_bytes(reply.into_body(), 1024).await?, r#"{"cents":2500}"#);
        Ok(())
    }
}
