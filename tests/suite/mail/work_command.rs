//! `relaybus mail work` beside an application that has its own settings.

use relaybus::testing::{MongoServer, TestDatabase};

use super::script::Server;
use super::*;
use crate::support::command::{outputs, relaybus};

#[tokio::test]
async fn the_command_logs_in_apart_from_the_url_and_does_no_harm_without_the_settings() -> Test {
    let db = TestDatabase::new().await?;
    let uri = MongoServer::shared().await?.uri_for(db.name());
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
        let (_, log) = outputs(&mut command, 0).await;
        assert!(!log.contains(password), "{log}");
        let stats = outbox.stats().await?;
        assert_eq!((stats.accepted, stats.due, stats.failed), (accepted, 2 - accepted, 0));
    }
    assert!(outbox.get(&ready).await?.unwrap().data.is_some());
    Ok(())
}
