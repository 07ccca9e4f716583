//! SMTP. Preparing is everything up to the final dot, and handing over is the dot and its reply.
//!
//! This module speaks the protocol itself, because `lettre`'s client writes the body and the dot in
//! one call, and treats a reply that is not UTF-8 as a broken connection.

mod connect;
mod dial;
mod extensions;
mod login;
mod pool;
mod refusal;
mod reply;
mod send;
mod settings;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;

use self::connect::SmtpConnection;
use self::login::{Login, checked_token};
use self::pool::SmtpPool;
use self::send::Refused;
use self::settings::SmtpSettings;
use super::credentials::CredentialCache;
use super::{Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::mail::Message;
use crate::{BoxError, Error, Result, limits};

const MAX_CREDENTIAL_BYTES: usize = 4096;
/// Postmark answers 250 to a mail with more recipients than this, and then drops the mail.
const POSTMARK_RECIPIENTS: usize = 50;

/// Sends through an SMTP server. Clones share their connections.
///
/// | URL | Meaning |
/// |---|---|
/// | `smtp://host` | Port 587, and STARTTLS is required |
/// | `smtps://host` | Port 465, and TLS from the first byte |
/// | `smtp://127.0.0.1:1025` | On loopback, TLS is used if it works |
///
/// Log in with [`login`](Self::login) or [`oauth2`](Self::oauth2), or put a percent-encoded
/// `user:password@` before the host. The query may hold:
///
/// | Option | Meaning |
/// |---|---|
/// | `tls` | `required`, `opportunistic` or `none` |
/// | `ca` | The path of a PEM file with further certificates to trust |
/// | `hello` | The name to greet with, in place of this host's full name or its address |
/// | `timeout` | The seconds that each stage may take, in place of 15 to connect, 30 for a command, 180 for each 64 KiB of the body, and 600 for the final reply |
#[derive(Clone)]
pub struct Smtp {
    settings: Arc<SmtpSettings>,
    pool: SmtpPool,
}

/// A mail that lacks only its final dot. Dropping it closes the connection, and the server then
/// discards the mail.
struct AwaitingDot<'a> {
    smtp: &'a Smtp,
    message: &'a Message,
    connection: SmtpConnection,
    refused: Refused,
}

impl Smtp {
    /// Reads the URL. Nothing connects before the first mail.
    pub fn from_url(url: &str) -> Result<Self> {
        Ok(Self { settings: Arc::new(SmtpSettings::parse(url)?), pool: SmtpPool::default() })
    }

    /// Logs in with this user and password, in place of any in the URL. They need no encoding. A
    /// line end after either, as a file of secrets leaves it, is dropped.
    pub fn login(self, user: &str, password: &str) -> Result<Self> {
        let user = credential("SMTP user", user)?;
        let password = credential("SMTP password", password)?;
        Ok(self.with_login(Login::Password { user, password }))
    }

    /// Logs in with XOAUTH2, as Microsoft 365 and Gmail want.
    ///
    /// `new_token` fetches an access token. It is called for the first login, and again each time
    /// that the server refuses the token, so it should not answer from a cache.
    pub fn oauth2<F, E>(
        self,
        user: &str,
        new_token: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self>
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError> + 'static,
    {
        let user = credential("SMTP user", user)?;
        let tokens = CredentialCache::new(move || {
            let token = new_token();
            async move { checked_token(&token.await.map_err(E::into)?) }
        });
        Ok(self.with_login(Login::Token { user, tokens }))
    }

    /// The result gets a new connection pool, because the connections that it shared with its
    /// clones have another login.
    fn with_login(self, login: Login) -> Self {
        let settings = SmtpSettings { login: Some(login), ..Arc::unwrap_or_clone(self.settings) };
        Self { settings: Arc::new(settings), pool: SmtpPool::default() }
    }

    /// A connection that has accepted `MAIL FROM`, and the mail in the MIME encoding that this
    /// server supports.
    async fn begin(&self, message: &Message) -> Result<(SmtpConnection, Vec<u8>), SendError> {
        // A pooled connection may be stale, so after any error on it, try a new connection and
        // report that one's result.
        if let Some(mut old) = self.pool.take()
            && !old.wire.has_spoken()
            && let Ok(mime) = send::mail_from(&mut old, message).await
        {
            return Ok((old, mime));
        }
        let mut new = SmtpConnection::open(&self.settings).await?;
        let mime = send::mail_from(&mut new, message).await?;
        Ok((new, mime))
    }
}

#[async_trait]
impl Transport for Smtp {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        check_envelope(&self.settings.host, &message.from.email, &message.recipients)?;
        let (mut connection, mime) = self.begin(message).await?;
        let refused = send::recipients(&mut connection.wire, message).await?;
        send::body(&mut connection.wire, &mime, message, self.settings.block_timeout).await?;
        Ok(Box::new(AwaitingDot { smtp: self, message, connection, refused }))
    }
}

#[async_trait]
impl Prepared for AwaitingDot<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        let Self { smtp, message, mut connection, refused } = *self;
        match send::final_dot(&mut connection.wire, message, smtp.settings.final_timeout).await {
            Ok(id) => {
                smtp.pool.put(connection);
                Ok(Receipt { refused, ..Receipt::new("smtp").provider_id(id) })
            }
            // The refused recipients are not in doubt, whatever became of the mail.
            Err(error) => Err(SendError { refused, ..error }),
        }
    }

    fn left_out(&self) -> Vec<String> {
        self.refused.iter().map(|(recipient, _)| recipient.clone()).collect()
    }
}

fn check_envelope(host: &str, sender: &str, recipients: &[String]) -> Result<(), SendError> {
    // A transport that wraps this one can put any text into the addresses. Check them again, so
    // that none can inject an SMTP command.
    for email in recipients.iter().map(String::as_str).chain([sender]) {
        let address = email.parse::<lettre::Address>();
        address.map_err(|error| SendError::new(SendErrorKind::Rejected, error))?;
    }
    if host.to_ascii_lowercase().ends_with(".postmarkapp.com")
        && recipients.len() > POSTMARK_RECIPIENTS
    {
        let problem = format!("Postmark takes at most {POSTMARK_RECIPIENTS} recipients");
        return Err(SendError::new(SendErrorKind::Unsupported, problem));
    }
    Ok(())
}

fn credential(what: &'static str, text: &str) -> Result<String> {
    let text = text.trim_end_matches(['\r', '\n']);
    limits::check_id(what, text, MAX_CREDENTIAL_BYTES)?;
    if text.contains(char::is_control) {
        return Err(Error::invalid(what, "it holds a control character; remove that"));
    }
    Ok(text.into())
}

opaque_debug!(Smtp);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn postmark_is_not_given_a_mail_that_it_would_take_and_drop() {
        let check = |host, count| {
            let recipients = vec!["ada@example.com".to_owned(); count];
            check_envelope(host, "shop@example.com", &recipients).map_err(|error| error.kind)
        };
        assert_eq!(check("smtp.postmarkapp.com", 50), Ok(()));
        assert_eq!(check("smtp.postmarkapp.com", 51), Err(SendErrorKind::Unsupported));
        assert_eq!(check("smtp.example.com", 51), Ok(()));
    }
}
