//! The settings that a relay refuses, and the proxy that it shares with mail.

use super::*;

async fn register(webhook: Webhook, source: &str) -> Result<()> {
    TestBus::memory().subscribe(Relay::new("s", webhook).matching("*").source(source)).await
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let error = result.unwrap_err();
    let text = error.to_string();
    assert!(matches!(error, Error::Invalid { .. }), "{text}");
    assert!(text.contains(cause) && !text.contains("hush"), "{text}");
}

#[tokio::test]
async fn requests_are_neither_unsigned_nor_in_clear_unless_that_is_asked_for() -> Test {
    let unsigned = Webhook::new("https://example.invalid/hush")?;
    assert_refused(register(unsigned.clone(), "/").await, "allow_unsigned");
    register(unsigned.clone().allow_unsigned(), "/").await?;
    for secret in ["", "whsec_", "whsec_eA==", "whsec_hush!", "hushhushhushhushhush"] {
        assert_refused(unsigned.clone().secret(secret), "webhook secret");
    }

    let at = |host| Webhook::new(&format!("HTTP://{host}/hush"))?.secret(SECRET);
    for host in
        ["example.invalid", "localhost.example.invalid", "localhost@example.invalid", "192.0.2.1"]
    {
        assert_refused(register(at(host)?, "/").await, "allow_http");
        register(at(host)?.allow_http(), "/").await?;
    }
    for host in ["localhost:8000", "LOCALHOST.", "127.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"]
    {
        register(at(host)?, "/").await?;
    }
    Ok(())
}

#[tokio::test]
async fn no_setting_makes_an_invalid_cloud_event() -> Test {
    let webhook = Webhook::new("https://example.invalid/")?.secret(SECRET)?;
    for source in
        ["", " ", "my shop", "/bücher", "a\nb", "100%", "%zz", "1:a", ":a", "a#b#c", "http://a:b/"]
    {
        assert_refused(register(webhook.clone(), source).await, "CloudEvents source");
    }
    for source in [" shop ", "/a:b", "/b%C3%BCcher", "urn:shop:1", "https://example.com:8/a?b#c"] {
        register(webhook.clone(), source).await?;
    }
    for name in ["Content-Type", "content-encoding", "CE-SpecVersion", "Webhook-Signature"] {
        assert_refused(webhook.clone().header(name, "hush"), "left to the relay");
    }
    Ok(())
}

#[test]
fn a_bad_url_header_or_ca_is_refused_without_being_repeated() -> Test {
    assert_refused(Webhook::new("hush.example.invalid"), "https://");
    let webhook = || Webhook::new("https://example.invalid/");
    assert_refused(webhook()?.header("Bearer hush", "1"), "its name");
    assert_refused(webhook()?.header("X-Key", "hush\r\nX-Other: 1"), "control character");
    assert_refused(webhook()?.header("X-Key", " "), "empty");
    assert_refused(webhook()?.header("X-Key", "hush")?.header("x-key", "hush"), "twice");
    assert_refused(webhook()?.header("X-Key", &"hush".repeat(limits::HEADER_BYTES)), "size");

    let pem = |kind| format!("-----BEGIN {kind}-----\nhush\n-----END {kind}-----\n");
    for text in [String::new(), pem("PRIVATE KEY"), pem("CERTIFICATE")] {
        assert_refused(webhook()?.ca(&text), "no PEM certificate");
    }
    assert_refused(Webhook::new("http://localhost/")?.ca(&pem("CERTIFICATE")), "use https");
    Ok(())
}

/// The proxy is read from the environment, so this runs in a process of its own.
#[cfg(feature = "resend")]
#[tokio::test]
async fn mail_for_a_provider_on_this_machine_passes_the_proxy_by() -> Test {
    use relaybus::mail::transport::Resend;

    if let Some(url) = child_role() {
        let kit = TestBus::memory();
        let outbox = kit.outbox().sender("shop@example.com").await?;
        kit.add(outbox.worker(Resend::new("re_key")?.base_url(&url)?)).await;
        outbox.send(crate::mail::hello("Hi").build()?).await?;
        return Ok(kit.drain().await.map(drop)?);
    }
    let log = Log::default();
    let serve = async |name: &'static str| {
        let log = log.clone();
        let answer = async move || {
            log.push(name);
            r#"{"id": "1"}"#
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        anyhow::Ok(url)
    };
    let (mut child, proxy) = (child_process(&serve("provider").await?), serve("proxy").await?);
    child.envs(["HTTP_PROXY", "http_proxy"].map(|name| (name, &proxy)));
    assert!(child.env_remove("NO_PROXY").env_remove("no_proxy").status().await?.success());
    assert_eq!((log.count("provider") > 0, log.count("proxy")), (true, 0));
    Ok(())
}
