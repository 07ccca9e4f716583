//! Resend's HTTP API: `POST /emails`.
//!
//! Every request carries an idempotency key, which Resend keeps for a day. So the worker may repeat
//! one whose answer was lost. Once a request may have arrived, only a success ends the doubt.

use std::collections::HashSet;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::http::{HttpApi, receipt_id, refusal};
use super::{Deferred, Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::mail::{Address, Message, vault};
use crate::{Error, Result, limits};

/// Resend's 24 hours, less a margin for clocks and for a request that is on its way.
const KEY_LIFETIME: Duration = Duration::from_secs(23 * 3600);
const MAX_RECIPIENTS: usize = 50;
const ID_FIELD: &str = "id";

/// Sends through [Resend](https://resend.com).
#[derive(Clone)]
#[must_use]
pub struct Resend {
    api: HttpApi,
    authorization: HeaderValue,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResendResponse {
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
        Ok(Self { api: HttpApi::new("https://api.resend.com", "/emails")?, authorization })
    }

    /// Talks to another server with the same API. Plain HTTP is allowed on loopback only.
    pub fn base_url(self, url: &str) -> Result<Self> {
        Ok(Self { api: self.api.at(url)?, ..self })
    }

    /// How long one request may take. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Result<Self> {
        Ok(Self { api: self.api.timeout(timeout)?, ..self })
    }

    /// Identifies this API key at this server. It is a hash, and so reveals neither.
    fn account(&self) -> String {
        let key = String::from_utf8_lossy(self.authorization.as_bytes());
        format!("resend:{:.16}", vault::digest_of(&format!("{} {key}", self.api.url)))
    }

    fn headers(&self) -> HeaderMap {
        HeaderMap::from_iter([(AUTHORIZATION, self.authorization.clone())])
    }

    async fn post(&self, key: &str, body: String) -> Result<Receipt, SendError> {
        let mut headers = self.headers();
        let key = key.parse().map_err(|error| SendError::new(SendErrorKind::Unsupported, error))?;
        headers.insert("idempotency-key", key);
        let repeatable = |error: SendError| match error.kind {
            SendErrorKind::Unknown => error.repeatable(self.account(), KEY_LIFETIME),
            _ => error,
        };
        let answer = self.api.post(headers, body).await.map_err(repeatable)?;
        if let Some(id) = receipt_id(&answer, ID_FIELD) {
            return Ok(Receipt::new("resend").provider_id(id));
        }
        let ResendResponse { name, message } =
            serde_json::from_slice(&answer.body).unwrap_or_default();
        let kind = kind_of(answer.status, &name, &message.to_ascii_lowercase());
        let error = refusal("Resend", &answer, kind, format_args!("{name}: {message}"));
        // With `invalid_idempotent_request`, Resend has seen a different body under this key. Every
        // repeat would get that error too, so it is not marked as repeatable.
        Err(if name == "invalid_idempotent_request" { error } else { repeatable(error) })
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

    async fn probe(&self) -> Result<(), SendError> {
        self.api.probe("Resend", self.headers(), ID_FIELD).await
    }
}

/// What a refusal means. `validation_error` names many causes, so the message is read too.
fn kind_of(status: u16, name: &str, message: &str) -> Option<SendErrorKind> {
    Some(match (status, name) {
        (403, "email_above_quota") => SendErrorKind::RateLimited,
        (400 | 403, _) if name.ends_with("api_key") || message.contains("api key is") => {
            SendErrorKind::Auth
        }
        (400 | 422, _) if message.contains("non-ascii") => SendErrorKind::Unsupported,
        (403, _) if message.contains("domain") => SendErrorKind::Sender,
        (400 | 422, _) if name == "invalid_from_address" || message.contains("`from`") => {
            SendErrorKind::Sender
        }
        (400 | 422, _) if message.contains("` field") || name == "invalid_attachment" => {
            SendErrorKind::Rejected
        }
        (503, "service_unavailable") => SendErrorKind::Unreachable,
        _ => return None,
    })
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
    // Resend's API has no envelope apart from the headers, so a recipient who already has the mail
    // must be left out of the headers.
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
