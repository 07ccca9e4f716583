//! The ways that mail leaves.
//!
//! A transport has two steps. [`Transport::prepare`] does everything that cannot send the mail. The
//! worker then stores its checkpoint, and only [`Prepared::hand_over`] may send. So a failure before
//! the checkpoint is always safe to retry, and one after it is retried only if the provider has
//! clearly refused.

#[cfg(feature = "ses")]
mod aws;
mod console;
mod credentials;
mod error;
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

use std::sync::Arc;

use async_trait::async_trait;

#[cfg(feature = "ses")]
pub use self::aws::AwsCredentials;
pub use self::console::Console;
pub(super) use self::error::Fault;
pub use self::error::{SendError, SendErrorKind};
pub use self::failover::Failover;
pub(super) use self::failover::probe_backoff;
pub use self::memory::MemoryTransport;
pub(super) use self::monitor::QUICK_PROBE;
#[cfg(feature = "resend")]
pub use self::resend::Resend;
pub(super) use self::send_context::SendContext;
#[cfg(feature = "ses")]
pub use self::ses::Ses;
pub use self::smtp::Smtp;
use super::Message;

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

    /// The transports that this one chooses among, in order of preference, as a [`Failover`] does.
    /// By default there are none.
    ///
    /// If there are any, a worker or an outer failover calls them directly, so that each has its
    /// own circuit breaker, and never calls this transport. So a transport that wraps another to
    /// change or log its mail must keep the default.
    fn alternatives(&self) -> Vec<Arc<dyn Transport>> {
        Vec::new()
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

    fn alternatives(&self) -> Vec<Arc<dyn Transport>> {
        (**self).alternatives()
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
