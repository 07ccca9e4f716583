//! What this worker has found that it lacks: a key, a template, a hook, or a sender that the provider
//! takes.
//!
//! A job that needs such a thing moves to a lane of that need, and stays due. Other workers claim it
//! from there at once. This one passes over the lane, but for one probe now and then.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::unsent::Unsent;
use crate::Retry;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::worker::{Breaker, Circuit, Pass};

/// A need whose probe has been due for this long has no jobs left.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// Something that a job needs of its worker.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Need {
    /// Stored in clear, so it is a hash.
    pub tag: String,
    /// Whether it lies with the provider, and so may be met at any moment.
    pub is_providers: bool,
}

impl Need {
    pub fn of_worker(what: &str) -> Self {
        Self { tag: hex::encode(&Sha256::digest(what)[..8]), is_providers: false }
    }

    /// A transport that is down while others, which cannot carry the job, are up.
    pub fn transport() -> Self {
        Self { is_providers: true, ..Self::of_worker("transport") }
    }

    pub fn sender(address: &str) -> Self {
        Self {
            is_providers: true,
            ..Self::of_worker(&format!("sender {}", address.to_lowercase()))
        }
    }
}

#[derive(Default)]
pub(super) struct Needs(Mutex<HashMap<String, Breaker<Unsent>>>);

impl Needs {
    pub fn circuit(&self, tag: &str, now: Timestamp) -> Circuit {
        lock(&self.0).get(tag).map_or(Circuit::Closed, |breaker| breaker.circuit(now))
    }

    /// How the last job with this need failed, if it is still unmet.
    pub fn cause(&self, tag: &str) -> Option<Unsent> {
        Some(lock(&self.0).get(tag)?.outage()?.1.clone())
    }

    pub fn note_unmet(
        &self,
        tag: &str,
        unsent: &Unsent,
        pass: Pass,
        backoff: Retry,
        now: Timestamp,
    ) {
        let mut needs = lock(&self.0);
        if !needs.contains_key(tag) {
            needs.retain(|_, breaker| breaker.circuit(now - FORGET_AFTER) != Circuit::ProbeDue);
        }
        let breaker = needs.entry(tag.into()).or_insert_with(|| Breaker::new(backoff));
        breaker.fail(pass, now, unsent.clone(), Duration::ZERO);
    }

    pub fn note_met(&self, tag: &str) {
        lock(&self.0).remove(tag);
    }
}
