//! How a letter goes into a job and comes out again: hashed, sealed and signed.
//!
//! The digest of a sealed job is sealed too. In clear, it would let anyone who reads the store try
//! out all the values of a six-digit code.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::{Codec, CodecError, Job, JobId, Letter, Signature, codes};
use crate::common::clock::Timestamp;
use crate::common::failure;
use crate::{Error, Result, limits};

/// The version of the data that this release writes, and the latest that it reads.
pub(super) const VERSION: u32 = 1;

const MIN_SECRET_BYTES: usize = 32;

/// A key that signs jobs, so that being able to write to the store is not enough to send mail.
#[derive(Clone)]
pub struct SigningKey {
    id: String,
    mac: Hmac<Sha256>,
}

impl SigningKey {
    /// `id` is stored with each job. `secret` has at least 32 random bytes.
    pub fn new(id: impl Into<String>, secret: &[u8]) -> Result<Self> {
        let id = id.into();
        limits::check_name("signing key id", &id)?;
        Ok(Self { id, mac: keyed("signing key", secret)? })
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    /// A value that is equal for two keys only if they have the same secret. Its input differs from
    /// that of every job, so it cannot serve as a job's signature.
    pub(super) fn fingerprint(&self) -> String {
        let mac = self.mac.clone().chain_update(joined(&["fingerprint"]));
        hex::encode(&mac.finalize().into_bytes()[..16])
    }

    /// The MAC of a job. It covers every field that decides what is sent, under which id, and until
    /// when.
    fn over(&self, job: &Job) -> Hmac<Sha256> {
        let millis = |time| Timestamp::from(time).0.to_string();
        let mut mac = self.mac.clone();
        mac.update(&joined(&[
            "job",
            &job.version.to_string(),
            job.id.as_str(),
            &job.queue,
            job.tenant.as_deref().unwrap_or_default(),
            &millis(job.scheduled_at),
            &job.expires_at.map(millis).unwrap_or_default(),
            if job.sealed { "sealed" } else { "clear" },
            &job.digest,
            job.data.as_deref().unwrap_or_default(),
        ]));
        mac
    }
}

opaque_debug!(SigningKey);

pub(super) fn keyed(what: &'static str, secret: &[u8]) -> Result<Hmac<Sha256>> {
    let mac = Hmac::new_from_slice(secret).ok().filter(|_| secret.len() >= MIN_SECRET_BYTES);
    let problem = || format!("it has {} bytes; use at least {MIN_SECRET_BYTES}", secret.len());
    mac.ok_or_else(|| Error::invalid(what, problem()))
}

/// Joins the parts with a length prefix before each, so that no two lists give the same bytes.
pub(super) fn joined(parts: &[&str]) -> Vec<u8> {
    let with_length = |part: &&str| [&(part.len() as u64).to_be_bytes(), part.as_bytes()].concat();
    parts.iter().flat_map(with_length).collect()
}

pub(super) fn digest_of(json: &str) -> String {
    BASE64_STANDARD.encode(Sha256::digest(json))
}

/// Why a job gave no letter.
pub(super) enum OpenError {
    /// Another worker may be able to open the job, or this one later. `need` names what is missing,
    /// and is equal for all jobs that lack that thing.
    NotHere {
        need: String,
        code: &'static str,
        why: String,
    },
    Never(&'static str, String),
}

impl OpenError {
    fn not_here(need: impl Into<String>, code: &'static str, why: impl Into<String>) -> Self {
        Self::NotHere { need: need.into(), code, why: why.into() }
    }
}

#[derive(Clone, Default)]
pub(super) struct Vault {
    /// The first key signs. Every key is accepted for verifying.
    pub signing_keys: Vec<SigningKey>,
    pub codec: Option<Arc<dyn Codec>>,
}

impl Vault {
    /// Seals and signs a job whose digest and data are in clear.
    pub async fn lock(&self, mut job: Job) -> Result<Job> {
        if let Some(codec) = &self.codec {
            job.sealed = true;
            for text in job.data.iter_mut().chain([&mut job.digest]) {
                let sealed = codec.seal(&job.id, text.as_bytes()).await;
                *text = BASE64_STANDARD
                    .encode(sealed.map_err(|error| Error::extension("codec", error))?);
            }
        }
        job.signature = self.signing_keys.first().map(|key| Signature {
            key_id: key.id.clone(),
            mac: BASE64_STANDARD.encode(key.over(&job).finalize().into_bytes()),
        });
        Ok(job)
    }

