//! Logging in with a password or an OAuth 2 token.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::extensions::Extensions;
use super::refusal;
use super::reply::SmtpStage;
use super::wire::Wire;
use crate::BoxError;
use crate::common::failure;
use crate::mail::transport::credentials::CredentialCache;
use crate::mail::transport::{SendError, SendErrorKind};

/// RFC 4954 allows a line of 12,288 bytes, which holds this much and a user's name as base64.
const MAX_TOKEN_BYTES: usize = 8192;
/// RFC 5321's longest command, without its line end.
const MAX_COMMAND_BYTES: usize = 510;

#[derive(Clone)]
pub(super) enum Login {
    Password {
        user: String,
        password: String,
    },
    /// All connections use the same token, until the server refuses it.
    Token {
        user: String,
        tokens: CredentialCache<String>,
    },
}

impl Login {
    pub async fn log_in(&self, wire: &mut Wire, offered: &Extensions) -> Result<(), SendError> {
        let not_offered = |what: &str| {
            let problem = format_args!("AUTH: the server does not offer {what}; check the URL");
            Err(SendError::new(SendErrorKind::Configuration, problem))
        };
        match self {
            Self::Password { user, password } if offered.has_mechanism("PLAIN") => {
                let response = format!("\0{user}\0{password}");
                authenticate(wire, "PLAIN", Some(&response), &[]).await
            }
            // Servers word the two prompts as they like, so only their order counts.
            Self::Password { user, password } if offered.has_mechanism("LOGIN") => {
                authenticate(wire, "LOGIN", None, &[user, password]).await
            }
            Self::Password { .. } => not_offered("PLAIN or LOGIN"),
            Self::Token { user, tokens } if offered.has_mechanism("XOAUTH2") => {
                let token = get_token(tokens, wire.timeout).await?;
                let response = format!("user={user}\x01auth=Bearer {token}\x01\x01");
                // Gmail refuses a token by sending a challenge, and gives its reply code only after
                // the client has answered with an empty line.
                let result = authenticate(wire, "XOAUTH2", Some(&response), &[""]).await;
                if result.as_ref().is_err_and(is_refused_login) {
                    tokens.discard_if(|kept| *kept == token).await;
                }
                result
            }
            Self::Token { .. } => not_offered("XOAUTH2"),
        }
    }
}

/// Sends `initial` with the command if it fits there, and one of `answers` for each challenge.
async fn authenticate(
    wire: &mut Wire,
    mechanism: &str,
    initial: Option<&str>,
    answers: &[&str],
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
        let reply = wire.ask(SmtpStage::Login, &line).await?;
        match reply.code {
            334 => {}
            200..300 => return Ok(()),
            _ => return Err(refusal::of_opening(&reply)),
        }
    }
    Err(SendError::new(SendErrorKind::Configuration, "AUTH: the server keeps asking for more"))
}

async fn get_token(tokens: &CredentialCache<String>, limit: Duration) -> Result<String, SendError> {
    let problem = match tokio::time::timeout(limit, tokens.get()).await {
        Ok(Ok(token)) => return Ok(token),
        Ok(Err(error)) => format!("failed: {}", failure::describe(&*error)),
        Err(_) => "did not answer in time".into(),
    };
    Err(SendError::new(SendErrorKind::Auth, format_args!("AUTH: the token source {problem}")))
}

/// Trims a token from the user's source, and refuses one that cannot be sent.
pub(super) fn checked_token(token: &str) -> Result<String, BoxError> {
    let token = token.trim();
    if !(1..=MAX_TOKEN_BYTES).contains(&token.len()) || token.contains(char::is_control) {
        return Err("it must give one line of 1 to 8192 bytes".into());
    }
    Ok(token.into())
}

/// Whether the server has looked at the credentials and refused them for good.
pub(super) fn is_refused_login(error: &SendError) -> bool {
    error.kind == SendErrorKind::Auth && error.status.is_some_and(|code| code >= 500)
}
