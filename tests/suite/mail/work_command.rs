//! `relaybus mail work`: its logins, its purge, and its exit status.

use relaybus::mail::store::MongoOutbox;
use relaybus::testing::TestDatabase;
use tokio::process::Command;

use super::script::{Act, Server};
use super::*;
use crate::support::command::{fail, outputs, relaybus};

/// A queue in MongoDB, and the command that drains it.
struct Queue {
    db: TestDatabase,
    uri: String,
    outbox: Outbox,
}

impl Queue {
    async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        let uri = uri_for(db.name()).await?;
        Ok(Self { outbox: Outbox::mongo(&db).sender("shop@example.com").await?, db, uri })
    }

    /// The command sees nothing of this process's environment, and so none of its credentials.
    fn drain(&self, transports: &[&str]) -> Command {
        let mut command = relaybus(&self.uri);
        command.env_clear().env("MONGODB_URI", &self.uri).env("RUST_LOG", "relaybus=trace");
        command.env("AWS_EC2_METADATA_DISABLED", "true").args(["mail", "work", "--drain"]);
        command.args(transports.iter().flat_map(|url| ["--transport", url]));
        command
    }
}

#[tokio::test]
async fn the_command_logs_in_apart_from_the_url_and_does_no_harm_without_the_settings() -> Test {
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    let server = Server::start().await;
    let retention = MailRetention::new(DAY, DAY).keep_data(KeepData::All);
    let outbox = Outbox::mongo(&db).sender("shop@example.com").id_secret(&[1; 32]);
    let outbox = outbox.retention(retention).await?;
    let ready = outbox.send(hello("x").build()?).await?.id;
    outbox.send(Mail::template("welcome", &()).to("ada@example.com").build()?).await?;

    for (password, accepted) in [("wrong/+#", 0), ("right", 1)] {
        let mut command = relaybus(&uri);
        command.args(["mail", "work", "--drain", "--purge", "--smtp-user", "user", "--smtp"]);
        command.arg(format!("smtp://127.0.0.1:{}", server.port)).env("SMTP_PASSWORD", password);
        let (_, log) = outputs(&mut command, 3).await;
        assert!(!log.contains(password), "{log}");
        let stats = outbox.stats().await?;
        assert_eq!((stats.accepted, stats.due, stats.failed), (accepted, 2 - accepted, 0));
    }
    assert!(outbox.get(&ready).await?.unwrap().data.is_some());
    Ok(())
}

#[tokio::test]
async fn a_drain_fails_for_all_that_it_leaves_but_mail_that_is_scheduled() -> Test {
    let queue = Queue::new().await?;
    let server = Server::start().await;
    let drain = || queue.drain(&[&server.url("right")]);
    let tomorrow = std::time::SystemTime::now() + DAY;
    queue.outbox.send(hello("later").scheduled_at(tomorrow).build()?).await?;
    for (stage, act, left) in [
        ("RCPT", Act::Reply(b"550 5.1.1 no"), "1 failed"),
        ("dot", Act::HangUp, "1 in doubt"),
        ("greeting", Act::HangUp, "mail_transport_down"),
        ("MAIL", Act::Reply(b"550 not yours"), "mail_sender_refused"),
    ] {
        let id = queue.outbox.send(hello("x").build()?).await?.id;
        server.once(stage, act);
        assert!(fail(&mut drain(), 3).await.contains(left), "{left}");
        match left {
            "1 in doubt" => queue.outbox.resolve(&id, Resolution::Accepted).await?,
            _ => queue.outbox.cancel(&id).await.map(drop)?,
        }
    }
    outputs(&mut drain(), 0).await;
    Ok(())
}

#[tokio::test]
async fn the_command_purges_unless_it_is_told_not_to() -> Test {
    let queue = Queue::new().await?;
    let long_ago = ManualClock::at(std::time::SystemTime::now() - 8 * DAY);
    let outbox = Outbox::builder(MongoOutbox::new(&queue.db).clock(long_ago)).await?;
    outbox.send(hello("x").from("shop@example.com").build()?).await?;
    Worker::from(outbox.worker(MemoryTransport::new())).drain().await?;
    for (flags, kept) in [(&["--no-purge"][..], 1), (&[], 0)] {
        outputs(queue.drain(&["console://"]).args(flags), 0).await;
        assert_eq!(queue.outbox.stats().await?.accepted, kept);
    }
    Ok(())
}

