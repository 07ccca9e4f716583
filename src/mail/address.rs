//! Addresses, checked so that nothing in one can add a header or a command.

use idna::uts46::{AsciiDenyList, DnsLength, Hyphens, Uts46};
use mail_parser::parsers::MessageStream;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 256;
/// RFC 5321's longest path, less its angle brackets.
const MAX_EMAIL_BYTES: usize = 254;
const ONE_AT_A_TIME: &str = "looks like several addresses; give them one by one";
const MALFORMED: &str = "is no valid address; write it as name@example.com, without spaces";
const NO_AT: &str = "has no `@`; write it as name@example.com";

/// An address as a caller gives it: `"ada@example.com"`, `"Ada <ada@example.com>"`, or the pair
/// `(name, email)`. Use the pair for a name that a user typed. It is checked when the mail is built.
#[derive(Clone)]
pub struct Mailbox(Result<(Option<String>, String), &'static str>);

/// A checked address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Address {
    /// The name to show.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The address itself, with its domain in lower case and, if international, in punycode.
    pub email: String,
}

impl From<&str> for Mailbox {
    fn from(text: &str) -> Self {
        Self(split(trim(text)))
    }
}

/// Finds the name and the address in the text of one mailbox.
fn split(text: &str) -> Result<(Option<String>, String), &'static str> {
    // The parser would stop at a line break, and drop whoever comes after it.
    if text.contains(|c: char| c.is_control() && c != '\t') {
        return Err("holds a line break or a control character; remove that");
    }
    // The parser mistakes a quoted local part for a name, unless the address is in angle brackets.
    let bare = text.trim_end_matches([',', ';']);
    if bare.starts_with('"') && bare.parse::<lettre::Address>().is_ok() {
        return Ok((None, bare.into()));
    }

    let line = format!("{text}\n");
    let parsed = MessageStream::new(line.as_bytes()).parse_address();
    let entries = Vec::from_iter(parsed.as_address().into_iter().flat_map(|list| list.iter()));
    let mut mailboxes = entries.iter().filter_map(|entry| Some((entry.name(), entry.address()?)));
    let (parsed_name, email) = mailboxes.next().ok_or(NO_AT)?;
    if mailboxes.next().is_some() {
        return Err(ONE_AT_A_TIME);
    }
    // The parser also extracts an address from malformed text, such as `doe@example.com` from
    // `jo:doe@example.com`. So check that the result is what was written.
    let written = text.rsplit_once('<').map_or(text, |(_, inside)| inside);
    if !trim(written).starts_with(trim(email)) {
        return Err(if email.matches('@').count() > 1 { ONE_AT_A_TIME } else { MALFORMED });
    }

    // A name without quotes around it stays as it was typed, since `Acme, Inc.` is not two entries.
    let before_brackets = bare.strip_suffix('>').and_then(|text| text.rsplit_once('<'));
    let typed_name = before_brackets.map(|(name, _)| name.trim());
    let name = match typed_name {
        Some(typed) if is_one_quotation(typed) => {
            return Ok((parsed_name.map(Into::into), email.into()));
        }
        Some(typed) => Some(typed),
        // Something like `ada@example.com, bob`, where a recipient has lost the domain.
        None if entries.len() > 1 => return Err(ONE_AT_A_TIME),
        None => parsed_name,
    };
    // If the comma after an address is missing, the parser reads that address as part of the next
    // name. So refuse a name that contains another address.
    let is_someone_else = |word: &str| {
        let is_address = word
            .split_once('@')
            .is_some_and(|(local, domain)| !local.is_empty() && domain.contains('.'));
        is_address && !word.eq_ignore_ascii_case(email)
    };
    let is_separator = |c: char| c.is_whitespace() || ",;:<>()[]\"'".contains(c);
    if name.is_some_and(|name| name.split(is_separator).any(is_someone_else)) {
        return Err(ONE_AT_A_TIME);
    }
    Ok((name.map(Into::into), email.into()))
}

