//! Logging in with a password or an OAuth 2 token.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::BoxFuture;
use tokio::sync::Mutex;

use super::connect::Connection;
use super::refusal;
use super::reply::SmtpStage;
use super::settings::SmtpSettings;
use super::wire::timed;
use crate::BoxError;
use crate::common::failure;
use crate::mail::transport::{SendError, SendErrorKind};

/// RFC 4954 allows a line of 12,288 bytes, which holds this much and a user's name as base64.
const MAX_TOKEN_BYTES: usize = 8192;
/// RFC 5321's longest command, without its line end.
const MAX_COMMAND_BYTES: usize = 510;

#[derive(Clone)]
pub(super) enum Login {
    Password { user: String, password: String },
    Token { user: String, tokens: Arc<Tokens> },
}

type TokenSource = Box<dyn Fn() -> BoxFuture<'static, Result<String, BoxError>> + Send + Sync>;

/// The token that all connections use, until the server refuses it.
pub(super) struct Tokens {
    source: TokenSource,
    current: Mutex<Option<String>>,
}

impl Tokens {
    pub fn new(source: TokenSource) -> Self {
        Self { source, current: Mutex::default() }
    }

    /// The lock is held while the source runs, so that connections which were all refused with one
    /// token share one new token, rather than each fetch their own.
    async fn get(&self, settings: &SmtpSettings) -> Result<String, SendError> {
        let failed = |why: &str| {
            SendError::new(SendErrorKind::Auth, format_args!("AUTH: the token source {why}"))
        };
        let fetching = async {
            let mut current = self.current.lock().await;
            if let Some(token) = &*current {
                return Ok(token.clone());
            }
            let token = (self.source)().await;
            let token = token
                .map_err(|error| failed(&format!("failed: {}", failure::describe(&*error))))?;
            let token = token.trim();
            if !(1..=MAX_TOKEN_BYTES).contains(&token.len()) || token.contains(char::is_control) {
                return Err(failed("must give one line of 1 to 8192 bytes"));
            }
            Ok(current.insert(token.to_owned()).clone())
        };
        let fetched = tokio::time::timeout(settings.command_timeout, fetching).await;
        fetched.unwrap_or_else(|_| Err(failed("did not answer in time")))
    }

    async fn discard(&self, refused: &str) {
        self.current.lock().await.take_if(|token| token == refused);
    }
}

impl Connection {
    pub async fn log_in(
        &mut self,
        login: &Login,
        settings: &SmtpSettings,
    ) -> Result<(), SendError> {
        let not_offered = |what: &str| {
            let problem = format_args!("AUTH: the server does not offer {what}; check the URL");
            Err(SendError::new(SendErrorKind::Configuration, problem))
        };
        match login {
            Login::Password { user, password } if self.extensions.has_mechanism("PLAIN") => {
                let response = format!("\0{user}\0{password}");
                self.authenticate("PLAIN", Some(&response), &[], settings).await
            }
            // Servers word the two prompts as they like, so only their order counts.
            Login::Password { user, password } if self.extensions.has_mechanism("LOGIN") => {
                self.authenticate("LOGIN", None, &[user, password], settings).await
            }
            Login::Password { .. } => not_offered("PLAIN or LOGIN"),
            Login::Token { user, tokens } if self.extensions.has_mechanism("XOAUTH2") => {
                let token = tokens.get(settings).await?;
                let response = format!("user={user}\x01auth=Bearer {token}\x01\x01");
                // Gmail refuses a token by sending a challenge, and gives its reply code only after
                // the client has answered with an empty line.
                let result = self.authenticate("XOAUTH2", Some(&response), &[""], settings).await;
                if result.as_ref().is_err_and(is_refused_login) {
                    tokens.discard(&token).await;
                }
                result
            }
            Login::Token { .. } => not_offered("XOAUTH2"),
        }
    }

    /// Sends `initial` with the command if it fits there, and one of `answers` for each challenge.
    async fn authenticate(
        &mut self,
        mechanism: &str,
        initial: Option<&str>,
        answers: &[&str],
        settings: &SmtpSettings,
    ) -> Result<(), SendError> {
        let mut lines = vec![format!("AUTH {mechanism}")];
        match initial.map(|initial| BASE64_STANDARD.encode(initial)) {
            Some(initial) if lines[0].len() + initial.len() < MAX_COMMAND_BYTES => {
                lines[0] += &format!(" {initial}");
            }
            initial => lines.extend(initial),
        }
        lines.extend(answers.iter().map(|answer| BASE64_STANDARD.encode(answer)));

        for line in lines {
            let reply =
                timed(SmtpStage::Login, settings.command_timeout, self.wire.ask(&line)).await?;
            match reply.code {
                334 => {}
                200..300 => return Ok(()),
                _ => return Err(refusal::of_opening(SmtpStage::Login, &reply)),
            }
        }
        Err(SendError::new(SendErrorKind::Configuration, "AUTH: the server keeps asking for more"))
    }
}

/// Whether the server has looked at the credentials and refused them for good.
pub(super) fn is_refused_login(error: &SendError) -> bool {
    error.kind == SendErrorKind::Auth && error.status.is_some_and(|code| code >= 500)
}
