//! One mail on an open connection.

use lettre::Address;
use lettre::transport::smtp::commands::{Data, Mail, Rcpt};
use lettre::transport::smtp::extension::{Extension, MailParameter};

use super::connect::Connection;
use super::settings::Settings;
use super::wire::stage;
use crate::mail::Message;
use crate::mail::transport::SendErrorKind::{Rejected, Temporary, Unknown, Unsupported};
use crate::mail::transport::{Receipt, SendError};

type Refused = Vec<(String, SendError)>;

impl Connection {
    pub async fn mail_from(
        &mut self,
        message: &Message,
        mime: &[u8],
        settings: &Settings,
    ) -> Result<(), SendError> {
        // Everything else in a mail is encoded, so only an address can be other than ASCII.
        let is_ascii =
            mime.is_ascii() && message.recipients.iter().all(|address| address.is_ascii());
        if !is_ascii && !self.server.supports_feature(Extension::SmtpUtfEight) {
            let problem = "an address has a local part that is not ASCII, and the server does not offer SMTPUTF8";
            return Err(SendError::new(Unsupported, problem));
        }
        let parameters = Vec::from_iter((!is_ascii).then_some(MailParameter::SmtpUtfEight));
        let command = Mail::new(Some(parse(&message.from.email)?), parameters).to_string();
        let reply = stage("MAIL FROM", settings.command_timeout, self.wire.ask(command)).await?;
        if reply.is_success() { Ok(()) } else { Err(reply.refusal("MAIL FROM", Rejected)) }
    }

    /// Names every recipient, and returns those that were refused, unless all were.
    pub async fn recipients(
        &mut self,
        message: &Message,
        settings: &Settings,
    ) -> Result<Refused, SendError> {
        let mut refused = Refused::new();
        for recipient in &message.recipients {
            let command = Rcpt::new(parse(recipient)?, Vec::new()).to_string();
            let reply = stage("RCPT TO", settings.command_timeout, self.wire.ask(command)).await?;
            // RFC 5321, 4.5.3.1.10: here 552 is an old way to say "too many recipients".
            let error =
                reply.refusal("RCPT TO", if reply.code == 552 { Temporary } else { Rejected });
            match error.kind {
                _ if reply.is_success() => {}
                Temporary | Rejected if reply.code != 421 => {
                    refused.push((recipient.clone(), error))
                }
                _ => return Err(error),
            }
        }
        let reason =
            refused.iter().map(|(_, error)| error).min_by_key(|error| error.kind == Rejected);
        match reason.filter(|_| refused.len() == message.recipients.len()).cloned() {
            Some(reason) => Err(SendError { refused, ..reason }),
            None => Ok(refused),
        }
    }

    /// Sends all of the mail but the final dot.
    pub async fn body(&mut self, mime: &[u8], settings: &Settings) -> Result<(), SendError> {
        let reply =
            stage("DATA", settings.command_timeout, self.wire.ask(Data.to_string())).await?;
        if reply.code != 354 {
            return Err(reply.refusal("DATA", Rejected));
        }
        stage("body", settings.data_timeout, self.wire.write(&stuffed(mime))).await
    }

    pub async fn final_dot(
        &mut self,
        refused: Refused,
        settings: &Settings,
    ) -> Result<Receipt, SendError> {
        // A server that has given up already cannot take the mail, and there is no doubt about it.
        if self.wire.has_spoken() {
            let early = stage("body", settings.command_timeout, self.wire.reply()).await?;
            return Err(early.refusal("body", Rejected));
        }
        let reply = stage("final dot", settings.data_timeout, self.wire.ask(".\r\n".into())).await;
        // Those who were refused before are in no doubt, whatever became of the mail.
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => return Err(SendError { kind: Unknown, refused, ..error }),
        };
        match reply.code {
            200..300 => Ok(Receipt { refused, ..Receipt::new("smtp").provider_id(reply.text()) }),
            300..400 => {
                Err(SendError { kind: Unknown, refused, ..reply.refusal("final dot", Unknown) })
            }
            _ => Err(SendError { refused, ..reply.refusal("final dot", Rejected) }),
        }
    }
}

fn parse(email: &str) -> Result<Address, SendError> {
    email.parse().map_err(|error| SendError::new(Rejected, error))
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
