//! Shared code for sending HTTP requests. No error includes a URL, since a URL may hold a secret.

mod retry_after;

use std::net::IpAddr;
use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Certificate, Client, RequestBuilder, Url, redirect};

use crate::common::failure;
use crate::{Error, Result};

const CONNECT_WAIT: Duration = Duration::from_secs(10);
const MAX_BODY_BYTES: usize = 64 * 1024;

/// A client for one URL, which follows no redirect. It trusts `extra_roots` beside the system's certificates.
///
/// It uses the proxy that the environment names, unless the URL points to this machine. A proxy
/// would resolve `localhost` to its own host, and would see data that was meant to stay on this
/// one.
pub(crate) fn client_for(url: &Url, extra_roots: &[Certificate]) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("relaybus/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_WAIT);
    // With no TLS, no proxy and no redirect, the system's certificates would be read for nothing.
    let builder = match url.scheme() == "http" && is_local(url) {
        true => builder.tls_certs_only(extra_roots.to_vec()),
        false => builder.tls_certs_merge(extra_roots.to_vec()),
    };
    let builder = if is_local(url) { builder.no_proxy() } else { builder };
    builder.build().map_err(|error| Error::extension("HTTP client", error))
}

/// Whether a request to `url` stays on this machine. That includes `0.0.0.0`, which servers print
/// as their listening address.
pub(crate) fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse().map(|it: IpAddr| it.to_canonical());
    matches!(host, "localhost" | "localhost.")
        || address.is_ok_and(|it| it.is_loopback() || it.is_unspecified())
}

pub(crate) struct HttpAnswer {
    pub status: u16,
    pub headers: HeaderMap,
    /// As much of the body as arrived, up to about `MAX_BODY_BYTES`. Only the status decides the
    /// outcome, so a truncated body is not an error.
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

    /// How long the server has asked the client to wait before it retries.
    pub fn retry_after(&self) -> Option<Duration> {
        retry_after::read(self.status, &self.headers)
    }
}
