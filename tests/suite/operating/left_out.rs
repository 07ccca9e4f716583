//! No command reports success after leaving out a part of what was asked, unless it says so.

use relaybus::mail::AesGcm;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::*;
use serde_json::{Value, json};

use super::site::{Site, failing};
use crate::mail::hello;
use crate::support::command::{fail, outputs};
use crate::support::*;

#[tokio::test]
async fn a_flag_without_effect_is_told_or_refused() -> Test {
    let site = Site::new().await?;
    site.says("setup", 0, &[]).await;
    for (line, status, part) in [
        ("--queue news cancel --all -y", 2, "`relaybus mail cancel`"),
        ("purge --queue news -y", 2, "`relaybus mail purge`"),
        ("requeue --all --queue news -y", 2, "`relaybus mail resolve`"),
        ("timer list --queue news", 0, "--queue has no effect"),
        ("erase --key a --queue news -y", 0, "covers every queue"),
        ("schedule preview --cron @daily --prefix shop_", 0, "--prefix has no effect"),
        ("completions bash --json", 0, "--json has no effect"),
        ("mail preview a --templates . --format eml --json", 2, "neither --format"),
        ("dead --state pending", 2, "`dead` or `held`"),
        ("stats --prefix typo_", 2, "holds nothing"),
        ("mail stats --prefix typo_", 2, "no outbox"),
        ("mail trail typo", 2, "no entry"),
    ] {
        site.says(line, status, &[part]).await;
    }
    let (_, said) = outputs(&mut site.command("stats --queue news --json"), 0).await;
    assert!(!said.contains("no effect"), "{said}");
    let (_, said) = outputs(site.command("stats").env("RELAYBUS_BULLMQ_URL", "redis://x"), 0).await;
    assert!(said.contains("leaves out the mail in RELAYBUS_BULLMQ_URL"), "{said}");
    Ok(())
}

#[tokio::test]
async fn a_repair_names_what_it_cannot_take() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let worker = bus.worker().subscribe(recorder("good", &Log::default()));
    let worker = worker.subscribe(failing("s")).subscribe(failing("old")).register().await?;
    bus.transaction(async |tx| tx.publish(note("a1")).id("e").await).await?;
    worker.drain().await?;
    for (line, remedy) in [
        ("requeue good --event e --state completed", "replay ID --rerun"),
        ("requeue good --event e", "replay ID --rerun"),
        ("requeue --state dead,completed -y", "replay ID --rerun"),
        ("run-now s --event e", "requeue it"),
        ("bury s --state dead -y", "already"),
        ("cancel s --event e", "add --state dead"),
        ("retention --finished 11years -y", "use 0s to 3650days"),
    ] {
        site.says(line, 2, &[remedy]).await;
    }
    site.says("bury s --state dead,held -y", 0, &["Buried 0"]).await;

    bus.operator().remove("old").await?;
    assert_eq!(
        site.json("requeue --all --dry-run").await,
        json!({ "changed": 1, "busy": 0, "skipped": 1 })
    );
    site.says("requeue --all -y", 3, &["Requeued 1 delivery", "left out 1 delivery"]).await;

    bus.transaction(async |tx| tx.publish(note("b1")).id("late").delay(DAY).await).await?;
    bus.transaction(async |tx| tx.cancel("late").await).await?;
    site.says("requeue s --state cancelled -y", 3, &["publisher cancelled"]).await;
    Ok(())
}

#[tokio::test]
async fn a_pause_that_remains_is_named() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let ignore = async |(), _: Value, _| Ok(());
    let orders =
        Subscriber::new("r", ()).on_matching("order.*", ignore).on_matching("order.paid", ignore);
    drop(bus.worker().subscribe(orders).register().await?);
    site.says("pause r --type order.*", 0, &["Not paused", "order.paid"]).await;
    bus.operator().pause_tenant("r", "acme").await?;
    site.says("resume r --tenant acne", 0, &[r#"Still paused: order.*, the tenant "acme""#]).await;
    assert_eq!(site.json("resume r").await.get("notes"), None);

    site.outbox("mail").await?.pause(mail::Scope::Tenant("acme".into())).await?;
    site.says("mail resume", 0, &["Still paused: the tenant `acme`"]).await;
    Ok(())
}

#[tokio::test]
async fn the_mail_of_other_queues_is_shown_or_mentioned() -> Test {
    let site = Site::new().await?;
    let outbox = site.outbox("news").await?;
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Unknown, "hung up"));
    outbox.send(hello("x").build()?).await?;
    Worker::from(outbox.worker(transport)).drain().await?;

    let other = &site.json("stats").await["otherMail"][0];
    assert_eq!(json!([other["queue"], other["deliveryUnknown"]]), json!(["news", 1]));
    site.says("stats", 0, &["\nnews  "]).await;
    site.says("doctor", 3, &["`news` has 1 mails that may or may not have gone out"]).await;
    for line in
        ["mail list", "mail pause --queue nwes", "mail cancel --state queued -y", "retention"]
    {
        site.says(line, 0, &["For the mail in `news`, name that with --queue"]).await;
    }
    Ok(())
}

#[tokio::test]
async fn mail_that_a_repair_leaves_alone_gives_its_own_exit_status() -> Test {
    let site = Site::new().await?;
    let forgetful = mail::MailRetention::default().keep_data(mail::KeepData::None);
    let outbox = site.outbox("mail").retention(forgetful).await?;
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "no such user"));
    outbox.send(hello("x").build()?).await?;
    Worker::from(outbox.worker(transport)).drain().await?;
    for line in
        ["mail resolve send_again --state failed", "mail resolve send_again --state failed -y"]
    {
        site.says(line, 3, &["Changed 0 mails", "left out 1 mail"]).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_refused_mail_names_the_variable_that_is_missing() -> Test {
    let site = Site::new().await?;
    site.outbox("sealed").codec(AesGcm::new(&[7; 32])?).await?;
    site.outbox("secret").id_secret(&[7; 32]).await?;
    let file = tempfile::NamedTempFile::new()?;
    let mail =
        json!({ "from": "a@example.com", "to": "b@example.com", "subject": "s", "text": "t" });
    std::fs::write(&file, mail.to_string())?;
    for (queue, variable) in [("sealed", "RELAYBUS_SEALING_KEYS"), ("secret", "RELAYBUS_ID_SECRET")]
    {
        let said = fail(site.command("mail send --queue").arg(queue).arg(file.path()), 2).await;
        assert!(said.contains(variable) && !said.contains('`'), "{said}");
    }
    Ok(())
}
