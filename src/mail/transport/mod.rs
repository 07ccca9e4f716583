//! The ways that mail leaves.
//!
//! A transport has two steps. [`Transport::prepare`] does everything that cannot send the mail. The
//! worker then stores its checkpoint, and only [`Prepared::hand_over`] may send. So a failure before
//! the checkpoint is always safe to retry, and one after it is retried only if the provider has
//! clearly refused.

#[cfg(feature = "ses")]
mod aws;
mod console;
mod failover;
#[cfg(any(feature = "resend", feature = "ses"))]
mod http;
mod identity;
mod memory;
mod monitor;
#[cfg(feature = "resend")]
mod resend;
mod send_context;
#[cfg(feature = "ses")]
mod ses;
mod smtp;

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;

#[cfg(feature = "ses")]
pub use self::aws::AwsCredentials;
pub use self::console::Console;
pub use self::failover::Failover;
pub(super) use self::failover::probe_backoff;
pub use self::memory::MemoryTransport;
pub(super) use self::monitor::{Fault, QUICK_PROBE};
#[cfg(feature = "resend")]
pub use self::resend::Resend;
pub(super) use self::send_context::SendContext;
#[cfg(feature = "ses")]
pub use self::ses::Ses;
pub use self::smtp::Smtp;
use super::address::without_addresses;
use super::{Message, codes};
use crate::common::failure;
use crate::limits;

/// A way to send mail. It should not retry by itself: the worker does.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// Does all that can be done without the mail going out.
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError>;

    /// Whether this transport sends through `account`, at a provider that sends a mail only once
    /// however often it is handed over. See [`SendError::repeatable`].
    fn deduplicates(&self, account: &str) -> bool {
        let _ = account;
        false
    }

    /// Checks, without sending a mail, whether the provider gives clear answers again. If the
    /// transport is down and has left mails in doubt, a worker offers it the next mail only after
    /// this check has succeeded. By default it always succeeds.
    async fn probe(&self) -> Result<(), SendError> {
        Ok(())
    }

    /// Lets a worker watch each of a failover's transports.
    #[doc(hidden)]
    fn as_failover(&self) -> Option<&Failover> {
        None
    }
}

/// A mail that is one step from going out. Dropping it must not send it.
#[async_trait]
pub trait Prepared: Send {
    /// Sends the mail. Any error but [`SendErrorKind::Unknown`] vouches that it did not go out.
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError>;

    /// The recipients that the hand-over will certainly not reach, for example because the provider
    /// has already refused them. They are not in doubt even if the hand-over gets no answer.
    fn left_out(&self) -> Vec<String> {
        Vec::new()
    }
}

/// A provider's confirmation that it has accepted a mail.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Receipt {
    /// The transport's name.
    pub provider: String,
    /// What the provider calls the mail.
    pub provider_id: Option<String>,
    /// The recipients that it did not take, each with its reason.
    pub refused: Vec<(String, SendError)>,
}

impl Receipt {
    /// A receipt for every recipient.
    pub fn new(provider: impl Into<String>) -> Self {
        Self { provider: provider.into(), provider_id: None, refused: Vec::new() }
    }

    /// Adds the provider's id for the mail.
    pub fn provider_id(self, id: impl Into<String>) -> Self {
        Self { provider_id: Some(id.into()), ..self }
    }

    /// Marks one recipient as not accepted. Unless the error is [`SendErrorKind::Rejected`] or
    /// [`SendErrorKind::Unknown`], the mail is retried for that recipient alone.
    pub fn except(mut self, recipient: impl Into<String>, error: SendError) -> Self {
        self.refused.push((recipient.into(), error));
        self
    }
}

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
    /// The [code](super::codes) that it is stored under.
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
    pub(super) is_about_mail: bool,
    pub(super) is_unclear: bool,
    pub(super) repeatable: Option<Box<Repeatable>>,
    pub(super) fault: Fault,
}

/// Where and for how long a hand-over may be repeated without a second mail going out.
#[derive(Clone, Debug)]
pub(super) struct Repeatable {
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
    /// again, but only to a transport that [deduplicates](Transport::deduplicates) for `account`.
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
    pub(super) fn is_final(&self) -> bool {
        self.kind == SendErrorKind::Rejected && self.fault == Fault::Mail
    }

    /// Whether the mail is in doubt and cannot be repeated safely, so that an operator must decide.
    pub(super) fn leaves_for_operator(&self) -> bool {
        self.kind == SendErrorKind::Unknown && self.repeatable.is_none()
    }

    /// Turns `Unknown` into `Temporary`, for an error that came before the hand-over. The mail
    /// cannot have gone out then, whatever the transport says.
    pub(super) fn unsent(self) -> Self {
        let is_unknown = self.kind == SendErrorKind::Unknown;
        let kind = if is_unknown { SendErrorKind::Temporary } else { self.kind };
        Self { kind, repeatable: None, ..self }
    }
}

#[async_trait]
impl<T: Transport + ?Sized> Transport for Box<T> {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        (**self).prepare(message).await
    }

    fn deduplicates(&self, account: &str) -> bool {
        (**self).deduplicates(account)
    }

    async fn probe(&self) -> Result<(), SendError> {
        (**self).probe().await
    }

    fn as_failover(&self) -> Option<&Failover> {
        (**self).as_failover()
    }
}

/// A last step that is just a future, which does nothing until it is polled.
struct Deferred<F>(F);

#[async_trait]
impl<F: Future<Output = Result<Receipt, SendError>> + Send> Prepared for Deferred<F> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        self.0.await
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host.eq_ignore_ascii_case("localhost") || address.is_ok_and(|address| address.is_loopback())
}
