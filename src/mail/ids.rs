//! Job ids. The same key gives the same id, which is what makes a second enqueue a duplicate.

use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::common::clock::Timestamp;
use crate::mail::JobId;
use crate::mail::compose::{HandlerCall, QueueOptions};
use crate::mail::vault::joined;
use crate::{Error, Result, limits};

type IdFormat = Box<dyn Fn(&str) -> String + Send + Sync>;

#[derive(Default)]
pub(super) struct Ids {
    pub secret: Option<Hmac<Sha256>>,
    pub generate: Option<Box<dyn Fn() -> String + Send + Sync>>,
    pub format: Option<IdFormat>,
}

impl Ids {
    pub fn of(&self, queue: &str, mail: &QueueOptions) -> Result<JobId> {
        let id = match (&mail.key, &mail.origin) {
            (Some(key), _) => self.of_key(queue, mail.tenant.as_deref(), key)?,
            (
                None,
                Some(HandlerCall { subscriber, event_id, published_at, position, generation }),
            ) => {
                let place = format!("{}.{generation}.{position}", Timestamp::from(*published_at).0);
                self.derive(&["event", queue, subscriber, event_id, &place])?
            }
            (None, None) => self
                .generate
                .as_ref()
                .map_or_else(|| Uuid::now_v7().to_string(), |generate| generate()),
        };
        check_job_id(&id)?;
        Ok(id.into())
    }

    /// The id of the mail with this idempotency key.
    pub fn of_key(&self, queue: &str, tenant: Option<&str>, key: &str) -> Result<String> {
        self.derive(&["key", queue, tenant.unwrap_or_default(), key])
    }

    /// A value that is equal in two processes only if they derive the same ids from keys. It
    /// reveals no more about the secret than any job id does.
    pub fn fingerprint(&self) -> Result<String> {
        self.derive(&["fingerprint"])
    }

    pub fn is_default(&self) -> bool {
        self.secret.is_none() && self.format.is_none()
    }

    fn derive(&self, parts: &[&str]) -> Result<String> {
        let seed: [u8; 32] = match &self.secret {
            Some(secret) => {
                secret.clone().chain_update(joined(parts)).finalize().into_bytes().into()
            }
            None => Sha256::digest(joined(parts)).into(),
        };
        let Some(format) = &self.format else {
            return Ok(uuid::Builder::from_custom_bytes(std::array::from_fn(|at| seed[at]))
                .into_uuid()
                .to_string());
        };
        let hex = hex::encode(seed);
        let problem =
            "it gave two ids for one seed, which would send a mail twice; use the seed alone";
        Some(format(&hex))
            .filter(|id| *id == format(&hex))
            .ok_or_else(|| Error::invalid("id format", problem))
    }
}

/// A job id becomes part of the Message-ID, so it may hold only characters that are safe there.
pub(super) fn check_job_id(id: &str) -> Result<()> {
    limits::check_id("job id", id, limits::NAME_BYTES)?;
    if !id.bytes().all(|b| b.is_ascii_alphanumeric() || b"_-".contains(&b)) {
        return Err(Error::invalid(
            "job id",
            "it may hold only ASCII letters, digits, `_` and `-`",
        ));
    }
    Ok(())
}
