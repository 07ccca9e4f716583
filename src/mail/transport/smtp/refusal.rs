//! Whose fault a refusal is: the mail's, a recipient's, the sender's or the transport's.
//!
//! The reply code alone cannot tell. `550` may be an unknown mailbox, Gmail's daily quota or a
//! sender that is not allowed, and each needs different handling. So the enhanced status code is
//! read too, and so is the text, since Amazon SES sends no such code and other servers use `5.7.1`
//! for everything. No list of texts is complete, so a reply that does not clearly say whose fault
//! it is counts as unclear, and the worker judges it by whether other mail gets through.

use super::reply::{EnhancedCode, Reply, SmtpStage};
use crate::mail::Message;
use crate::mail::transport::identity::{IDENTITY, Named, named_in};
use crate::mail::transport::{SendError, SendErrorKind as Kind};

const LOGIN_NEEDED: &[&str] =
    &["authentication required", "not authenticated", "must authenticate"];

const SENDER_REFUSED: &[&str] = &[
    "sender address rejected",
    "sender verify failed",
    "is not verified",
    "verified sender",
    "sender signature",
    "sendasdenied",
    // Microsoft 365 keeps a copy of each mail, so the full mailbox is the sender's.
    "submission.exception:quotaexceeded",
];

const TOO_MANY_RECIPIENTS: &[&str] =
    &["too many recipients", "recipient count exceeds", "multiple destination domains"];

const TOO_LARGE: &[&str] = &["too long", "too large", "too big", "message size"];

const MAILBOX_UNAVAILABLE: &[&str] = &[
    "mailbox",
    "over quota",
    "storage allocation",
    "user unknown",
    "unknown user",
    "unknown recipient",
    "no such user",
    "no such recipient",
    "does not exist",
    "invalid recipient",
    "unrouteable address",
    "greylist",
    "graylist",
];

const CONTENT_REFUSED: &[&str] = &["illegal header", "illegal address", "virus"];

/// Postfix says this of any restriction that fails at `RCPT TO`, even of a missing login.
const RECIPIENT_REJECTED: &str = "recipient address rejected";

const THROTTLED: &[&str] = &[
    "throttl",
    "rate limit",
    "ratelimit",
    "sending rate",
    "submission rate",
    "sending limit",
    "relay limit",
    "daily limit",
    "hourly limit",
    "sending quota",
    "message quota",
    "daily quota",
    "submissionquotaexceeded",
    "credits exceeded",
    "too many connections",
    "too many concurrent",
    "concurrent connections",
    "too many messages",
    "too much mail",
];

const ACCOUNT_REFUSED: &[&str] = &[
    "access denied",
    "relay denied",
    "relaying denied",
    "relay not permitted",
    "unable to relay",
    "client host rejected",
    "helo command rejected",
    "blocked using",
    "sending paused",
    "sending suspended",
    "account is paused",
];

enum RefusalCause {
    /// The mail itself or one recipient is at fault, temporarily or permanently.
    Mail,
    /// The reply tells only whether the refusal is temporary or permanent.
    Unexplained,
    /// The wording suggests that the client or the account is refused, though some servers use it
    /// for a single recipient.
    Account,
    Known(Kind),
}

/// The error for a refusal before the server knows anything of a mail.
pub(super) fn of_opening(reply: &Reply) -> SendError {
    let kind = match (reply.stage, reply.code) {
        _ if mentions(&reply.prose(), THROTTLED) => Kind::RateLimited,
        (_, ..400 | 421) => Kind::Unreachable,
        (SmtpStage::Login, _) => Kind::Auth,
        (_, ..500) => Kind::Unreachable,
        _ => Kind::Configuration,
    };
    error(kind, reply)
}

/// Fails with [`of_opening`] unless the reply is a success.
pub(super) fn check_opening(reply: &Reply) -> Result<(), SendError> {
    if reply.is_success() { Ok(()) } else { Err(of_opening(reply)) }
}

/// The error for a refusal of a mail's sender, one of its recipients, or its content.
pub(super) fn of_mail(reply: &Reply, message: &Message) -> SendError {
    let is_permanent = reply.code >= 500 && !matches!(reply.status(), Some(EnhancedCode(4, ..)));
    match cause(reply, is_permanent) {
        // In its sandbox SES wants recipients verified too. The sender's other mail can still go.
        RefusalCause::Known(Kind::Sender) if names_only_a_recipient(reply, message) => {
            error(Kind::Temporary, reply).about_mail()
        }
        RefusalCause::Known(kind) => error(kind, reply),
        RefusalCause::Mail if is_permanent => error(Kind::Rejected, reply),
        RefusalCause::Mail => error(Kind::Temporary, reply).about_mail(),
        RefusalCause::Account => error(Kind::Configuration, reply).unclear(),
        RefusalCause::Unexplained if is_permanent => error(Kind::Rejected, reply).unclear(),
        RefusalCause::Unexplained => error(Kind::Temporary, reply),
    }
}

