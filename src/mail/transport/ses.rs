//! Amazon SES's API, version 2: `SendEmail` with raw MIME.
//!
//! SES has no idempotency key, so a request whose answer is lost is never repeated.

use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::aws::AwsCredentials;
use super::credentials::CredentialCache;
use super::http::{HttpApi, NO_MAIL, receipt_id, refusal};
use super::identity::{IDENTITY, Named, named_in};
use super::{Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::common::failure;
use crate::common::http::HttpAnswer;
use crate::mail::Message;
use crate::{BoxError, Error, Result, limits};

const MAX_RECIPIENTS: usize = 50;
const ID_FIELD: &str = "MessageId";

/// Sends through the API of [Amazon SES](https://aws.amazon.com/ses/).
///
/// ```no_run
/// use relaybus::mail::transport::Ses;
///
/// let ses = Ses::with_default_credentials("eu-west-1")?.configuration_set("events")?;
/// # Ok::<(), relaybus::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Ses {
    api: HttpApi,
    region: String,
    credentials: CredentialCache<AwsCredentials>,
    configuration_set: Option<String>,
}

impl Ses {
    /// A transport to a region, such as `eu-west-1`.
    pub fn new(region: &str, credentials: AwsCredentials) -> Result<Self> {
        Self::fetching_credentials(region, move || std::future::ready(Ok(credentials.clone())))
    }

    /// Like [`new`](Self::new), with the credentials that AWS's own tools would find: in the
    /// environment, a profile, a web identity, or the role of the container or the instance. They
    /// are looked up when the first mail is sent.
    pub fn with_default_credentials(region: &str) -> Result<Self> {
        let name = checked_region(region)?;
        Self::fetching_credentials(region, move || AwsCredentials::of_default_chain(name.clone()))
    }

    /// Like [`new`](Self::new), with temporary credentials from a source of your own. `fetch` is
    /// called again five minutes before they [expire](AwsCredentials::expires_at), and after SES
    /// has refused them.
    pub fn fetching_credentials<Fut>(
        region: &str,
        fetch: impl Fn() -> Fut + Send + Sync + 'static,
    ) -> Result<Self>
    where
        Fut: Future<Output = Result<AwsCredentials, BoxError>> + Send + 'static,
    {
        let region = checked_region(region)?;
        let base = format!("https://email.{region}.amazonaws.com");
        let api = HttpApi::new(&base, "/v2/email/outbound-emails")?;
        Ok(Self { api, region, credentials: CredentialCache::new(fetch), configuration_set: None })
    }

    /// The configuration set that each mail is sent with. The default is the sending identity's.
    pub fn configuration_set(self, name: &str) -> Result<Self> {
        limits::check_name("configuration set", name.trim())?;
        Ok(Self { configuration_set: Some(name.trim().into()), ..self })
    }

    /// Talks to another server with the same API. Plain HTTP is allowed on loopback only.
    pub fn base_url(self, url: &str) -> Result<Self> {
        Ok(Self { api: self.api.at(url)?, ..self })
    }

    /// How long one request may take. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Result<Self> {
        Ok(Self { api: self.api.timeout(timeout)?, ..self })
    }

    async fn signed_headers(&self, body: &str) -> Result<HeaderMap, SendError> {
        self.credentials.discard_if(AwsCredentials::expires_soon).await;
        let signing =
            async { self.credentials.get().await?.sign("ses", &self.region, &self.api.url, body) };
        signing.await.map_err(|error| {
            let cause = failure::describe(&*error);
            SendError::new(SendErrorKind::Auth, format_args!("no AWS credentials: {cause}"))
        })
    }

    /// `Destination` is only the envelope, so all recipients go into `ToAddresses`, whichever
    /// header names them. SES replaces the Message-ID, so a tag identifies the job in SES's events.
    fn request_body(&self, message: &Message, recipients: &[String]) -> String {
        let mut body = json!({
            "Destination": { "ToAddresses": recipients },
            "Content": { "Raw": { "Data": BASE64_STANDARD.encode(message.to_7bit_mime()) } },
            "EmailTags": [{ "Name": "relaybus-job", "Value": message.job }],
        });
        if let Some(name) = &self.configuration_set {
            body["ConfigurationSetName"] = name.as_str().into();
        }
        body.to_string()
    }
}

