//! Why a mail was not sent, and whose fault that is.

use std::fmt;
use std::time::Duration;

use crate::common::failure;
use crate::limits;
use crate::mail::address::without_addresses;
use crate::mail::codes;

/// What a failure to send means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendErrorKind {
    /// Not sent, and it may work later. It costs an attempt, unless other mails fail alike.
    Temporary,
    /// Not sent, because the provider cannot be reached or takes no mail from anybody for now.
    Unreachable,
    /// Not sent, because the provider refuses this mail's sender, as it does one that is not verified.
    Sender,
    /// Not sent to this recipient, because the provider takes no more of them at once. If others
    /// got the mail, the rest follow at once and no attempt is spent.
    TooManyRecipients,
    /// Not sent, because the provider asks for fewer mails, or a quota is used up.
    RateLimited,
    /// Not sent, and it never will be, unless the refusal is [unclear](SendError::unclear).
    Rejected,
    /// Not sent, because this transport cannot carry such a mail.
    Unsupported,
    /// Not sent, because the provider refused the credentials.
    Auth,
    /// Not sent, because the transport's settings are wrong, or the provider has blocked the account.
    Configuration,
    /// It may have been sent.
    Unknown,
}

impl SendErrorKind {
    /// The [code](crate::mail::codes) that it is stored under.
    pub fn code(self) -> &'static str {
        match self {
            Self::Temporary | Self::TooManyRecipients => codes::TEMPORARY,
            Self::Unreachable => codes::UNREACHABLE,
            Self::Sender => codes::SENDER,
            Self::RateLimited => codes::RATE_LIMITED,
            Self::Rejected => codes::REJECTED,
            Self::Unsupported => codes::UNSUPPORTED,
            Self::Auth => codes::AUTH,
            Self::Configuration => codes::CONFIGURATION,
            Self::Unknown => codes::DELIVERY_UNKNOWN,
        }
    }
}

/// Why a mail was not sent, or may not have been.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
#[must_use]
pub struct SendError {
    /// What it means.
    pub kind: SendErrorKind,
    /// What happened, with any addresses left out.
    pub message: String,
    /// The SMTP reply code or the HTTP status.
    pub status: Option<u16>,
    /// The least wait that the provider asks for.
    pub retry_after: Option<Duration>,
    /// Recipients that were refused individually, each with its reason. If the kind is
    /// [`SendErrorKind::Unknown`], only the recipients that are not listed here are in doubt.
    pub refused: Vec<(String, SendError)>,
    pub(in crate::mail) is_about_mail: bool,
    pub(in crate::mail) is_unclear: bool,
    pub(in crate::mail) repeatable: Option<Box<Repeatable>>,
    pub(in crate::mail) fault: Fault,
}

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::mail) enum Fault {
    Mail,
    /// The mail's fault, unless the next mails fail too.
    Undecided,
    /// Nothing gets through, but the failed mails belong to only one or two tenants or recipients,
    /// so the fault may be theirs.
    Group,
    /// Nothing gets through, so there is no telling whether this mail also has a fault of its own.
    Unexplained,
    Transport,
    /// The transport is down, and the mail was not offered to it.
    Skipped,
}

/// Where and for how long a hand-over may be repeated without a second mail going out.
#[derive(Clone, Debug)]
pub(in crate::mail) struct Repeatable {
    pub account: String,
    pub within: Duration,
}

impl SendError {
    /// An error of this kind.
    pub fn new(kind: SendErrorKind, message: impl fmt::Display) -> Self {
        let message = without_addresses(&failure::clip(message));
        Self {
            kind,
            message,
            status: None,
            retry_after: None,
            refused: Vec::new(),
            is_about_mail: false,
            is_unclear: false,
            repeatable: None,
            fault: Fault::Mail,
        }
    }

    /// Says that the cause lies with this mail or this recipient, as with a full mailbox. Such
    /// errors never make the transport count as down, however many mails get them.
    pub fn about_mail(self) -> Self {
        Self { is_about_mail: true, ..self }
    }

    /// Says that the provider's reply does not tell whether it concerns this mail or every mail, as
    /// with "Access denied". A [`Rejected`](SendErrorKind::Rejected) mail then fails only once
    /// other mail has got through, and a single [`Configuration`](SendErrorKind::Configuration)
    /// error does not make the transport count as down.
    pub fn unclear(self) -> Self {
        Self { is_unclear: true, ..self }
    }

    /// Says of an [`Unknown`](SendErrorKind::Unknown) outcome that the provider keeps an idempotency
    /// key. For `within` from the start of this attempt, the worker then hands the same mail over
    /// again, but only to a transport that [deduplicates](super::Transport::deduplicates) for `account`.
    ///
    /// `account` identifies the account at the provider, among those of all providers. It is
    /// stored, so it must not contain a secret.
    pub fn repeatable(self, account: impl Into<String>, within: Duration) -> Self {
        let repeatable = Repeatable { account: account.into(), within: within.min(limits::WAIT) };
        Self { repeatable: Some(Box::new(repeatable)), ..self }
    }

    /// Adds the provider's reply code or status.
    pub fn status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Adds the least wait that the provider asks for.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait.min(limits::WAIT)), ..self }
    }

    /// Whether the mail is rejected for good, so that no other transport is asked either.
    pub(in crate::mail) fn is_final(&self) -> bool {
        self.kind == SendErrorKind::Rejected && self.fault == Fault::Mail
    }

    /// Whether the mail is in doubt and cannot be repeated safely, so that an operator must decide.
    pub(in crate::mail) fn leaves_for_operator(&self) -> bool {
        self.kind == SendErrorKind::Unknown && self.repeatable.is_none()
    }

    /// Turns `Unknown` into `Temporary`, for an error that came before the hand-over. The mail
    /// cannot have gone out then, whatever the transport says.
    pub(in crate::mail) fn unsent(self) -> Self {
        let is_unknown = self.kind == SendErrorKind::Unknown;
        let kind = if is_unknown { SendErrorKind::Temporary } else { self.kind };
        Self { kind, repeatable: None, ..self }
    }
}
