//! A message's form on the wire.

use base64::prelude::{BASE64_STANDARD, Engine};
use mail_builder::MessageBuilder;
use mail_builder::headers::HeaderType;
use mail_builder::headers::address::Address as HeaderAddress;
use mail_builder::headers::content_type::ContentType;
use mail_builder::headers::raw::Raw;
use mail_builder::headers::text::Text;
use mail_builder::mime::MimePart;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::letter::UNKNOWN_TYPE;
use super::{Address, File, Message, headers, vault};
use crate::common::clock::Timestamp;

/// The bytes that fill a line of base64.
const BASE64_LINE_BYTES: usize = 57;
/// RFC 5322's longest line, without its line end.
const MAX_LINE_BYTES: usize = 998;

/// A part, and whether it has bytes beyond ASCII, which every multipart around it must declare.
struct Entity<'m> {
    mime: MimePart<'m>,
    is_8bit: bool,
}

impl Message {
    /// The mail in MIME format, with CRLF line ends. It is the same on every attempt.
    ///
    /// It is ASCII, unless an address or an attached mail is not.
    pub fn to_mime(&self) -> Vec<u8> {
        self.serialize(true)
    }

    /// Like [`to_mime`](Self::to_mime), for a server without 8BITMIME. An attached mail that is not
    /// ASCII is sent as a base64 file of unknown type.
    pub(super) fn to_7bit_mime(&self) -> Vec<u8> {
        self.serialize(false)
    }

    /// The mail's own headers, encoded, and those that let an operator find it at a provider.
    pub(super) fn further_headers(&self) -> Vec<(&str, String)> {
        let mut all = Vec::new();
        for (name, value) in &self.headers {
            // The job may have been stored by a release that did not check this value. It must
            // still be sent, so fall back to encoding the value as free text.
            let value = headers::encode(name, value).unwrap_or_else(|_| headers::text(value));
            all.push((name.as_str(), value));
        }
        // SES always replaces the Message-ID, and Postmark does unless it is asked not to.
        for (name, value) in [("X-Relaybus-Job", self.job.as_str()), ("X-PM-KeepID", "true")] {
            if !all.iter().any(|(given, _)| given.eq_ignore_ascii_case(name)) {
                all.push((name, value.into()));
            }
        }
        all
    }

    fn serialize(&self, allows_8bit: bool) -> Vec<u8> {
        let mut mime = MessageBuilder::new()
            .message_id(self.message_id.as_str())
            .date(Timestamp::from(self.date).0 / 1000)
            .header("From", address_header(std::slice::from_ref(&self.from)))
            .header("Subject", text_header(&self.subject));
        for (name, list) in [("To", &self.to), ("Cc", &self.cc), ("Reply-To", &self.reply_to)] {
            if !list.is_empty() {
                mime = mime.header(name, address_header(list));
            }
        }
        for (name, value) in self.further_headers() {
            mime = mime.header(name, Raw::new(value));
        }
        let mut bytes = Vec::new();
        mime.body(self.body(allows_8bit).mime).serialize(&mut bytes);
        bytes
    }

    fn body(&self, allows_8bit: bool) -> Entity<'_> {
        let is_shown = |file: &&File| file.content_id.is_some() && self.html.is_some();
        let (shown, attached): (Vec<_>, Vec<_>) = self.attachments.iter().partition(is_shown);
        let boundary = self.boundary();

        let mut alternatives = Vec::new();
        if let Some(text) = &self.text {
            alternatives.push(text_part("text/plain", text));
        }
        if let Some(html) = &self.html {
            let mut related = vec![text_part("text/html", html)];
            related.extend(shown.into_iter().map(|file| file_part(file, "inline", allows_8bit)));
            alternatives.push(multipart("related", &boundary, related));
        }
        let mut mixed = vec![multipart("alternative", &boundary, alternatives)];
        mixed.extend(attached.into_iter().map(|file| file_part(file, "attachment", allows_8bit)));
        multipart("mixed", &boundary, mixed)
    }

    /// The multipart boundary, which is the same on every attempt. It is a hash of all the content
    /// that may be sent unencoded, so that no such content can contain the boundary.
    fn boundary(&self) -> String {
        let mut seed = self.message_id.clone();
        seed.extend(self.text.iter().chain(&self.html).map(String::as_str));
        let mails = self.attachments.iter().filter(|file| is_mail(file));
        seed.extend(mails.map(|file| String::from_utf8_lossy(&file.bytes)));
        vault::digest_of(&seed).replace(|c: char| !c.is_ascii_alphanumeric(), "")
    }
}

