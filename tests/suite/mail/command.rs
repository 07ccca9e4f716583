//! The `relaybus mail` commands, as real processes.

use std::fs;

use relaybus::testing::TestDatabase;
use serde_json::{Value, json};
use tokio::process::Command;

use super::script::{Act, Server};
use super::*;
use crate::support::command::{fail, outputs, relaybus};

struct Terminal {
    db: TestDatabase,
    uri: String,
    folder: tempfile::TempDir,
    server: Server,
}

impl Terminal {
    async fn new() -> Self {
        let db = test_database().await.unwrap();
        let uri = uri_for(db.name()).await.unwrap();
        Self { db, uri, folder: tempfile::tempdir().unwrap(), server: Server::start().await }
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = relaybus(&self.uri);
        command.arg("mail").args(arguments).current_dir(self.folder.path());
        command
    }

    fn send(&self, file: impl AsRef<[u8]>) -> Command {
        fs::write(self.folder.path().join("job.json"), file).unwrap();
        self.command(&["send", "job.json"])
    }

    fn work(&self, more: &[&str]) -> Command {
        let mut command =
            self.command(&["work", "--smtp", &self.server.url("right"), "--lease", "1500ms"]);
        command.args(more);
        command
    }

    async fn show(&self, id: &str) -> Value {
        serde_json::from_str(&succeed(&mut self.command(&["show", id, "--json"])).await).unwrap()
    }
}

async fn succeed(command: &mut Command) -> String {
    let (out, log) = outputs(command, 0).await;
    assert!(!log.contains("@example.com") && !log.contains("right"), "{log}");
    out
}

fn job() -> Value {
    json!({ "from": "shop@example.com", "to": "ada@example.com", "subject": "Grüße 😀", "text": "Hi", "idempotencyKey": "k" })
}

fn with(field: &str, value: Value) -> String {
    let mut job = job();
    job[field] = value;
    job.to_string()
}

#[tokio::test]
async fn a_sealed_templated_job_is_sent_once_and_shown() -> Test {
    let terminal = Terminal::new().await;
    fs::create_dir_all(terminal.folder.path().join("mail/de"))?;
    for (name, text) in [
        ("welcome.subject", "Hi"),
        ("welcome.txt", "Hi"),
        ("de/welcome.txt", "Hallo {{ name }}"),
        ("bad.txt", "{{ missing }}"),
    ] {
        fs::write(terminal.folder.path().join("mail").join(name), text)?;
    }
    let key = "MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=";
    let keys = [
        ("RELAYBUS_SEALING_KEYS", key.to_owned()),
        ("RELAYBUS_SIGNING_KEYS", format!("first:{key}")),
    ];
    let job = json!({
        "from": ["Shop <shop@example.com>"], "to": ["ada@example.com"], "cc": "bo@example.com",
        "template": "welcome", "context": { "name": "Ada" }, "locale": "de-AT", "priority": "high",
        "attachments": [{ "filename": "a.txt", "content": "aGk=" }], "headers": { "X-Order": "7" },
        "tenantId": "t", "expiresAt": "2999-01-01T00:00:00+01:00", "maxAttempts": 2,
    });
    let id = succeed(terminal.send(job.to_string()).envs(keys.clone())).await;
    let bad = json!({ "from": "shop@example.com", "to": "ada@example.com", "template": "bad" });
    let bad = succeed(terminal.send(bad.to_string()).envs(keys.clone())).await;
    let queued = terminal.show(&id).await;
    assert_eq!(
        (&queued["state"], &queued["recipients"][0]["address"]),
        (&json!("queued"), &Value::Null)
    );

    for _ in 0..2 {
        fail(terminal.work(&["--drain", "--templates", "mail"]).envs(keys.clone()), 3).await;
    }
    assert!(
        matches!(&terminal.server.bodies()[..], [body] if body.contains("Hallo Ada") && body.contains("aGk="))
    );
    let shown = terminal.show(&id).await;
    let stages =
        Vec::from_iter(shown["audit"].as_array().unwrap().iter().map(|entry| &entry["stage"]));
    assert_eq!(
        json!([shown["state"], shown["failure"], stages]),
        json!(["accepted", null, ["queued", "rendered", "submitted", "accepted"]])
    );
    assert_eq!(terminal.show(&bad).await["failure"]["code"], "render.failed");
    assert!(succeed(&mut terminal.command(&["show", &bad])).await.contains("bad.txt, line 1"));
    assert!(
        fail(&mut terminal.command(&["show", &id, "--queue", "other"]), 2).await.contains("no job")
    );
    Ok(())
}

#[tokio::test]
async fn a_file_is_the_same_job_however_it_was_saved() -> Test {
    let terminal = Terminal::new().await;
    let text = format!("\u{feff}{:#}\n", job()).replace('\n', "\r\n");
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(order));
    let id = succeed(&mut terminal.send(job().to_string())).await;
    for file in
        [text.clone().into(), utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes)]
    {
        assert_eq!(succeed(&mut terminal.send(file)).await, id);
    }
    assert_eq!(terminal.show(&id).await["subject"], "Grüße 😀");
    succeed(terminal.send(job().to_string()).args(["--prefix", "other_"])).await;
    assert!(terminal.db.list_collection_names().await?.contains(&"other_mail".into()));
    Ok(())
}

