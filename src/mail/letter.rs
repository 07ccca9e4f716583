//! What a mail says and to whom: the part of a job that is hashed, sealed and dropped.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::Address;
use crate::{Error, Result, limits};

/// The type of an attachment of which nothing is known.
pub(super) const UNKNOWN_TYPE: &str = "application/octet-stream";

/// Headers that the mail's own fields set, beside those that begin with `Content-`.
const RESERVED_HEADERS: [&str; 10] = [
    "from",
    "to",
    "cc",
    "bcc",
    "reply-to",
    "subject",
    "date",
    "message-id",
    "mime-version",
    "return-path",
];

/// A mail as it was enqueued, before it is rendered.
// This is version 1 of a job's data. A new field makes a new version.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Letter {
    /// The sender. Every enqueued mail has one.
    pub from: Option<Address>,
    /// The main recipients.
    pub to: Vec<Address>,
    /// The recipients of a copy.
    pub cc: Vec<Address>,
    /// The recipients of a blind copy.
    pub bcc: Vec<Address>,
    /// Where replies should go.
    pub reply_to: Vec<Address>,
    /// The subject. It takes the place of a template's.
    pub subject: Option<String>,
    /// The ready plain text.
    pub text: Option<String>,
    /// The ready HTML.
    pub html: Option<String>,
    /// The template to render.
    pub template: Option<String>,
    /// The template's values.
    pub context: serde_json::Map<String, serde_json::Value>,
    /// The language to render in.
    pub locale: Option<String>,
    /// Further headers, by name and value.
    pub headers: Vec<(String, String)>,
    /// The attachments.
    pub attachments: Vec<Attachment>,
}

/// A file to send with a mail.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[must_use]
pub struct Attachment {
    pub(super) filename: String,
    pub(super) content_type: String,
    pub(super) content_id: Option<String>,
    pub(super) content: Content,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Content {
    Base64(String),
    Reference(String),
}

impl Attachment {
    /// A file whose bytes are stored in the job.
    ///
    /// If the type is empty or `application/octet-stream`, the name's extension decides it.
    pub fn bytes(
        filename: impl Into<String>,
        content_type: impl Into<String>,
        bytes: impl AsRef<[u8]>,
    ) -> Self {
        Self::new(
            filename.into(),
            content_type.into(),
            Content::Base64(BASE64_STANDARD.encode(bytes)),
        )
    }

    /// A file that the worker's [resolver](super::MailWorker::attachments) fetches by `reference`.
    pub fn reference(
        filename: impl Into<String>,
        content_type: impl Into<String>,
        reference: impl Into<String>,
    ) -> Self {
        Self::new(filename.into(), content_type.into(), Content::Reference(reference.into()))
    }

    /// Shows the file inside the HTML, which refers to it as `cid:` and this id.
    pub fn inline(self, content_id: impl Into<String>) -> Self {
        Self { content_id: Some(content_id.into()), ..self }
    }

    /// Its name.
    pub fn filename(&self) -> &str {
        &self.filename
    }

    /// Its media type.
    pub fn content_type(&self) -> &str {
        &self.content_type
    }

    fn new(filename: String, content_type: String, content: Content) -> Self {
        let is_blank = content_type.trim().is_empty();
        let content_type = if is_blank { UNKNOWN_TYPE.into() } else { content_type };
        Self { filename, content_type, content_id: None, content }
    }

    fn check(&self) -> Result<()> {
        limits::check_id("attachment name", &self.filename, 255)?;
        check_line("attachment name", &self.filename)?;
        limits::check_id("content type", &self.content_type, 255)?;
        let essence = self.content_type.split(';').next().unwrap_or_default().trim();
        let is_token = |text: &str| is_word(text, "!#$&^_.+-");
        let is_type = essence.split_once('/').is_some_and(|(main, sub)| {
            is_token(main) && is_token(sub) && !main.eq_ignore_ascii_case("multipart")
        });
        if !is_type || !self.content_type.bytes().all(|b| matches!(b, b' '..=b'~')) {
            return Err(Error::invalid("content type", "write it like `application/pdf`"));
        }
        if self.content_id.as_ref().is_some_and(|id| id.len() > 255 || !is_word(id, "._-@+")) {
            return Err(Error::invalid("content id", "use up to 255 letters, digits and `._-@+`"));
        }
        match &self.content {
            Content::Reference(reference) => {
                limits::check_id("attachment reference", reference, 2048)
            }
            Content::Base64(_) => Ok(()),
        }
    }
}

impl Letter {
    /// The addresses of to, cc and bcc in that order, each once. A job's
    /// [`recipients`](super::Progress::recipients) are in this order.
    pub fn recipients(&self) -> Vec<&str> {
        let mut seen = HashSet::new();
        let all = self.to.iter().chain(&self.cc).chain(&self.bcc);
        all.map(|address| address.email.as_str()).filter(|email| seen.insert(*email)).collect()
    }

