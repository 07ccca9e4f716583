//! What everything that sends over HTTP shares. No error repeats a URL, which may hold a secret.

use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, redirect};

use crate::common::failure;
use crate::{Error, Result, limits};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const MAX_BODY_BYTES: usize = 64 * 1024;

/// A client that follows no redirect.
pub(crate) fn client() -> Result<Client> {
    Client::builder()
        .user_agent(concat!("relaybus/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_WAIT)
        .build()
        .map_err(|error| Error::extension("HTTP client", error))
}

pub(crate) struct HttpAnswer {
    pub status: u16,
    pub headers: HeaderMap,
    /// As much as arrived, up to a limit. The status alone decides, so one that is cut off is merely short.
    pub body: Vec<u8>,
}

pub(crate) struct NoAnswer {
    /// Whether the request may have arrived.
    pub was_sent: bool,
    pub cause: String,
}

pub(crate) async fn send(request: RequestBuilder) -> Result<HttpAnswer, NoAnswer> {
    let mut response = request.send().await.map_err(|error| NoAnswer {
        was_sent: !error.is_connect() && !error.is_builder(),
        cause: failure::describe(&error.without_url()),
    })?;
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    let headers = std::mem::take(response.headers_mut());
    Ok(HttpAnswer { status: response.status().as_u16(), headers, body })
}

impl HttpAnswer {
    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// The header holds seconds or a date.
    pub fn retry_after(&self) -> Option<Duration> {
        let text = self.headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
        let wait = match text.parse() {
            Ok(seconds) => Duration::from_secs(seconds),
            Err(_) => {
                httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok()?
            }
        };
        Some(wait.min(limits::WAIT))
    }
}
