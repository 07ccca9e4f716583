//! `relaybus doctor` and `relaybus setup`.

use mongodb::bson::{DateTime, Document, doc};
use relaybus::{HandlerError, RelayBus, Subscriber};
use tracing_subscriber::layer::{Layer, SubscriberExt};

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
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    finds(&uri, "problem", "nothing is set up").await;
    outputs(relaybus(&uri).arg("setup"), 0).await;
    finds(&uri, "ok", "13 collections").await;

    db.collection::<Document>("relaybus_deliveries").drop_index("claim").await?;
    finds(&uri, "problem", "the index `claim`").await;
    let bus = RelayBus::mongo(&db).await?;
    let worker = bus.worker().subscribe(recorder("s", &Log::default())).register().await?;
    publish(&bus, ["a1"]).await?;
    finds(&uri, "problem", "`s` has no worker, and 1 deliveries are due; start one").await;
    let long_ago = doc! { "$set": { "subscribers.s.registeredAt": DateTime::from_millis(0) } };
    let subscriptions = db.collection::<Document>("relaybus_subscriptions");
    subscriptions.update_one(doc! { "_id": "subscriptions" }, long_ago).await?;
    finds(&uri, "problem", "`s` seems abandoned").await;

    let running = Running::start(worker);
    eventually(1, async || bus.operator().stats("s").await.unwrap().workers).await;
    finds(&uri, "ok", "`s` is served").await;

    // It was served a moment ago, and a reminder is all that waits.
    eventually(1, async || bus.operator().stats("s").await.unwrap().completed).await;
    running.stop().await;
    bus.transaction(async |tx| tx.publish(note("b1")).delay(DAY).await).await?;
    finds(&uri, "warning", "`s` has no worker, and nothing is due").await;
    publish(&bus, ["c1"]).await?;
    let (found, _) = outputs(relaybus(&uri).arg("doctor"), 3).await;
    assert!(found.contains("start one") && !found.contains("remove"), "{found}");

    let later = doc! { "$set": { "version": 4 } };
    subscriptions.update_one(doc! { "_id": "format" }, later).await?;
    finds(&uri, "problem", "is in format 4").await;
    Ok(())
}

#[tokio::test]
async fn two_programs_under_one_subscriber_id_are_named() -> Test {
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    let bus = RelayBus::mongo(&db).await?;
    let said = Log::default();
    let _listening = listen(&said);
    let mut running = Vec::new();
    for program in ["billing", "billing", "shipping"] {
        let worker = bus.worker().subscribe(recorder("s", &Log::default())).program(program);
        running.push(Running::start(worker.register().await?));
        eventually(running.len(), async || bus.operator().stats("s").await.unwrap().workers).await;
    }
    let names_both = |line: &String| line.contains("billing") && line.contains("shipping");
    said.until(|lines| lines.iter().any(names_both)).await;
    assert!(said.all().iter().all(names_both), "{:?}", said.all());
    finds(&uri, "problem", r#"`s` is run by the programs ["billing", "shipping"]"#).await;
    Ok(())
}

#[tokio::test]
async fn held_keys_and_lost_collections_are_found_and_rebuilt() -> Test {
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    let bus = RelayBus::mongo(&db).await?;
    let said = Log::default();
    let _listening = listen(&said);
    let failing =
        Subscriber::new("s", ()).on(async |(), _: Note, _| Err(HandlerError::fatal("no")));
    let worker = bus.worker().subscribe(failing).register().await?;
    bus.transaction(async |tx| tx.publish(note("a1")).id("e1").await).await?;
    worker.drain().await?;
    said.until(|lines| lines.iter().any(|it| it.contains("holds its key") && it.contains("e1")))
        .await;
    finds(&uri, "problem", "`s` has keys that dead letters hold (1)").await;

    for name in ["relaybus_deliveries", "relaybus_keys"] {
        db.collection::<Document>(name).drop().await?;
    }
    outputs(relaybus(&uri).arg("setup"), 0).await;
    finds(&uri, "problem", "1 deliveries are missing").await;
    finds(&uri, "problem", "the counters of 1 keys").await;
    assert!(fail(relaybus(&uri).arg("rebuild"), 2).await.contains("1 delivery and 1 keys"));
    let (_, advice) = outputs(relaybus(&uri).args(["rebuild", "--yes"]), 0).await;
    assert!(advice.contains("--code lost"), "{advice}");
    outputs(relaybus(&uri).args(["cancel", "s", "--code", "lost", "--yes"]), 0).await;
    finds(&uri, "ok", "every event has its deliveries").await;

    db.collection::<Document>("relaybus_subscriptions").delete_many(doc! {}).await?;
    finds(&uri, "problem", "`s` has lost its subscription").await;
    Ok(())
}

/// Listens to this thread, until the result is dropped.
fn listen(log: &Log) -> impl Sized {
    // With only one listener in the process, another thread's first use of a line can switch it off.
    let second = tracing::Dispatch::new(tracing_subscriber::registry());
    let listener = tracing_subscriber::registry().with(Listener(log.clone()));
    (tracing::subscriber::set_default(listener), second)
}

/// Writes down the fields of each error that is logged.
struct Listener(Log);

impl<S: tracing::Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &tracing::Event<'_>, _: tracing_subscriber::layer::Context<'_, S>) {
        if *event.metadata().level() == tracing::Level::ERROR {
            let mut line = String::new();
            event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
                line += &format!("{value:?} ");
            });
            self.0.push(line);
        }
    }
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

#[tokio::test]
async fn counters_that_far_outnumber_the_events_are_found_until_the_retention_covers_them() -> Test
{
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    outputs(relaybus(&uri).arg("setup"), 0).await;
    let counters = (0..10_001).map(|n| doc! { "_id": n.to_string() });
    db.collection("relaybus_keys").insert_many(counters).await?;
    finds(&uri, "warning", "10001 keys have a counter").await;
    outputs(
        relaybus(&uri).args(["retention", "--finished", "7days", "--idle-keys", "30days", "--yes"]),
        0,
    )
    .await;
    let (found, _) = outputs(relaybus(&uri).arg("doctor"), 0).await;
    assert!(!found.contains("have a counter"), "{found}");
    Ok(())
}
