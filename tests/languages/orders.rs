//! Python and Node.js publish in their own transactions, and receive through relays that are killed.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use mongodb::bson::doc;
use relaybus::testing::{MongoServer, TestDatabase};
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use super::*;

const SECRET: &str = "whsec_dGhlIHJlbGF5J3MgdGVzdCBzZWNyZXQh";
const PROGRAMS: [&str; 2] = ["orders.py", "orders.mjs"];
/// Each program places so many, and rolls back every fifth.
const ORDERS: usize = 150;

#[derive(Deserialize)]
struct Order {
    customer: String,
    number: u32,
}

/// A program that receives in this way: its port, the orders that it prints, and its process.
async fn receiver(
    name: &str,
    way: &str,
) -> anyhow::Result<(String, Lines<BufReader<ChildStdout>>, Child)> {
    let mut command = program(name);
    let mut process =
        command.arg(way).env("RELAYBUS_WEBHOOK_SECRET", SECRET).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
    Ok((lines.next_line().await?.expect("it prints its port"), lines, process))
}

#[tokio::test]
async fn web_frameworks_read_the_default_and_the_sdks_their_own_content_type() -> Test {
    let db = TestDatabase::new().await?;
    let uri = MongoServer::shared().await?.uri_for(db.name());
    let bus = relaybus::RelayBus::mongo(&db).await?;
    let for_sdks = Some("--cloudevents-content-type");
    for (name, way, flag) in [
        ("orders.mjs", "express", None),
        ("orders.py", "flask", None),
        ("orders.py", "fastapi", None),
        ("orders.mjs", "sdk", for_sdks),
        ("orders.py", "sdk", for_sdks),
    ] {
        let (port, mut lines, _process) = receiver(name, way).await?;
        let id = format!("{name}-{way}");
        let mut relay = relaybus();
        relay.env("MONGODB_URI", &uri).env("RELAYBUS_WEBHOOK_SECRET", SECRET);
        relay.args(["relay", &id, "--match", &id, "--source", "urn:shop:1", "--drain"]).args(flag);
        output(relay.arg("--url").arg(format!("http://127.0.0.1:{port}/"))).await?;

        let order = serde_json::json!({ "city": "Köln", "cents": 5_000_000_000_u64 });
        let draft = relaybus::Draft::json(&id, &order).key("k").tenant("t").header("via", "web");
        bus.transaction(async |tx| tx.publish(draft).await).await?;
        output(&mut relay).await?;
        let line = tokio::time::timeout(PATIENCE, lines.next_line()).await??.expect("it runs");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&line)?, order, "{id}");
    }
    Ok(())
}

#[tokio::test]
async fn nothing_is_lost_or_out_of_order_while_relays_are_killed() -> Test {
    let db = TestDatabase::new().await?;
    let uri = MongoServer::shared().await?.uri_for(db.name());
    db.create_collection("orders").await?;
    let relay = |id: &str, port: &str, secret: &str| {
        let mut relay = relaybus();
        relay.env("MONGODB_URI", &uri).env("RELAYBUS_WEBHOOK_SECRET", secret);
        relay.args(["relay", id, "--match", "order.*", "--lease", "1s", "--rate", "60/s", "--url"]);
        relay.arg(format!("http://127.0.0.1:{port}/"));
        relay
    };
    let mut receivers = Vec::new();
    for (name, way) in PROGRAMS.into_iter().zip(["flask", "express"]) {
        let (port, lines, process) = receiver(name, way).await?;
        output(relay(name, &port, SECRET).arg("--drain")).await?;
        output(relay(&format!("forged-{name}"), &port, SECRET).arg("--drain")).await?;
        receivers.push((name, port, lines, process));
    }
    let place = async |name| {
        output(program(name).args(["place", &ORDERS.to_string()]).env("MONGODB_URI", &uri)).await
    };
    let placing = futures::future::try_join_all(PROGRAMS.map(place));

    let receiving = receivers.iter_mut().map(async |(name, port, lines, _)| {
        let (mut calls, mut distinct) = (Vec::<Order>::new(), BTreeSet::new());
        let mut process = relay(name, port, SECRET).spawn()?;
        while distinct.len() < 2 * ORDERS * 4 / 5 {
            let line = tokio::time::timeout(PATIENCE, lines.next_line()).await??.expect("it runs");
            assert!(line.contains("5000000000"), "{line}");
            calls.push(serde_json::from_str(&line)?);
            if distinct.insert(line) && distinct.len() % 70 == 0 {
                process.kill().await?;
                process = relay(name, port, SECRET).spawn()?;
            }
        }
        anyhow::Ok(calls)
    });
    let (_, received) = tokio::try_join!(placing, futures::future::try_join_all(receiving))?;

    let orders = db.collection::<Order>("orders");
    let orders: Vec<_> =
        orders.find(doc! {}).sort(doc! { "number": 1 }).await?.try_collect().await?;
    for calls in received {
        assert_eq!(first_calls(&calls), first_calls(&orders));
    }
    for (name, port, ..) in &receivers {
        let id = format!("forged-{name}");
        let mut forged = relay(&id, port, "whsec_c29tZWJvZHkgZWxzZSdzIHNlY3JldA==")
            .stderr(Stdio::null())
            .spawn()?;
        let is_denied = |wait: &relaybus::Obstacle| {
            wait.detail.as_ref().is_some_and(|it| it.contains("the endpoint answered 40"))
        };
        let ops = relaybus::RelayBus::mongo(&db).await?.operator();
        let waiting = async {
            while !ops.stats(&id).await?.waits.iter().any(is_denied) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            ops.stats(&id).await
        };
        let stats = tokio::time::timeout(PATIENCE, waiting).await??;
        assert_eq!((stats.completed, stats.held), (0, 0));
        forged.kill().await?;
    }
    Ok(())
}

/// Each customer's numbers in their order, without those that a killed relay sent again.
fn first_calls(calls: &[Order]) -> BTreeMap<&str, Vec<u32>> {
    let mut all = BTreeMap::<_, Vec<u32>>::new();
    for Order { customer, number } in calls {
        let numbers = all.entry(customer.as_str()).or_default();
        if !numbers.contains(number) {
            numbers.push(*number);
        }
    }
    all
}
