//! The command on BullMQ, with no MongoDB.

use serde_json::Value;

use super::*;
use crate::mail::script::{Act, Server};
use crate::support::command::{fail, outputs, relaybus};

fn mail(url: &str, arguments: &[&str]) -> tokio::process::Command {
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
        outputs(mail(&url, &work).arg("--drain"), 0).await;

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
