//! Passwords and tokens.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

fn without_login(server: &Server) -> Smtp {
    Smtp::from_url(&format!("smtp://127.0.0.1:{}", server.port)).unwrap()
}

#[tokio::test]
async fn login_works_however_the_server_words_its_offer_and_its_prompts() -> Test {
    let message = message(hello("x")).await;
    for offer in ["250-a\r\n250 AUTH=PLAIN", "250-a\r\n250 auth cram-md5 plain"] {
        let server = Server::start().await;
        server.once("EHLO", Act::Reply(offer.as_bytes()));
        drop(send(&server.transport(), &message).await?);
        assert_eq!(server.log.count("AUTH PLAIN AHVzZXIAcmlnaHQ="), 1);
    }
    // `User name:`, no base64, and nothing.
    for prompt in ["334 VXNlciBuYW1lOg==", "334 Who are you?", "334"] {
        let server = Server::start().await;
        server.once("EHLO", Act::Reply(b"250-a\r\n250 AUTH=LOGIN"));
        server.once("AUTH LOGIN", Act::Reply(prompt.as_bytes()));
        server.once("dXNlcg==", Act::Reply(prompt.as_bytes()));
        server.once("cmlnaHQ=", Act::Reply(b"235 welcome"));
        drop(send(&server.transport(), &message).await?);
        assert!(server.has_played_every_cue());
    }
    Ok(())
}

#[tokio::test]
async fn a_password_that_is_given_apart_needs_no_encoding() -> Test {
    let server = Server::start().await;
    server.once("AUTH", Act::Reply(b"235 welcome"));
    let smtp = server.transport().login("a@example.com", "B/k+9#?%41 :\r\n")?;
    drop(send(&smtp, &message(hello("x")).await).await?);
    let expected = BASE64_STANDARD.encode("\0a@example.com\0B/k+9#?%41 :");
    assert_eq!(server.log.count(&format!("AUTH PLAIN {expected}")), 1);
    assert!(smtp.clone().login("a", "").is_err() && smtp.login("a\0b", "c").is_err());
    Ok(())
}

#[tokio::test]
async fn a_token_is_kept_until_it_is_refused_and_then_fetched_anew_once() -> Test {
    let server = Server::start().await;
    let message = message(hello("x")).await;
    let fetched = Arc::new(AtomicUsize::new(0));
    let counter = fetched.clone();
    let smtp = without_login(&server).oauth2("a@example.com", move || {
        let number = counter.fetch_add(1, Ordering::SeqCst) + 1;
        async move { Ok::<_, Error>(format!("token{number}\n")) }
    })?;
    let command = |number| {
        let response = format!("user=a@example.com\x01auth=Bearer token{number}\x01\x01");
        format!("AUTH XOAUTH2 {}", BASE64_STANDARD.encode(response))
    };

    let welcome = "235 2.7.0 Accepted";
    let refusal = "535 5.7.3 Authentication unsuccessful";
    // The replies to each login, the tokens that those use, and whether the mail goes.
    let rounds: [(&[&str], &[usize], bool); _] = [
        (&[welcome], &[1], true),
        (&[welcome], &[1], true),
        (&[refusal, welcome], &[1, 2], true),
        (&["334 eyJzdGF0dXMiOiI0MDEifQ==", welcome], &[2, 3], true),
        (&["454 4.7.0 Try again later"], &[3], false),
        (&[refusal, refusal], &[3, 4], false),
        (&[welcome], &[5], true),
    ];
    let mut expected = Vec::new();
    for (replies, tokens, is_sent) in rounds {
        for reply in replies {
            server.once("EHLO", Act::Reply(b"250-a\r\n250 AUTH PLAIN XOAUTH2"));
            server.once("AUTH", Act::Reply(reply.as_bytes()));
            if reply.starts_with("334") {
                server.once("empty line", Act::Reply(refusal.as_bytes()));
            }
        }
        // So that the next round has to log in again.
        if is_sent {
            server.once("dot", Act::ThenHangUp);
        }
        let kind = send(&smtp, &message).await.err().map(|error| error.kind);
        assert_eq!(kind, (!is_sent).then_some(SendErrorKind::Auth), "{replies:?}");
        assert!(server.has_played_every_cue());
        expected.extend(tokens.iter().map(command));
    }
    let logins = server.log.all().into_iter().filter(|line| line.starts_with("AUTH"));
    assert_eq!(Vec::from_iter(logins), expected);
    assert_eq!(fetched.load(Ordering::SeqCst), 5);
    Ok(())
}

#[tokio::test]
async fn a_long_token_gets_its_own_line_and_a_failing_source_is_named() -> Test {
    let server = Server::start().await;
    let message = message(hello("x")).await;
    let offer = Act::Reply(b"250-a\r\n250 AUTH XOAUTH2");
    server.once("EHLO", offer);
    server.once("AUTH XOAUTH2", Act::Reply(b"334 "));
    server.once("dXNlcj1h", Act::Reply(b"235 welcome"));
    let smtp = without_login(&server).oauth2("a", async || Ok::<_, Error>("t".repeat(2000)))?;
    drop(send(&smtp, &message).await?);
    assert!(server.has_played_every_cue() && server.log.count("AUTH XOAUTH2") == 1);

    server.once("EHLO", offer);
    let smtp = without_login(&server).oauth2("a", async || Err("the secret has expired"))?;
    let error = send(&smtp, &message).await.unwrap_err();
    assert_eq!(error.kind, SendErrorKind::Auth);
    assert_eq!(error.message, "AUTH: the token source failed: the secret has expired");
    Ok(())
}
