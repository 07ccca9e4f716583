//! What the command says and does about keys that cannot fire, and about documents that are set aside.

use std::time::Duration;

use mongodb::bson::{Document, doc};
use relaybus::{RelayBus, Schedule};

use super::site::Site;
use crate::support::cluster::Cluster;
use crate::support::command::{outputs, relaybus};
use crate::support::*;

#[tokio::test]
async fn a_document_that_is_set_aside_is_explained_listed_retried_and_discarded() -> Test {
    let site = Site::new().await?;
    let (bus, log) = (RelayBus::mongo(&site.db).await?, Log::default());
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    let intake = site.db.collection::<Document>("relaybus_intake");
    let malformed =
        |label, id| with(arrival(label), doc! { "_id": id, "headers": { "": "no name" } });
    intake
        .insert_many([malformed("a1", "7"), arrival("a2"), malformed("b1", "8"), arrival("b2")])
        .await?;
    bus.transaction(async |tx| tx.set_timer("overdue", MILLI, memo("a9")).await).await?;
    worker.drain().await?;

    site.says("why a", 0, &["set_aside:", "header name", "timer_behind_intake:", "1 wait behind"])
        .await;
    site.says("doctor", 3, &["2 documents have been set aside", "relaybus intake list"]).await;
    let listed = site.json("intake list --key b").await;
    assert_eq!(
        (&listed["items"][0]["id"], &listed["items"][0]["holdsKey"]),
        (&"\"8\"".into(), &true.into())
    );
    site.says("intake list", 0, &["\"7\"", "\"8\"", "note"]).await;
    site.says("intake retry", 2, &["give an _id, --key or --all"]).await;
    site.says("intake discard 9 --yes", 2, &["no such document"]).await;
    site.says("intake discard --key b", 2, &["deletes 1 document", "--yes"]).await;

    intake.update_one(doc! { "_id": "7" }, doc! { "$unset": { "headers": "" } }).await?;
    site.says("intake retry 7", 0, &["Retried 1 document."]).await;
    assert_eq!(site.json("intake discard --all --yes").await["discarded"], 1);
    worker.drain().await?;
    assert_eq!((log.of_key("a"), log.of_key("b")), (series("a", 2), vec!["b2".into()]));
    Ok(())
}

#[tokio::test]
async fn why_names_the_open_transaction_that_a_key_waits_for() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let mut session = site.db.client().start_session().await?;
    session.start_transaction().await?;
    bus.join(&mut session).publish_all(["a0", "b0", "c0"].map(memo)).await?;
    bus.transaction(async |tx| {
        tx.set_timer("t", Duration::ZERO, memo("a1")).await?;
        tx.set_schedule(Schedule::every("every second", SECOND, memo("b1"))).await
    })
    .await?;
    site.db.collection("relaybus_intake").insert_one(arrival("c1")).await?;
    let _running = Running::start(bus.worker().register().await?);
    for (key, place) in [("a", "/timers/0"), ("b", "/schedules/0"), ("c", "/intake")] {
        let kind = format!("{place}/obstacles/0/kind");
        eventually(Some("key_locked".into()), async || {
            site.json(&format!("why {key}")).await.pointer(&kind).cloned()
        })
        .await;
    }
    site.says("schedule list --key b", 0, &["every second"]).await;
    Ok(())
}

#[tokio::test]
async fn other_schedulers_spellings_are_taken_and_a_month_is_no_interval() -> Test {
    let site = Site::new().await?;
    site.says("schedule set invoice --every 1month --type note", 2, &["\"0 0 1 * *\"", "--cron"])
        .await;
    let set = async |cron| {
        outputs(site.command("schedule set s --type note --cron").arg(cron), 0).await.0
    };
    assert!(set("@every 5m").await.contains("every 5m"));
    assert!(set("CRON_TZ=Asia/Tokyo 0 2 * * *").await.contains("0 2 * * * (Asia/Tokyo)"));
    Ok(())
}

#[tokio::test]
async fn a_user_with_read_write_upgrades_and_is_told_who_can_replace_the_validator() -> Test {
    let cluster = Cluster::replica_set(1).await.with_logins().await;
    let db = cluster.client().await.database("shop");
    db.run_command(doc! { "createUser": "app", "pwd": "app", "roles": ["readWrite"] }).await?;
    // The intake as release 2 left it.
    let fields = doc! { "type": {}, "payload": {}, "ts": {}, "key": {}, "setAside": { "bsonType": "string" } };
    let schema = doc! {
        "required": ["type", "payload", "ts"],
        "additionalProperties": false,
        "patternProperties": { "^_": {} },
        "properties": fields,
    };
    db.run_command(doc! { "create": "relaybus_intake", "validator": { "$jsonSchema": schema } })
        .await?;
    let order = doc! { "key": { "setAside": 1, "ts": 1 }, "name": "order" };
    db.run_command(doc! { "createIndexes": "relaybus_intake", "indexes": [order] }).await?;
    db.collection("relaybus_subscriptions")
        .insert_one(doc! { "_id": "format", "version": 2 })
        .await?;
    let intake = db.collection::<Document>("relaybus_intake");
    intake.update_one(doc! { "_id": 1 }, doc! { "$set": arrival("a1") }).upsert(true).await?;
    intake.insert_many([arrival("a2"), arrival("b1")]).await?;

    let as_app = cluster.uri().replace("root:root", "app:app").replace("/?", "/shop?");
    let (_, said) = outputs(
        relaybus(&as_app).args(["schedule", "set", "s", "--every", "9h", "--type", "t"]),
        0,
    )
    .await;
    assert!(said.contains("run `relaybus setup`"), "{said}");
    assert!(!intake.list_index_names().await?.contains(&"order".into()));
    let app = mongodb::Client::with_uri_str(&as_app).await?.database("shop");
    let (bus, log) = (RelayBus::mongo(&app).await?, Log::default());
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    worker.drain().await?;
    assert_eq!((log.all(), bus.operator().intake(None).await?.held), (series("b", 1), 1));
    assert!(outputs(relaybus(&as_app).arg("doctor"), 3).await.0.contains("run `relaybus setup`"));
    assert!(outputs(relaybus(&as_app).arg("setup"), 3).await.1.contains("collMod"));

    let as_owner = format!("{}&authSource=admin", cluster.uri().replace("/?", "/shop?"));
    outputs(relaybus(&as_owner).arg("setup"), 0).await;
    assert!(!outputs(relaybus(&as_app).arg("doctor"), 3).await.0.contains("validator"));
    assert!(
        intake
            .update_one(doc! { "_id": 2 }, doc! { "$set": arrival("c1") })
            .upsert(true)
            .await
            .is_err()
    );
    Ok(())
}
