//! A filter by type takes patterns, for deliveries as for events.

use relaybus::testing::TestBus;
use relaybus::*;
use serde_json::{Value, json};

use crate::support::*;

async fn every_covered_delivery_is_selected<S: Send + 'static>(bus: &RelayBus<S>) -> Test {
    let any =
        |id, asked| Subscriber::new(id, ()).on_matching(asked, async |(), _: Value, _| Ok(()));
    let worker = bus.worker().subscribe(any("all", "*")).subscribe(any("orders", "order.*"));
    drop(worker.subscribe(any("placed", "order.placed")).register().await?);
    let names = ["order.placed", "order.paid", "orders", "order_x", "refund.made"];
    let drafts = || names.map(|name| Draft::json(name, json!({})));
    bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;

    let operator = bus.operator();
    for (asked, count) in
        [("order.*", 5), ("order.pl*", 3), ("order.paid", 2), ("order", 0), ("*", 8)]
    {
        let filter = Deliveries::all().event_type(asked);
        assert_eq!(operator.list(&filter).await?.items.len(), count, "{asked}");
    }
    let misplaced = operator.list(&Deliveries::all().event_type("*.placed")).await.unwrap_err();
    assert!(misplaced.to_string().contains("only at its end"), "{misplaced}");
    assert_eq!(operator.cancel(&Deliveries::all().event_type("order.*")).await?.changed, 5);
    Ok(())
}

#[tokio::test]
async fn in_memory() -> Test {
    every_covered_delivery_is_selected(TestBus::memory().bus()).await
}

#[tokio::test]
async fn in_mongodb() -> Test {
    let db = test_database().await?;
    every_covered_delivery_is_selected(&RelayBus::mongo(&db).await?).await
}
