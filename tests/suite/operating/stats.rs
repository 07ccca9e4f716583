//! What `relaybus stats` and `relaybus why` say about things that need a person.

use relaybus::testing::TestDatabase;
use relaybus::*;
use serde_json::Value;

use crate::support::command::{outputs, relaybus};
use crate::support::*;

async fn run(db: &TestDatabase, arguments: &[&str]) -> String {
    let uri = uri_for(db.name()).await.unwrap();
    outputs(relaybus(&uri).args(arguments), 0).await.0
}

#[tokio::test]
async fn a_held_key_is_announced_with_commands_that_free_it() -> Test {
    let db = test_database().await?;
    let bus = RelayBus::mongo(&db).await?;
    let broken = Subscriber::new("s", ()).on(async |(), _: Note, _| Err(HandlerError::fatal("no")));
    let worker = bus.worker().subscribe(broken).register().await?;
    bus.transaction(async |tx| tx.publish(note("a1")).id("it's $(a1)").await).await?;
    worker.drain().await?;

    let stats = run(&db, &["stats"]).await;
    for part in ["KEYS HELD", "1 dead letter holds its key", "relaybus requeue s --state held"] {
        assert!(stats.contains(part), "{stats}");
    }
    let why = run(&db, &["why", "a"]).await;
    assert!(why.contains("This key is HELD"), "{why}");
    assert!(why.contains(r"relaybus bury s --event='it'\''s $(a1)'"), "{why}");

    run(&db, &["bury", "s", "--state", "held", "--yes"]).await;
    assert!(!run(&db, &["stats"]).await.contains("KEYS HELD"));
    Ok(())
}

#[tokio::test]
async fn the_programs_that_run_a_subscriber_are_named() -> Test {
    let db = test_database().await?;
    let bus = RelayBus::mongo(&db).await?;
    let running =
        Running::start(bus.worker().subscribe(recorder("s", &Log::default())).register().await?);
    eventually(1, async || bus.operator().stats("s").await.unwrap().workers).await;
    let stats: Value = serde_json::from_str(&run(&db, &["stats", "--json"]).await)?;
    assert_eq!(
        stats["subscribers"][0]["programs"][0],
        bus.operator().stats("s").await?.programs[0]
    );

    // A second service's worker, as its heartbeat would stand in the store.
    let workers = db.collection::<mongodb::bson::Document>("relaybus_workers");
    let mut other = workers.find_one(mongodb::bson::doc! {}).await?.unwrap();
    other.insert("_id", "another");
    other.insert("program", "billing");
    let other = workers.insert_one(other).await?.inserted_id;
    let stats = run(&db, &["stats"]).await;
    assert!(stats.contains("2 PROGRAMS") && stats.contains("(billing, "), "{stats}");

    workers.delete_one(mongodb::bson::doc! { "_id": other }).await?;
    running.stop().await;
    let stats = run(&db, &["stats"]).await;
    assert!(stats.contains("last served 2"), "{stats}");
    Ok(())
}

#[tokio::test]
async fn the_command_knows_mail_only_in_a_build_with_mail() -> Test {
    let db = test_database().await?;
    run(&db, &["setup"]).await;
    let has_outbox = db.list_collection_names().await?.contains(&"relaybus_mail".into());
    let help = run(&db, &["--help"]).await;
    let shows_mail = run(&db, &["stats"]).await.contains("MAIL QUEUE");
    let found = [has_outbox, shows_mail, help.contains("\n  mail "), help.contains("--queue")];
    assert_eq!(found, [cfg!(feature = "mail"); 4], "{help}");
    assert!(run(&db, &["retention"]).await.contains("The bus"));
    Ok(())
}
