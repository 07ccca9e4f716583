//! An erasure, where outboxes and audit trails lie elsewhere than beside one bus.

use relaybus::mail::Outbox;
use relaybus::mail::audit::MongoAudit;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::testing::{ManualClock, TestBus};

use super::*;
use crate::mail::hello;

/// A bus that has answered each of these notes with a mail.
async fn mailing(
    store: MongoEventStore,
    outbox: &Outbox,
    notes: &[&str],
) -> anyhow::Result<RelayBus> {
    let kit = TestBus::new(store, ManualClock::new()).await?;
    let mailer = Subscriber::new("s", outbox.clone()).on(async |outbox: Outbox, e: Note, _| {
        Ok(outbox.send(hello(&e.label).build()?).await.map(drop)?)
    });
    kit.subscribe(mailer).await?;
    publish(kit.bus(), notes.iter().copied()).await?;
    kit.drain().await?;
    Ok(kit.bus().clone())
}

#[tokio::test]
async fn another_buss_mail_for_the_same_key_waits_for_a_decision() -> Test {
    let db = test_database().await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    let shop = mailing(MongoEventStore::new(&db), &outbox, &["a1"]).await?.operator();
    let desk = mailing(MongoEventStore::new(&db).prefix("desk_"), &outbox, &["a2", "b2"])
        .await?
        .operator();
    for ops in [&shop, &desk] {
        let plan = ops.erase_key("a").dry_run().await?;
        assert_eq!((plan.mails, plan.mixed.len()), (1, 1));
    }
    assert_eq!(shop.erase_key("a").exempt_mixed().cancel_unfinished().await?.mails, 1);
    assert_eq!(outbox.list(mail::JobState::Queued).await?.items.len(), 2);
    Ok(())
}

#[tokio::test]
async fn mail_of_format_2_in_another_database_is_found_by_its_event() -> Test {
    let (db, elsewhere) = (test_database().await?, test_database().await?);
    let outbox = Outbox::mongo(&elsewhere).sender("shop@example.com").await?;
    let ops = mailing(MongoEventStore::new(&db), &outbox, &["a1", "b1", "c1"]).await?.operator();
    collection(&elsewhere, "mail")
        .update_many(doc! {}, doc! { "$unset": { "lineage": "" } })
        .await?;
    collection(&db, "events").delete_one(doc! { "key": "c" }).await?;
    let erase = || ops.erase_key("a").cancel_unfinished();
    assert!(erase().await.unwrap_err().to_string().contains(elsewhere.name()));
    let plan = erase().with_mail(&outbox).dry_run().await?;
    assert_eq!((plan.mails, plan.mixed.len()), (1, 1), "the third may be anybody's");
    assert_eq!(erase().with_mail(&outbox).exempt_mixed().await?.mails, 1);
    Ok(())
}

#[tokio::test]
async fn a_trail_under_another_prefix_is_erased_too() -> Test {
    let db = test_database().await?;
    let outbox = Outbox::builder(MongoOutbox::new(&db)).audit(MongoAudit::new(&db).prefix("log_"));
    let outbox = outbox.sender("shop@example.com").await?;
    let ops = mailing(MongoEventStore::new(&db), &outbox, &["a1"]).await?.operator();
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "Lovelace is unknown"));
    Worker::from(outbox.worker(transport)).drain().await?;
    assert!(
        stored_text(&db).await?.lines().any(|it| it.starts_with("log_") && it.contains("Lovelace"))
    );
    ops.erase_key("a").await?;
    assert!(!stored_text(&db).await?.contains("Lovelace"));
    Ok(())
}