#[tokio::test]
async fn a_field_is_read_as_scripts_write_it() -> Test {
    let terminal = Terminal::new().await;
    let outbox = Outbox::mongo(&terminal.db).await?;
    let nine_utc = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_927_616_400);
    for (time, priority, attempts, tenant) in [
        ("2031-01-31T10:00:00+0100", "HIGH", json!(3.0), json!(42)),
        ("2031-01-31 09:00:00 UTC", " high ", json!("3"), json!(42.0)),
    ] {
        let file = json!({
            "from": "shop@example.com", "to": "ada@example.com", "cc": "", "bcc": null,
            "subject": "Hi", "text": "Hi", "context": {}, "locale": "", "idempotencyKey": "",
            "scheduledAt": time, "expiresAt": "", "priority": priority, "maxAttempts": attempts,
            "tenant": tenant, "headers": { "X-Order": 7 },
            "attachments": { "filename": "invoice.pdf", "content": "aGk=" },
        });
        let id = succeed(&mut terminal.send(file.to_string())).await;
        let job = outbox.get(id).await?.unwrap();
        assert_eq!(
            (job.scheduled_at, job.priority, job.max_attempts, job.tenant.as_deref()),
            (nine_utc, Priority::High, Some(3), Some("42"))
        );
        let letter = job.data.unwrap();
        assert!(
            letter.contains(r#"["X-Order","7"]"#) && letter.contains("invoice.pdf"),
            "{letter}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn bad_input_is_named_and_secrets_are_not() {
    let terminal = Terminal::new().await;
    succeed(&mut terminal.send(job().to_string())).await;
    for (file, cause) in [
        (with("subjcet", json!("x")).into_bytes(), "unknown field `subjcet`"),
        (with("to", json!(7)).into(), "expected a string"),
        (with("to", json!("nobody")).into(), "`to` address"),
        (with("scheduledAt", json!("2030-01-31 09:00")).into(), "has no time zone"),
        (with("scheduledAt", json!(1_927_616_400)).into(), "cannot be read as a time"),
        (with("priority", json!("urgent")).into(), "`high`"),
        (with("maxAttempts", json!(2.5)).into(), "no whole number"),
        (with("idempotencyKey", json!(1e20)).into(), "put it in quotes"),
        (with("text", json!("Other")).into(), "another mail"),
        (format!("{0}{0}", job()).into(), "trailing characters"),
        (b"[]".into(), "one JSON object"),
        (b"{\"text\": \"caf\xe9\"}".into(), "save it as UTF-8"),
    ] {
        let said = fail(&mut terminal.send(file), 2).await;
        assert!(said.contains(cause), "{said}");
    }
    let unreachable = format!(
        "mongodb://u:hunter2@127.0.0.1:{}/db?serverSelectionTimeoutMS=200",
        terminal.server.port
    );
    for (name, value, status) in [
        ("MONGODB_URI", "mongodb://u:hunter2@127.0.0.1", 2),
        ("MONGODB_URI", "mongodb://u:hunter2/x@127.0.0.1/db", 2),
        ("MONGODB_URI", &unreachable, 1),
        ("RELAYBUS_SEALING_KEYS", "hunter2!", 2),
        ("RELAYBUS_SIGNING_KEYS", "a:hunter2= b:MDEyMzQ1Njc4OWFiY2RlZjAxMjM0NTY3ODlhYmNkZWY=", 2),
    ] {
        let said = fail(terminal.send(job().to_string()).env(name, value), status).await;
        assert!(said.contains(name) && !said.contains("hunter2"), "{said}");
    }
}

#[tokio::test]
async fn a_worker_killed_before_the_checkpoint_sends_once_and_one_killed_after_it_never_again()
-> Test {
    for (stage, before, after) in
        [("DATA", "queued", "accepted"), ("dot", "sending", "delivery_unknown")]
    {
        let terminal = Terminal::new().await;
        let id = succeed(&mut terminal.send(job().to_string())).await;
        terminal.server.once(stage, Act::Stall);
        let mut doomed = terminal.work(&[]).spawn()?;
        terminal.server.log.has(stage).await;
        doomed.kill().await?;
        assert_eq!(terminal.show(&id).await["state"], before);

        outputs(&mut terminal.work(&["--drain"]), if stage == "dot" { 3 } else { 0 }).await;
        assert_eq!(
            (&terminal.show(&id).await["state"], terminal.server.bodies().len()),
            (&json!(after), 1)
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_uri_that_the_driver_refuses_has_its_option_named_and_its_secrets_hidden() {
    for (uri, cause) in [
        ("mongodb://127.0.0.1:1/db?socketTimeoutMS=5000", "socketTimeoutMS"),
        ("mongodb://u:hunter2@127.0.0.1:1/db?socketTimeoutMS=5000", "socketTimeoutMS"),
        (
            "mongodb://u:hunter2@127.0.0.1:1,127.0.0.1:2/db?directConnection=true",
            "directConnection",
        ),
        ("mongodb://u:hunter2@127.0.0.1:1/db?retryWrite=true", "retrywrites"),
        ("mongodb://u:hunter2@127.0.0.1:1/db?maxPoolSize=0", "maxPoolSize"),
        ("mongodb://u:hunter2/x@127.0.0.1:1/db", "password must be URL encoded"),
        ("mongodb://127.0.0.1:1?authMechanism=hunter2@127.0.0.1:1/db", "`?` in its password"),
        ("mongodb://u:hunter2", "port"),
    ] {
        let said = fail(relaybus(uri).arg("stats"), 2).await;
        assert!(said.contains(cause) && !said.contains("hunter2"), "{uri}: {said}");
    }
}
