//! Mail on standard output.

use std::io::Write;

use async_trait::async_trait;

use super::{Deferred, Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::common::failure::printable;
use crate::mail::Message;

/// Prints each mail instead of sending it, for development.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Console;

impl Console {
    /// A transport that prints on standard output.
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl Transport for Console {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        let page = page(message);
        Ok(Box::new(Deferred(async move {
            let printed = std::io::stdout().lock().write_all(page.as_bytes());
            printed.map_err(|error| SendError::new(SendErrorKind::Unknown, error))?;
            Ok(Receipt::new("console"))
        })))
    }
}

fn page(message: &Message) -> String {
    let Message { message_id, from, subject, .. } = message;
    let to = message.recipients.join(", ");
    let mut page =
        format!("┌ From: {from}\n│ To: {to}\n│ Subject: {subject}\n│ Message-ID: <{message_id}>\n");
    for file in &message.attachments {
        page += &format!("│ Attachment: {} ({} bytes)\n", file.filename, file.bytes.len());
    }
    let body = message.text.as_ref().or(message.html.as_ref()).map_or("", String::as_str);
    page += "│\n";
    page.extend(body.lines().map(|line| format!("│ {line}\n")));
    (page + "└\n").chars().map(printable).collect()
}
