//! The program that `docs/tutorial.md` builds.

use relaybus::mail::{Console, Mail, Outbox};
use relaybus::mongodb::bson::{Document, doc};
use relaybus::mongodb::{Client, Database};
use relaybus::{Context, Event, HandlerError, HandlerResult, RelayBus};
use relaybus::{Subscriber, Tx, TxSubscriber, Worker};

#[derive(serde::Serialize, serde::Deserialize)]
struct Placed {
    order: String,
    item: String,
    email: String,
}

impl Event for Placed {
    const NAME: &str = "order.placed";

    fn key(&self) -> Option<String> {
        Some(self.order.clone())
    }
}

async fn place_order(bus: &RelayBus, db: &Database, order: &str, item: &str) -> anyhow::Result<()> {
    bus.transaction(async |tx| {
        let orders = db.collection("orders");
        orders.insert_one(doc! { "_id": order, "item": item }).session(tx.session()).await?;
        let email = "ada@example.com".into();
        tx.publish(Placed { order: order.into(), item: item.into(), email }).await?;
        Ok(())
    })
    .await
}

async fn count_sale(db: Database, event: Placed, _: Context, tx: &mut Tx) -> HandlerResult {
    let sales = db.collection::<Document>("sales");
    let add_one = sales.update_one(doc! { "_id": event.item }, doc! { "$inc": { "sold": 1 } });
    add_one.upsert(true).session(tx.session()).await?;
    Ok(())
}

async fn confirm((): (), event: Placed, _: Context) -> HandlerResult<Vec<Mail>> {
    let mail = Mail::with_subject(format!("Your order {}", event.order)).text("Thank you.");
    Ok(vec![mail.to(event.email).build()?])
}

async fn pack(db: Database, event: Placed, _: Context) -> HandlerResult {
    let items = db.collection::<Document>("items");
    if items.find_one(doc! { "_id": &event.item }).await?.is_none() {
        let problem = format!("the warehouse knows no {}", event.item);
        return Err(HandlerError::fatal(problem).code("unknown_item"));
    }
    println!("Packing a {} for order {}", event.item, event.order);
    Ok(())
}

async fn add_item(db: &Database, item: &str) -> anyhow::Result<()> {
    db.collection("items").insert_one(doc! { "_id": item }).await?;
    Ok(())
}

async fn subscribe(bus: &RelayBus, outbox: &Outbox, db: &Database) -> relaybus::Result<Worker> {
    bus.worker()
        .subscribe(TxSubscriber::new("sales", db.clone()).on(count_sale))
        .subscribe(outbox.subscriber("confirmation", ()).on(confirm))
        .subscribe(Subscriber::new("warehouse", db.clone()).on(pack))
        .register()
        .await
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let uri = std::env::var("MONGODB_URI").map_err(|_| anyhow::anyhow!("set MONGODB_URI"))?;
    let db = Client::with_uri_str(uri).await?.database("shop");
    let bus = RelayBus::mongo(&db).await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    let worker = subscribe(&bus, &outbox, &db).await?.and(outbox.worker(Console::new()).build()?);

    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["order", order, item] => place_order(&bus, &db, order, item).await?,
        ["add-item", item] => add_item(&db, item).await?,
        ["work"] => println!("{:?}", worker.drain().await?),
        _ => anyhow::bail!("say `order ID ITEM`, `add-item ITEM` or `work`"),
    }
    Ok(())
}

#[tokio::test]
async fn an_unknown_item_is_packed_after_a_requeue() -> anyhow::Result<()> {
    let kit = relaybus::testing::TestBus::mongo().await?;
    let (bus, db) = (kit.bus(), kit.database());
    let outbox = kit.outbox().sender("shop@example.com").await?;
    let mailbox = relaybus::mail::transport::MemoryTransport::new();
    kit.add(subscribe(bus, &outbox, db).await?.and(outbox.worker(mailbox.clone()).build()?)).await;

    place_order(bus, db, "o1", "teapot").await?;
    assert_eq!(kit.drain().await?.dead, 1);
    assert_eq!(mailbox.sent()[0].subject, "Your order o1");
    let why = bus.operator().why("warehouse", "o1").await?;
    assert_eq!(why.obstacles[0].kind, relaybus::ObstacleKind::Held);

    add_item(db, "teapot").await?;
    bus.operator().requeue(&relaybus::Deliveries::of("warehouse").key("o1")).await?;
    assert_eq!(kit.drain().await?.completed, 1);
    let sales = db.collection::<Document>("sales").find_one(doc! {}).await?;
    assert_eq!(sales, Some(doc! { "_id": "teapot", "sold": 1 }));
    Ok(())
}
