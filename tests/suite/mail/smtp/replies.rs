//! What providers answer, and whose fault each answer is.

use SendErrorKind::*;

use super::*;

/// The stage, the reply as its provider publishes it, and what it means.
const REPLIES: &[(&str, &str, SendErrorKind)] = &[
    // Amazon SES
    ("greeting", "421 Too many concurrent SMTP connections", RateLimited),
    ("AUTH", "454 Temporary authentication failure", Auth),
    ("AUTH", "535 Authentication Credentials Invalid", Auth),
    ("MAIL", "530 Authentication required", Auth),
    ("dot", "451 Temporary service failure", Temporary),
    ("dot", "454 Throttling failure: Daily message quota exceeded", RateLimited),
    ("dot", "454 Throttling failure: Maximum sending rate exceeded", RateLimited),
    ("dot", "552 Message is too long.", Unsupported),
    ("dot", "554 Transaction failed: Recipient count exceeds 50.", Unsupported),
    ("dot", "554 Transaction failed: Illegal header 'X-A'", Rejected),
    ("dot", "554 Access denied", Configuration),
    (
        "dot",
        "554 Access denied: User `arn:aws:iam::1:user/a' is not authorized to perform `ses:SendRawEmail' on resource `arn:aws:ses:eu-west-1:1:identity/example.com'",
        Sender,
    ),
    (
        "dot",
        "554 Access denied: User `arn:aws:iam::1:user/a' is not authorized to perform `ses:SendRawEmail' on resource `arn:aws:ses:eu-west-1:1:identity/shop@example.com'",
        Sender,
    ),
    (
        "dot",
        "554 Access denied: User `arn:aws:iam::1:user/a' is not authorized to perform `ses:SendRawEmail' on resource `arn:aws:ses:eu-west-1:1:identity/Ada@example.com'",
        Temporary,
    ),
    ("dot", "554 Message rejected: Sending paused for this account.", Configuration),
    ("dot", "554 Message rejected: Email address is not verified", Sender),
    (
        "dot",
        "554 Message rejected: Email address is not verified. The following identities failed the check in region EU-WEST-1: ada@example.com, Shop <shop@example.com>",
        Sender,
    ),
    (
        "dot",
        "554 Message rejected: Email address is not verified. The following identities failed the check in region EU-WEST-1: ada@example.com",
        Temporary,
    ),
    // Gmail
    ("EHLO", "421 4.7.0 Try again later, closing connection.", Unreachable),
    ("AUTH", "454 4.7.0 Too many login attempts, please try again later.", Auth),
    ("AUTH", "534 5.7.9 Application-specific password required.", Auth),
    ("MAIL", "421 4.3.0 Temporary System Problem. Try again later.", Unreachable),
    ("MAIL", "421 4.4.5 Server busy, try again later.", RateLimited),
    ("MAIL", "550-5.7.0 Mail relay\r\n550 5.7.0 denied [203.0.113.7].", Configuration),
    ("DATA", "550 5.4.5 Daily user sending limit exceeded.", RateLimited),
    ("RCPT", "550 5.4.5", RateLimited),
    ("RCPT", "450 4.2.1 Peak SMTP relay limit exceeded for customer.", RateLimited),
    (
        "RCPT",
        "450 4.2.1 The user you are trying to contact is receiving mail too quickly.",
        Temporary,
    ),
    ("RCPT", "452 4.2.2 The email account that you tried to reach is over quota.", Temporary),
    ("RCPT", "552 5.2.2 The email account that you tried to reach is over quota.", Rejected),
    ("RCPT", "550 5.1.1 The email account that you tried to reach does not exist.", Rejected),
    (
        "dot",
        "550 5.7.26 Unauthenticated email from example.com is not accepted due to domain's DMARC policy.",
        Sender,
    ),
    (
        "dot",
        "552 5.7.0 This message was blocked because its content presents a potential security issue.",
        Rejected,
    ),
    ("dot", "552 5.2.3 Your message exceeded Google's message size limits.", Unsupported),
    // Microsoft 365
    ("AUTH", "535 5.7.139 Authentication unsuccessful, basic authentication is disabled.", Auth),
    ("MAIL", "530 5.7.57 Client not authenticated to send mail.", Auth),
    ("RCPT", "550 5.4.1 Recipient address rejected: Access denied.", Rejected),
    ("RCPT", "550 5.7.64 TenantAttribution; Relay Access Denied", Configuration),
    ("dot", "432 4.3.2 Concurrent connections limit exceeded.", RateLimited),
    (
        "dot",
        "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException",
        RateLimited,
    ),
    (
        "dot",
        "554 5.2.0 STOREDRV.Submission.Exception:SendAsDeniedException.MapiExceptionSendAsDenied",
        Sender,
    ),
    (
        "dot",
        "554 5.2.2 mailbox full; STOREDRV.Submission.Exception:QuotaExceededException.MapiExceptionShutoffQuotaExceeded",
        Sender,
    ),
    ("dot", "550 5.2.252 Sender throttled due to continuous send as denied errors.", Sender),
    ("dot", "550 5.1.8 Access denied, bad outbound sender", Sender),
    // Postfix
    (
        "greeting",
        "554 5.7.1 <unknown[203.0.113.7]>: Client host rejected: Access denied",
        Configuration,
    ),
    ("MAIL", "450 4.7.1 Error: too much mail from 203.0.113.7", RateLimited),
    ("MAIL", "452 4.3.1 Insufficient system storage", Temporary),
    ("MAIL", "552 5.3.4 Message size exceeds fixed limit", Unsupported),
    ("RCPT", "554 5.7.1 <ada@example.com>: Relay access denied", Configuration),
    ("RCPT", "454 4.7.1 <ada@example.com>: Relay access denied", Configuration),
    (
        "RCPT",
        "504 5.5.2 <web1>: Helo command rejected: need fully-qualified hostname",
        Configuration,
    ),
    ("RCPT", "553 5.7.1 <shop@example.com>: Sender address rejected: not owned by user a", Sender),
    ("RCPT", "450 4.1.8 <shop@example.com>: Sender address rejected: Domain not found", Sender),
    (
        "RCPT",
        "550 5.1.1 <ada@example.com>: Recipient address rejected: User unknown in relay recipient table",
        Rejected,
    ),
    ("RCPT", "554 5.7.1 <ada@example.com>: Recipient address rejected: Access denied", Rejected),
    ("RCPT", "450 4.2.0 <ada@example.com>: Recipient address rejected: Greylisted", Temporary),
    ("dot", "554 5.7.1 Spam message rejected", Rejected),
    // Others
    ("RCPT", "552 Mailbox full", Rejected),
    ("RCPT", "552 Requested mail action aborted: exceeded storage allocation", Rejected),
    ("RCPT", "550 <throttle@example.com> is unknown, see https://example.com/ratelimit", Rejected),
    ("RCPT", "553 5.6.7 Non-ASCII addresses not permitted", Unsupported),
    ("dot", "554 4.4.2 Connection dropped", Temporary),
];

