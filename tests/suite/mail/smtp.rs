//! SMTP, against a server that fails, stalls and hangs up at every stage.

mod login;
mod replies;
mod session;
mod with_worker;

use futures::future::join_all;

use super::script::{Act, Server};
use super::*;

const RETRY: &str = "queued 1 transport.temporary";
const REJECTED: &str = "failed 1 transport.rejected";
const UNCLEAR: &str = "queued 1 transport.rejected";
const UNKNOWN: &str = "delivery_unknown 1 delivery_unknown";
const AUTH: &str = "queued 0 transport.auth";
const SETTINGS: &str = "queued 0 transport.configuration";
const UNREACHABLE: &str = "queued 0 transport.unreachable";
const SENDER: &str = "queued 0 transport.sender";

/// The mail as a transport gets it.
pub(super) async fn message(mail: MailBuilder) -> Message {
    let desk = Desk::new().await;
    let transport = MemoryTransport::new();
    desk.send(mail).await;
    desk.drain(transport.clone()).await;
    transport.sent().remove(0)
}

/// One attempt, with no worker.
pub(super) async fn send(
    transport: &impl Transport,
    message: &Message,
) -> Result<Receipt, SendError> {
    transport.prepare(message).await?.hand_over().await
}

/// Plays one cue, and then lets the server behave. No mail may arrive twice.
async fn play(stage: &'static str, act: Act, expected: &str) {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let smtp = Smtp::from_url(&format!("{}?timeout=2", server.url("right"))).unwrap();
    let id = desk.send(hello("x")).await;
    server.once(stage, act);
    desk.drain(smtp.clone()).await;
    assert!(server.has_played_every_cue());
    assert_eq!(desk.outcome(&id).await, expected, "{act:?} at {stage}");

    let dots = server.log.count("dot");
    desk.clock.advance(HOUR);
    desk.drain(smtp).await;
    assert_eq!(
        server.log.count("dot") - dots,
        usize::from(expected.starts_with("queued")),
        "{act:?} at {stage}"
    );
}

#[tokio::test]
async fn every_fault_at_every_stage_has_its_outcome() {
    let stages = [
        // What follows from 451, from 421, from 554, and from a broken conversation.
        ("greeting", UNREACHABLE, UNREACHABLE, SETTINGS, UNREACHABLE),
        ("EHLO", UNREACHABLE, UNREACHABLE, SETTINGS, UNREACHABLE),
        ("AUTH", AUTH, UNREACHABLE, AUTH, UNREACHABLE),
        ("MAIL", RETRY, UNREACHABLE, SENDER, RETRY),
        ("RCPT", RETRY, RETRY, UNCLEAR, RETRY),
        ("DATA", RETRY, RETRY, UNCLEAR, RETRY),
        ("dot", RETRY, RETRY, UNCLEAR, UNKNOWN),
    ];
    let cases = stages.into_iter().flat_map(|(stage, later, closing, refused, broken)| {
        let faults = [Act::HangUp, Act::Stall, Act::Reply(b"what?"), Act::Reply(b"250-never ends")];
        let replies = [
            (Act::Reply(b"451 later"), later),
            (Act::Reply(b"421 closing"), closing),
            (Act::Reply(b"554 no"), refused),
        ];
        faults
            .map(|act| (act, broken))
            .into_iter()
            .chain(replies)
            .map(move |(act, expected)| (stage, act, expected))
    });
    let special = [
        ("MAIL", Act::Reply(b"530 log in first"), AUTH),
        ("RCPT", Act::Reply(b"552 too many recipients"), RETRY),
        ("DATA", Act::Reply(b"250 out of step"), RETRY),
        ("dot", Act::Reply(b"250 gr\xfc\xdfe"), "accepted 1 -"),
        ("dot", Act::Reply(b"550 5.6.0 gr\xfc\xdfe"), REJECTED),
        ("dot", Act::Reply(b"554 Transaction failed: Illegal header 'X-A'"), REJECTED),
        ("RCPT", Act::Reply(b"550 No such user here"), REJECTED),
        ("dot", Act::Reply(b"250"), "accepted 1 -"),
        ("dot", Act::Reply(b"354 out of step"), UNKNOWN),
        ("DATA", Act::ThenHangUp, RETRY),
    ];
    let cases: Vec<_> = cases.chain(special).collect();
    for some in cases.chunks(20) {
        join_all(some.iter().map(|(stage, act, expected)| play(stage, *act, expected))).await;
    }
}

#[tokio::test]
async fn a_server_that_stops_reading_the_body_or_is_not_there_is_retried() -> Test {
    let desk = Desk::new().await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let smtp = Smtp::from_url(&format!("smtp://{}?timeout=1", listener.local_addr()?))?;
    let id = desk.send(hello("x").attach(Attachment::reference("a", "a/b", "big"))).await;
    let worker =
        || desk.outbox.worker(smtp.clone()).attachments(async |_, _| Ok(vec![0; 12 << 20]));
    let deaf = async {
        let (mut stream, _) = listener.accept().await?;
        tokio::io::AsyncWriteExt::write_all(
            &mut stream,
            b"220 a\r\n250 b\r\n250 c\r\n250 d\r\n354 e\r\n",
        )
        .await?;
        std::io::Result::Ok(stream)
    };
    let (_, stream) = tokio::join!(drain(worker()), deaf);
    assert!(desk.job(&id).await.failure().unwrap().message.starts_with("body: no answer"));

    drop((listener, stream?));
    desk.clock.advance(HOUR);
    drain(worker()).await;
    assert_eq!(desk.outcome(&id).await, "queued 1 transport.unreachable");
    Ok(())
}

