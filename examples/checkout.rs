//! A saga: reserve the stock, wait for the payment, extend once, and otherwise release and mail.
//!
//! `MONGODB_URI` names the server, or else a throwaway one is started.

use std::time::Duration;

use anyhow::{Result, ensure};
use mongodb::bson::{Document, doc};
use mongodb::{Collection, Database};
use relaybus::mail::transport::Transport;
use relaybus::mail::{Console, Mail, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::{Context, Event, HandlerResult, RelayBus, Tx, TxSubscriber, Worker};
use serde::{Deserialize, Serialize};

const PAYMENT_TIMER: &str = "payment";

macro_rules! order_events {
    ($($event:ident = $name:literal { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Serialize, Deserialize)]
        struct $event { order: String, $($field: $type),* }

        impl Event for $event {
            const NAME: &str = $name;

            fn key(&self) -> Option<String> {
                Some(self.order.clone())
            }
        }
    )*};
}

order_events! {
    Placed = "order.placed" {}
    Paid = "order.paid" {}
    Overdue = "order.overdue" { was_extended: bool }
    Released = "order.released" {}
}

#[derive(Clone)]
struct Checkout {
    reservations: Collection<Document>,
    /// How long a customer has to pay, and then once more.
    patience: Duration,
}

impl Checkout {
    /// Says whether the order was in the state `from`.
    async fn advance(&self, order: &str, from: &str, to: &str, tx: &mut Tx) -> Result<bool> {
        let filter = doc! { "_id": order, "state": from };
        let update = self.reservations.update_one(filter, doc! { "$set": { "state": to } });
        Ok(update.session(tx.session()).await?.matched_count == 1)
    }

    async fn count(&self, state: &str) -> Result<u64> {
        Ok(self.reservations.count_documents(doc! { "state": state }).await?)
    }
}

async fn reserve(it: Checkout, Placed { order }: Placed, _: Context, tx: &mut Tx) -> HandlerResult {
    let reservation = doc! { "_id": &order, "state": "reserved" };
    it.reservations.insert_one(reservation).session(tx.session()).await?;
    Ok(tx.set_timer(PAYMENT_TIMER, it.patience, Overdue { order, was_extended: false }).await?)
}

async fn sell(it: Checkout, Paid { order }: Paid, _: Context, tx: &mut Tx) -> HandlerResult {
    tx.cancel_timer(PAYMENT_TIMER, &order).await?;
    if !it.advance(&order, "reserved", "sold", tx).await? {
        it.advance(&order, "released", "to refund", tx).await?;
    }
    Ok(())
}

/// It never runs after a payment, so it need not ask whether there was one.
async fn extend_or_release(it: Checkout, e: Overdue, _: Context, tx: &mut Tx) -> HandlerResult {
    let Overdue { order, was_extended } = e;
    if was_extended {
        it.advance(&order, "reserved", "released", tx).await?;
        tx.publish(Released { order }).await?;
    } else {
        tx.set_timer(PAYMENT_TIMER, it.patience, Overdue { order, was_extended: true }).await?;
    }
    Ok(())
}

async fn tell((): (), Released { order }: Released, _: Context) -> HandlerResult<Vec<Mail>> {
    let mail = Mail::with_subject(format!("Order {order} was not paid")).to("ada@example.com");
    Ok(vec![mail.text("We have released your items.").build()?])
}

async fn open(
    db: &Database,
    patience: Duration,
    transport: impl Transport,
) -> Result<(RelayBus, Checkout, Worker)> {
    let bus = RelayBus::mongo(db).await?;
    let outbox = Outbox::mongo(db).sender("shop@example.com").await?;
    let checkout = Checkout { reservations: db.collection("reservations"), patience };
    let saga = TxSubscriber::new("checkout", checkout.clone());
    let worker = (bus.worker())
        .subscribe(saga.on(reserve).on(sell).on(extend_or_release))
        .subscribe(outbox.subscriber("notices", ()).on(tell))
        .register()
        .await?;
    Ok((bus, checkout, worker.and(outbox.worker(transport).build()?)))
}

async fn publish(bus: &RelayBus, event: impl Event) -> Result<()> {
    let event = relaybus::Draft::from(event);
    Ok(bus.transaction(async |tx| tx.publish(event).await.map(drop)).await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = TestDatabase::new().await?;
    let patience = Duration::from_secs(1);
    let (bus, checkout, worker) = open(&db, patience, Console::new()).await?;
    for order in ["o1", "o2"] {
        publish(&bus, Placed { order: order.into() }).await?;
    }
    publish(&bus, Paid { order: "o1".into() }).await?;

    // A service would call `worker.run_until(shutdown_signal)` instead.
    for _ in 0..2 {
        worker.drain().await?;
        tokio::time::sleep(patience).await;
    }
    worker.drain().await?;
    let (sold, released) = (checkout.count("sold").await?, checkout.count("released").await?);
    println!("sold: {sold}; released: {released}");
    ensure!((sold, released) == (1, 1), "an order ended in the wrong state");
    Ok(())
}

#[cfg(test)]
mod tests {
    use relaybus::Events;
    use relaybus::mail::transport::MemoryTransport;

    use super::*;

    const ORDERS: u32 = 40;

    /// The first order is paid at once, and each further one a step nearer to its release or beyond.
    #[tokio::test]
    async fn a_payment_wins_exactly_if_it_committed_before_the_last_timer_fired() -> Result<()> {
        let db = TestDatabase::new().await?;
        let sent = MemoryTransport::new();
        let patience = Duration::from_millis(300);
        let (bus, checkout, worker) = open(&db, patience, sent.clone()).await?;
        let customer = async |n: u32| {
            let order = format!("o{n}");
            publish(&bus, Placed { order: order.clone() }).await?;
            tokio::time::sleep(10 * patience * n / ORDERS).await;
            let released =
                || checkout.reservations.find_one(doc! { "_id": &order, "state": "released" });
            while n == ORDERS - 1 && released().await?.is_none() {
                tokio::time::sleep(patience / 10).await;
            }
            publish(&bus, Paid { order }).await
        };
        let mut customers = Ok(Vec::new());
        let all =
            async { customers = futures::future::try_join_all((0..ORDERS).map(customer)).await };
        worker.run_until(all).await?;
        customers?;
        let (_, _, worker) = open(&db, patience, sent.clone()).await?;
        worker.drain().await?;

        let mut late = 0;
        for order in (0..ORDERS).map(|n| format!("o{n}")) {
            let events = bus.operator().events(&Events::all().key(&order)).await?.items;
            let paid = events.iter().find(|it| it.event_type == Paid::NAME).unwrap().sequence;
            let overdue = events.iter().filter(|it| it.event_type == Overdue::NAME);
            let (before, after): (Vec<_>, Vec<_>) = overdue.partition(|it| it.sequence < paid);
            assert!(after.is_empty(), "a timer of {order} fired after its payment");
            let state = if before.len() == 2 { "to refund" } else { "sold" };
            let expected = doc! { "_id": &order, "state": state };
            assert_eq!(checkout.reservations.count_documents(expected).await?, 1, "{order}");
            late += u32::from(before.len() == 2);
        }
        assert!((1..ORDERS).contains(&late), "the race had only one outcome");
        assert_eq!(sent.sent().len(), late as usize);
        assert!(bus.operator().timers(None).await?.items.is_empty());
        Ok(())
    }
}
