//! The steps of sending one mail on an open connection, in their order.

use std::time::Duration;

use super::connect::SmtpConnection;
use super::refusal;
use super::reply::SmtpStage;
use super::wire::{Wire, timed};
use crate::mail::Message;
use crate::mail::transport::SendError;
use crate::mail::transport::SendErrorKind::{
    Rejected, Temporary, TooManyRecipients, Unknown, Unsupported,
};

/// Each block of the body has its own timeout, so that a large mail does not time out on a slow
/// connection.
const BLOCK_BYTES: usize = 64 * 1024;

pub(super) type Refused = Vec<(String, SendError)>;

/// Names the sender, and returns the mail in the form that this server takes.
pub(super) async fn mail_from(
    connection: &mut SmtpConnection,
    message: &Message,
) -> Result<Vec<u8>, SendError> {
    let offered = &connection.extensions;
    let mime = if offered.eight_bit_mime { message.to_mime() } else { message.to_7bit_mime() };
    let mut command = format!("MAIL FROM:<{}>", message.from.email);

    if let Some(limit) = offered.size {
        if limit != 0 && mime.len() > limit {
            let problem = format!("it has {} bytes, and the server takes {limit}", mime.len());
            return Err(SendError::new(Unsupported, problem));
        }
        command += &format!(" SIZE={}", mime.len());
    }
    // Everything else in a header is encoded, so only an address can be other than ASCII.
    let mut headers = mime.split(|byte| *byte == b'\n').take_while(|line| *line != b"\r");
    let needs_utf8 = !headers.all(<[u8]>::is_ascii)
        || !message.recipients.iter().all(|address| address.is_ascii());
    if needs_utf8 && !offered.smtputf8 {
        let problem =
            "an address has a local part that is not ASCII, and the server does not offer SMTPUTF8";
        return Err(SendError::new(Unsupported, problem));
    }
    if offered.eight_bit_mime && (needs_utf8 || !mime.is_ascii()) {
        command += " BODY=8BITMIME";
    }
    if needs_utf8 {
        command += " SMTPUTF8";
    }

    let reply = connection.wire.ask(SmtpStage::Sender, &command).await?;
    if reply.is_success() { Ok(mime) } else { Err(refusal::of_mail(&reply, message)) }
}

/// Names the recipients, and returns those that were refused, unless all were.
pub(super) async fn recipients(wire: &mut Wire, message: &Message) -> Result<Refused, SendError> {
    let mut refused = Refused::new();
    for (position, recipient) in message.recipients.iter().enumerate() {
        let command = format!("RCPT TO:<{recipient}>");
        let reply = wire.ask(SmtpStage::Recipient, &command).await?;
        if reply.is_success() {
            continue;
        }
        let mut error = refusal::of_mail(&reply, message);
        let has_taken_any = refused.len() < position;
        match error.kind {
            // The server is closing the connection.
            _ if reply.code == 421 => return Err(error),
            TooManyRecipients if has_taken_any => {
                let rest = &message.recipients[position..];
                refused.extend(rest.iter().map(|recipient| (recipient.clone(), error.clone())));
                break;
            }
            // The server has accepted no recipient yet, so sending to fewer would not help.
            TooManyRecipients => error.kind = Temporary,
            Temporary | Rejected => {}
            _ => return Err(error),
        }
        refused.push((recipient.clone(), error));
    }
    // If all recipients were refused, the mail's error is the least final of theirs: a
    // temporary one before a rejection, and an unclear one before a clear one.
    let reasons = refused.iter().map(|(_, error)| error);
    let reason = reasons.min_by_key(|error| (error.kind == Rejected, !error.is_unclear));
    match reason.filter(|_| refused.len() == message.recipients.len()).cloned() {
        Some(reason) => Err(SendError { refused, ..reason }),
        None => Ok(refused),
    }
}

/// Sends all of the mail but the final dot.
pub(super) async fn body(
    wire: &mut Wire,
    mime: &[u8],
    message: &Message,
    block_timeout: Duration,
) -> Result<(), SendError> {
    let reply = wire.ask(SmtpStage::Data, "DATA").await?;
    if reply.code != 354 {
        return Err(refusal::of_mail(&reply, message));
    }
    for block in stuffed(mime).chunks(BLOCK_BYTES) {
        timed(SmtpStage::Body, block_timeout, wire.write(block)).await?;
    }
    Ok(())
}

/// Sends the final dot, and returns the text with which the server took the mail.
pub(super) async fn final_dot(
    wire: &mut Wire,
    message: &Message,
    limit: Duration,
) -> Result<String, SendError> {
    // If the server has replied or hung up before the final dot, it cannot have accepted the
    // mail, so this error leaves no doubt.
    if wire.has_spoken() {
        let early = wire.listen(SmtpStage::Body).await?;
        return Err(refusal::of_mail(&early, message));
    }
    let in_doubt = |error| SendError { kind: Unknown, ..error };
    let reply = wire.ask_within(limit, SmtpStage::FinalDot, ".").await.map_err(in_doubt)?;
    match reply.code {
        200..300 => Ok(reply.text()),
        300..400 => Err(in_doubt(refusal::of_mail(&reply, message))),
        _ => Err(refusal::of_mail(&reply, message)),
    }
}

/// The mail with every line ended by CRLF and every leading dot doubled, so that nothing in it can
/// pass for the final dot, whatever a server takes for a line end.
fn stuffed(mime: &[u8]) -> Vec<u8> {
    let mut stuffed = Vec::with_capacity(mime.len() + 64);
    for line in mime.strip_suffix(b"\n").unwrap_or(mime).split(|byte| *byte == b'\n') {
        for line in line.strip_suffix(b"\r").unwrap_or(line).split(|byte| *byte == b'\r') {
            stuffed.extend(line.first().filter(|first| **first == b'.'));
            stuffed.extend_from_slice(line);
            stuffed.extend_from_slice(b"\r\n");
        }
    }
    stuffed
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_line_end_lets_a_dot_through() {
        assert_eq!(
            super::stuffed(b".a\r\n.\n.\r.\r\n\r\nz"),
            b"..a\r\n..\r\n..\r\n..\r\n\r\nz\r\n"
        );
    }
}
