//! Real mail, over TLS with a login, into Mailpit.

use relaybus::testing::Mailpit;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

async fn get(mailpit: &Mailpit, path: &str) -> anyhow::Result<Vec<u8>> {
    let mut stream = tokio::net::TcpStream::connect(("127.0.0.1", mailpit.http_port())).await?;
    stream
        .write_all(format!("GET /api/v1/{path} HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n").as_bytes())
        .await?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).await?;
    let head = response.windows(4).position(|bytes| bytes == b"\r\n\r\n").unwrap();
    Ok(response.split_off(head + 4))
}

#[tokio::test]
async fn mail_arrives_intact_over_starttls_and_over_implicit_tls() -> Test {
    let certified = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let certificate = certified.cert.pem();
    let key = certified.signing_key.serialize_pem();
    let trusted = tempfile::NamedTempFile::new()?;
    std::fs::write(&trusted, &certificate)?;
    let files = [
        ("smtp-tls-cert", &*certificate),
        ("smtp-tls-key", &key),
        ("smtp-auth-file", "shop:p@ss/word"),
    ];

    for (scheme, flag, query) in
        [("smtp", "smtp-require-starttls", "tls=required"), ("smtps", "smtp-require-tls", "")]
    {
        let mailpit = Mailpit::start_with(&[flag], &files).await?;
        let desk = Desk::new().await;
        let bytes = Vec::from_iter((0..=255).cycle().take(10_000));
        let mail = Mail::with_subject("Ihre Rechnung über 12 €")
            .from(("Büro Müller", "buero@example.com"))
            .to(("李 明", "李明@example.com"))
            .bcc("archive@bücher.example")
            .text("Grüße")
            .html("<p>Grüße</p>")
            .attach(Attachment::bytes("Rechnung März.pdf", "application/pdf", &bytes));
        let id = desk.send(mail).await;

        let ca = format!("&ca={}", trusted.path().display());
        for (password, ca, expected) in [
            ("p%40ss%2Fword", "", "queued 0 transport.configuration"),
            ("wrong", &ca, "queued 0 transport.auth"),
            ("p%40ss%2Fword", &ca, "accepted 1 transport.auth"),
        ] {
            let url =
                format!("{scheme}://shop:{password}@127.0.0.1:{}?{query}{ca}", mailpit.smtp_port());
            desk.drain(Smtp::from_url(&url)?).await;
            assert_eq!(
                desk.outcome(&id).await,
                expected,
                "{scheme}: {:?}",
                desk.job(&id).await.failure()
            );
            desk.clock.advance(HOUR);
        }

        assert_eq!(serde_json::from_slice::<Value>(&get(&mailpit, "messages").await?)?["total"], 1);
        let mail: Value = serde_json::from_slice(&get(&mailpit, "message/latest").await?)?;
        assert_eq!(
            (&mail["Subject"], &mail["Text"]),
            (&json!("Ihre Rechnung über 12 €"), &json!("Grüße"))
        );
        assert_eq!(mail["From"], json!({ "Name": "Büro Müller", "Address": "buero@example.com" }));
        assert_eq!(mail["To"], json!([{ "Name": "李 明", "Address": "李明@example.com" }]));
        assert_eq!(mail["Bcc"][0]["Address"], "archive@xn--bcher-kva.example");
        assert_eq!(
            (&mail["Username"], &mail["Attachments"][0]["FileName"]),
            (&json!("shop"), &json!("Rechnung März.pdf"))
        );
        assert!(mail["MessageID"].as_str().unwrap().starts_with(id.as_str()));
        let [mail, part] =
            [&mail["ID"], &mail["Attachments"][0]["PartID"]].map(|id| id.as_str().unwrap());
        assert!(get(&mailpit, &format!("message/{mail}/part/{part}")).await? == bytes);
    }
    Ok(())
}
