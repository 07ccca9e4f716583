//! `relaybus doctor` and `relaybus setup`.

use mongodb::bson::{Document, doc};
use relaybus::RelayBus;
use relaybus::testing::{MongoServer, TestDatabase};

use crate::support::cluster::Cluster;
use crate::support::command::{fail, outputs, relaybus};
use crate::support::*;

/// Asserts that the doctor has a line with this status and text.
async fn finds(uri: &str, status: &str, text: &str) {
    let (found, _) =
        outputs(relaybus(uri).arg("doctor"), if status == "problem" { 3 } else { 0 }).await;
    assert!(found.lines().any(|line| line.starts_with(status) && line.contains(text)), "{found}");
}

#[tokio::test]
async fn missing_indexes_and_abandoned_subscribers_are_found() -> Test {
    let db = TestDatabase::new().await?;
    let uri = MongoServer::shared().await?.uri_for(db.name());
    finds(&uri, "problem", "nothing is set up").await;
    outputs(relaybus(&uri).arg("setup"), 0).await;
    finds(&uri, "ok", "8 collections").await;

    db.collection::<Document>("relaybus_deliveries").drop_index("claim").await?;
    finds(&uri, "problem", "the index `claim`").await;
    let bus = RelayBus::mongo(&db).await?;
    let worker = bus.worker().subscribe(recorder("s", &Log::default())).register().await?;
    publish(&bus, ["a1"]).await?;
    finds(&uri, "problem", "`s` seems abandoned").await;

    let _running = Running::start(worker);
    eventually(1, async || bus.operator().stats("s").await.unwrap().workers).await;
    finds(&uri, "ok", "`s` is served").await;

    let (subscriptions, later) =
        (db.collection::<Document>("relaybus_subscriptions"), doc! { "$set": { "version": 2 } });
    subscriptions.update_one(doc! { "_id": "format" }, later).await?;
    finds(&uri, "problem", "is in format 2").await;
    Ok(())
}

#[tokio::test]
async fn missing_privileges_are_named_and_a_password_never_is() -> Test {
    let cluster = Cluster::replica_set(1).await.with_logins().await;
    let db = cluster.client().await.database("shop");
    RelayBus::mongo(&db).await?;
    for role in ["read", "readWrite"] {
        db.run_command(doc! { "createUser": role, "pwd": "hunter2", "roles": [role] }).await?;
    }
    let uri = |login: &str| cluster.uri().replace("root:root", login).replace("/?", "/shop?");
    finds(&uri("read:hunter2"), "problem", r#"lacks {"insert", "remove", "update"}"#).await;
    finds(&uri("readWrite:hunter2"), "ok", "all that is needed").await;

    outputs(relaybus(&uri("read:hunter2")).arg("stats"), 0).await;
    let refused = fail(relaybus(&uri("read:hunter3")).arg("stats"), 1).await;
    cluster.kill(0);
    let unreachable = fail(relaybus(&uri("read:hunter2")).arg("stats"), 1).await;
    assert!(refused.contains("Authentication failed") && !refused.contains("hunter"), "{refused}");
    assert!(
        unreachable.contains("cannot reach") && !unreachable.contains("hunter"),
        "{unreachable}"
    );
    Ok(())
}
