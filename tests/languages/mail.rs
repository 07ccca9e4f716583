//! Node's BullMQ feeds and reads a mail queue, and moto plays Amazon SES.

use std::time::SystemTime;

use relaybus::mail::{JobState, Mail, Outbox, Priority};
use relaybus::testing::Valkey;
use serde_json::{Value, json};

use super::*;

fn hello(sender: &str) -> relaybus::mail::MailBuilder {
    Mail::with_subject("Grüße").text("Hello.").from(sender).to("ada@example.com")
}

#[tokio::test]
async fn node_feeds_the_queue_and_sees_its_jobs() -> Test {
    let valkey = Valkey::start().await?;
    let outbox = Outbox::bullmq(&valkey.url()).await?;
    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    let mail = || hello("shop@example.com");
    outbox.send(mail().priority(Priority::High).build()?).await?;
    outbox.send(mail().scheduled_at(tomorrow).build()?).await?;
    outbox.cancel(outbox.send(mail().build()?).await?.id).await?;

    let mut worker = relaybus();
    worker.args(["mail", "work", "--concurrency", "1", "--transport", "console://"]);
    let _worker = worker.env("RELAYBUS_BULLMQ_URL", valkey.url()).stdout(Stdio::null()).spawn()?;
    let seen = output(program("mail.mjs").env("RELAYBUS_BULLMQ_URL", valkey.url())).await?;
    let seen: Value = serde_json::from_str(&seen)?;
    assert_eq!(seen["receipt"]["provider"], "console");
    let counts =
        ["completed", "delayed", "failed", "active", "waiting"].map(|it| &seen["counts"][it]);
    assert_eq!(json!(counts), json!([2, 1, 1, 0, 0]));
    Ok(())
}

#[tokio::test]
async fn a_mail_fails_over_to_moto_and_an_unverified_sender_waits() -> Test {
    let free_port = || anyhow::Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port());
    let port = free_port()?.to_string();
    let mut moto = Command::new(installed().join("venv/bin/moto_server"));
    moto.args(["-H", "127.0.0.1", "-p", &port]).stdout(Stdio::null()).stderr(Stdio::null());
    let _moto = moto.kill_on_drop(true).spawn()?;
    let endpoint = format!("http://127.0.0.1:{port}");
    let client = reqwest::Client::new();
    let verify = || {
        // It finds the service and the region in this header, and checks nothing else in it.
        let scope =
            "AWS4-HMAC-SHA256 Credential=a/20300131/eu-west-1/ses/aws4_request, Signature=a";
        let request = client.post(format!("{endpoint}/v2/email/identities"));
        let request =
            request.header("authorization", scope).header("content-type", "application/json");
        request.body(r#"{"EmailIdentity": "example.com"}"#).send()
    };
    tokio::time::timeout(PATIENCE, async {
        while verify().await.and_then(|answer| answer.error_for_status()).is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    })
    .await?;

    let valkey = Valkey::start().await?;
    let outbox = Outbox::bullmq(&valkey.url()).await?;
    let good = outbox.send(hello("Shop <shop@example.com>").build()?).await?.id;
    let unverified = outbox.send(hello("shop@example.org").build()?).await?.id;
    let refusing = tokio::net::TcpSocket::new_v4()?;
    refusing.bind(([127, 0, 0, 1], 0).into())?;
    let mut worker = relaybus();
    worker.args(["mail", "work", "--drain", "--bullmq", &valkey.url(), "--concurrency", "1"]);
    worker.args(["--transport", &format!("smtp://{}", refusing.local_addr()?)]);
    worker.args(["--transport", &format!("ses://eu-west-1?endpoint={endpoint}")]);
    worker.env("AWS_ACCESS_KEY_ID", "a").env("AWS_SECRET_ACCESS_KEY", "b");
    let status = tokio::time::timeout(PATIENCE, worker.status()).await??;
    assert_eq!(status.code(), Some(3), "one mail is left waiting");

    let progress = outbox.get(good).await?.unwrap().progress;
    assert_eq!((progress.state, progress.provider.as_deref()), (JobState::Accepted, Some("ses")));
    let stored = client.get(format!("{endpoint}/moto-api/data.json")).send().await?.text().await?;
    assert!(stored.contains(&progress.provider_id.unwrap()) && stored.contains("X-Relaybus-Job"));
    let job = outbox.get(unverified).await?.unwrap();
    assert_eq!((job.state(), job.progress.attempts), (JobState::Queued, 0), "{job:?}");
    Ok(())
}
