//! The command on BullMQ, with no MongoDB.

use serde_json::Value;

use super::*;
use crate::mail::script::{Act, Server};
use crate::support::command::{fail, outputs, relaybus};

pub fn mail(url: &str, arguments: &[&str]) -> tokio::process::Command {
    let mut command = relaybus("");
    command.arg("mail").args(arguments).args(["--bullmq", url]);
    command
}

#[tokio::test]
async fn a_worker_that_is_killed_at_any_stage_sends_nothing_twice() -> Test {
    let rig = Rig::new().await?;
    let url = rig.valkey.url();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, foreign::job_file("x").to_string())?;
    for stage in ["greeting", "MAIL", "RCPT", "DATA", "dot"] {
        let (id, _) = outputs(mail(&url, &["send"]).arg(file.path()), 0).await;
        let server = Server::start().await;
        server.once(stage, Act::Stall);
        let work = ["work", "--lease", "1s", "--transport", &server.url("right")];
        let mut worker = mail(&url, &work).stderr(std::process::Stdio::null()).spawn()?;
        eventually(true, async || server.has_played_every_cue()).await;
        worker.kill().await?;
        outputs(mail(&url, &work).arg("--drain"), if stage == "dot" { 3 } else { 0 }).await;

        let (shown, _) = outputs(&mut mail(&url, &["show", &id, "--json"]), 0).await;
        let state = if stage == "dot" { "delivery_unknown" } else { "accepted" };
        assert_eq!(serde_json::from_str::<Value>(&shown)?["state"], state, "{stage}");
        assert_eq!(server.bodies().len(), 1, "{stage}");
    }
    let (listed, _) =
        outputs(&mut mail(&url, &["list", "--state", "delivery_unknown", "--json"]), 0).await;
    let listed: Value = serde_json::from_str(&listed)?;
    outputs(
        &mut mail(&url, &["resolve", listed["items"][0]["id"].as_str().unwrap(), "accepted"]),
        0,
    )
    .await;
    assert_eq!(rig.queue.get_job_counts().await?.completed, 5);
    let (stats, _) = outputs(&mut mail(&url, &["stats", "--json"]), 0).await;
    assert_eq!(serde_json::from_str::<Value>(&stats)?["mail"]["accepted"], 5);
    outputs(&mut mail(&url, &["retention", "--accepted", "3days", "--yes"]), 0).await;
    assert_eq!(rig.outbox.retention().await?.effective.unwrap().accepted, 3 * DAY);
    Ok(())
}

#[tokio::test]
async fn a_bad_url_is_refused_without_its_password() -> Test {
    let valkey = Valkey::start_with(&[("requirepass", "right")]).await?;
    let wrong = valkey.url().replace("//", "//:hunter2@");
    for (url, status, cause) in [("http://:hunter2@x", 2, "write it like"), (&wrong, 1, "Redis")] {
        let said = fail(&mut mail(url, &["list"]), status).await;
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
    for transport in ["ftp://u:hunter2@x", "ses://key:hunter2@eu-west-1"] {
        let said = fail(&mut mail(&wrong, &["work", "--transport", transport]), 2).await;
        assert!(said.contains("transport") && !said.contains("hunter2"), "{said}");
    }
    Ok(())
}

#[tokio::test]
async fn the_prefix_is_bullmqs_for_every_command() -> Test {
    let valkey = Valkey::start().await?;
    let url = valkey.url();
    let shop = Outbox::builder(BullMqOutbox::new(&url).prefix("shop")).await?;
    let db = test_database().await?;
    let uri = uri_for(db.name()).await?;
    let usual = Outbox::mongo(&db).sender("shop@example.com").await?;
    let other = relaybus::mail::store::MongoOutbox::new(&db).prefix("other_");
    let other = Outbox::builder(other).sender("shop@example.com").await?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, foreign::job_file("x").to_string())?;
    let erase = |url: &str, flags: &[&str]| {
        let mut command = relaybus(&uri);
        command.args([
            "erase",
            "--address",
            "ada@example.com",
            "--cancel",
            "--yes",
            "--bullmq",
            url,
        ]);
        command.args(flags);
        command
    };

    let with_prefix = format!("{url}?prefix=shop");
    for (in_mongodb, url, prefix) in [(&usual, &url, "shop"), (&other, &with_prefix, "other_")] {
        in_mongodb.send(hello("x").build()?).await?;
        outputs(mail(url, &["send", "--prefix", "shop"]).arg(file.path()), 0).await;
        assert_eq!(shop.stats().await?.due, 1);
        outputs(&mut erase(url, &["--prefix", prefix]), 0).await;
        assert_eq!((shop.stats().await?.due, in_mongodb.stats().await?.due), (0, 0));
    }

    outputs(mail(&url, &["send", "--prefix", "other"]).arg(file.path()), 0).await;
    assert!(fail(&mut erase(&url, &["--prefix", "other"]), 2).await.contains("under `other_`"));

    let absent = "no queue `mail` under the prefix `bull`";
    assert!(outputs(&mut mail(&url, &["stats"]), 0).await.1.contains(absent));
    assert!(fail(&mut erase(&url, &[]), 2).await.contains(absent));
    let both = fail(&mut mail(&with_prefix, &["stats", "--prefix", "other"]), 2).await;
    assert!(both.contains("give only one"), "{both}");
    Ok(())
}

#[tokio::test]
async fn a_server_that_may_lose_mail_takes_none_and_can_still_be_looked_at() -> Test {
    let valkey = Valkey::start_with(&[("appendonly", "no")]).await?;
    let url = valkey.url();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, foreign::job_file("x").to_string())?;
    let path = file.path().to_str().unwrap();
    for command in [&["send", path][..], &["work", "--transport", "console://"]] {
        assert!(fail(&mut mail(&url, command), 1).await.contains("accept_data_loss=true"));
    }
    outputs(&mut mail(&url, &["stats"]), 0).await;
    Ok(())
}

#[tokio::test]
async fn a_queue_that_only_other_programs_fill_gets_the_default_retention() -> Test {
    let valkey = Valkey::start().await?;
    let url = valkey.url();
    queue_at(&valkey).await?.add("mail", foreign::job_file("x")).await?;
    outputs(&mut mail(&url, &["work", "--drain", "--transport", "console://"]), 0).await;
    let (shown, _) = outputs(&mut mail(&url, &["retention", "--json"]), 0).await;
    assert_eq!(serde_json::from_str::<Value>(&shown)?["acceptedSeconds"], 86_400.0);
    Ok(())
}
