//! What this worker has found that it lacks: a key, a template, a hook, or a sender that the provider
//! takes.
//!
//! A job that needs such a thing moves to a lane of that need, and stays due. Other workers claim it
//! from there at once. This one passes over the lane, but for one probe now and then.
//!
//! A refusal may also shut a *gate* before its sender or its tenant. Their untried mail then waits in the
//! gate's lane, apart from the mail that was refused, so that it never queues for a probe behind that.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use sha2::{Digest, Sha256};

use super::unsent::{NextStep, Unsent};
use crate::Retry;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::Job;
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
    /// Whether it is a gate, whose jobs are untried.
    pub is_gate: bool,
    /// The gate that shuts when a job comes to have this need.
    pub gate: Option<Box<Need>>,
}

impl Need {
    pub fn of_worker(what: &str) -> Self {
        Self {
            tag: hex::encode(&Sha256::digest(what)[..8]),
            is_providers: false,
            is_gate: false,
            gate: None,
        }
    }

    fn of_provider(what: &str) -> Self {
        Self { is_providers: true, ..Self::of_worker(what) }
    }

    /// A transport that is down while others, which cannot carry the job, are up.
    pub fn transport() -> Self {
        Self::of_provider("transport")
    }

    pub fn sender(address: &str) -> Self {
        let gate = Some(Box::new(Self::sender_gate(address)));
        Self { gate, ..Self::of_provider(&format!("sender {}", address.to_lowercase())) }
    }

    /// Any other mail's success, which tells whether this one's failure is its own. Until then the
    /// job is *set aside*.
    pub fn evidence() -> Self {
        Self::of_provider("evidence")
    }

    /// The same for a job whose tenant's other mail is likely to fail too.
    pub fn evidence_about(tenant: Option<&str>) -> Self {
        Self { gate: tenant.map(Self::tenant_gate).map(Box::new), ..Self::evidence() }
    }

    /// The gates that a mail must pass.
    pub fn gates(sender: &str, tenant: Option<&str>) -> impl Iterator<Item = Self> + use<> {
        [Self::sender_gate(sender)].into_iter().chain(tenant.map(Self::tenant_gate))
    }

    fn sender_gate(address: &str) -> Self {
        Self::gate_of(&format!("sender {}", address.to_lowercase()))
    }

    fn tenant_gate(tenant: &str) -> Self {
        Self::gate_of(&format!("tenant {tenant}"))
    }

    fn gate_of(whom: &str) -> Self {
        Self { is_gate: true, ..Self::of_provider(&format!("gate of {whom}")) }
    }

    pub fn is_of(&self, job: &Job) -> bool {
        job.progress.need.as_ref() == Some(&self.tag)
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

    /// The same, unless it is time for a probe.
    pub fn bars(&self, need: &Need, now: Timestamp) -> Option<Unsent> {
        self.cause(&need.tag).filter(|_| self.circuit(&need.tag, now) != Circuit::ProbeDue)
    }

    /// Any job that finds it unmet while a probe is due counts as that probe.
    pub fn note_unmet(&self, need: &Need, unsent: &Unsent, backoff: Retry, now: Timestamp) {
        let tag = need.tag.as_str();
        let mut needs = lock(&self.0);
        if !needs.contains_key(tag) {
            needs.retain(|_, breaker| breaker.circuit(now - FORGET_AFTER) != Circuit::ProbeDue);
        }
        let breaker = needs.entry(tag.into()).or_insert_with(|| Breaker::new(backoff));
        let pass = breaker.admit(now).unwrap_or(Pass::Normal);
        let next = NextStep::Await(Need { gate: None, ..need.clone() });
        breaker.fail(pass, now, Unsent { next, ..unsent.clone() }, Duration::ZERO);
    }

    pub fn note_met(&self, tag: &str) {
        lock(&self.0).remove(tag);
    }
}
