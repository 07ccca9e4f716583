//! Header values in the ASCII form that each header's grammar asks for.

use base64::prelude::{BASE64_STANDARD, Engine};
use url::Url;

use super::{Address, Mailbox};

/// The most bytes in one RFC 2047 encoded word, so that it fits on a line of 76 characters even
/// after `Subject: `.
const WORD_BYTES: usize = 39;
/// Leaves room for the header's name within the line limit of 998 bytes.
const MAX_LINK_BYTES: usize = 900;

const MAILBOX_HEADERS: &[&str] = &[
    "sender",
    "resent-sender",
    "resent-from",
    "resent-to",
    "resent-cc",
    "disposition-notification-to",
    "return-receipt-to",
    "errors-to",
    "mail-followup-to",
    "mail-reply-to",
];

const LINK_HEADERS: &[&str] = &[
    "list-unsubscribe",
    "list-subscribe",
    "list-help",
    "list-post",
    "list-owner",
    "list-archive",
    "archived-at",
];

/// Headers whose grammar has no place for free text.
const ASCII_HEADERS: &[&str] = &[
    "in-reply-to",
    "references",
    "resent-date",
    "resent-message-id",
    "content-language",
    "list-unsubscribe-post",
    "auto-submitted",
    "precedence",
];

/// The value as it goes into the header `name`, or why it cannot.
pub(super) fn encode(name: &str, value: &str) -> Result<String, &'static str> {
    let name = name.to_ascii_lowercase();
    let encode_structured = match name.as_str() {
        name if MAILBOX_HEADERS.contains(&name) => |value: &str| {
            let address = Mailbox::from(value).into_address();
            address
                .map(|it| mailbox(&it))
                .map_err(|_| "write one address, as `Name <a@example.com>`")
        },
        name if LINK_HEADERS.contains(&name) => links,
        name if ASCII_HEADERS.contains(&name) => |_: &str| Err("it may hold only ASCII"),
        "list-id" => list_id,
        _ => return Ok(text(value)),
    };
    if value.is_ascii() { Ok(value.into()) } else { encode_structured(value) }
}

/// Encodes free text if need be, so that a mail client shows exactly this text.
pub(super) fn text(text: &str) -> String {
    if text.is_ascii() && !looks_encoded(text) { text.into() } else { encoded_words(text) }
}

/// Whether a mail client might mistake part of the text for an encoded word of RFC 2047, and decode
/// it. Many do so even inside quotes.
pub(super) fn looks_encoded(text: &str) -> bool {
    text.split_once("=?").is_some_and(|(_, rest)| rest.contains('?'))
}

pub(super) fn mailbox(address: &Address) -> String {
    match &address.name {
        Some(name) if !name.is_ascii() || looks_encoded(name) => {
            format!("{} <{}>", encoded_words(name), address.email)
        }
        _ => address.to_string(),
    }
}

/// Writes text as encoded words of RFC 2047. `mail-builder` does that only for text that is not
/// ASCII, and cannot be told to do it for ASCII text that looks encoded.
fn encoded_words(mut text: &str) -> String {
    let mut words = Vec::new();
    while !text.is_empty() {
        let (word, rest) = text.split_at(text.floor_char_boundary(WORD_BYTES));
        words.push(format!("=?utf-8?B?{}?=", BASE64_STANDARD.encode(word)));
        text = rest;
    }
    words.join(" ")
}

/// RFC 2369: URLs in angle brackets, which take punycode and percent-encoding.
fn links(value: &str) -> Result<String, &'static str> {
    const FORM: &str = "write it as `<https://example.com/a>, <mailto:a@example.com>`";
    let mut links = Vec::new();
    for link in value.trim().split_inclusive('>') {
        let link = link.trim_start_matches([',', ' ', '\t']);
        let link = link.strip_prefix('<').and_then(|link| link.strip_suffix('>')).ok_or(FORM)?;
        let url = Url::parse(link).map_err(|_| FORM)?;
        if url.as_str().len() > MAX_LINK_BYTES {
            return Err("a link has more than 900 bytes once it is percent-encoded; shorten it");
        }
        links.push(format!("<{url}>"));
    }
    Ok(links.join(", "))
}

/// RFC 2919: a name, and an id in angle brackets.
fn list_id(value: &str) -> Result<String, &'static str> {
    match value.trim().rsplit_once('<') {
        Some((name, id)) if id.is_ascii() && id.ends_with('>') => {
            Ok(format!("{} <{id}", encoded_words(name.trim().trim_matches('"'))))
        }
        _ => Err("write it as `Name <news.example.com>`, with only ASCII in the brackets"),
    }
}
