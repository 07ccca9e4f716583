//! Sealing a job's data.

use aes_gcm::aead::{Aead, Generate, KeyInit, Payload};
use aes_gcm::{Aes256Gcm, Nonce};
use async_trait::async_trait;

use super::JobId;
use crate::{BoxError, Error, Result};

const NONCE_BYTES: usize = 12;

/// Seals a job's data before it is stored, and opens it for the worker.
///
/// A [bus](crate::MongoEventStore::codec) can use a codec too. In place of a job's id, the bus
/// passes a text that identifies what is sealed.
#[async_trait]
pub trait Codec: Send + Sync + 'static {
    /// Seals `plain`. Bind the result to `job`, so that it does not open as another job's.
    async fn seal(&self, job: &JobId, plain: &[u8]) -> Result<Vec<u8>, CodecError>;

    /// Opens what [`seal`](Self::seal) made.
    async fn open(&self, job: &JobId, sealed: &[u8]) -> Result<Vec<u8>, CodecError>;
}

/// Why a codec failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CodecError {
    /// It may work later, as when a key is out of reach. The job waits, with no attempt spent,
    /// for a worker that can open it.
    #[error("{0}")]
    Unavailable(BoxError),
    /// It will never work. The job fails.
    #[error("{0}")]
    Invalid(BoxError),
}

/// AES-256-GCM with a random nonce. Rotate a key before it has sealed a billion mails or events.
#[derive(Clone)]
pub struct AesGcm {
    /// The first key seals. Every key is tried for opening.
    keys: Vec<Aes256Gcm>,
}

impl AesGcm {
    /// Seals and opens with `key`, which has 32 random bytes.
    pub fn new(key: &[u8]) -> Result<Self> {
        Self { keys: Vec::new() }.or_open_with(key)
    }

    /// Adds a key that is used only for opening. To rotate keys, first give every process the new
    /// key here. Then swap the two keys. Drop the old key 30 days after the last job that it sealed
    /// has finished, and no sooner than that job is purged.
    pub fn or_open_with(mut self, key: &[u8]) -> Result<Self> {
        let wrong_length =
            |_| Error::invalid("sealing key", format!("it has {} bytes; use 32", key.len()));
        self.keys.push(Aes256Gcm::new_from_slice(key).map_err(wrong_length)?);
        Ok(self)
    }
}

#[async_trait]
impl Codec for AesGcm {
    async fn seal(&self, job: &JobId, plain: &[u8]) -> Result<Vec<u8>, CodecError> {
        let nonce = Nonce::try_generate()
            .map_err(|error| CodecError::Unavailable(error.to_string().into()))?;
        let sealed =
            self.keys[0].encrypt(&nonce, Payload { msg: plain, aad: job.as_str().as_bytes() });
        let sealed =
            sealed.map_err(|_| CodecError::Invalid("the data is too long to seal".into()))?;
        Ok([&nonce[..], &sealed].concat())
    }

    async fn open(&self, job: &JobId, sealed: &[u8]) -> Result<Vec<u8>, CodecError> {
        let (nonce, msg) = (sealed.split_first_chunk::<NONCE_BYTES>())
            .ok_or_else(|| CodecError::Invalid("the sealed data is cut short".into()))?;
        let open = |key: &Aes256Gcm| {
            key.decrypt(&(*nonce).into(), Payload { msg, aad: job.as_str().as_bytes() }).ok()
        };
        // A missing key cannot be told from tampered data. Assume a missing key, which an operator
        // can fix, so that the job waits and does not fail.
        let problem = "none of the sealing keys opens it; add the key that sealed it";
        self.keys.iter().find_map(open).ok_or_else(|| CodecError::Unavailable(problem.into()))
    }
}

opaque_debug!(AesGcm);
