//! A mail that is ready to go, and its form on the wire.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use mail_builder::MessageBuilder;
use mail_builder::headers::address::Address as HeaderAddress;
use mail_builder::headers::content_type::ContentType;
use mail_builder::headers::raw::Raw;
use mail_builder::headers::text::Text;
use mail_builder::mime::MimePart;

use super::transport::Custody;
use super::{Address, JobId};
use crate::clock::Timestamp;

/// The bytes that fill a line of base64.
const BASE64_LINE_BYTES: usize = 57;

/// A rendered mail with its attachments, as a transport gets it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Message {
    /// The job that it comes from.
    pub job: JobId,
    /// The job's tenant.
    pub tenant: Option<String>,
    /// The Message-ID without its angle brackets. It is the same on every attempt, so it serves as
    /// a provider's idempotency key.
    pub message_id: String,
    /// The date of the mail, which is the same on every attempt too.
    pub date: SystemTime,
    /// Whom to send it to *now*. Those who got it on an earlier attempt are left out here, and stay
    /// in the headers.
    pub recipients: Vec<String>,
    /// The sender.
    pub from: Address,
    /// The `To` header.
    pub to: Vec<Address>,
    /// The `Cc` header.
    pub cc: Vec<Address>,
    /// The blind copies, which appear in no header.
    pub bcc: Vec<Address>,
    /// The `Reply-To` header.
    pub reply_to: Vec<Address>,
    /// The subject, on one line.
    pub subject: String,
    /// The plain text.
    pub text: Option<String>,
    /// The HTML.
    pub html: Option<String>,
    /// Further headers, by name and value.
    pub headers: Vec<(String, String)>,
    /// The attachments.
    pub attachments: Vec<File>,
    pub(super) custody: Custody,
}

/// An attachment with its bytes.
#[derive(Clone)]
#[non_exhaustive]
pub struct File {
    /// Its name.
    pub filename: String,
    /// Its media type.
    pub content_type: String,
    /// The id that the HTML shows it by, if it is inline.
    pub content_id: Option<String>,
    /// Its content.
    pub bytes: Vec<u8>,
}

impl Message {
    /// The mail in MIME format, with CRLF line ends. It is the same on every attempt.
    pub fn to_mime(&self) -> Vec<u8> {
        let mut mime = MessageBuilder::new()
            .message_id(self.message_id.as_str())
            .date(Timestamp::from(self.date).0 / 1000)
            .from(header_address(&self.from))
            .subject(self.subject.as_str());
        for (name, list) in [("To", &self.to), ("Cc", &self.cc), ("Reply-To", &self.reply_to)] {
            if !list.is_empty() {
                mime = mime.header(
                    name,
                    HeaderAddress::new_list(list.iter().map(header_address).collect()),
                );
            }
        }
        for (name, value) in &self.headers {
            // Headers such as `List-Unsubscribe` have a syntax, which encoding would hide.
            mime = if value.is_ascii() {
                mime.header(name, Raw::new(value))
            } else {
                mime.header(name, Text::new(value))
            };
        }
        let mut bytes = Vec::new();
        mime.body(self.body()).serialize(&mut bytes);
        bytes
    }

    fn body(&self) -> MimePart<'_> {
        let is_shown = |file: &&File| file.content_id.is_some() && self.html.is_some();
        let (shown, attached): (Vec<_>, Vec<_>) = self.attachments.iter().partition(is_shown);
        let text = self.text.as_ref().map(|text| MimePart::new("text/plain", with_crlf(text)));
        let html = self.html.as_ref().map(|html| {
            let images = shown.into_iter().map(|file| file.part("inline"));
            self.multipart(
                "related",
                [MimePart::new("text/html", with_crlf(html))].into_iter().chain(images).collect(),
            )
        });
        let content = self.multipart("alternative", text.into_iter().chain(html).collect());
        let files = attached.into_iter().map(|file| file.part("attachment"));
        self.multipart("mixed", [content].into_iter().chain(files).collect())
    }

    /// The parts together, or the only one by itself.
    fn multipart<'m>(&self, kind: &str, mut parts: Vec<MimePart<'m>>) -> MimePart<'m> {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        // Fixed for the job, and taken from the content too, so that no text can contain it.
        let bodies = [&self.text, &self.html].map(|body| body.as_deref().unwrap_or_default());
        let seed = super::vault::digest_of(&[&self.message_id, bodies[0], bodies[1]].concat());
        let boundary = format!("{kind}_{}", seed.replace(|c: char| !c.is_ascii_alphanumeric(), ""));
        MimePart::new(
            ContentType::new(format!("multipart/{kind}")).attribute("boundary", boundary),
            parts,
        )
    }
}

impl File {
    /// Always base64, since any other encoding of text changes its line ends.
    fn part(&self, disposition: &'static str) -> MimePart<'_> {
        let lines =
            self.bytes.chunks(BASE64_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line) + "\r\n");
        let part = MimePart::new(self.content_type.as_str(), String::from_iter(lines).into_bytes())
            .header(
                "Content-Disposition",
                ContentType::new(disposition).attribute("filename", &self.filename),
            )
            .transfer_encoding("base64");
        match &self.content_id {
            Some(id) => part.cid(id),
            None => part,
        }
    }
}

/// MIME's form for text, also inside base64.
fn with_crlf(text: &str) -> String {
    text.replace("\r\n", "\n").replace(['\r', '\n'], "\r\n")
}

fn header_address(address: &Address) -> HeaderAddress<'_> {
    HeaderAddress::new_address(address.name.as_ref(), &address.email)
}

opaque_debug!(Message);
opaque_debug!(File);
