//! The command as a relay.

use relaybus::testing::TestDatabase;
use tokio::process::Command;

use super::*;
use crate::support::command::{fail, outputs, relaybus};

/// A database and a directory, and the secret in the environment.
struct Shell {
    db: TestDatabase,
    uri: String,
    directory: tempfile::TempDir,
}

impl Shell {
    async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        let uri = uri_for(db.name()).await?;
        Ok(Self { db, uri, directory: tempfile::tempdir()? })
    }

    fn command(&self, line: &str) -> Command {
        let mut command = relaybus(&self.uri);
        command.args(line.split_whitespace()).current_dir(self.directory.path());
        command.env("RELAYBUS_WEBHOOK_SECRET", SECRET);
        command
    }

    fn drain(&self, url: &str, flags: &str) -> Command {
        self.command(&format!("relay s --match note --drain --url {url} {flags}"))
    }

    /// Leaves an event in the intake, for the next relay to adopt.
    async fn insert(&self, label: &str) -> Test {
        let mut event = arrival(label);
        event.extend(mongodb::bson::doc! { "id": label, "tenant": "t" });
        Ok(self.db.collection("relaybus_intake").insert_one(event).await.map(drop)?)
    }
}

#[tokio::test]
async fn it_publishes_adopts_and_relays() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    let run = async |line: &str| outputs(&mut shell.command(line), 0).await;
    let relay = format!(
        "relay s --match order.*,note --url {} --drain --fair --tenant-rate 5/s",
        endpoint.url
    );
    run(&relay).await;

    let utf16 =
        "\u{feff}{\r\n  \"city\": \"Köln\"\r\n}\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(shell.directory.path().join("a.json"), Vec::from_iter(utf16))?;
    std::fs::write(shell.directory.path().join("bad.json"), "{city: 1}")?;
    for id in ["e1", "e2", "e1"] {
        assert_eq!(
            run(&format!("publish order.placed a.json --key a --id {id} --tenant t")).await.0,
            id
        );
    }
    assert!(
        fail(&mut shell.command("publish order.paid a.json --id e1"), 2)
            .await
            .contains("other content")
    );
    assert!(
        fail(&mut shell.command("publish order.paid bad.json"), 2)
            .await
            .contains("line 1 column 2")
    );
    let intake = shell.db.collection("relaybus_intake");
    let mut malformed = arrival("a4");
    malformed.insert("payload", f64::INFINITY);
    intake.insert_many([arrival("a3"), malformed]).await?;
    assert!(run("why a").await.0.contains("Waiting in the intake: 2"));

    let (_, log) = run(&relay).await;
    assert!(!log.contains("hush"), "{log}");
    let bodies =
        Vec::from_iter(endpoint.take().into_iter().map(|(_, event)| event["data"].clone()));
    assert_eq!(
        bodies,
        [json!({ "city": "Köln" }), json!({ "city": "Köln" }), json!({ "label": "a3" })]
    );
    assert!(run("stats").await.0.contains("SET ASIDE in the intake: 1"));
    assert!(outputs(&mut shell.command("doctor"), 3).await.0.contains("set aside"));
    run("limit s --tenant-rate 9/s").await;
    let (_, log) = run(&relay.replace(",note", "")).await;
    assert!(log.contains("still subscribed") && log.contains("instead of --tenant-rate"), "{log}");
    Ok(())
}