fn is_one_quotation(text: &str) -> bool {
    let inside = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    inside.is_some_and(|inside| !inside.replace("\\\\", "").replace("\\\"", "").contains('"'))
}

/// Drops what copying and pasting leaves around an address.
fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || is_invisible(c))
}

/// Characters of no width: joiners, marks of direction, the soft hyphen and the byte order mark.
fn is_invisible(c: char) -> bool {
    matches!(
        c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{180e}' | '\u{feff}'
            | '\u{200b}'..='\u{200f}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2060}'..='\u{206f}'
            | '\u{fe00}'..='\u{fe0f}'
    )
}

impl From<&String> for Mailbox {
    fn from(text: &String) -> Self {
        text.as_str().into()
    }
}

impl From<String> for Mailbox {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl<N: Into<String>, A: Into<String>> From<(N, A)> for Mailbox {
    fn from((name, email): (N, A)) -> Self {
        Self(Ok((Some(name.into()), email.into())))
    }
}

opaque_debug!(Mailbox);

impl Mailbox {
    /// The error tells the position and not the address, since errors end up in logs.
    pub(crate) fn check(self, field: &'static str, position: usize) -> Result<Address> {
        self.into_address().map_err(|problem| {
            Error::invalid(field, format!("the one at place {} {problem}", position + 1))
        })
    }

    pub(super) fn into_address(self) -> Result<Address, &'static str> {
        let (name, email) = self.0?;
        let address = Address::new(name, trim(&email))?;
        if address.email.contains(is_invisible) {
            return Err("has an invisible character before its `@`; type it again");
        }
        Ok(address)
    }
}

impl Address {
    pub(super) fn new(name: Option<String>, email: &str) -> Result<Self, &'static str> {
        let name = name.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        if name
            .as_ref()
            .is_some_and(|name| name.len() > MAX_NAME_BYTES || name.contains(char::is_control))
        {
            return Err("has a name with a control character, or of more than 256 bytes");
        }
        if email.len() > MAX_EMAIL_BYTES {
            return Err("is longer than 254 bytes");
        }
        let (local, domain) = email.rsplit_once('@').ok_or(NO_AT)?;
        if local.contains('@') && !is_one_quotation(local) {
            return Err(ONE_AT_A_TIME);
        }
        // Check only for a hyphen at the start or the end of a label. Hyphens in the third and
        // fourth place are reserved, but real domains have them.
        let domain = Uts46::new()
            .to_ascii(
                domain.as_bytes(),
                AsciiDenyList::STD3,
                Hyphens::CheckFirstLast,
                DnsLength::Verify,
            )
            .map_err(|_| "has no valid domain after its `@`")?;
        // `lettre` allows a space inside quotes only.
        let is_unsafe = |c: char| c.is_control() || matches!(c, '<' | '>');
        if local.contains(is_unsafe) || lettre::Address::new(local, &domain).is_err() {
            return Err(MALFORMED);
        }
        Ok(Self { name, email: format!("{local}@{domain}") })
    }

    pub(super) fn domain(&self) -> &str {
        self.email.rsplit('@').next().unwrap_or_default()
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.name {
            Some(name) => write!(
                f,
                "\"{}\" <{}>",
                name.replace('\\', "\\\\").replace('"', "\\\""),
                self.email
            ),
            None => f.write_str(&self.email),
        }
    }
}

/// Text with every word that holds an `@` left out. Providers quote addresses in their replies.
pub(super) fn without_addresses(text: &str) -> String {
    let mut words: Vec<&str> = Vec::new();
    for word in text.split_whitespace() {
        // A quoted local part with spaces in it began in an earlier word.
        if word.contains("\"@")
            && word.matches('"').count() == 1
            && let Some(start) = words.iter().rposition(|earlier| earlier.contains('"'))
        {
            words.truncate(start);
        }
        words.push(if word.contains('@') { "<address>" } else { word });
    }
    words.join(" ")
}