    /// Everybody who is named as its sender, as a recipient, or for replies.
    pub(super) fn addresses(&self) -> impl Iterator<Item = &Address> {
        [&self.to, &self.cc, &self.bcc, &self.reply_to].into_iter().flatten().chain(&self.from)
    }

    /// The total size of the stored attachments: decoded, and as base64 text.
    pub(super) fn attached_bytes(&self) -> (usize, usize) {
        let encoded = self.attachments.iter().filter_map(|attachment| match &attachment.content {
            Content::Base64(text) => Some((text.trim_end_matches('=').len() * 3 / 4, text.len())),
            Content::Reference(_) => None,
        });
        encoded.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    }

    /// Run when a mail is built, and again on what comes out of the store.
    pub(super) fn check(&self) -> Result<()> {
        let count = self.to.len() + self.cc.len() + self.bcc.len();
        limits::check_range("number of recipients", count, 1..=limits::MAIL_RECIPIENTS)?;
        limits::check_range(
            "number of reply-to addresses",
            self.reply_to.len(),
            0..=limits::MAIL_RECIPIENTS,
        )?;
        for Address { name, email } in self.addresses() {
            Address::new(name.clone(), email)
                .map_err(|problem| Error::invalid("address", problem))?;
        }
        self.check_content()?;
        limits::check_range("number of headers", self.headers.len(), 0..=limits::HEADERS)?;
        self.headers.iter().try_for_each(|(name, value)| check_header(name, value))?;
        limits::check_range(
            "number of attachments",
            self.attachments.len(),
            0..=limits::MAIL_ATTACHMENTS,
        )?;
        self.attachments.iter().try_for_each(Attachment::check)
    }

    fn check_content(&self) -> Result<()> {
        let has_subject = self.subject.as_ref().is_some_and(|subject| !subject.trim().is_empty());
        match (&self.template, self.text.is_some() || self.html.is_some()) {
            (Some(template), false) => limits::check_name("template name", template)?,
            (Some(_), true) => {
                return Err(Error::invalid(
                    "mail",
                    "it has a template and also text or HTML; keep one",
                ));
            }
            (None, false) => {
                return Err(Error::invalid(
                    "mail",
                    "it has no content; give it text, HTML or a template",
                ));
            }
            (None, true) if !has_subject => {
                return Err(Error::invalid("subject", "a mail without a template needs one"));
            }
            (None, true) => {}
        }
        if self.locale.as_ref().is_some_and(|locale| locale.len() > 35 || !is_word(locale, "-_")) {
            return Err(Error::invalid("locale", "write it like `de` or `pt-BR`"));
        }
        if let Some(subject) = &self.subject {
            check_line("subject", subject)?;
        }
        Ok(())
    }
}

fn is_word(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

fn check_line(what: &'static str, text: &str) -> Result<()> {
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return Err(Error::invalid(
            what,
            "it holds a line break or a control character; remove that",
        ));
    }
    if text.len() > limits::MAIL_LINE_BYTES {
        let problem =
            format!("it has {} bytes; use at most {}", text.len(), limits::MAIL_LINE_BYTES);
        return Err(Error::invalid(what, problem));
    }
    Ok(())
}

fn check_header(name: &str, value: &str) -> Result<()> {
    if name.len() > 76 || !is_word(name, "-_.") {
        return Err(Error::invalid("header name", "use up to 76 letters, digits and `-_.`"));
    }
    let lower = name.to_ascii_lowercase();
    if RESERVED_HEADERS.contains(&lower.as_str())
        || (lower.starts_with("content-") && lower != "content-language")
    {
        return Err(Error::invalid(
            "header name",
            format!("`{name}` comes from the mail's own fields"),
        ));
    }
    check_line("header value", value)
}

opaque_debug!(Letter);
opaque_debug!(Attachment);
