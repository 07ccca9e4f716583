//! Addresses, headers and attachments as people give them, and as a reader then sees them.

use super::*;
use crate::mail::smtp::{message, send};

fn first_recipient(mailbox: impl Into<Mailbox>) -> Result<Address, Error> {
    Ok(Mail::with_subject("x").text("x").to(mailbox).build()?.letter().to[0].clone())
}

async fn mime(mail: MailBuilder) -> String {
    String::from_utf8(message(mail).await.to_mime()).unwrap()
}

#[test]
fn an_address_is_read_as_it_was_meant() -> Test {
    for (text, name, email) in [
        ("ada@example.test,", None, "ada@example.test"),
        (" ada@Example.test; ", None, "ada@example.test"),
        ("<ada@example.test>", None, "ada@example.test"),
        ("ada@example.test (Ada)", Some("Ada"), "ada@example.test"),
        ("Ada<ada@example.test>,", Some("Ada"), "ada@example.test"),
        ("Ada < ada@example.test >", Some("Ada"), "ada@example.test"),
        ("\u{200b}ada@example.test\u{200e}\r\n", None, "ada@example.test"),
        ("Ada <\u{feff}ada@example.test>", Some("Ada"), "ada@example.test"),
        ("\"mary ann\"@example.test", None, "\"mary ann\"@example.test"),
        ("Mary <\"mary ann\"@example.test>", Some("Mary"), "\"mary ann\"@example.test"),
        ("o'neil+a=b@my--shop.test", None, "o'neil+a=b@my--shop.test"),
        // These names must stay as they are, or a mail would no longer be its own duplicate.
        ("Acme, Inc. <a@example.test>", Some("Acme, Inc."), "a@example.test"),
        ("Acme: Help  (EU) <a@example.test>", Some("Acme: Help  (EU)"), "a@example.test"),
        ("Al \"Ace\" Doe <a@example.test>", Some("Al \"Ace\" Doe"), "a@example.test"),
        (
            "\"Doe, \\\"Al\\\" \\\\ <x>\" <a@example.test>",
            Some("Doe, \"Al\" \\ <x>"),
            "a@example.test",
        ),
        (
            "\"b@example.test via Shop\" <a@example.test>",
            Some("b@example.test via Shop"),
            "a@example.test",
        ),
        ("a@example.test <a@example.test>", Some("a@example.test"), "a@example.test"),
        ("Shop@Home <a@example.test>", Some("Shop@Home"), "a@example.test"),
    ] {
        let address = first_recipient(text).expect(text);
        assert_eq!((address.name.as_deref(), &*address.email), (name, email), "{text}");
    }
    assert_eq!(first_recipient(("Ada", "\u{200b}ada@example.test"))?.email, "ada@example.test");
    Ok(())
}

