//! The commands and the deadlines that the RFCs ask for.

use super::*;

fn sent(server: &Server, command: &str) -> String {
    server.log.all().into_iter().rfind(|line| line.starts_with(command)).unwrap()
}

/// Moves Tokio's clock, which must run while a socket is awaited.
pub(super) async fn skip(time: std::time::Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_session_ends_with_quit_unless_a_mail_is_half_sent() -> Test {
    let message = message(hello("x")).await;
    for ending in ["dropped", "idle", "refused"] {
        let server = Server::start().await;
        let smtp = server.transport();
        if ending == "refused" {
            server.once("RCPT", Act::Reply(b"550 unknown"));
        }
        assert_eq!(send(&smtp, &message).await.is_err(), ending == "refused");
        match ending {
            "dropped" => drop(smtp),
            "idle" => skip(21 * SECOND).await,
            _ => {}
        }
        server.log.has("QUIT").await;
    }

    let server = Server::start().await;
    drop(server.transport().prepare(&message).await?);
    server.log.has("closed").await;
    assert_eq!((server.log.count("QUIT"), server.log.count("dot")), (0, 0));
    Ok(())
}

#[tokio::test]
async fn the_greeting_gives_a_full_name_or_an_address_and_falls_back_to_helo() -> Test {
    let server = Server::start().await;
    let message = message(hello("x")).await;
    let smtp = |query| Smtp::from_url(&format!("smtp://127.0.0.1:{}{query}", server.port));
    drop(send(&smtp("")?, &message).await?);
    assert!(sent(&server, "EHLO").contains('.'), "{}", sent(&server, "EHLO"));
    drop(send(&smtp("?hello=::1")?, &message).await?);
    assert_eq!(sent(&server, "EHLO"), "EHLO [IPv6:::1]");
    server.once("EHLO", Act::Reply(b"502 what?"));
    drop(send(&smtp("?hello=shop.example")?, &message).await?);
    assert_eq!(sent(&server, "HELO"), "HELO shop.example");
    Ok(())
}

#[tokio::test]
async fn size_and_body_are_declared_to_a_server_that_knows_them() -> Test {
    let forwarded = Attachment::bytes("a.eml", "message/rfc822", "Subject: a\n\nGrüße\n");
    let offer =
        Act::Reply(b"250-a\r\n250-SIZE 5000\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n250 AUTH PLAIN");
    for (mail, parameters) in [
        (hello("Grüße"), ""),
        (hello("x").attach(forwarded.clone()), " BODY=8BITMIME"),
        (hello("x").reply_to("zoë@example.com"), " BODY=8BITMIME SMTPUTF8"),
    ] {
        let server = Server::start().await;
        server.once("EHLO", offer);
        drop(send(&server.transport(), &message(mail).await).await?);
        let size = server.bodies()[0].len();
        let declared = sent(&server, "MAIL");
        let declared = declared.strip_prefix("MAIL FROM:<shop@example.com> SIZE=").unwrap();
        let declared: usize = declared.strip_suffix(parameters).unwrap().parse()?;
        // The last line may lack its end until it is sent.
        assert!((size - 2..=size).contains(&declared), "{declared} for {size}");
    }

    let server = Server::start().await;
    drop(send(&server.transport(), &message(hello("x").attach(forwarded)).await).await?);
    assert_eq!(sent(&server, "MAIL"), "MAIL FROM:<shop@example.com>");
    assert!(server.bodies()[0].is_ascii());

    server.once("EHLO", offer);
    let large = message(hello("x").text("x".repeat(5000))).await;
    let error = send(&server.transport(), &large).await.unwrap_err();
    assert_eq!(error.kind, SendErrorKind::Unsupported);
    Ok(())
}

#[tokio::test]
async fn the_reply_to_the_final_dot_may_take_nine_minutes() -> Test {
    let server = Server::start().await;
    server.once("dot", Act::ReplyAfter(9 * MINUTE));
    let message = message(hello("x")).await;
    let smtp = server.transport();
    let wait = async {
        server.log.has("dot").await;
        // In steps, so that any shorter deadline passes before the reply comes.
        for _ in 0..9 {
            skip(MINUTE).await;
            tokio::task::yield_now().await;
        }
    };
    let (receipt, ()) = tokio::join!(send(&smtp, &message), wait);
    assert_eq!(receipt?.provider_id.as_deref(), Some("ok"));
    Ok(())
}
