//! Signatures in the format of [Standard Webhooks](https://www.standardwebhooks.com), version 1.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use crate::{Error, Result, limits};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A shorter key could be found by brute force from a single signed request.
const MIN_KEY_BYTES: usize = 16;

#[derive(Clone)]
pub(super) struct Signer(Hmac<Sha256>);

impl Signer {
    pub fn new(secret: &str) -> Result<Self> {
        let secret = secret.trim();
        limits::check_id("webhook secret", secret, limits::ID_BYTES)?;
        let key = BASE64.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok();
        let key = key.filter(|key| key.len() >= MIN_KEY_BYTES);
        key.and_then(|key| Hmac::new_from_slice(&key).ok()).map(Self).ok_or_else(|| {
            let problem = format!(
                "write `whsec_` and the base64 of at least {MIN_KEY_BYTES} bytes, such as that of \
                 `openssl rand -base64 32`"
            );
            Error::invalid("webhook secret", problem)
        })
    }

    pub fn sign(&self, id: &str, seconds: u64, body: &str) -> String {
        let mac = self.0.clone().chain_update(format!("{id}.{seconds}.")).chain_update(body);
        format!("v1,{}", BASE64.encode(mac.finalize().into_bytes()))
    }
}

/// The value of the `webhook-id` header. It is the event's id if that has only letters, digits, `-`
/// and `_`, and otherwise a hash of the id. A dot would be ambiguous in the signed text, and some
/// other characters are not allowed in a header.
pub(super) fn message_id(event_id: &str) -> String {
    if event_id.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b)) {
        return event_id.into();
    }
    format!("sha256:{}", hex::encode(Sha256::digest(event_id)))
}
