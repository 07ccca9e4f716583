//! An HTTP endpoint, and the requests that it gets.

use std::time::{Duration, SystemTime};

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Url};

use super::signature::{Signer, message_id};
use crate::common::http::{self, HttpAnswer, NoAnswer};
use crate::{Error, Result, limits};

const MAX_URL_BYTES: usize = 4096;

/// The prefixes of the header names that a user may not set, because they describe the body, the
/// connection or the signature. A header that begins with `ce-` would make a receiver look for the
/// event in the headers.
const OWN_HEADERS: [&str; 7] = [
    "ce-",
    "connection",
    "content-",
    "transfer-encoding",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
];

/// Where a [`Relay`](super::Relay) posts to. It follows no redirect.
///
/// Registering the relay fails if this has no [secret](Self::secret), or if it would send plain `http` to
/// another machine. [`allow_unsigned`](Self::allow_unsigned) and [`allow_http`](Self::allow_http) permit those.
#[derive(Clone)]
#[must_use]
pub struct Webhook {
    client: Client,
    url: Url,
    extra_roots: Vec<Certificate>,
    headers: HeaderMap,
    content_type: &'static str,
    signers: Vec<Signer>,
    allows_unsigned: bool,
    allows_http: bool,
}

impl Webhook {
    /// An endpoint at this `http` or `https` URL.
    pub fn new(url: &str) -> Result<Self> {
        limits::check_id("webhook URL", url, MAX_URL_BYTES)?;
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Error::invalid("webhook URL", "write it like https://example.com/events")
        })?;
        Ok(Self {
            client: http::client_for(&url, &[])?,
            url,
            extra_roots: Vec::new(),
            headers: HeaderMap::new(),
            content_type: "application/json",
            signers: Vec::new(),
            allows_unsigned: false,
            allows_http: false,
        })
    }

    /// Signs each request with a secret, which is `whsec_` and the base64 of at least 16 bytes. To
    /// rotate a secret, call this for both the old and the new one.
    pub fn secret(mut self, secret: &str) -> Result<Self> {
        self.signers.push(Signer::new(secret)?);
        Ok(self)
    }

    /// Posts without a signature if there is no secret. The endpoint then needs another way to tell who sent
    /// a request, such as a token in a [header](Self::header).
    pub fn allow_unsigned(self) -> Self {
        Self { allows_unsigned: true, ..self }
    }

    /// Permits plain `http` to another machine, for a network in which nobody else can read it.
    pub fn allow_http(self) -> Self {
        Self { allows_http: true, ..self }
    }

    /// Adds a header to each request, such as `Authorization`. No error or log repeats its value.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self> {
        let invalid = |problem: String| Error::invalid("webhook header", problem);
        let name = HeaderName::try_from(name.trim()).map_err(|_| {
            invalid(
                "its name is empty, or has a character that HTTP forbids, such as a space".into(),
            )
        })?;
        if OWN_HEADERS.iter().any(|own| name.as_str().starts_with(own)) {
            return Err(invalid(format!("`{name}` is left to the relay; drop it")));
        }
        if self.headers.contains_key(&name) {
            return Err(invalid(format!("`{name}` is given twice; keep one")));
        }
        let value = HeaderValue::try_from(value.trim()).ok().filter(|it| !it.is_empty());
        let mut value = value.ok_or_else(|| {
            invalid(format!("the value of `{name}` is empty, or has a control character"))
        })?;
        value.set_sensitive(true);
        self.headers.insert(name, value);
        let bytes =
            self.headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        limits::check_range("number of webhook headers", self.headers.len(), 1..=limits::HEADERS)?;
        limits::check_range("size of the webhook headers", bytes, 1..=limits::HEADER_BYTES)?;
        Ok(self)
    }

    /// Trusts the certificates in this PEM text beside the system's, such as that of a private CA.
    pub fn ca(mut self, pem: &str) -> Result<Self> {
        let invalid = |problem| Error::invalid("webhook CA", problem);
        if self.url.scheme() != "https" {
            return Err(invalid("the URL is plain http, which checks no certificate; use https"));
        }
        let unreadable =
            || invalid("it is no PEM certificate, which begins with -----BEGIN CERTIFICATE-----");
        let roots = Certificate::from_pem_bundle(pem.as_bytes()).ok().filter(|it| !it.is_empty());
        self.extra_roots.extend(roots.ok_or_else(unreadable)?);
        self.client = http::client_for(&self.url, &self.extra_roots).map_err(|_| unreadable())?;
        Ok(self)
    }

    /// Sends the same body as `application/cloudevents+json`, which the CloudEvents SDKs ask for. The default is
    /// `application/json`, which web frameworks read without being told to.
    pub fn cloudevents_content_type(self) -> Self {
        Self { content_type: "application/cloudevents+json; charset=utf-8", ..self }
    }

    /// Refuses settings that would let others forge or read the requests, unless the user has
    /// explicitly allowed them.
    pub(super) fn check(&self) -> Result<()> {
        if self.url.scheme() == "http" && !http::is_local(&self.url) && !self.allows_http {
            let problem = "plain http to another machine shows each event to the network; use https, \
                           or permit it with `allow_http` or --allow-http";
            return Err(Error::invalid("webhook URL", problem));
        }
        if self.signers.is_empty() && !self.allows_unsigned {
            let problem = "there is none, so anybody could forge a request; give one with `secret` or \
                           in RELAYBUS_WEBHOOK_SECRET, or do without it with `allow_unsigned` or \
                           --allow-unsigned";
            return Err(Error::invalid("webhook secret", problem));
        }
        Ok(())
    }

    pub(super) async fn post(
        &self,
        event_id: &str,
        body: String,
        limit: Duration,
    ) -> Result<HttpAnswer, NoAnswer> {
        let id = message_id(event_id);
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let mut request = (self.client.post(self.url.clone()).timeout(limit))
            .headers(self.headers.clone())
            .header(CONTENT_TYPE, self.content_type)
            .header("webhook-id", &id)
            .header("webhook-timestamp", seconds);
        if !self.signers.is_empty() {
            let signatures =
                Vec::from_iter(self.signers.iter().map(|it| it.sign(&id, seconds, &body)));
            request = request.header("webhook-signature", signatures.join(" "));
        }
        http::send(request.body(body)).await
    }
}

opaque_debug!(Webhook);
