//! What is refused at enqueue, and what a mail looks like on the wire.

mod content;

use std::collections::HashMap;

use mail_parser::{MessageParser, MimeHeaders};
use serde_json::json;

use super::*;

#[tokio::test]
async fn bad_input_fails_the_caller_and_names_its_cause() {
    let desk = Desk::new().await;
    let file = |name: &str, kind: &str| Attachment::bytes(name, kind, "x");
    let now = desk.clock.now();
    let template = |context: serde_json::Value| Mail::template("t", &context).to("a@example.com");
    for (cause, mail) in [
        ("`to` address: the one at place 2 has no `@`", hello("x").to("secret")),
        ("`cc` address", hello("x").cc("secret@example.com\r\nRCPT TO:<b@example.com>")),
        ("several addresses", hello("x").to("secret@example.com, b@example.com")),
        ("several addresses", hello("x").to("secret@example.com, B <b@example.com>")),
        ("several addresses", hello("x").to("\"A\" <secret@example.com>, \"B\" <b@example.com>")),
        ("control character", hello("x").to(("A\nBcc: secret@example.com", "a@example.com"))),
        ("no valid domain", hello("x").bcc("secret@exa mple.com")),
        ("no valid address", hello("x").from("sec ret@example.com")),
        ("subject: it holds a line break", hello("x\r\nBcc: secret@example.com")),
        ("subject: a mail without a template needs one", hello(" ")),
        ("no content", Mail::with_subject("x").to("a@example.com")),
        ("number of recipients", Mail::with_subject("x").text("x")),
        (
            "number of recipients",
            (0..100).fold(hello("x"), |mail, n| mail.bcc(format!("{n}@example.com"))),
        ),
        ("header value", hello("x").header("X-A", "b\nc")),
        ("header name", hello("x").header("X-A: b", "c")),
        ("`BCC` comes from", hello("x").header("BCC", "b@example.com")),
        ("attachment name", hello("x").attach(file("a\r\n", "text/plain"))),
        ("content type", hello("x").attach(file("a", "text/plain\r\nX: y"))),
        ("content id", hello("x").attach(file("a", "image/png").inline("a>"))),
        (
            "attach them by reference",
            hello("x").attach(Attachment::bytes("a", "a/b", [0; 262_145])),
        ),
        ("limit of 262144; shorten it", hello("x").text("x".repeat(262_144))),
        ("template name", Mail::template("../secret", &()).to("a@example.com")),
        ("locale", template(json!({})).locale("../de")),
        ("keep one", template(json!({})).text("x")),
        ("struct or a map", template(json!([1]))),
        ("nested more than 64", template((0..70).fold(json!(1), |inner, _| json!({ "a": inner })))),
        (
            "price: JSON has no number NaN",
            Mail::template("t", &HashMap::from([("price", f64::NAN)])),
        ),
        ("could never go", hello("x").scheduled_at(now + HOUR).expires_at(now)),
        ("max attempts", hello("x").max_attempts(0)),
        ("tenant", hello("x").tenant("")),
    ] {
        let error =
            async { desk.outbox.send(mail.build()?).await }.await.expect_err(cause).to_string();
        assert!(error.contains(cause) && !error.contains("secret@"), "{cause}: {error}");
    }
    assert_eq!(desk.store.jobs(), []);
    desk.send(hello("x").attach(Attachment::bytes("a", "a/b", [0; 262_144]))).await;
}