    pub async fn unlock(&self, job: &Job) -> Result<Letter, OpenError> {
        if job.version > VERSION {
            let problem =
                format!("it has version {}, and this worker reads up to {VERSION}", job.version);
            return Err(OpenError::not_here(
                format!("version {}", job.version),
                codes::UNSUPPORTED_VERSION,
                problem,
            ));
        }
        let invalid = |problem: String| OpenError::Never(codes::INVALID_JOB, problem);
        job.unreadable.clone().map_or(Ok(()), |problem| Err(invalid(problem)))?;
        let data = job
            .data
            .as_ref()
            .ok_or_else(|| invalid("its data is missing, or the job is mangled".into()))?;
        self.verify(job)?;
        let json = self.open(job, data).await?;
        if digest_of(&json) != self.open(job, &job.digest).await? {
            return Err(OpenError::Never(
                codes::HASH_MISMATCH,
                "its data was changed in the store".into(),
            ));
        }
        // The parser's own text would quote the data.
        let letter: Letter = serde_json::from_str(&json).map_err(|error| {
            if error.is_data() && json.starts_with('{') {
                // The data is a JSON object and matches its digest, so it is not corrupt. A later
                // release must have written it.
                OpenError::not_here(
                    "later release",
                    codes::UNSUPPORTED_VERSION,
                    "it has a field or a value that this worker does not know",
                )
            } else {
                invalid(format!("its data is no mail, from byte {}", error.column()))
            }
        })?;
        letter.check().map_err(|error| invalid(error.to_string()))?;
        Ok(letter)
    }

    /// A job's digest or data, in clear.
    pub async fn open(&self, job: &Job, stored: &str) -> Result<String, OpenError> {
        match (&self.codec, job.sealed) {
            (_, false) => Ok(stored.into()),
            (Some(codec), true) => {
                unseal(&**codec, &job.id, stored).await.map_err(|error| match error {
                    CodecError::Unavailable(error) => OpenError::not_here(
                        "sealing key",
                        codes::CODEC_FAILED,
                        failure::describe(&*error),
                    ),
                    CodecError::Invalid(error) => {
                        OpenError::Never(codes::CODEC_FAILED, failure::describe(&*error))
                    }
                })
            }
            (None, true) => Err(OpenError::not_here(
                "codec",
                codes::CODEC_MISSING,
                "it is sealed, and this process has no codec",
            )),
        }
    }

    /// Checks the job's signature. Only a signature that fails under a known key proves a forgery,
    /// and fails the job. A job that is unsigned, or signed with an unknown key, waits: its
    /// producer may be ahead of this worker in a key rollout, or behind it.
    fn verify(&self, job: &Job) -> Result<(), OpenError> {
        if self.signing_keys.is_empty() {
            return Ok(());
        }
        let Some(Signature { key_id, mac }) = &job.signature else {
            let why = "it is not signed, so only a worker without signing keys sends it";
            return Err(OpenError::not_here("no signing key", codes::SIGNING_KEY_MISSING, why));
        };
        let Some(key) = self.signing_keys.iter().find(|key| key.id == *key_id) else {
            let why = format!("the worker lacks the signing key `{key_id:.128}`");
            return Err(OpenError::not_here(
                format!("signing key {key_id}"),
                codes::SIGNING_KEY_MISSING,
                why,
            ));
        };
        let mac = BASE64_STANDARD.decode(mac).unwrap_or_default();
        key.over(job).verify_slice(&mac).map_err(|_| {
            OpenError::Never(
                codes::SIGNATURE_INVALID,
                format!("the key `{key_id}` did not sign it as it is"),
            )
        })
    }
}

async fn unseal(codec: &dyn Codec, job: &JobId, stored: &str) -> Result<String, CodecError> {
    let garbled = || CodecError::Invalid("the sealed data is garbled".into());
    let sealed = BASE64_STANDARD.decode(stored).map_err(|_| garbled())?;
    String::from_utf8(codec.open(job, &sealed).await?).map_err(|_| garbled())
}
