//! What the transports for providers' HTTP APIs share. Each adds only its request, and what its refusals mean.

use std::fmt::Display;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Url};

use super::{SendError, SendErrorKind};
use crate::common::http::{self, HttpAnswer, NoAnswer};
use crate::{Error, Result, limits};

/// The body of a probe.
pub(super) const NO_MAIL: &str = "{}";

/// One URL that takes mail as JSON.
#[derive(Clone)]
pub(super) struct HttpApi {
    client: Client,
    path: &'static str,
    pub url: Url,
    timeout: Duration,
}

impl HttpApi {
    pub fn new(base: &str, path: &'static str) -> Result<Self> {
        let url = safe_url(base, path)?;
        Ok(Self {
            client: http::client_for(&url, &[])?,
            path,
            url,
            timeout: Duration::from_secs(30),
        })
    }

    pub fn at(self, base: &str) -> Result<Self> {
        let url = safe_url(base, self.path)?;
        Ok(Self { client: http::client_for(&url, &[])?, url, ..self })
    }

    pub fn timeout(self, timeout: Duration) -> Result<Self> {
        limits::check_wait("timeout", timeout)?;
        Ok(Self { timeout, ..self })
    }

    /// Sends one request, and never a second.
    pub async fn post(&self, headers: HeaderMap, body: String) -> Result<HttpAnswer, SendError> {
        let request = self.client.post(self.url.clone()).timeout(self.timeout).headers(headers);
        let request = request.header(CONTENT_TYPE, "application/json").body(body);
        http::send(request).await.map_err(|NoAnswer { was_sent, cause }| {
            let kind = if was_sent { SendErrorKind::Unknown } else { SendErrorKind::Unreachable };
            SendError::new(kind, cause)
        })
    }

    /// Posts a request that holds no mail. A healthy provider refuses it, so any clear answer
    /// counts as success. `id_field` is the field of a receipt that holds the mail's id.
    pub async fn probe(
        &self,
        provider: &str,
        headers: HeaderMap,
        id_field: &str,
    ) -> Result<(), SendError> {
        let answer = self.post(headers, NO_MAIL.into()).await?;
        let error = refusal(provider, &answer, None, "to a request without a mail");
        let is_clear =
            error.kind != SendErrorKind::Unknown || receipt_id(&answer, id_field).is_some();
        if is_clear { Ok(()) } else { Err(error) }
    }
}

/// The provider's id for the mail, if the answer says that it took one.
pub(super) fn receipt_id(answer: &HttpAnswer, field: &str) -> Option<String> {
    let body: serde_json::Value = serde_json::from_slice(&answer.body).ok()?;
    body[field].as_str().filter(|id| answer.is_success() && !id.is_empty()).map(Into::into)
}

fn safe_url(base: &str, path: &str) -> Result<Url> {
    let is_safe =
        |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && http::is_local(url));
    let url = Url::parse(&format!("{}{path}", base.trim().trim_end_matches('/'))).ok();
    url.filter(is_safe).ok_or_else(|| Error::invalid("base URL", "use https, or http on loopback"))
}

/// The error for an answer that is not a receipt. `kind` is what the provider's error body says, if
/// that was recognized. Otherwise the HTTP status decides, and the error is marked as unclear,
/// because the status may come from a proxy that refuses everything.
pub(super) fn refusal(
    provider: &str,
    answer: &HttpAnswer,
    kind: Option<SendErrorKind>,
    words: impl Display,
) -> SendError {
    let status = answer.status;
    let is_unclear = kind.is_none();
    let kind = kind.unwrap_or(match status {
        429 => SendErrorKind::RateLimited,
        401 => SendErrorKind::Auth,
        413 => SendErrorKind::Unsupported,
        408 => SendErrorKind::Temporary,
        // A blocked account, the wrong URL, or a proxy that wants a login.
        300..=399 | 402..=407 | 410 => SendErrorKind::Configuration,
        // The mail may have gone out. A 409 means that an earlier request has arrived. After a 5xx
        // the request broke off at an unknown point, and even a 503 may come from a gateway that
        // has forwarded it. A 2xx without the provider's id comes from some other server, which may
        // have forwarded the request too.
        ..300 | 409 | 500.. => SendErrorKind::Unknown,
        _ => SendErrorKind::Rejected,
    });
    let error = SendError::new(kind, format_args!("{provider} answered {status} {words}"));
    let error = SendError { is_unclear, ..error };
    answer.retry_after().into_iter().fold(error.status(status), SendError::retry_after)
}