/// The parts together, or the only one by itself.
fn multipart<'m>(kind: &str, boundary: &str, mut parts: Vec<Entity<'m>>) -> Entity<'m> {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let mut content_type = ContentType::new(format!("multipart/{kind}"))
        .attribute("boundary", format!("{kind}_{boundary}"));
    if kind == "related" {
        // RFC 2387 requires the type of the first part.
        content_type = content_type.attribute("type", "text/html");
    }
    let is_8bit = parts.iter().any(|part| part.is_8bit);
    let mime = MimePart::new(content_type, Vec::from_iter(parts.into_iter().map(|it| it.mime)));
    Entity { mime: if is_8bit { mime.transfer_encoding("8bit") } else { mime }, is_8bit }
}

fn text_part(content_type: &'static str, text: &str) -> Entity<'static> {
    // MIME's line end for text, also inside base64.
    let text = text.replace("\r\n", "\n").replace(['\r', '\n'], "\r\n");
    Entity { mime: MimePart::new(content_type, text), is_8bit: false }
}

fn file_part<'m>(file: &'m File, disposition: &'static str, allows_8bit: bool) -> Entity<'m> {
    let (content_type, encoding, bytes) = if !is_mail(file) {
        // Text files use base64 too, because any other encoding would change their line ends.
        (file.content_type.as_str(), "base64", base64_lines(&file.bytes))
    } else {
        match as_lines(&file.bytes) {
            Some(lines) if lines.is_ascii() => (file.content_type.as_str(), "7bit", lines),
            Some(lines) if allows_8bit => (file.content_type.as_str(), "8bit", lines),
            _ => (UNKNOWN_TYPE, "base64", base64_lines(&file.bytes)),
        }
    };
    let mut mime = MimePart::new(content_type, bytes)
        .header("Content-Disposition", disposition_header(disposition, &file.filename))
        .transfer_encoding(encoding);
    if let Some(id) = &file.content_id {
        mime = mime.cid(id);
    }
    Entity { mime, is_8bit: encoding == "8bit" }
}

/// Whether it has a type that RFC 2046 forbids to encode. RFC 6532 exempts `message/global`.
fn is_mail(file: &File) -> bool {
    let content_type = file.content_type.trim_start().to_ascii_lowercase();
    content_type.starts_with("message/") && !content_type.starts_with("message/global")
}

/// The bytes with CRLF line ends, if SMTP can carry them without an encoding.
fn as_lines(bytes: &[u8]) -> Option<Vec<u8>> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let lines = bytes.split(|byte| *byte == b'\n');
    let lines: Vec<_> = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line)).collect();
    let fits =
        |line: &&[u8]| line.len() <= MAX_LINE_BYTES && !line.contains(&0) && !line.contains(&b'\r');
    lines.iter().all(fits).then(|| lines.join(&b"\r\n"[..]))
}

fn base64_lines(bytes: &[u8]) -> Vec<u8> {
    let lines = bytes.chunks(BASE64_LINE_BYTES).map(|line| BASE64_STANDARD.encode(line) + "\r\n");
    String::from_iter(lines).into_bytes()
}

// `mail-builder` leaves ASCII text unencoded even if it looks like an encoded word, which a mail
// client would then decode. The three functions below encode such text themselves.

fn text_header(text: &str) -> HeaderType<'_> {
    if headers::looks_encoded(text) {
        return Raw::new(headers::text(text)).into();
    }
    Text::new(text).into()
}

fn address_header(list: &[Address]) -> HeaderType<'_> {
    if list.iter().filter_map(|address| address.name.as_deref()).any(headers::looks_encoded) {
        return Raw::new(Vec::from_iter(list.iter().map(headers::mailbox)).join(", ")).into();
    }
    let list = list.iter().map(|it| HeaderAddress::new_address(it.name.as_ref(), &it.email));
    HeaderAddress::new_list(list.collect()).into()
}

fn disposition_header<'m>(disposition: &'static str, filename: &'m str) -> HeaderType<'m> {
    if headers::looks_encoded(filename) {
        let filename = utf8_percent_encode(filename, NON_ALPHANUMERIC);
        return Raw::new(format!("{disposition}; filename*=utf-8''{filename}")).into();
    }
    ContentType::new(disposition).attribute("filename", filename).into()
}
