//! A mail that is ready to go.

use std::time::SystemTime;

use super::letter::UNKNOWN_TYPE;
use super::transport::SendContext;
use super::{Address, JobId};
use crate::limits;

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
    pub(super) send_context: SendContext,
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

#[cfg(feature = "cli")]
impl Message {
    /// A rendered template as a message for a preview, without a job.
    pub(crate) fn preview(
        letter: &super::Letter,
        rendered: super::Rendered,
    ) -> crate::Result<Self> {
        let no_sender = || crate::Error::invalid("`from` address", "a preview needs one");
        let from = letter.from.clone().ok_or_else(no_sender)?;
        Ok(Self {
            job: "preview".to_owned().into(),
            tenant: None,
            message_id: format!("preview@{}", from.domain()),
            date: SystemTime::now(),
            recipients: letter.recipients().into_iter().map(Into::into).collect(),
            from,
            to: letter.to.clone(),
            cc: Vec::new(),
            bcc: Vec::new(),
            reply_to: Vec::new(),
            subject: one_line(&rendered.subject.unwrap_or_default()),
            text: rendered.text,
            html: rendered.html,
            headers: Vec::new(),
            attachments: Vec::new(),
            send_context: SendContext::default(),
        })
    }
}

impl File {
    /// If the media type is `application/octet-stream`, guesses a better one from the file's
    /// extension. Also adds the charset to the type of UTF-8 text.
    ///
    /// This happens when the worker builds the message, so that the stored job stays as its author
    /// gave it.
    pub(super) fn new(
        filename: String,
        mut content_type: String,
        content_id: Option<String>,
        bytes: Vec<u8>,
    ) -> Self {
        if content_type == UNKNOWN_TYPE
            && let Some(guess) = mime_guess::from_path(&filename).first_raw()
        {
            content_type = guess.into();
        }
        // Without a charset, text counts as ASCII.
        let lower = content_type.to_ascii_lowercase();
        let lacks_charset = lower.starts_with("text/") && !lower.contains("charset");
        if lacks_charset && !bytes.is_ascii() && str::from_utf8(&bytes).is_ok() {
            content_type = format!("{}; charset=utf-8", content_type.trim_end_matches([';', ' ']));
        }
        Self { filename, content_type, content_id, bytes }
    }
}

/// Makes a subject one line of bounded length. A rendered subject may contain anything that the
/// template's values did, including line breaks.
pub(super) fn one_line(subject: &str) -> String {
    let lines = subject.split(char::is_control).map(str::trim).filter(|line| !line.is_empty());
    let mut line = Vec::from_iter(lines).join(" ");
    line.truncate(line.floor_char_boundary(limits::MAIL_LINE_BYTES));
    line
}

opaque_debug!(Message);
opaque_debug!(File);