#[tokio::test]
async fn ids_follow_from_the_queue_the_tenant_and_the_key() -> Test {
    let id = async |outbox: OutboxBuilder<_>, mail: MailBuilder| {
        Ok::<_, Error>(outbox.await?.send(mail.build()?).await?.id.to_string())
    };
    let fresh = || builder(&MemoryOutbox::new());
    let keyed = || hello("x").idempotency_key("k");
    let plain = id(fresh(), keyed()).await?;
    assert_eq!(plain, "aa731141-8221-8254-8db5-8b3b6819931f", "every release must derive the same");
    assert_ne!(plain, id(fresh().queue("other"), keyed()).await?);
    assert_ne!(plain, id(fresh(), keyed().tenant("t")).await?);
    assert_ne!(plain, id(fresh().id_secret(&[1; 32]), keyed()).await?);
    assert_eq!(
        id(fresh().id_format(|seed| format!("job_{}", &seed[..8])), keyed()).await?,
        format!("job_{}", &plain[..8])
    );
    assert_eq!(id(fresh().id_generator(|| "drawn".into()), hello("x")).await?, "drawn");
    assert!(id(fresh().id_format(|_| uuid::Uuid::new_v4().to_string()), keyed()).await.is_err());
    assert!(id(fresh().id_secret(b"short"), keyed()).await.is_err());
    Ok(())
}

#[tokio::test]
async fn the_same_mail_is_a_duplicate_whatever_its_times_or_its_maps_order() -> Test {
    let desk = Desk::new().await;
    let mail = |expires| {
        let values: HashMap<_, _> = (0..20).map(|n| (n.to_string(), n)).collect();
        Mail::template("t", &values)
            .to("a@example.com")
            .idempotency_key("k")
            .expires_at(expires)
            .build()
    };
    assert!(!desk.outbox.send(mail(desk.clock.now() + HOUR)?).await?.duplicate);
    assert!(desk.outbox.send(mail(desk.clock.now() + DAY)?).await?.duplicate);
    Ok(())
}

#[tokio::test]
async fn every_attempt_sends_the_same_bytes_and_they_decode_to_what_was_given() {
    let desk = Desk::new().await;
    let server = script::Server::start().await;
    let mixed = "one\r\ntwo\n.\nthree\rfour";
    let long = "é".repeat(3000);
    let mail = hello("Grüße =?utf-8?q?x?= 😀")
        .to("\"Doe, \\\"Zoë\\\"\" <zoe@Bücher.example>")
        .bcc("hidden@example.com")
        .reply_to("help@example.com")
        .text(format!(".\n..\n{long}"))
        .html("<img src=\"cid:logo\">")
        .header("List-Unsubscribe", "<https://example.com/u?a=1>")
        .attach(Attachment::bytes("Größe \"1\".txt", "text/plain", mixed))
        .attach(Attachment::bytes("logo.png", "image/png", [0, 255, 13, 10]).inline("logo"));
    desk.send(mail).await;
    server.once("dot", script::Act::Reply(b"451 later"));
    for _ in 0..2 {
        desk.drain(server.transport()).await;
        desk.clock.advance(HOUR);
    }
    let bodies = server.bodies();
    assert!(bodies.len() == 2 && bodies[0] == bodies[1]);
    assert!(bodies[0].is_ascii() && bodies[0].lines().all(|line| line.len() < 998));
    assert!(!bodies[0].contains("hidden") && server.log.count("RCPT TO:<hidden@example.com>") == 2);
    assert!(bodies[0].contains("List-Unsubscribe: <https://example.com/u?a=1>\r\n"));

    let parsed = MessageParser::default().parse(&bodies[0]).unwrap();
    assert_eq!(parsed.subject(), Some("Grüße =?utf-8?q?x?= 😀"));
    let zoe = parsed.to().unwrap().last().unwrap();
    assert_eq!(
        (zoe.name(), zoe.address()),
        (Some("Doe, \"Zoë\""), Some("zoe@xn--bcher-kva.example"))
    );
    assert_eq!(parsed.body_text(0).unwrap(), format!(".\r\n..\r\n{long}"));
    let files = Vec::from_iter(
        parsed.attachments().map(|file| (file.attachment_name().unwrap(), file.contents())),
    );
    assert_eq!(files, [("logo.png", &[0, 255, 13, 10][..]), ("Größe \"1\".txt", mixed.as_bytes())]);
}
