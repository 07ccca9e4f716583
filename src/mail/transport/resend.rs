//! Resend's HTTP API: `POST /emails`.
//!
//! Every request carries an idempotency key, which Resend keeps for a day. So the worker may repeat
//! one whose answer was lost. Once a request may have arrived, only a success ends the doubt.

use std::collections::HashSet;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use reqwest::{Client, Url};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Deferred, Prepared, Receipt, SendError, SendErrorKind, Transport, is_loopback};
use crate::common::http::{self, NoAnswer};
use crate::mail::{Address, Message, vault};
use crate::{Error, Result, limits};

/// Resend's 24 hours, less a margin for clocks and for a request that is on its way.
const KEY_LIFETIME: Duration = Duration::from_secs(23 * 3600);
const MAX_RECIPIENTS: usize = 50;

/// Sends through [Resend](https://resend.com).
#[derive(Clone)]
#[must_use]
pub struct Resend {
    client: Client,
    authorization: HeaderValue,
    endpoint: Url,
    timeout: Duration,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResendResponse {
    id: Option<String>,
    name: String,
    message: String,
}

impl Resend {
    /// A transport that uses this API key.
    pub fn new(api_key: &str) -> Result<Self> {
        limits::check_id("API key", api_key.trim(), limits::ID_BYTES)?;
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", api_key.trim()))
            .map_err(|_| Error::invalid("API key", "it holds a control character"))?;
        authorization.set_sensitive(true);
        let client = http::client()?;
        let endpoint = endpoint("https://api.resend.com")?;
        Ok(Self { client, authorization, endpoint, timeout: Duration::from_secs(30) })
    }

    /// Talks to another server with the same API. Plain HTTP is allowed on loopback only.
    pub fn base_url(self, url: &str) -> Result<Self> {
        Ok(Self { endpoint: endpoint(url)?, ..self })
    }

    /// How long one request may take. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Result<Self> {
        limits::check_wait("timeout", timeout)?;
        Ok(Self { timeout, ..self })
    }

    /// Tells this API key at this server from all others, and gives neither away.
    fn account(&self) -> String {
        let key = String::from_utf8_lossy(self.authorization.as_bytes());
        format!("resend:{:.16}", vault::digest_of(&format!("{} {key}", self.endpoint)))
    }

    async fn post(&self, key: &str, body: String) -> Result<Receipt, SendError> {
        let request = (self.client.post(self.endpoint.clone()).timeout(self.timeout))
            .header(AUTHORIZATION, self.authorization.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("Idempotency-Key", key);
        let answer =
            http::send(request.body(body)).await.map_err(|NoAnswer { was_sent, cause }| {
                if !was_sent {
                    SendError::new(SendErrorKind::Unreachable, cause)
                } else {
                    SendError::new(SendErrorKind::Unknown, cause)
                        .repeatable(self.account(), KEY_LIFETIME)
                }
            })?;
        let (status, wait) = (answer.status, answer.retry_after());
        let ResendResponse { id, name, message } =
            serde_json::from_slice(&answer.body).unwrap_or_default();
        if answer.is_success() {
            return Ok(Receipt { provider_id: id, ..Receipt::new("resend") });
        }

        let kind = kind_of(status, &name, &message.to_ascii_lowercase());
        let mut error =
            SendError::new(kind, format_args!("Resend answered {status} {name}: {message}"))
                .status(status);
        if let Some(wait) = wait {
            error = error.retry_after(wait);
        }
        // Resend has another body under this key, and will give that answer to every repeat.
        if kind == SendErrorKind::Unknown && name != "invalid_idempotent_request" {
            error = error.repeatable(self.account(), KEY_LIFETIME);
        }
        Err(error)
    }
}

#[async_trait]
impl Transport for Resend {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        if let Some(problem) = cannot_carry(message) {
            return Err(SendError::new(SendErrorKind::Unsupported, problem));
        }
        let body = request_body(message).to_string();
        // The part before the `@` is unique by itself, and within Resend's 256 characters.
        let key = message.message_id.split('@').next().unwrap_or_default();
        Ok(Box::new(Deferred(self.post(key, body))))
    }