#[test]
fn no_recipient_is_dropped_or_changed_in_silence() {
    for (text, cause) in [
        ("ada@example.test Bob Birch <bob@example.test>", "several addresses"),
        ("ada@example.test bob@example.test", "several addresses"),
        ("ada@example.test; bob@example.test", "several addresses"),
        ("Ada <ada@example.test> Bob <bob@example.test>", "several addresses"),
        ("Ada <ada@example.test> bob@example.test", "several addresses"),
        ("ada@example.test (bob@example.test)", "several addresses"),
        ("ada@example.test, bob", "several addresses"),
        ("ada@example.test\nbob@example.test", "line break"),
        ("jo,doe@example.test", "no valid address"),
        ("jo:doe@example.test", "no valid address"),
        ("jo(x)doe@example.test", "no valid address"),
        ("<jo> <doe@example.test>", "no valid address"),
        ("jo\u{a0}doe@example.test", "no valid address"),
        ("jo\u{200b}doe@example.test", "invisible character"),
        ("", "has no `@`"),
    ] {
        let error = first_recipient(text).expect_err(text).to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[tokio::test]
async fn a_quoted_local_part_reaches_the_server_and_stays_out_of_errors() -> Test {
    let server = script::Server::start().await;
    let mail = Mail::with_subject("x").text("x").to("\"mary ann\"@my--shop.test");
    let message = message(mail).await;
    drop(send(&server.transport(), &message).await?);
    assert_eq!(server.log.count("RCPT TO:<\"mary ann\"@my--shop.test>"), 1);

    server.once("RCPT", script::Act::Reply(b"550 <\"mary ann\"@my--shop.test> is unknown"));
    let error = send(&server.transport(), &message).await.unwrap_err();
    assert_eq!(error.message, "RCPT TO: the server answered 550 <address> is unknown");
    Ok(())
}

#[test]
fn a_locale_may_come_as_a_system_or_a_browser_gives_it() -> Test {
    for (given, expected) in [
        ("", None),
        (" ", None),
        (" pt-BR", Some("pt-BR")),
        ("pt_BR.UTF-8", Some("pt-BR")),
        ("de_DE@euro", Some("de-DE")),
        ("de-CH,de;q=0.9", Some("de-CH")),
        // As it has always been stored.
        ("pt_BR", Some("pt_BR")),
    ] {
        let mail = Mail::template("t", &()).to("a@example.com").locale(given).build()?;
        assert_eq!(mail.letter().locale.as_deref(), expected);
    }
    Ok(())
}

#[tokio::test]
async fn text_that_looks_encoded_stays_text() {
    let text = &*format!("{} =?utf-8?q?x?=", "long ".repeat(20).trim());
    let mail = hello(text)
        .from((text, "shop@example.com"))
        .to((text, "b@example.com"))
        .header("X-Note", text)
        .attach(Attachment::bytes("=?utf-8?q?x?=.pdf", "application/pdf", "x"));
    let mime = mime(mail).await;
    assert!(!mime.contains("?q?x") && mime.lines().all(|line| line.len() <= 78), "{mime}");

    let parser = MessageParser::new().with_minimal_headers().default_header_text();
    let parsed = parser.parse(&mime).unwrap();
    assert_eq!(parsed.subject(), Some(text));
    assert_eq!(parsed.from().unwrap().first().unwrap().name(), Some(text));
    assert_eq!(parsed.to().unwrap().last().unwrap().name(), Some(text));
    assert_eq!(parsed.header("X-Note").unwrap().as_text(), Some(text));
    assert_eq!(parsed.attachment(0).unwrap().attachment_name(), Some("=?utf-8?q?x?=.pdf"));
}

#[tokio::test]
async fn a_header_with_a_grammar_is_encoded_by_it_or_refused() {
    for (name, value, expected) in [
        ("Sender", "Zoë <z@bücher.example>", "=?utf-8?B?Wm/Dqw==?= <z@xn--bcher-kva.example>"),
        (
            "List-Unsubscribe",
            "<https://bücher.example/ä>",
            "<https://xn--bcher-kva.example/%C3%A4>",
        ),
        (
            "List-Help",
            "<mailto:a@b.example?subject=ä>,<https://b.example>",
            "<mailto:a@b.example?subject=%C3%A4>, <https://b.example/>",
        ),
        ("List-Id", "Zoë <news.example.com>", "=?utf-8?B?Wm/Dqw==?= <news.example.com>"),
    ] {
        let mime = mime(hello("x").header(name, value)).await;
        assert!(mime.contains(&format!("{name}: {expected}\r\n")), "{mime}");
    }
    for (name, value) in [("Sender", "Zoë"), ("List-Unsubscribe", "ä"), ("In-Reply-To", "<ä@b>")]
    {
        let error = hello("x").header(name, value).build().unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[tokio::test]
async fn a_mail_can_be_found_by_its_job_at_a_provider_that_replaces_the_message_id() {
    let message = message(hello("x")).await;
    let mime = String::from_utf8(message.to_mime()).unwrap();
    assert!(mime.contains(&format!("X-Relaybus-Job: {}\r\nX-PM-KeepID: true\r\n", message.job)));
    let own = self::mime(hello("x").header("x-pm-keepid", "false")).await;
    assert_eq!(own.to_lowercase().matches("x-pm-keepid").count(), 1);
}

#[tokio::test]
async fn an_attached_mail_is_readable_as_one() {
    let attached = |text: &str| Attachment::bytes("a.eml", "", format!("Subject: Old\n\n{text}\n"));
    for (text, encoding) in [("Hello", "7bit"), ("Grüße", "8bit")] {
        let mime = mime(hello("x").attach(attached(text))).await;
        let expected = format!("Encoding: {encoding}\r\n\r\nSubject: Old\r\n\r\n{text}\r\n");
        assert!(mime.contains(&expected), "{mime}");
        let parsed = MessageParser::default().parse(&mime).unwrap();
        assert_eq!(parsed.attachment(0).unwrap().message().unwrap().subject(), Some("Old"));
        assert_eq!(parsed.content_transfer_encoding(), (encoding == "8bit").then_some("8bit"));
    }
    // SMTP cannot carry so long a line.
    let mime = mime(hello("x").attach(attached(&"x".repeat(999)))).await;
    assert!(mime.contains("application/octet-stream") && !mime.contains("message/rfc822"));
}

#[tokio::test]
async fn a_type_is_filled_in_where_it_says_nothing() {
    for (name, given, content, expected) in [
        ("invoice.pdf", "", "x", "application/pdf"),
        ("INVOICE.PDF", "application/octet-stream", "x", "application/pdf"),
        ("a.pdf", "image/png", "x", "image/png"),
        ("README", " ", "x", "application/octet-stream"),
        ("a.csv", "", "Grüße", "text/csv; charset=utf-8"),
        ("a.txt", "text/plain; charset=latin1", "Grüße", "text/plain; charset=latin1"),
    ] {
        let message = message(hello("x").attach(Attachment::bytes(name, given, content))).await;
        assert_eq!(message.attachments[0].content_type, expected);
    }

    let logo = Attachment::bytes("logo.png", "", "x").inline("logo");
    let mime = mime(Mail::with_subject("x").to("a@example.com").html("x").attach(logo)).await;
    let parsed = MessageParser::default().parse(&mime).unwrap();
    let related = parsed.content_type().unwrap();
    assert_eq!(
        (related.subtype(), related.attribute("type")),
        (Some("related"), Some("text/html"))
    );
}

/// The stored JSON decides what is a duplicate, also of a job that an earlier release stored.
#[test]
fn what_is_made_readable_when_a_mail_is_sent_is_stored_as_it_was_given() -> Test {
    let values = (0.19_f32, relaybus::mongodb::bson::DateTime::from_millis(1), None::<u8>);
    let mail = Mail::template("t", &HashMap::from([("v", values)]))
        .to("a@example.com")
        .header("Sender", "Zoë <z@example.com>")
        .attach(Attachment::bytes("a.pdf", "application/octet-stream", "x"))
        .build()?;
    let stored = serde_json::to_value(mail.letter())?;
    let expected = json!([0.1899999976158142, { "$date": { "$numberLong": "1" } }, null]);
    assert_eq!(stored["context"]["v"], expected);
    assert_eq!(stored["headers"], json!([["Sender", "Zoë <z@example.com>"]]));
    assert_eq!(stored["attachments"][0]["contentType"], "application/octet-stream");
    Ok(())
}

#[tokio::test]
async fn a_header_that_was_stored_before_its_check_still_goes() {
    let mut message = message(hello("x")).await;
    message.headers.push(("In-Reply-To".into(), "ä".into()));
    let mime = String::from_utf8(message.to_mime()).unwrap();
    assert!(mime.contains("In-Reply-To: =?utf-8?B?w6Q=?=\r\n"), "{mime}");
}
