//! Finding and repairing many mails through the command, and hearing that a transport is down.

use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{JobId, Outbox};
use relaybus::testing::TestDatabase;
use relaybus::*;
use serde_json::{Value, json};

use crate::mail::hello;
use crate::support::command::{fail, outputs, relaybus};
use crate::support::*;

struct Office {
    _db: TestDatabase,
    uri: String,
    outbox: Outbox,
    transport: MemoryTransport,
}

impl Office {
    async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        let uri = uri_for(db.name()).await?;
        let outbox =
            Outbox::mongo(&db).sender("shop@example.com").audit(MongoAudit::new(&db)).await?;
        Ok(Self { _db: db, uri, outbox, transport: MemoryTransport::new() })
    }

    fn worker(&self) -> Worker {
        self.outbox.worker(self.transport.clone()).into()
    }

    /// A mail whose one attempt has ended in this way.
    async fn troubled(&self, tenant: &str, kind: SendErrorKind) -> anyhow::Result<JobId> {
        let id = self.outbox.send(hello("x").tenant(tenant).build()?).await?.id;
        self.transport.fail_next(SendError::new(kind, "no"));
        self.worker().drain().await?;
        Ok(id)
    }

    fn command(&self, line: &str) -> tokio::process::Command {
        let mut command = relaybus(&self.uri);
        command.args(line.split(' '));
        command
    }

    async fn text(&self, line: &str) -> String {
        outputs(&mut self.command(line), 0).await.0
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json")).await).unwrap()
    }
}

#[tokio::test]
async fn many_mails_are_resolved_by_a_filter_after_a_question() -> Test {
    let office = Office::new().await?;
    let doubtful = office.troubled("acme", SendErrorKind::Unknown).await?;
    for tenant in ["acme", "acme", "globex"] {
        office.troubled(tenant, SendErrorKind::Rejected).await?;
    }
    for (filter, count) in
        [("--since 1h", 3), ("--tenant acme", 2), ("--until 1h", 0), ("--code other", 0)]
    {
        let page = office.json(&format!("mail list {filter}")).await;
        assert_eq!(page["items"].as_array().unwrap().len(), count, "{filter}");
    }
    for (line, cause) in [
        ("mail resolve send_again --tenant acme -y", "name a state"),
        ("mail resolve send_again --state queued -y", "only failed and delivery_unknown"),
        ("mail resolve send_again --state failed --tenant acme", "2 mails in the state failed, of"),
        ("mail resolve send_again --state delivery_unknown", "arrive twice"),
        (&format!("mail resolve {doubtful} failed --dry-run"), "cannot be used with"),
    ] {
        let said = fail(&mut office.command(line), 2).await;
        assert!(said.contains(cause), "{line}: {said}");
    }
    let retry = "mail resolve send_again --state failed --tenant acme";
    for flag in ["--dry-run", "--yes"] {
        assert_eq!(
            office.json(&format!("{retry} {flag}")).await,
            json!({ "changed": 2, "skipped": 0 })
        );
    }
    assert_eq!(office.worker().drain().await?.completed, 2);

    let revision = office.outbox.get(&doubtful).await?.unwrap().progress.revision;
    let resolve =
        |resolution| format!("mail resolve {doubtful} {resolution} --revision {revision}");
    assert!(office.text(&resolve("failed")).await.contains("failed, by an operator"));
    assert!(fail(&mut office.command(&resolve("send_again")), 1).await.contains("has changed"));
    Ok(())
}

#[tokio::test]
async fn queued_mail_is_listed_hurried_and_cancelled() -> Test {
    let office = Office::new().await?;
    let mut ids = Vec::new();
    for tenant in ["acme", "acme", "globex", "initech"] {
        let reminder = hello("x").tenant(tenant).scheduled_at(std::time::SystemTime::now() + DAY);
        ids.push(office.outbox.send(reminder.build()?).await?.id);
    }
    assert_eq!(
        office.json("mail list --state queued --tenant globex").await["items"][0]["id"],
        json!(ids[2])
    );
    office.text(&format!("mail run-now {}", ids[2])).await;
    assert_eq!(office.json(&format!("mail cancel {}", ids[3])).await["state"], "cancelled");
    assert_eq!(
        office.text("mail cancel --state queued --tenant acme -y").await,
        "Changed 2 mails."
    );
    assert_eq!(office.worker().drain().await?.completed, 1);
    assert_eq!(office.json("stats").await["mail"]["cancelled"], 3);
    Ok(())
}

#[tokio::test]
async fn a_transport_that_is_down_is_told_with_its_start_and_its_cause() -> Test {
    let office = Office::new().await?;
    for _ in 0..100 {
        office.transport.fail_next(SendError::new(SendErrorKind::Auth, "535 wrong password"));
    }
    let id = office.outbox.send(hello("x").build()?).await?.id;
    let _running = Running::start(office.worker());
    eventually(true, async || office.outbox.stats().await.unwrap().transport_down).await;

    let mail = office.json("stats").await["mail"].take();
    assert_eq!(json!([mail["workers"], mail["transportDown"]]), json!([1, true]));
    let since = format!("has been down since {}", mail["outages"][0]["since"].as_str().unwrap());
    let stats = office.text("stats").await;
    for part in ["TRANSPORT DOWN", &since, "transport.auth: 535 wrong password"] {
        assert!(stats.contains(part), "{stats}");
    }
    let shown = office.text(&format!("mail show {id}")).await;
    assert!(
        shown.contains("mail_transport_down") && shown.contains("535 wrong password"),
        "{shown}"
    );
    Ok(())
}