#[tokio::test]
async fn it_starts_only_with_a_secret_and_sound_settings() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    let relay = |flags| shell.drain(&endpoint.url, flags);
    shell.insert("a1").await?;
    let said = fail(relay("").env_remove("RELAYBUS_WEBHOOK_SECRET"), 2).await;
    assert!(
        said.contains("RELAYBUS_WEBHOOK_SECRET") && said.contains("--allow-unsigned"),
        "{said}"
    );
    for secret in ["", " , ", "whsec_", "whsec_eA=="] {
        let said = fail(relay("").env("RELAYBUS_WEBHOOK_SECRET", secret), 2).await;
        assert!(said.contains("webhook secret"), "{said}");
    }
    for (flags, cause) in [
        ("--header hush", "Authorization: Bearer"),
        ("--source {shop}", "URI reference"),
        ("--ca missing.pem", "missing.pem"),
    ] {
        let said = fail(&mut relay(flags), 2).await;
        assert!(said.contains(cause) && !said.contains("hush"), "{said}");
    }
    assert!(fail(&mut shell.command("relay s --match note"), 2).await.contains("--url"));
    assert_eq!(endpoint.take().len(), 0);

    outputs(relay("--allow-unsigned").env("RELAYBUS_WEBHOOK_SECRET", ""), 0).await;
    let [(headers, _)] = endpoint.take().try_into().unwrap();
    assert!(!headers.contains_key("webhook-signature"));
    Ok(())
}

#[tokio::test]
async fn the_url_and_headers_can_come_from_the_environment_and_stay_out_of_the_log() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    shell.insert("a1").await?;
    let mut relay = shell.command("relay s --match note --drain --cloudevents-content-type");
    relay.args(["--header", "X-Shop:  berlin, 2 "]).env("RELAYBUS_WEBHOOK_URL", &endpoint.url);
    relay.env("RELAYBUS_WEBHOOK_HEADERS", "Authorization: Bearer hush\r\n\r\nX-Key:hush:2\r\n");
    let (_, log) = outputs(&mut relay, 0).await;
    assert!(!log.contains("hush"), "{log}");
    let [(headers, _)] = endpoint.take().try_into().unwrap();
    assert_eq!(
        ["authorization", "x-key", "x-shop", "content-type"].map(|name| &headers[name]),
        ["Bearer hush", "hush:2", "berlin, 2", "application/cloudevents+json; charset=utf-8"]
    );
    Ok(())
}

#[tokio::test]
async fn a_proxy_gets_only_what_is_meant_for_another_machine() -> Test {
    let (endpoint, proxy, shell) =
        (Endpoint::new().await, Endpoint::new().await, Shell::new().await?);
    let relay = |url: &str, flags| {
        let mut relay = shell.drain(url, flags);
        let (address, _) = proxy.url.split_once("/events").unwrap();
        relay.envs(["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"].map(|it| (it, address)));
        relay.env_remove("NO_PROXY").env_remove("no_proxy").env_remove("REQUEST_METHOD");
        relay
    };
    for (label, host) in [("a1", "127.0.0.1"), ("a2", "LocalHost")] {
        shell.insert(label).await?;
        outputs(&mut relay(&endpoint.url.replace("127.0.0.1", host), ""), 0).await;
        assert_eq!((endpoint.take().len(), proxy.take().len()), (1, 0), "{host}");
    }
    shell.insert("a3").await?;
    // The proxy answers in its place, so that no connection leaves for this name.
    let elsewhere = "http://example.invalid/events";
    assert!(fail(&mut relay(elsewhere, ""), 2).await.contains("--allow-http"));
    outputs(&mut relay(elsewhere, "--allow-http"), 0).await;
    let [(headers, _)] = proxy.take().try_into().unwrap();
    assert_eq!(headers["host"], "example.invalid");
    Ok(())
}

#[tokio::test]
async fn with_history_it_waits_for_a_replay_and_then_posts_in_order() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    publish(&RelayBus::mongo(&shell.db).await?, ["a1"]).await?;
    shell.insert("a2").await?;
    let relay = || shell.drain(&endpoint.url, "--with-history");
    assert!(fail(&mut relay(), 3).await.contains("waits for `relaybus replay s`"));
    outputs(&mut shell.command("replay s --yes"), 0).await;
    outputs(&mut relay(), 0).await;
    let posted = Vec::from_iter(endpoint.take().into_iter().map(|(_, it)| it["data"].clone()));
    assert_eq!(posted, [json!({ "label": "a1" }), json!({ "label": "a2" })]);
    Ok(())
}

