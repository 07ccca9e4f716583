//! What JavaScript producers write for addresses and attachments.

use serde_json::{Value, json};

use super::*;

/// The mail that a job file with this field becomes, or why it fails.
async fn outcome(rig: &Rig, field: &str, value: &Value) -> anyhow::Result<Result<Message, String>> {
    let mut file = foreign::job_file("x");
    file[field] = value.clone();
    let id = foreign::add(rig, file).await?;
    rig.drain().await?;
    Ok(match rig.job(id).await.failure() {
        Some(failure) => Err(failure.message.clone()),
        None => Ok(rig.transport.sent().pop().unwrap()),
    })
}

#[tokio::test]
async fn an_attachment_arrives_intact() -> Test {
    let rig = Rig::new().await?;
    let cases: &[(&str, Value, &str, &[u8])] = &[
        ("a.pdf", json!({ "type": "Buffer", "data": [0, 255] }), "", &[0, 255]),
        ("a.pdf", json!({ "0": 0, "1": 255 }), "", &[0, 255]),
        ("a.pdf", json!([0, 255]), "", &[0, 255]),
        ("a.pdf", json!(format!("{}\r\nAAAA\r\n", "A".repeat(76))), "", &[0; 60]),
        ("a.bin", json!("AP8="), "", &[0, 255]),
        ("a.txt", json!("data:text/plain;base64,AP8="), "", &[0, 255]),
        ("a.txt", json!("AP8"), "Base64", &[0, 255]),
        ("a.txt", json!("00ff"), "hex", &[0, 255]),
        ("a.txt", json!("é"), "latin1", &[0xe9]),
        ("a.txt", json!("test"), "utf-8", b"test"),
        ("a.txt", json!("aGk="), "", b"hi"),
        ("a.txt", json!("Thank you"), "", b"Thank you"),
        ("notes", json!("Thank you"), "", b"Thank you"),
        ("a.csv", json!("a,b\n1,ü\n"), "", "a,b\n1,ü\n".as_bytes()),
        ("a.json", json!("{}"), "", b"{}"),
    ];
    for (name, content, encoding, bytes) in cases {
        let file = json!([{ "filename": name, "content": content, "encoding": encoding }]);
        let mail = outcome(&rig, "attachments", &file).await?.expect(name);
        assert_eq!(mail.attachments[0].bytes, *bytes, "{file}");
    }
    Ok(())
}

#[tokio::test]
async fn an_address_may_be_an_object() -> Test {
    let rig = Rig::new().await?;
    for to in [
        json!({ "name": "Lovelace, Ada", "address": "ada@example.com" }),
        json!([{ "name": "Lovelace, Ada", "email": " ada@example.com" }, "bob@example.com"]),
    ] {
        let mail = outcome(&rig, "to", &to).await?.unwrap();
        assert_eq!(mail.to[0].to_string(), "\"Lovelace, Ada\" <ada@example.com>");
    }
    Ok(())
}

#[tokio::test]
async fn what_cannot_be_read_fails_with_its_field_and_the_remedy() -> Test {
    let rig = Rig::new().await?;
    let file = |name: &str, content: Value| json!([{ "filename": name, "content": content }]);
    for (field, value, remedy) in [
        ("attachments", file("a.txt", json!("test")), "could be base64 or plain text"),
        ("attachments", file("a.csv", json!("1234\n5678\n")), "could be base64 or plain text"),
        ("attachments", file("a.txt", json!("aGk")), "could be base64 or plain text"),
        ("attachments", file("a.pdf", json!("%PDF-1.7")), "\"encoding\": \"utf8\""),
        ("attachments", file("a.doc", json!("Thank you for your order")), "is no base64"),
        ("attachments", file("a.pdf", json!({})), "must be a Buffer"),
        ("attachments", file("a.pdf", json!([256])), "must be a Buffer"),
        ("attachments", json!([{ "path": "a.pdf" }]), "as `content`"),
        ("attachments", json!([{ "filename": "a", "contents": "x" }]), "`content`"),
        ("cc", json!([{ "name": "Ada", "mail": "ada@example.com" }]), "object of `address`"),
    ] {
        let said = outcome(&rig, field, &value).await?.map(drop).unwrap_err();
        let is_named = said.contains(&format!("{field}[0]"));
        assert!(is_named && said.contains(remedy) && !said.contains('@'), "{said}");
    }
    Ok(())
}
