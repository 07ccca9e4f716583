//! `relaybus erase`, judged by all that the database holds afterwards.

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{AesGcm, JobState, Mail, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::*;
use serde_json::{Value, json};

use crate::support::command::{fail, outputs, relaybus};
use crate::support::*;

const SEALING_KEY: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

async fn dump(db: &TestDatabase) -> anyhow::Result<String> {
    let mut text = String::new();
    for name in db.list_collection_names().await? {
        let all: Vec<Document> = db.collection(&name).find(doc! {}).await?.try_collect().await?;
        text.extend(all.iter().map(|it| format!("{name} {it}\n")));
    }
    Ok(text)
}

async fn erase(db: &TestDatabase, flags: &[&str]) -> anyhow::Result<tokio::process::Command> {
    let mut command = relaybus(&uri_for(db.name()).await?);
    command.arg("erase").args(flags);
    Ok(command)
}

fn letter(to: &str) -> Result<Mail> {
    Mail::with_subject("Hello").text("Lovelace").to(to).build()
}

#[tokio::test]
async fn a_key_is_erased_from_events_the_intake_and_the_mail_of_every_queue() -> Test {
    let db = test_database().await?;
    let bus = RelayBus::mongo(&db).await?;
    let open = |queue| {
        Outbox::mongo(&db).queue(queue).sender("shop@example.com").audit(MongoAudit::new(&db))
    };
    let (plain, sealed) =
        (open("receipts").await?, open("secrets").codec(AesGcm::new(&[7; 32])?).await?);
    let mailer = |outbox: &Outbox| {
        outbox
            .subscriber(outbox.queue(), ())
            .on(async |(), _: Note, _| Ok(vec![letter("ada@example.com")?]))
    };
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "Lovelace has left"));
    let worker =
        bus.worker().subscribe(mailer(&plain)).subscribe(mailer(&sealed)).register().await?;
    let event = || Draft::from(note("Lovelace")).key("user-7").header("name", "Lovelace");
    bus.transaction(async |tx| tx.publish(event()).await).await?;
    worker.and(plain.worker(transport)).drain().await?;
    let mut waiting = arrival("Lovelace");
    waiting.insert("key", "user-7");
    db.collection("relaybus_intake").insert_one(waiting).await?;
    let before = dump(&db).await?;
    assert!(
        before.lines().any(|it| it.starts_with("relaybus_mail_audit") && it.contains("Lovelace"))
    );

    let (plan, _) =
        outputs(&mut erase(&db, &["--key", "user-7 ", "--dry-run", "--json"]).await?, 0).await;
    let expected = json!({ "events": 1, "timers": 0, "intake": 1, "mails": 2, "unfinished": 2 });
    assert_eq!(serde_json::from_str::<Value>(&plan)?, expected);
    assert!(
        fail(&mut erase(&db, &["--key", "user-7", "--yes"]).await?, 3).await.contains("--cancel")
    );
    assert!(
        fail(&mut erase(&db, &["--key", "user-7", "--cancel"]).await?, 2).await.contains("--yes")
    );
    assert_eq!(dump(&db).await?.matches("Lovelace").count(), before.matches("Lovelace").count());

    let (said, _) =
        outputs(&mut erase(&db, &["--key", "user-7", "--cancel", "--yes"]).await?, 0).await;
    assert_eq!(said, "Erased 1 event, 0 timers, 1 intake document and 2 mails.");
    let after = dump(&db).await?;
    assert!(!["Lovelace", "ada@", "\"data\""].iter().any(|it| after.contains(it)), "{after}");
    assert_eq!(sealed.stats().await?.cancelled, 1);
    let (said, _) = outputs(&mut erase(&db, &["--key", "user-7"]).await?, 0).await;
    assert!(said.starts_with("Nothing is left"), "{said}");
    Ok(())
}

#[tokio::test]
async fn an_address_or_a_tenant_finds_sealed_mail_that_no_event_caused() -> Test {
    let db = test_database().await?;
    RelayBus::mongo(&db).await?;
    let outbox =
        Outbox::mongo(&db).sender("shop@example.com").codec(AesGcm::new(&[7; 32])?).await?;
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Unknown, "the server hung up"));
    let in_doubt = outbox.send(letter("Ada <ada@example.com>")?).await?.id;
    Worker::from(outbox.worker(transport)).drain().await?;
    let similar = outbox.send(letter("nevada@example.com")?).await?.id;
    let of_tenant = Mail::with_subject("Hi").text("Hi").to("bob@example.com").tenant("acme");
    let of_tenant = outbox.send(of_tenant.build()?).await?.id;

    let by_address = ["--address", " ADA@Example.com", "--cancel", "--yes"];
    assert!(fail(&mut erase(&db, &by_address).await?, 3).await.contains("sealing keys"));
    outputs(erase(&db, &by_address).await?.env("RELAYBUS_SEALING_KEYS", SEALING_KEY), 0).await;
    outputs(&mut erase(&db, &["--tenant", "acme", "--cancel", "--yes"]).await?, 0).await;
    for (id, expected) in [
        (in_doubt, (JobState::DeliveryUnknown, false)),
        (similar, (JobState::Queued, true)),
        (of_tenant, (JobState::Cancelled, false)),
    ] {
        let job = outbox.get(id).await?.unwrap();
        assert_eq!((job.state(), job.data.is_some()), expected);
    }
    Ok(())
}