    fn deduplicates(&self, account: &str) -> bool {
        account == self.account()
    }
}

/// What a refusal means. `validation_error` names many causes, so the message is read too.
fn kind_of(status: u16, name: &str, message: &str) -> SendErrorKind {
    match (status, name) {
        (429, _) | (403, "email_above_quota") => SendErrorKind::RateLimited,
        (401, _) => SendErrorKind::Auth,
        (400 | 403, _) if name.ends_with("api_key") || message.contains("api key is") => {
            SendErrorKind::Auth
        }
        (413, _) => SendErrorKind::Unsupported,
        (400 | 422, _) if message.contains("non-ascii") => SendErrorKind::Unsupported,
        (403, _) if message.contains("domain") => SendErrorKind::Sender,
        (400 | 422, _) if name == "invalid_from_address" || message.contains("`from`") => {
            SendErrorKind::Sender
        }
        // A blocked account, the wrong URL, or a proxy that wants a login.
        (300..=399 | 402..=407 | 410, _) => SendErrorKind::Configuration,
        // A 503 without Resend's own name may be from a gateway that has passed the request on.
        (503, "service_unavailable") => SendErrorKind::Unreachable,
        (408, _) => SendErrorKind::Temporary,
        // An earlier request with this key has arrived, or this one broke off somewhere.
        (409 | 500.., _) => SendErrorKind::Unknown,
        _ => SendErrorKind::Rejected,
    }
}

fn endpoint(base: &str) -> Result<Url> {
    let is_safe = |url: &Url| {
        url.scheme() == "https"
            || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback))
    };
    let url = Url::parse(&format!("{}/emails", base.trim_end_matches('/'))).ok().filter(is_safe);
    url.ok_or_else(|| Error::invalid("base URL", "use https, or http on loopback"))
}

/// What Resend would refuse or change, though another transport may carry it.
fn cannot_carry(message: &Message) -> Option<&'static str> {
    let others = message.reply_to.iter().chain([&message.from]).map(|address| &address.email);
    let mut emails = message.recipients.iter().chain(others);
    let mut names = HashSet::new();
    if !message.to.iter().any(|address| message.recipients.contains(&address.email)) {
        Some("Resend needs a `to` recipient, and none is left")
    } else if message.recipients.len() > MAX_RECIPIENTS {
        Some("Resend takes at most 50 recipients")
    } else if emails.any(|email| !email.is_ascii() || email.starts_with('"')) {
        Some("Resend takes no address whose local part is quoted or not ASCII")
    } else if !message.headers.iter().all(|(name, _)| names.insert(name.to_ascii_lowercase())) {
        Some("Resend takes each header only once")
    } else {
        None
    }
}

fn request_body(message: &Message) -> Value {
    // There is no envelope, so whoever has the mail already must be left out of the headers.
    let still_due = |list: &[Address]| {
        Vec::from_iter(
            list.iter()
                .filter(|address| message.recipients.contains(&address.email))
                .map(Address::to_string),
        )
    };
    let files = message.attachments.iter().map(|file| {
        without_blanks(json!({
            "filename": file.filename,
            "content": BASE64_STANDARD.encode(&file.bytes),
            "content_type": file.content_type,
            "content_id": file.content_id,
        }))
    });
    let headers =
        message.further_headers().into_iter().map(|(name, value)| (name.into(), json!(value)));
    let message_id = ("Message-ID".to_owned(), json!(format!("<{}>", message.message_id)));
    without_blanks(json!({
        "from": message.from.to_string(),
        "to": still_due(&message.to),
        "cc": still_due(&message.cc),
        "bcc": still_due(&message.bcc),
        "reply_to": Vec::from_iter(message.reply_to.iter().map(Address::to_string)),
        "subject": message.subject,
        "text": message.text,
        "html": message.html,
        "headers": Map::from_iter(headers.chain([message_id])),
        "attachments": Vec::from_iter(files),
    }))
}

fn without_blanks(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
    }
    object
}

opaque_debug!(Resend);