#[tokio::test]
async fn a_drain_that_leaves_a_failure_or_a_wait_exits_with_3() -> Test {
    for (answer, left) in [
        (json!([422]), "dead letters: 1"),
        (json!([500, 600]), "waiting: 1"),
        (json!([503, 600]), "waiting: 1"),
        (json!([429, 600]), "waiting: 1"),
    ] {
        let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
        endpoint.answer(json!({ "*": answer }));
        shell.insert("a1").await?;
        // The second one posts nothing, and finds the same left.
        for _ in 0..2 {
            let said = fail(&mut shell.drain(&endpoint.url, ""), 3).await;
            assert!(said.contains(left), "{answer}: {said}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_drain_may_leave_a_delayed_event_but_none_that_is_paused_or_unmatched() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    let bus = RelayBus::mongo(&shell.db).await?;
    let relay = |flags| shell.drain(&endpoint.url, flags);
    outputs(&mut relay("--match memo"), 0).await;
    bus.transaction(async |tx| tx.publish(note("a1")).delay(HOUR).await).await?;
    publish(&bus, ["a2"]).await?;
    outputs(&mut relay(""), 0).await;

    bus.transaction(async |tx| tx.publish(memo("b1")).await).await?;
    assert!(fail(&mut relay(""), 3).await.contains("(unknown_type)"));
    bus.operator().pause("s").await?;
    assert!(fail(&mut relay("--match memo"), 3).await.contains("(paused)"));
    assert_eq!(endpoint.take().len(), 0);
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn a_private_ca_is_trusted_only_when_it_is_named() -> Test {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
    use tokio::net::{TcpListener, TcpStream};
    use tokio_rustls::{TlsAcceptor, rustls};

    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.distinguished_name.push(DnType::CommonName, "The shop's CA");
    let (ca, key) = (CertifiedIssuer::self_signed(ca, KeyPair::generate()?)?, KeyPair::generate()?);
    let certificate = CertificateParams::new(["127.0.0.1".into()])?.signed_by(&key, &ca)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let config = (rustls::ServerConfig::builder_with_provider(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.into())?;

    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("https://{}/events", listener.local_addr()?);
    let (tls, plain) = (TlsAcceptor::from(Arc::new(config)), reqwest::Url::parse(&endpoint.url)?);
    let _serving = AbortOnDropHandle::new(tokio::spawn(async move {
        while let Ok((outer, _)) = listener.accept().await {
            let Ok(mut outer) = tls.accept(outer).await else { continue };
            let mut inner = TcpStream::connect(plain.authority()).await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut outer, &mut inner).await;
        }
    }));

    shell.insert("a1").await?;
    let log = fail(&mut shell.drain(&url, ""), 3).await;
    assert!(log.contains("UnknownIssuer"), "{log}");
    for line in ["why a", "stats"] {
        let (said, _) = outputs(&mut shell.command(line), 0).await;
        assert!(said.contains("UnknownIssuer"), "{line}: {said}");
    }
    assert_eq!(endpoint.take().len(), 0);
    // As an editor on Windows saves it.
    let pem = format!("\u{feff}{}", ca.pem().replace('\n', "\r\n"));
    std::fs::write(shell.directory.path().join("ca.pem"), pem)?;
    eventually(1, async || {
        shell.drain(&url, "--ca ca.pem").output().await.unwrap();
        endpoint.take().len()
    })
    .await;
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn a_drain_that_is_stopped_early_exits_with_3() -> Test {
    let (endpoint, shell) = (Endpoint::new().await, Shell::new().await?);
    for label in series("", 300) {
        shell.insert(&label).await?;
    }
    let relay = shell.drain(&endpoint.url, "--rate 5/s").spawn()?;
    eventually(false, async || endpoint.take().is_empty()).await;
    Command::new("kill").arg(relay.id().unwrap().to_string()).status().await?;
    let output = relay.wait_with_output().await?;
    let said = String::from_utf8(output.stderr)?;
    assert!(output.status.code() == Some(3) && said.contains("backlog"), "{said}");
    Ok(())
}
