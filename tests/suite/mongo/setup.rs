//! The store's options and its schema.

use std::sync::atomic::{AtomicU32, Ordering};

use mongodb::options::{
    ClientOptions, IndexOptions, ReadConcern, ReadPreference, TransactionOptions, WriteConcern,
};
use mongodb::{Client, IndexModel};
use relaybus::testing::{ManualClock, TestBus};

use super::*;

#[tokio::test]
async fn setup_can_be_repeated_and_raced() -> Test {
    let db = test_database().await?;
    let store = MongoEventStore::new(&db).prefix("shop.");
    tokio::try_join!(store.setup(), store.setup(), store.setup())?;
    store.setup().await?;
    let mut names = db.list_collection_names().await?;
    names.sort();
    assert_eq!(
        names,
        [
            "deliveries",
            "events",
            "intake",
            "keys",
            "limits",
            "lineages",
            "schedules",
            "subscriptions",
            "timers",
            "workers"
        ]
        .map(|n| format!("shop.{n}"))
    );
    assert!(matches!(store.prefix("a$").setup().await, Err(Error::Invalid { .. })));
    Ok(())
}

#[tokio::test]
async fn a_schema_of_ones_own_is_checked_and_may_use_other_names() -> Test {
    let db = test_database().await?;
    let log = Log::default();
    let store = MongoEventStore::new(&db).manual_schema();
    let problem = async || RelayBus::new(store.clone()).await.unwrap_err().to_string();
    assert!(problem().await.contains("the collection `relaybus_events` is missing"));
    for wanted in store.schema() {
        db.create_collection(wanted.name).await?;
    }
    assert!(problem().await.contains("the index `quiet`"));

    for wanted in store.schema() {
        for mut index in wanted.indexes {
            index.options.as_mut().unwrap().name = None;
            // As a shell would write the directions.
            index.keys = index.keys.keys().map(|field| (field.clone(), 1.0.into())).collect();
            db.collection::<Document>(&wanted.name).create_index(index).await?;
        }
    }
    store.setup().await?;
    assert_eq!(collection(&db, "deliveries").list_index_names().await?.len(), 8);
    let bus = RelayBus::new(store).await?;
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    publish(&bus, ["a1"]).await?;
    assert_eq!(worker.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn an_index_in_the_way_is_named_and_left_alone() -> Test {
    let claim_keys = doc! { "subscriber": 1, "suspect": 1, "type": 1, "dueAt": 1 };
    for (name, keys) in [("claim", doc! { "other": 1 }), ("not_partial", claim_keys)] {
        let db = test_database().await?;
        let options = IndexOptions::builder().name(name.to_owned()).build();
        let deliveries = collection(&db, "deliveries");
        deliveries.create_index(IndexModel::builder().keys(keys).options(options).build()).await?;
        let error = RelayBus::mongo(&db).await.unwrap_err().to_string();
        assert!(error.contains(&format!("the index `{name}` has its name or keys")), "{error}");
        assert!(error.contains("drop that index"), "{error}");
        assert_eq!(deliveries.list_index_names().await?, ["_id_", name]);
    }
    Ok(())
}

#[tokio::test]
async fn ids_and_transaction_options_can_be_chosen() -> Test {
    let db = test_database().await?;
    let next = AtomicU32::new(1);
    let store = MongoEventStore::new(&db)
        .id_generator(move || format!("e{}", next.fetch_add(1, Ordering::Relaxed)));
    let bus = RelayBus::new(store.clone()).await?;
    assert_eq!(bus.transaction(async |tx| tx.publish(note("1")).await).await?.id, "e1");

    // Transactions do not allow this level, so the server's refusal shows that the option arrived.
    let impossible = TransactionOptions::builder().read_concern(ReadConcern::linearizable());
    let bus = RelayBus::new(store.clone().transaction_options(impossible.build())).await?;
    let error = bus.transaction(async |tx| tx.publish(note("2")).await).await.unwrap_err();
    assert!(error.to_string().contains("readConcern"), "{error}");

    let secondary = ReadPreference::Secondary { options: None };
    let stale = TransactionOptions::builder().selection_criteria(Some(secondary.into())).build();
    assert!(matches!(
        RelayBus::new(store.transaction_options(stale)).await,
        Err(Error::Invalid { .. })
    ));
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn setup_creates_a_manual_schema_for_mail_too() -> Test {
    use relaybus::mail::{Outbox, audit::MongoAudit, store::MongoOutbox};

    let db = test_database().await?;
    let store = MongoOutbox::new(&db).manual_schema();
    let audit = MongoAudit::new(&db).manual_schema();
    let connect = || Outbox::builder(store.clone()).audit(audit.clone());
    assert!(matches!(connect().await, Err(Error::Schema { .. })));
    store.setup().await?;
    assert!(matches!(connect().await, Err(Error::Schema { .. })));
    audit.setup().await?;
    assert!(connect().await?.is_idle().await?);
    Ok(())
}

#[tokio::test]
async fn the_options_of_the_client_change_nothing() -> Test {
    let uri = &server_uri().await?;
    let with = async |w| {
        let mut options = ClientOptions::parse(uri).await?;
        options.write_concern = Some(WriteConcern::nodes(w));
        Client::with_options(options)
    };
    for client in [with(0).await?, with(40).await?, topology::strict(uri).await] {
        let owner = test_database().await?;
        let log = Log::default();
        let db = client.database(owner.name());
        let kit = TestBus::new(MongoEventStore::new(&db), ManualClock::new()).await?;
        let bus = kit.bus();
        let ops = kit.bus().operator();
        kit.subscribe(recorder("s", &log)).await?;
        publish(bus, ["a1"]).await?;
        let mut session = client.start_session().await?;
        let outside = bus.join(&mut session).publish(note("a2")).await;
        assert!(matches!(outside, Err(Error::NoTransaction)), "{outside:?}");
        kit.drain().await?;

        kit.clock().advance(HOUR);
        assert_eq!(ops.events(&Events::all()).await?.items.len(), 1);
        assert_eq!(ops.replay("s").rerun().await?.reset, 1);
        kit.drain().await?;
        assert_eq!(log.all(), ["a1", "a1"]);
        assert_eq!(ops.purge(Retention::default()).idle_keys(MINUTE).await?.keys, 0);
        kit.clock().advance(8 * DAY);
        assert_eq!(ops.purge(Retention::default()).idle_keys(MINUTE).await?.keys, 1);
    }
    Ok(())
}