#[tokio::test]
async fn each_published_reply_is_laid_at_the_right_door() {
    let message = message(hello("x")).await;
    for (stage, reply, expected) in REPLIES {
        let server = Server::start().await;
        server.once(stage, Act::Reply(reply.as_bytes()));
        let error = send(&server.transport(), &message).await.expect_err(reply);
        assert_eq!(error.kind, *expected, "{reply}");
        assert_eq!(error.status, reply[..3].parse().ok(), "{reply}");
    }
}

#[tokio::test]
async fn a_refused_login_keeps_its_enhanced_code_and_none_of_its_text() {
    let server = Server::start().await;
    server.once("AUTH", Act::Reply(b"535 5.7.139 refused: AUTH PLAIN AHVzZXIAcmlnaHQ="));
    let error = send(&server.transport(), &message(hello("x")).await).await.unwrap_err();
    assert_eq!(error.message, "AUTH: the server answered 535 5.7.139");
}

#[tokio::test]
async fn a_server_that_takes_no_more_recipients_gets_the_mail_for_those_it_took() -> Test {
    let message = message(hello("x").to("b@example.com").to("c@example.com")).await;
    for (reply, expected) in [
        ("452 4.5.3 Error: too many recipients", &[TooManyRecipients; 2][..]),
        ("452 Requested action not taken", &[TooManyRecipients; 2]),
        ("552 5.5.3 Limit reached", &[TooManyRecipients; 2]),
        ("552 Too many recipients", &[TooManyRecipients; 2]),
        ("452 4.2.2 Mailbox full", &[Temporary]),
        ("552 5.2.2 Mailbox full", &[Rejected]),
    ] {
        let server = Server::start().await;
        server.once("RCPT TO:<b@", Act::Reply(reply.as_bytes()));
        let receipt = send(&server.transport(), &message).await?;
        let kinds = Vec::from_iter(receipt.refused.iter().map(|(_, error)| error.kind));
        assert_eq!(kinds, expected, "{reply}");
        assert_eq!(server.log.count("RCPT TO:<c@example.com>"), 2 - expected.len(), "{reply}");
    }
    Ok(())
}

#[tokio::test]
async fn a_doubt_at_the_final_dot_leaves_out_those_who_were_refused() -> Test {
    let message = message(hello("x").to("later@example.com")).await;
    for act in [Act::HangUp, Act::Reply(b"354 out of step"), Act::Reply(b"what?")] {
        let server = Server::start().await;
        server.once("RCPT TO:<later", Act::Reply(b"451 later"));
        server.once("dot", act);
        let smtp = server.transport();
        let prepared = smtp.prepare(&message).await?;
        assert_eq!(prepared.left_out(), ["later@example.com"]);
        let error = prepared.hand_over().await.unwrap_err();
        let refused = Vec::from_iter(error.refused.iter().map(|(who, why)| (&**who, why.kind)));
        assert_eq!((error.kind, refused), (Unknown, vec![("later@example.com", Temporary)]));
    }
    Ok(())
}