#[async_trait]
impl Transport for Ses {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        if !message.recipients.iter().chain([&message.from.email]).all(|email| email.is_ascii()) {
            let problem = "SES takes no address whose local part is not ASCII";
            return Err(SendError::new(SendErrorKind::Unsupported, problem));
        }
        let (now, later) =
            message.recipients.split_at(message.recipients.len().min(MAX_RECIPIENTS));
        let body = self.request_body(message, now);
        let headers = self.signed_headers(&body).await?;
        Ok(Box::new(Request { ses: self, message, headers, body, later }))
    }

    async fn probe(&self) -> Result<(), SendError> {
        self.api.probe("SES", self.signed_headers(NO_MAIL).await?, ID_FIELD).await
    }
}

fn checked_region(region: &str) -> Result<String> {
    let region = region.trim().to_ascii_lowercase();
    let is_name = region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    if !is_name || !(1..=32).contains(&region.len()) {
        return Err(Error::invalid("AWS region", "write it like eu-west-1"));
    }
    Ok(region)
}

struct Request<'a> {
    ses: &'a Ses,
    message: &'a Message,
    headers: HeaderMap,
    body: String,
    /// The recipients that must wait for the next request.
    later: &'a [String],
}

#[async_trait]
impl Prepared for Request<'_> {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        let answer = self.ses.api.post(self.headers, self.body).await?;
        if let Some(id) = receipt_id(&answer, ID_FIELD) {
            let wait = SendError::new(SendErrorKind::TooManyRecipients, "SES takes 50 at a time");
            let refused = self.later.iter().map(|email| (email.clone(), wait.clone())).collect();
            return Ok(Receipt { refused, ..Receipt::new("ses").provider_id(id) });
        }
        let (name, text) = error_in(&answer);
        let kind = kind_of(answer.status, &name, &text, self.message);
        let mut error = refusal("SES", &answer, kind, format_args!("{name}: {text}"));
        if kind == Some(SendErrorKind::Temporary) {
            error = error.about_mail();
        }
        if error.kind == SendErrorKind::Auth {
            self.ses.credentials.discard_if(|_| true).await;
        }
        Err(error)
    }

    fn left_out(&self) -> Vec<String> {
        self.later.to_vec()
    }
}

/// An error's name and message. AWS may write the name as `namespace#Name:detail`.
fn error_in(answer: &HttpAnswer) -> (String, String) {
    let body: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let header = answer.headers.get("x-amzn-errortype").and_then(|value| value.to_str().ok());
    let name = header.or(body["__type"].as_str()).or(body["code"].as_str()).unwrap_or_default();
    let name = name.split(':').next().and_then(|name| name.rsplit('#').next());
    let message = body["message"].as_str().or(body["Message"].as_str());
    (name.unwrap_or_default().into(), message.unwrap_or_default().into())
}

/// Maps SES's name for an error to a kind. `Temporary` is returned only for a recipient that the
/// account's access policy does not allow.
fn kind_of(status: u16, name: &str, text: &str, message: &Message) -> Option<SendErrorKind> {
    let named = named_in(text, message);
    Some(match name.trim_end_matches("Exception") {
        "ServiceUnavailable" if status == 503 => SendErrorKind::Unreachable,
        "Throttling" if status == 503 => SendErrorKind::RateLimited,
        _ if !(400..500).contains(&status) => return None,
        // In the sandbox a recipient must be verified too, and is refused in the same words.
        "MessageRejected" if named == Named::Sender => SendErrorKind::Sender,
        "MessageRejected" | "BadRequest" if named == Named::Recipient => SendErrorKind::Rejected,
        "MailFromDomainNotVerified" => SendErrorKind::Sender,
        "AccessDenied" if text.contains(IDENTITY) => match named {
            Named::Recipient => SendErrorKind::Temporary,
            Named::Sender | Named::Nobody => SendErrorKind::Sender,
        },
        "AccessDenied"
        | "ExpiredToken"
        | "IncompleteSignature"
        | "InvalidClientTokenId"
        | "InvalidSignature"
        | "MissingAuthenticationToken"
        | "RequestExpired"
        | "UnrecognizedClient" => SendErrorKind::Auth,
        "AccountSuspended" | "SendingPaused" | "NotFound" => SendErrorKind::Configuration,
        "LimitExceeded" | "Throttling" | "TooManyRequests" => SendErrorKind::RateLimited,
        _ => return None,
    })
}

opaque_debug!(Ses);
