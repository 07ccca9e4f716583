//! Finds out whether a refusal by Amazon SES is about the sender or a recipient. SES uses the same
//! wording for both, over SMTP and through its API, so only the address or domain in the text tells
//! them apart.

use crate::mail::Message;

/// What precedes an address or a domain in an Amazon resource name (ARN).
pub(super) const IDENTITY: &str = ":identity/";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Named {
    /// The sender, with or without recipients.
    Sender,
    Recipient,
    Nobody,
}

pub(super) fn named_in(text: &str, message: &Message) -> Named {
    let text = text.to_lowercase();
    let identities = text.split(IDENTITY).skip(1).filter_map(|rest| words(rest).next());
    let names = Vec::from_iter(words(&text).filter(|word| word.contains('@')).chain(identities));
    let is_named = |email: &str| names.iter().any(|name| covers(name, &email.to_lowercase()));
    if is_named(&message.from.email) {
        Named::Sender
    } else if message.recipients.iter().any(|recipient| is_named(recipient)) {
        Named::Recipient
    } else {
        Named::Nobody
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let is_in_address = |c: char| c.is_alphanumeric() || "@.+_-=".contains(c);
    text.split(move |c| !is_in_address(c)).map(|word| word.trim_end_matches('.'))
}

/// An identity is an address, or a domain with its subdomains.
fn covers(identity: &str, email: &str) -> bool {
    email.strip_suffix(identity).is_some_and(|rest| {
        rest.is_empty() || (!identity.contains('@') && rest.ends_with(['@', '.']))
    })
}
