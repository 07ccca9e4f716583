//! Servers that are unsafe, killed, full or behind TLS.

use std::time::Duration;

use super::*;

async fn outbox_at(url: &str) -> relaybus::Result<Outbox<()>> {
    Outbox::bullmq(url).sender("shop@example.com").await
}

#[tokio::test]
async fn a_server_that_may_lose_mail_is_refused_unless_the_url_accepts_that() -> Test {
    for (setting, value, named, can_be_accepted) in [
        ("appendonly", "no", "`appendonly yes`", true),
        ("appendfsync", "no", "`appendfsync no`", true),
        ("user", "default on nopass ~* &* +@all -info", "`INFO`", true),
        ("maxmemory-policy", "volatile-lru", "`noeviction`", false),
    ] {
        let valkey = Valkey::start().await?;
        let mut change = match setting {
            "user" => {
                redis::cmd("ACL").arg("SETUSER").arg(Vec::from_iter(value.split(' '))).clone()
            }
            _ => redis::cmd("CONFIG").arg("SET").arg(setting).arg(value).clone(),
        };
        queue_at(&valkey).await?.connection().cmd::<()>(&mut change).await?;
        let refusal = outbox_at(&valkey.url()).await.unwrap_err();
        assert!(refusal.to_string().contains(named), "{refusal}");

        let accepted = outbox_at(&format!("{}?accept_data_loss=True", valkey.url())).await;
        assert_eq!(accepted.is_ok(), can_be_accepted, "{setting}");
        if let Ok(outbox) = accepted {
            outbox.send(hello("x").build()?).await?;
            let report = Worker::from(outbox.worker(MemoryTransport::new())).drain().await?;
            assert_eq!(report.completed, 1, "{setting}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_becomes_unsafe_stops_its_producers_and_workers() -> Test {
    let rig = Rig::new().await?;
    rig.send(hello("x")).await?;
    rig.configure("appendonly", "no").await?;
    // Until the settings are read again, an enqueue fails only at its confirmation.
    let is_refusal = |error: anyhow::Error| error.to_string().contains("no append-only file");
    eventually(true, async || rig.send(hello("x")).await.is_err_and(is_refusal)).await;
    let worker = Worker::from(rig.outbox.worker(rig.transport.clone()));
    let error = worker.run_until(tokio::time::sleep(PATIENCE)).await.unwrap_err();
    assert!(error.to_string().contains("append-only"), "{error}");
    assert_eq!(subjects(&rig.transport), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn enqueues_and_checkpoints_wait_for_the_disk_and_share_their_waits() -> Test {
    let rig = Rig::new().await?;
    rig.configure("appendfsync", "everysec").await?;
    let waits = async || {
        let calls = rig.info("cmdstat_waitaof").await.unwrap();
        calls.split(['=', ',']).nth(1).unwrap().parse::<u32>().unwrap()
    };
    let before = waits().await;
    futures::future::try_join_all((0..20).map(|_| rig.send(hello("x")))).await?;
    let enqueued = waits().await;
    assert!((1..10).contains(&(enqueued - before)), "{before} {enqueued}");
    Worker::from(rig.outbox.worker(rig.transport.clone()).concurrency(20)).drain().await?;
    assert!(waits().await > enqueued);
    Ok(())
}

#[tokio::test]
async fn a_server_that_is_killed_loses_no_mail_and_sends_none_twice() -> Test {
    let folder = tempfile::tempdir()?;
    let settings = [("dir", folder.path().to_str().unwrap())];
    let valkey = Valkey::start_with(&settings).await?;
    let outbox = outbox_at(&valkey.url()).await?;
    let transport = MemoryTransport::new();
    outbox.send(hello("sent").build()?).await?;
    Worker::from(outbox.worker(transport.clone())).drain().await?;
    outbox.send(hello("waiting").build()?).await?;
    drop(valkey);

    let valkey = Valkey::start_with(&settings).await?;
    eventually(true, async || outbox_at(&valkey.url()).await.is_ok()).await;
    Worker::from(outbox_at(&valkey.url()).await?.worker(transport.clone())).drain().await?;
    assert_eq!(subjects(&transport), ["sent", "waiting"]);
    Ok(())
}

#[tokio::test]
async fn a_full_server_is_one_outage_that_changes_no_job() -> Test {
    let rig = Rig::new().await?;
    rig.outbox.send_all(vec![hello("x").build()?; 50]).await?;
    rig.configure("maxmemory", "1").await?;
    let refusal = rig.outbox.send(hello("refused").build()?).await.unwrap_err();
    assert!(refusal.is_transient() && refusal.to_string().contains("`maxmemory`"), "{refusal}");

    let log = Log::default();
    let errors = log.clone();
    let worker = Worker::from(rig.outbox.worker(rig.transport.clone()));
    let worker = Running::start(worker.on_error(move |error| errors.push(error.to_string())));
    log.reaches(3).await;
    eventually(true, async || rig.outbox.stats().await.unwrap().transport_down).await;
    let stats = rig.outbox.stats().await?;
    assert_eq!((stats.due, stats.running, stats.workers), (50, 0, 1));
    assert_eq!(stats.outages[0].failure.code, codes::STORE_FULL);
    assert!(log.all().iter().all(|error| *error == refusal.to_string()), "{:?}", log.all());

    rig.configure("maxmemory", "0").await?;
    eventually(50, async || rig.outbox.stats().await.unwrap().accepted).await;
    worker.stop().await;
    assert_eq!(rig.transport.sent().len(), 50);
    Ok(())
}

#[tokio::test]
async fn a_full_server_still_takes_a_receipt_and_lets_an_operator_make_room() -> Test {
    let rig = Rig::new().await?;
    let id = rig.send(hello("on its way")).await?;
    rig.send(hello("later").scheduled_at(rig.clock.now() + HOUR)).await?;
    let log = Log::default();
    let worker =
        Running::start(rig.outbox.worker(Gated { log: log.clone(), waits_at: "hand over" }));
    log.has("hand over").await;
    rig.configure("maxmemory", "1").await?;
    log.push("go");
    eventually(JobState::Accepted, async || rig.job(&id).await.state()).await;
    worker.stop().await;

    let operator =
        Outbox::builder(BullMqOutbox::new(&rig.valkey.url()).clock(rig.clock.clone())).await?;
    operator.pause(Scope::Queue).await?;
    assert_eq!(operator.erase_address("ada@example.com").cancel_unfinished().await?.mails, 1);
    operator.set_retention(MailRetention::new(Duration::ZERO, Duration::ZERO)).await?;
    assert_eq!(operator.purge().await?.jobs, 2);
    Ok(())
}

#[tokio::test]
async fn a_private_ca_is_trusted_through_the_url_or_the_system() -> Test {
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let folder = tempfile::tempdir()?;
    let [ca, key] =
        ["ca.pem", "key.pem"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&ca, certified.cert.pem())?;
    std::fs::write(&key, certified.signing_key.serialize_pem())?;
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
    let valkey = Valkey::start_with(&[
        ("tls-port", &port),
        ("tls-cert-file", &ca),
        ("tls-key-file", &key),
        ("tls-auth-clients", "no"),
    ])
    .await?;
    let url = format!("rediss://127.0.0.1:{port}");
    for (url, cause) in [
        (url.clone(), "add ?ca="),
        (format!("{url}?ca={key}"), "no PEM certificate"),
        (format!("{url}?ca={ca}.missing"), "ca.pem.missing"),
        (format!("{}?ca={ca}", valkey.url()), "rediss://"),
        (format!("{}?db=2", valkey.url()), "as its path"),
    ] {
        let refusal = outbox_at(&url).await.unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
    let outbox = outbox_at(&format!("{url}?ca={ca}")).await?;
    outbox.send(hello("x").build()?).await?;
    assert_eq!(Worker::from(outbox.worker(MemoryTransport::new())).drain().await?.completed, 1);

    #[cfg(feature = "cli")]
    {
        let mut stats = super::command::mail(&url, &["stats"]);
        crate::support::command::outputs(stats.env("SSL_CERT_FILE", &ca), 0).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_hides_that_it_never_syncs_is_refused_before_any_mail() -> Test {
    let valkey = Valkey::start_with(&[("appendfsync", "no")]).await?;
    let mut deny = redis::cmd("ACL");
    deny.arg("SETUSER").arg("default").arg("-config");
    queue_at(&valkey).await?.connection().cmd::<()>(&mut deny).await?;
    let refusal = outbox_at(&valkey.url()).await.unwrap_err();
    assert!(refusal.to_string().contains("`appendfsync no`"), "{refusal}");
    let outbox = outbox_at(&format!("{}?accept_data_loss=true", valkey.url())).await?;
    assert!(!outbox.send(hello("x").build()?).await?.duplicate);
    Ok(())
}
