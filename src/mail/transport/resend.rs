//! Resend's HTTP API: `POST /emails`.
//!
//! Every request carries an idempotency key, so one whose answer was lost is asked again a few
//! times. Once a request may have arrived, only a success ends the doubt.

use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url, redirect};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Deferred, Prepared, Receipt, SendError, SendErrorKind, Transport, is_loopback};
use crate::mail::{Address, Message};
use crate::{Error, Result, Retry, failure, limits};

const ASK_AGAIN: Retry =
    Retry::exponential(Duration::from_millis(250), Duration::from_secs(2)).attempts(3);
const MAX_ANSWER_BYTES: usize = 64 * 1024;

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
struct Answer {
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
        let client = Client::builder()
            .user_agent(concat!("relaybus/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(Duration::from_secs(10))
            .build()
            .map_err(|error| Error::extension("HTTP client", error))?;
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

    async fn post(&self, key: &str, body: String) -> Result<Receipt, SendError> {
        let request = (self.client.post(self.endpoint.clone()).timeout(self.timeout))
            .header(AUTHORIZATION, self.authorization.clone())
            .header(CONTENT_TYPE, "application/json")
            .header("Idempotency-Key", key);
        let response = request.body(body).send().await.map_err(|error| {
            let kind =
                if error.is_connect() { SendErrorKind::Temporary } else { SendErrorKind::Unknown };
            SendError::new(kind, failure::describe(&error.without_url()))
        })?;
        let status = response.status().as_u16();
        let wait = response
            .headers()
            .get(RETRY_AFTER)
            .and_then(|wait| wait.to_str().ok()?.trim().parse().ok());
        let Answer { id, name, message } = answer(response).await;
        let kind = match (status, name.as_str()) {
            (200..300, _) => return Ok(Receipt { provider_id: id, ..Receipt::new("resend") }),
            (429, _) | (403, "email_above_quota") => SendErrorKind::RateLimited,
            (401, _) => SendErrorKind::Auth,
            (403, name) if name.ends_with("api_key") => SendErrorKind::Auth,
            // A domain that is not verified, or the wrong URL.
            (300..=399 | 403..=405, _) => SendErrorKind::Configuration,
            // A 503 without Resend's own name may be from a gateway that has passed the request on.
            (408, _) | (503, "service_unavailable") => SendErrorKind::Temporary,
            // An earlier request with this key has arrived, or this one broke off somewhere.
            (409 | 500.., _) => SendErrorKind::Unknown,
            _ => SendErrorKind::Rejected,
        };
        let error =
            SendError::new(kind, format_args!("Resend answered {status} {name}: {message}"))
                .status(status);
        Err(wait.map(Duration::from_secs).into_iter().fold(error, SendError::retry_after))
    }
}

#[async_trait]
impl Transport for Resend {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        let body = request_body(message)?.to_string();
        // The part before the `@` is unique by itself, and within Resend's 256 characters.
        let key = message.message_id.split('@').next().unwrap_or_default();
        Ok(Box::new(Deferred(async move {
            let doubt = match self.post(key, body.clone()).await {
                Err(error) if error.kind == SendErrorKind::Unknown => error,
                settled => return settled,
            };
            for attempt in (1..).take_while(|attempt| !ASK_AGAIN.is_last(*attempt)) {
                tokio::time::sleep(ASK_AGAIN.delay(attempt)).await;
                if let Ok(receipt) = self.post(key, body.clone()).await {
                    return Ok(receipt);
                }
            }
            Err(doubt)
        })))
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

/// The status alone decides, so a body that is cut off or no JSON is merely empty.
async fn answer(mut response: Response) -> Answer {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_ANSWER_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        bytes.extend_from_slice(&chunk);
    }
    serde_json::from_slice(&bytes).unwrap_or_default()
}

fn request_body(message: &Message) -> Result<Value, SendError> {
    // There is no envelope, so whoever has the mail already must be left out of the headers.
    let still_due = |list: &[Address]| {
        Vec::from_iter(
            list.iter()
                .filter(|address| message.recipients.contains(&address.email))
                .map(Address::to_string),
        )
    };
    if still_due(&message.to).is_empty() {
        return Err(SendError::new(
            SendErrorKind::Unsupported,
            "Resend needs a `to` recipient, and none is left",
        ));
    }
    let files = message.attachments.iter().map(|file| {
        without_blanks(json!({
            "filename": file.filename,
            "content": BASE64_STANDARD.encode(&file.bytes),
            "content_type": file.content_type,
            "content_id": file.content_id,
        }))
    });
    let headers = message.headers.iter().map(|(name, value)| (name.clone(), json!(value)));
    let message_id = ("Message-ID".to_owned(), json!(format!("<{}>", message.message_id)));
    Ok(without_blanks(json!({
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
    })))
}

fn without_blanks(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null() && !value.as_array().is_some_and(Vec::is_empty));
    }
    object
}

opaque_debug!(Resend);
