//! AWS credentials, and signing a request with them.

use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};

use crate::{BoxError, Error, Result};

/// Credentials are fetched anew this long before they expire.
const RENEWAL_MARGIN: Duration = Duration::from_secs(300);

/// An AWS access key.
#[derive(Clone)]
#[must_use]
pub struct AwsCredentials {
    key_id: String,
    secret: String,
    session_token: Option<String>,
    expires_at: Option<SystemTime>,
}

impl AwsCredentials {
    /// An access key's id and its secret.
    pub fn new(key_id: &str, secret: &str) -> Self {
        let (key_id, secret) = (key_id.trim().into(), secret.trim().into());
        Self { key_id, secret, session_token: None, expires_at: None }
    }

    /// From `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY` and perhaps `AWS_SESSION_TOKEN`. It reads no
    /// file, and asks no metadata service.
    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
        let required = |name| {
            variable(name).ok_or_else(|| Error::invalid(name, "it is not set, and SES needs it"))
        };
        let key = Self::new(&required("AWS_ACCESS_KEY_ID")?, &required("AWS_SECRET_ACCESS_KEY")?);
        Ok(variable("AWS_SESSION_TOKEN").as_deref().into_iter().fold(key, Self::session_token))
    }

    /// Looks up credentials in AWS's default provider chain. The chain is built anew each time,
    /// because it caches the profile file and would miss a change to it.
    pub(super) async fn of_default_chain(region: String) -> Result<Self, BoxError> {
        let chain = DefaultCredentialsChain::builder().region(Region::new(region)).build().await;
        let found = chain.provide_credentials().await?;
        let key = Self::new(found.access_key_id(), found.secret_access_key());
        let key = found.session_token().into_iter().fold(key, Self::session_token);
        Ok(Self { expires_at: found.expiry(), ..key })
    }

    /// Adds the token of temporary credentials.
    pub fn session_token(self, token: &str) -> Self {
        Self { session_token: Some(token.trim().into()), ..self }
    }

    /// Says when temporary credentials end, so that new ones are fetched in time.
    pub fn expires_at(self, time: SystemTime) -> Self {
        Self { expires_at: Some(time), ..self }
    }

    pub(super) fn expires_soon(&self) -> bool {
        self.expires_at.is_some_and(|end| end <= SystemTime::now() + RENEWAL_MARGIN)
    }

    /// The headers that sign a POST of `body`.
    pub(super) fn sign(
        self,
        service: &str,
        region: &str,
        url: &Url,
        body: &str,
    ) -> Result<HeaderMap, BoxError> {
        let identity =
            Credentials::new(self.key_id, self.secret, self.session_token, None, "relaybus").into();
        let parameters = SigningParams::builder().identity(&identity).region(region).name(service);
        let parameters = parameters.time(SystemTime::now()).settings(SigningSettings::default());
        let body = SignableBody::Bytes(body.as_bytes());
        let request = SignableRequest::new("POST", url.as_str(), std::iter::empty(), body)?;
        let (instructions, _) = sign(request, &parameters.build()?.into())?.into_parts();
        let header = |(name, value): (&str, &str)| {
            let mut value = HeaderValue::try_from(value)?;
            value.set_sensitive(true);
            Ok((HeaderName::try_from(name)?, value))
        };
        instructions.headers().map(header).collect()
    }
}

opaque_debug!(AwsCredentials);