#[tokio::test]
async fn a_wrong_password_costs_no_mail_anything() -> Test {
    let desk = Desk::new().await;
    let server = Server::start().await;
    desk.outbox.send_all(vec![hello("x").max_attempts(1).build()?; 50]).await?;
    assert_eq!(desk.drain(Smtp::from_url(&server.url("wrong"))?).await.deferred, 1);
    desk.clock.advance(5 * MINUTE);
    assert_eq!(desk.drain(server.transport()).await.completed, 50);
    assert_eq!(server.log.count("accepted"), 50);
    assert!(server.log.count("connect") <= 1 + 8, "connections were not reused");
    Ok(())
}

#[tokio::test]
async fn a_connection_that_went_stale_is_replaced_within_the_attempt() {
    for (stage, act) in [
        ("dot", Act::ThenHangUp),
        ("MAIL", Act::Reply(b"421 idle too long")),
        ("MAIL", Act::HangUp),
    ] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        let smtp = server.transport();
        for turn in ["dot", "MAIL"] {
            if turn == stage {
                server.once(stage, act);
            }
            let id = desk.send(hello("x")).await;
            desk.drain(smtp.clone()).await;
            assert_eq!(desk.outcome(&id).await, "accepted 1 -");
        }
        assert_eq!((server.log.count("connect"), server.log.count("accepted")), (2, 2));
    }
}

#[tokio::test]
async fn only_the_deferred_recipients_are_tried_again() -> Test {
    use RecipientState::{Accepted, Pending, Rejected, Unknown};
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk
        .send(hello("x").cc("later@example.com").bcc("gone@example.com").bcc("ada@example.com"))
        .await;
    server.once("RCPT TO:<later", Act::Reply(b"450 greylisted"));
    server.once("RCPT TO:<gone", Act::Reply(b"550 <gone@example.com> is unknown"));
    let mut history = Vec::new();
    for turn in 0..3 {
        match turn {
            1 => server.once("dot", Act::HangUp),
            2 => desk.outbox.resolve(&id, Resolution::SendAgain).await?,
            _ => {}
        }
        desk.drain(server.transport()).await;
        let job = desk.job(&id).await;
        history.push((job.state(), job.progress.recipients));
        desk.clock.advance(HOUR);
    }
    let expected = [
        (JobState::Queued, vec![Accepted, Pending, Rejected]),
        (JobState::DeliveryUnknown, vec![Accepted, Unknown, Rejected]),
        (JobState::Accepted, vec![Accepted, Accepted, Accepted]),
    ];
    assert_eq!(history, expected);
    assert_eq!(
        ["ada", "later", "gone"]
            .map(|name| server.log.count(&format!("RCPT TO:<{name}@example.com>"))),
        [1, 3, 2]
    );
    Ok(())
}

#[tokio::test]
async fn a_mail_that_reached_someone_is_accepted_with_its_refusals_on_record() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk.send(hello("x").cc("gone@example.com")).await;
    server.once("RCPT TO:<gone", Act::Reply(b"550 unknown"));
    desk.drain(server.transport()).await;
    assert_eq!(desk.outcome(&id).await, "accepted 1 transport.rejected");

    // The same if the refusal comes only on a later attempt.
    let id = desk.send(hello("x").cc("gone@example.com")).await;
    for reply in [&b"450 later"[..], b"550 unknown user"] {
        server.once("RCPT TO:<gone", Act::Reply(reply));
        desk.drain(server.transport()).await;
        desk.clock.advance(HOUR);
    }
    assert_eq!(desk.outcome(&id).await, "accepted 2 transport.rejected");
}

#[tokio::test]
async fn what_the_server_does_not_offer_is_not_attempted() -> Test {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk.send(hello("x")).await;
    desk.drain(Smtp::from_url(&format!("{}?tls=required", server.url("right")))?).await;
    assert_eq!(desk.outcome(&id).await, SETTINGS);
    assert!(
        server.log.all().iter().all(|line| !line.starts_with("AUTH")),
        "the password went in clear"
    );

    let id = desk.send(hello("x").to("zoë@example.com")).await;
    desk.drain(server.transport()).await;
    assert_eq!(desk.outcome(&id).await, "failed 1 transport.unsupported");
    Ok(())
}

#[tokio::test]
async fn a_broken_starttls_is_never_passed_over_when_tls_is_required() -> Test {
    let injected = Act::Reply(b"220 go\r\n250 injected");
    for (act, expected) in [
        (Act::Reply(b"454 later"), UNREACHABLE),
        (Act::HangUp, UNREACHABLE),
        (Act::Stall, UNREACHABLE),
        (injected, SETTINGS),
    ] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        let id = desk.send(hello("x")).await;
        for (query, expected) in [("?tls=required&timeout=1", expected), ("?timeout=1", "accepted")]
        {
            server.once("EHLO", Act::Reply(b"250-script\r\n250-STARTTLS\r\n250 AUTH PLAIN"));
            server.once("STARTTLS", act);
            desk.drain(Smtp::from_url(&(server.url("right") + query))?).await;
            assert!(
                server.has_played_every_cue() && desk.outcome(&id).await.starts_with(expected),
                "{act:?}"
            );
            desk.clock.advance(HOUR);
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_server_that_quotes_the_login_does_not_get_it_stored() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk.send(hello("x")).await;
    server.once("AUTH", Act::Reply(b"500 unknown: AUTH PLAIN AHVzZXIAcmlnaHQ="));
    desk.drain(server.transport()).await;
    assert_eq!(desk.job(&id).await.failure().unwrap().message, "AUTH: the server answered 500");
}