#[tokio::test]
async fn each_server_of_a_failover_gets_its_own_login_from_the_environment() -> Test {
    let queue = Queue::new().await?;
    let servers = [Server::start().await, Server::start().await];
    let [first, second] = servers.each_ref().map(|it| format!("smtp://127.0.0.1:{}", it.port));
    let logins = [
        ("SMTP_USER_1", "user"),
        ("SMTP_PASSWORD_1", "hunter2"),
        ("SMTP_USER_2", "user"),
        ("SMTP_PASSWORD_2", "right"),
    ];
    queue.outbox.send(hello("x").build()?).await?;
    let (_, log) = outputs(queue.drain(&[&first, &second]).envs(logins), 0).await;
    let seen = servers
        .each_ref()
        .map(|it| Vec::from_iter(it.log.all().into_iter().filter(|line| line.starts_with("AUTH"))));
    assert_eq!(seen, [["AUTH PLAIN AHVzZXIAaHVudGVyMg=="], ["AUTH PLAIN AHVzZXIAcmlnaHQ="]]);
    assert!(!log.contains("hunter2"), "{log}");

    let sole = [("SMTP_USER", "user"), ("SMTP_PASSWORD", "hunter2")];
    for (transports, variables, cause) in [
        (&["console://", &first][..], &logins[..], "number 1 is no SMTP server"),
        (&[&first], &logins, "number 2 is no SMTP server"),
        (&[&first], &logins[1..2], "set both SMTP_USER_1 and"),
        (&[&first, &second], &sole, "use SMTP_USER_1"),
    ] {
        let said = fail(queue.drain(transports).envs(variables.iter().copied()), 2).await;
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
    let (_, log) = outputs(queue.drain(&["console://"]).envs(sole), 0).await;
    assert!(log.contains("SMTP login is not used"), "{log}");
    Ok(())
}

#[cfg(feature = "ses")]
#[tokio::test]
async fn ses_finds_its_credentials_in_the_environment_a_profile_or_a_role() -> Test {
    let queue = Queue::new().await?;
    let (ses, requests) = super::ses::serve(200, "").await;
    let home = tempfile::tempdir()?;
    let drain = || {
        let mut command = queue.drain(&[&format!("ses://eu-west-1?endpoint={ses}")]);
        command.env("HOME", home.path());
        command
    };
    let id = queue.outbox.send(hello("x").build()?).await?.id;
    assert!(fail(&mut drain(), 3).await.contains("no AWS credentials"));
    queue.outbox.cancel(&id).await?;

    let role = serde_json::json!({
        "AccessKeyId": "OFROLE",
        "SecretAccessKey": "hunter2",
        "Token": "token",
        "Expiration": "2999-01-01T00:00:00Z",
    });
    let agent = axum::Router::new().fallback(async move || axum::Json(role));
    let agent = super::ses::listen(agent).await;
    std::fs::create_dir(home.path().join(".aws"))?;
    let profile = "[shop]\naws_access_key_id = OFPROFILE\naws_secret_access_key = hunter2\n";
    std::fs::write(home.path().join(".aws/credentials"), profile)?;
    for (variables, key) in [
        (&[("AWS_ACCESS_KEY_ID", "OFENV"), ("AWS_SECRET_ACCESS_KEY", "hunter2")][..], "OFENV"),
        (&[("AWS_PROFILE", "shop")], "OFPROFILE"),
        (&[("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent)], "OFROLE"),
    ] {
        queue.outbox.send(hello("x").build()?).await?;
        let (_, log) = outputs(drain().envs(variables.iter().copied()), 0).await;
        let (headers, _) = requests.lock().unwrap().pop().unwrap();
        assert!(headers["authorization"].to_str()?.contains(&format!("Credential={key}/")));
        assert_eq!(headers.contains_key("x-amz-security-token"), key == "OFROLE");
        assert!(!log.contains("hunter2"), "{log}");
    }
    Ok(())
}

#[cfg(feature = "bullmq")]
#[tokio::test]
async fn a_drain_of_bullmq_fails_behind_an_outage_too() -> Test {
    let valkey = relaybus::testing::Valkey::start().await?;
    let server = Server::start().await;
    let outbox = Outbox::bullmq(&valkey.url()).sender("shop@example.com").await?;
    outbox.send_all(vec![hello("x").build()?; 3]).await?;
    for (password, status) in [("wrong", 3), ("right", 0)] {
        let mut command = relaybus("");
        command.args(["mail", "work", "--drain", "--bullmq", &valkey.url()]);
        outputs(command.args(["--transport", &server.url(password)]), status).await;
    }
    Ok(())
}