/// The first rule that fits decides, so the more particular ones come first.
fn cause(reply: &Reply, is_permanent: bool) -> RefusalCause {
    let prose = reply.prose();
    let says = |phrases| mentions(&prose, phrases);
    let status = reply.status().map(|EnhancedCode(_, subject, detail)| (subject, detail));
    let Reply { stage, code, .. } = *reply;

    if code < 400 {
        return RefusalCause::Unexplained;
    }
    if matches!(code, 530 | 534 | 535 | 538)
        || matches!(status, Some((7, 8 | 9 | 57)))
        || says(LOGIN_NEEDED)
    {
        return RefusalCause::Known(Kind::Auth);
    }
    if matches!(status, Some((1, 7 | 8) | (2, 251..=255) | (7, 23 | 26 | 27 | 60)))
        || (says(SENDER_REFUSED) && !prose.contains(RECIPIENT_REJECTED))
        // An SES policy that covers some identities and not this one.
        || reply.text().contains(IDENTITY)
    {
        return RefusalCause::Known(Kind::Sender);
    }
    if status == Some((5, 3)) || says(TOO_MANY_RECIPIENTS) {
        let can_split = stage == SmtpStage::Recipient;
        return match (can_split, is_permanent) {
            (true, _) => RefusalCause::Known(Kind::TooManyRecipients),
            (false, true) => RefusalCause::Known(Kind::Unsupported),
            (false, false) => RefusalCause::Mail,
        };
    }
    let is_too_large = status == Some((3, 4)) || (code == 552 && says(TOO_LARGE));
    if is_permanent && (is_too_large || matches!(status, Some((6, 3 | 7 | 9)))) {
        return RefusalCause::Known(Kind::Unsupported);
    }
    // These statuses blame a recipient's address or mailbox, except that Gmail's relay reports its
    // own sending limit under the status of a busy mailbox.
    if stage != SmtpStage::Sender
        && matches!(status, Some((1, 1..=6 | 10) | (2, 1..=3)))
        && !prose.contains("relay limit")
    {
        return RefusalCause::Mail;
    }
    if matches!(status, Some((4, 5) | (7, 28 | 232 | 233))) || says(THROTTLED) {
        return RefusalCause::Known(Kind::RateLimited);
    }
    if matches!(status, Some((7, 64 | 700..=750)))
        || (says(ACCOUNT_REFUSED) && !prose.contains(RECIPIENT_REJECTED))
    {
        return RefusalCause::Account;
    }
    // Under 4.3.x the fault is in the server's own system, and under 5.7.x in its policy.
    let is_servers_own =
        matches!((is_permanent, status), (false, Some((3, _))) | (true, Some((7, _))));
    let blames_mail = match stage {
        SmtpStage::Sender => false,
        SmtpStage::Recipient => {
            says(MAILBOX_UNAVAILABLE) && !prose.contains("relay") && !is_servers_own
        }
        _ => is_permanent && (matches!(status, Some((6, _))) || says(CONTENT_REFUSED)),
    };
    if blames_mail {
        return RefusalCause::Mail;
    }
    match (stage, code) {
        (SmtpStage::Sender, 421) => RefusalCause::Known(Kind::Unreachable),
        (SmtpStage::Sender, 500 | 502..=504 | 555) => RefusalCause::Known(Kind::Configuration),
        (SmtpStage::Sender, _) if is_permanent => RefusalCause::Known(Kind::Sender),
        // RFC 5321, 4.5.3.1.10: both mean too many recipients, unless the reply says otherwise.
        (SmtpStage::Recipient, 452 | 552) if status.is_none() && !says(&["quota", "storage"]) => {
            RefusalCause::Known(Kind::TooManyRecipients)
        }
        _ => RefusalCause::Unexplained,
    }
}

fn mentions(prose: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| prose.contains(phrase))
}

fn names_only_a_recipient(reply: &Reply, message: &Message) -> bool {
    let text = reply.text();
    let is_about_identities = text.contains("identities") || text.contains(IDENTITY);
    is_about_identities && named_in(&text, message) == Named::Recipient
}

fn error(kind: Kind, reply: &Reply) -> SendError {
    let text = match reply.stage {
        // The text may quote the command, and with it the password.
        SmtpStage::Login => reply.status().map(|status| status.to_string()).unwrap_or_default(),
        _ => reply.text(),
    };
    let message = format!("{}: the server answered {} {text}", reply.stage, reply.code);
    SendError::new(kind, message.trim_end()).status(reply.code)
}
