//! Addresses, checked so that nothing in one can add a header or a command.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 256;
/// RFC 5321's longest path, less its angle brackets.
const MAX_EMAIL_BYTES: usize = 254;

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
        let text = text.trim();
        let Some((name, email)) = text.strip_suffix('>').and_then(|text| text.rsplit_once('<'))
        else {
            return Self(Ok((None, text.into())));
        };
        let name = name.trim();
        let name = match name.strip_prefix('"').and_then(|name| name.strip_suffix('"')) {
            Some(quoted) => unescape(quoted),
            None if name.contains(['<', '>'])
                || (name.contains('@') && name.contains([',', ';'])) =>
            {
                None
            }
            None => Some(name.into()),
        };
        Self(name.map(|name| (Some(name), email.into())).ok_or(ONE_AT_A_TIME))
    }
}

const ONE_AT_A_TIME: &str = "looks like several addresses; give them one by one";

/// The inside of a quoted string, unless it ends early.
fn unescape(quoted: &str) -> Option<String> {
    let (mut text, mut chars) = (String::new(), quoted.chars());
    while let Some(c) = chars.next() {
        text.push(match c {
            '\\' => chars.next()?,
            '"' => return None,
            c => c,
        });
    }
    Some(text)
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
    pub(super) fn check(self, field: &'static str, position: usize) -> Result<Address> {
        let checked = self.0.and_then(|(name, email)| Address::new(name, email.trim()));
        checked.map_err(|problem| {
            Error::invalid(field, format!("the one at place {} {problem}", position + 1))
        })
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
        let (local, domain) =
            email.rsplit_once('@').ok_or("has no `@`; write it as name@example.com")?;
        if local.contains('@') && local.contains([',', ';']) {
            return Err(ONE_AT_A_TIME);
        }
        let domain = idna::domain_to_ascii_strict(domain)
            .map_err(|_| "has no valid domain after its `@`")?;
        let is_unsafe = |c: char| c.is_control() || c.is_whitespace() || matches!(c, '<' | '>');
        if local.contains(is_unsafe) || lettre::Address::new(local, &domain).is_err() {
            return Err("is no valid address; write it as name@example.com, without spaces");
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
    let words =
        text.split_whitespace().map(|word| if word.contains('@') { "<address>" } else { word });
    Vec::from_iter(words).join(" ")
}
