//! An HTTP endpoint, and the requests that it gets.

use std::time::{Duration, SystemTime};

use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Url};

use super::signature::{Signer, message_id};
use crate::common::http::{self, HttpAnswer, NoAnswer};
use crate::{Error, Result};

const MAX_URL_BYTES: usize = 4096;

/// Where a [`Relay`](super::Relay) posts to. It follows no redirect.
#[derive(Clone)]
#[must_use]
pub struct Webhook {
    client: Client,
    url: Url,
    signers: Vec<Signer>,
}

impl Webhook {
    /// An endpoint at this `http` or `https` URL.
    pub fn new(url: &str) -> Result<Self> {
        crate::limits::check_id("webhook URL", url, MAX_URL_BYTES)?;
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| {
            Error::invalid("webhook URL", "write it like https://example.com/events")
        })?;
        Ok(Self { client: http::client()?, url, signers: Vec::new() })
    }

    /// Signs each request with a secret, which is `whsec_` and base64. To rotate one, call this for both.
    pub fn secret(mut self, secret: &str) -> Result<Self> {
        self.signers.push(Signer::new(secret)?);
        Ok(self)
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
            .header(CONTENT_TYPE, "application/cloudevents+json; charset=utf-8")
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
