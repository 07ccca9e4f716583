//! `relaybus erase`, judged by all that the database holds afterwards.

use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{AesGcm, JobState, Mail, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::*;
use serde_json::{Value, json};

use crate::support::command::{fail, outputs, relaybus};
use crate::support::*;

const SEALING_KEY: &str = "BwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwc=";

async fn erase(db: &TestDatabase, flags: &[&str]) -> anyhow::Result<tokio::process::Command> {
    let mut command = relaybus(&uri_for(db.name()).await?);
    command.arg("erase").args(flags);
    Ok(command)
}

fn payload_file(label: &str) -> anyhow::Result<tempfile::NamedTempFile> {
    let file = tempfile::NamedTempFile::new()?;
    serde_json::to_writer(&file, &note(label))?;
    Ok(file)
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
    let before = stored_text(&db).await?;
    assert!(
        before.lines().any(|it| it.starts_with("relaybus_mail_audit") && it.contains("Lovelace"))
    );

    let (plan, _) =
        outputs(&mut erase(&db, &["--key", "user-7 ", "--dry-run", "--json"]).await?, 0).await;
    let plan: Value = serde_json::from_str(&plan)?;
    let counts = ["events", "timers", "intake", "mails", "unfinished"].map(|it| &plan[it]);
    assert_eq!(json!([counts, plan["cancelled"][0]["kind"]]), json!([[1, 0, 1, 2, 2], "intake"]));
    assert!(
        fail(&mut erase(&db, &["--key", "user-7", "--yes"]).await?, 3).await.contains("--cancel")
    );
    assert!(
        fail(&mut erase(&db, &["--key", "user-7", "--cancel"]).await?, 2).await.contains("--yes")
    );
    assert_eq!(
        stored_text(&db).await?.matches("Lovelace").count(),
        before.matches("Lovelace").count()
    );

    let (said, _) =
        outputs(&mut erase(&db, &["--key", "user-7", "--cancel", "--yes"]).await?, 0).await;
    let start = "Erased 1 event, 0 timers, 0 schedules, 1 intake document and 2 mails.\nCancelled:\n  the intake";
    assert!(said.starts_with(start) && said.contains("\n  the mail "), "{said}");
    let after = stored_text(&db).await?;
    assert!(!["Lovelace", "ada@", " data "].iter().any(|it| after.contains(it)), "{after}");
    assert_eq!(sealed.stats().await?.cancelled, 1);
    let (said, _) = outputs(&mut erase(&db, &["--key", "user-7"]).await?, 0).await;
    assert!(said.starts_with("Nothing is left"), "{said}");
    Ok(())
}

#[tokio::test]
async fn an_address_or_a_tenant_finds_sealed_mail_in_a_database_without_a_bus() -> Test {
    let db = test_database().await?;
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

#[tokio::test]
async fn a_subject_is_exported_and_then_erased_once_its_mixed_items_are_decided() -> Test {
    let db = test_database().await?;
    let (bus, uri) = (RelayBus::mongo(&db).await?, uri_for(db.name()).await?);
    let digest =
        TxSubscriber::new("s", ()).on_batch(async |(), _: Vec<(Note, Context)>, tx: &mut Tx| {
            tx.publish(Draft::from(memo("both")).key("k").id("digest")).await?;
            Ok(())
        });
    let worker = bus.worker().subscribe(digest).register().await?;
    for (subject, label) in [("ada", "Lovelace"), ("bob", "Kahn")] {
        let payload = payload_file(label)?;
        let flags = [
            "publish",
            "note",
            payload.path().to_str().unwrap(),
            "--key",
            "k",
            "--subject",
            subject,
        ];
        outputs(relaybus(&uri).args(flags), 0).await;
    }
    worker.drain().await?;

    let export = ["export", "--subject", "ada"];
    assert!(fail(relaybus(&uri).args(export), 3).await.contains("--exempt"));
    let (items, _) = outputs(relaybus(&uri).args(export).args(["--mixed", "Exempt"]), 0).await;
    let items: Vec<Value> = serde_json::from_str(&items)?;
    assert_eq!(Vec::from_iter(items.iter().map(|it| &it["payload"]["label"])), ["Lovelace"]);
    let (plan, _) = outputs(&mut erase(&db, &["--subject", "ada", "--dry-run"]).await?, 0).await;
    assert!(plan.ends_with("Mixed:\n  the event \"digest\" (memo)"), "{plan}");
    fail(&mut erase(&db, &["--subject", "ada", "--yes"]).await?, 3).await;
    outputs(&mut erase(&db, &["--subject", " ada", "--include", "digest", "--yes"]).await?, 0)
        .await;
    let left = stored_text(&db).await?;
    assert_eq!(["Lovelace", "both", "Kahn"].map(|it| left.contains(it)), [false, false, true]);
    Ok(())
}

#[tokio::test]
async fn the_command_seals_rotates_and_unseals() -> Test {
    const NEW_KEY: &str = "CAgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAg=";
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    let command = |keys: &str, flags: &[&str]| {
        let mut command = relaybus(&uri);
        command.args(flags).envs((!keys.is_empty()).then_some(("RELAYBUS_SEALING_KEYS", keys)));
        command
    };
    let payload = payload_file("Lovelace")?;
    let publish =
        |id| ["publish", "note", payload.path().to_str().unwrap(), "--key", "k", "--id", id];
    let in_clear = async || stored_text(&db).await.unwrap().matches("Lovelace").count();
    // The keys may be meant only for mail.
    outputs(&mut command(SEALING_KEY, &publish("1")), 0).await;
    assert_eq!(in_clear().await, 1);
    assert!(
        fail(&mut command("", &["setup", "--seal-events"]), 2)
            .await
            .contains("RELAYBUS_SEALING_KEYS")
    );
    outputs(&mut command(SEALING_KEY, &["reseal", "--seal-events"]), 0).await;
    outputs(&mut command(SEALING_KEY, &publish("2")), 0).await;
    assert_eq!(in_clear().await, 0);

    for keys in ["", NEW_KEY] {
        let refusal = fail(&mut command(keys, &publish("3")), 2).await;
        assert!(refusal.contains("RELAYBUS_SEALING_KEYS"), "{refusal}");
        let (shown, _) = outputs(&mut command(keys, &["event", "1"]), 0).await;
        assert!(shown.contains("Sealed") && !shown.contains("Lovelace"), "{shown}");
    }
    outputs(&mut command(&format!("{NEW_KEY}, {SEALING_KEY}"), &["reseal"]), 0).await;
    assert!(outputs(&mut command(NEW_KEY, &["event", "1"]), 0).await.0.contains("Lovelace"));
    outputs(&mut command("", &["erase", "--key", "nobody"]), 0).await;
    outputs(&mut command(NEW_KEY, &["reseal", "--unseal", "--yes"]), 0).await;
    outputs(&mut command("", &publish("3")), 0).await;
    assert_eq!(in_clear().await, 3);
    Ok(())
}
