//! What only MongoDB has: a trail that expires, and clients.

use mongodb::bson::{Document, doc};
use relaybus::mail::audit::MongoAudit;
use relaybus::testing::TestDatabase;

use super::*;

/// For how many days a process with this sink has a new entry kept.
async fn days_kept(db: &TestDatabase, audit: MongoAudit) -> anyhow::Result<i64> {
    let outbox = Outbox::mongo(db).sender("shop@example.com").strict_audit(audit).await?;
    let mut session = db.client().start_session().await?;
    session.start_transaction().await?;
    let id = outbox.enqueue(&mut session, hello("x").build()?).await?.id;
    session.commit_transaction().await?;
    let trail = db.collection::<Document>("relaybus_mail_audit");
    let entry = trail.find_one(doc! { "job": id.as_str() }).await?.unwrap();
    let millis = |field| entry.get_datetime(field).unwrap().timestamp_millis();
    Ok((millis("expiresAt") - millis("at")) / 86_400_000)
}

#[tokio::test]
async fn every_process_keeps_the_trail_for_as_long_as_its_owner_says() -> Test {
    let db = test_database().await?;
    let trail = db.collection::<Document>("relaybus_mail_audit");
    let plain = || MongoAudit::new(&db);
    assert_eq!(days_kept(&db, plain()).await?, 30);
    assert_eq!(days_kept(&db, plain().retention(400 * DAY)).await?, 400);
    assert_eq!(days_kept(&db, plain()).await?, 400);

    trail.delete_one(doc! { "_id": "retention" }).await?;
    assert_eq!(days_kept(&db, plain()).await?, 400, "an older trail's entries tell");
    days_kept(&db, plain().retention(400 * DAY)).await?;
    assert_eq!(days_kept(&db, plain().retention(2 * DAY)).await?, 400, "both have one name");

    for (age, days) in [(399, 400), (401, 2)] {
        let then = mongodb::bson::DateTime::from(std::time::SystemTime::now() - age * DAY);
        let long = doc! { "$set": { "retentions.0.declaredAtMillis": then.timestamp_millis() } };
        trail.update_one(doc! { "_id": "retention" }, long).await?;
        assert_eq!(days_kept(&db, plain().retention(2 * DAY)).await?, days);
    }
    let other = doc! { "$set": { "programs.billing": 9 * 86_400_000_i64 } };
    trail.update_one(doc! { "_id": "retention" }, other).await?;
    assert_eq!(days_kept(&db, plain().retention(2 * DAY)).await?, 9);
    assert!(days_kept(&db, plain().retention(relaybus::FOREVER)).await? > 365 * 1000);
    let damage = doc! { "$set": { "programs.billing": "long" } };
    trail.update_one(doc! { "_id": "retention" }, damage).await?;
    assert!(days_kept(&db, plain().retention(2 * DAY)).await? > 365 * 1000, "its entries tell");
    Ok(())
}

#[tokio::test]
async fn a_session_of_another_client_is_refused() -> Test {
    let db = test_database().await?;
    let outbox = Outbox::mongo(&db).sender("shop@example.com").await?;
    let other = new_client().await?;
    let mut session = other.start_session().await?;
    session.start_transaction().await?;
    let refusal = outbox.enqueue(&mut session, hello("x").build()?).await.unwrap_err();
    assert!(refusal.to_string().contains("same client"), "{refusal}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_process_that_only_enqueues_keeps_its_retention_from_lapsing() -> Test {
    let desk = Desk::new().await;
    let days = |count| MailRetention::new(count * DAY, count * DAY);
    let producer = builder(&desk.store).retention(days(90)).await?;
    let _other = builder(&desk.store).retention(days(1)).await?;
    let much_later = async || {
        desk.clock.advance(100 * DAY);
        tokio::time::sleep(HOUR).await;
        desk.outbox.retention().await.unwrap().effective.unwrap()
    };
    assert_eq!(much_later().await, days(90));
    drop(producer);
    assert_eq!(much_later().await, days(1));
    Ok(())
}
