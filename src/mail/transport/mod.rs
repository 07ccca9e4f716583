//! The ways that mail leaves.
//!
//! A transport has two steps. [`Transport::prepare`] does everything that cannot send the mail. The
//! worker then stores its checkpoint, and only [`Prepared::hand_over`] may send. So a failure before
//! the checkpoint is always safe to retry, and one after it is retried only if the provider has
//! clearly refused.

mod console;
mod failover;
mod memory;
#[cfg(feature = "resend")]
mod resend;
mod smtp;

use std::fmt;
use std::time::Duration;

use async_trait::async_trait;

pub use self::console::Console;
pub use self::failover::Failover;
pub use self::memory::MemoryTransport;
#[cfg(feature = "resend")]
pub use self::resend::Resend;
pub use self::smtp::Smtp;
use super::address::without_addresses;
use super::{Message, codes};
use crate::{failure, limits};

/// A way to send mail. It should not retry by itself: the worker does.
#[async_trait]
pub trait Transport: Send + Sync + 'static {
    /// Does all that can be done without the mail going out.
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError>;
}

/// A mail that is one step from going out. Dropping it must not send it.
#[async_trait]
pub trait Prepared: Send {
    /// Sends the mail. Any error but [`SendErrorKind::Unknown`] vouches that it did not go out.
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError>;
}

/// A provider's word that it has taken a mail.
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

    /// Takes a recipient out. Unless the error is [`SendErrorKind::Rejected`] or
    /// [`SendErrorKind::Unknown`], that one alone is tried again.
    pub fn except(mut self, recipient: impl Into<String>, error: SendError) -> Self {
        self.refused.push((recipient.into(), error));
        self
    }
}

/// What a failure to send means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendErrorKind {
    /// Not sent, and it may work later.
    Temporary,
    /// Not sent, because the provider asks for fewer mails.
    RateLimited,
    /// Not sent, and it never will be.
    Rejected,
    /// Not sent, because this transport cannot carry such a mail.
    Unsupported,
    /// Not sent, because the provider refused the credentials.
    Auth,
    /// Not sent, because the transport's settings are wrong.
    Configuration,
    /// It may have been sent.
    Unknown,
}

impl SendErrorKind {
    /// The [code](super::codes) that it is stored under.
    pub fn code(self) -> &'static str {
        match self {
            Self::Temporary => codes::TEMPORARY,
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
    /// Recipients that were refused one by one, each with its reason.
    pub refused: Vec<(String, SendError)>,
}

impl SendError {
    /// An error of this kind.
    pub fn new(kind: SendErrorKind, message: impl fmt::Display) -> Self {
        let message = without_addresses(&failure::clip(message));
        Self { kind, message, status: None, retry_after: None, refused: Vec::new() }
    }

    /// Adds the provider's reply code or status.
    pub fn status(self, status: u16) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Adds the least wait that the provider asks for.
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait.min(limits::WAIT)), ..self }
    }

    /// An error of `prepare`, which leaves no doubt whatever its kind says.
    pub(super) fn unsent(self) -> Self {
        let is_unknown = self.kind == SendErrorKind::Unknown;
        Self { kind: if is_unknown { SendErrorKind::Temporary } else { self.kind }, ..self }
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
