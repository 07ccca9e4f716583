//! The *needs* that a worker may be unable to meet: a key, a template, a hook, or a sender that the
//! provider accepts.
//!
//! A job with an unmet need moves to a separate lane for that need, and stays due. Other workers
//! can claim it from there at once. This worker skips the lane, except for an occasional probe.
//!
//! A refusal may also shut a *gate*: a need that holds back the untried mail of the refused mail's
//! sender or tenant. That mail waits in the gate's own lane, so that it does not have to queue for
//! a probe behind the mail that was already refused.

use sha2::{Digest, Sha256};

use crate::mail::Job;

/// Something that a job needs of its worker.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Need {
    /// Identifies the need. It is a hash, because it is stored in clear and the need may name an
    /// address.
    pub tag: String,
    /// Whether the need depends on the provider and not on this worker's setup, and so may be met
    /// at any moment.
    pub is_providers: bool,
    /// Whether it is a gate. The jobs that wait at a gate have not been offered to the provider.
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

    /// The need of a job whose transport is down, while the transports that are up cannot carry the
    /// job.
    pub fn transport() -> Self {
        Self::of_provider("transport")
    }

    pub fn sender(address: &str) -> Self {
        let gate = Some(Box::new(Self::sender_gate(address)));
        Self { gate, ..Self::of_provider(&format!("sender {}", address.to_lowercase())) }
    }

    /// The need for any other mail to get through, which shows whether this mail's failure is its
    /// own or an outage. A job with this need is called *set aside*.
    pub fn evidence() -> Self {
        Self::of_provider("evidence")
    }

    /// Like [`Self::evidence`], but it also shuts the tenant's gate, because the tenant's other
    /// mail is likely to fail too.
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
