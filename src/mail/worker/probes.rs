//! Which mail this worker holds back, and when it lets one job through as a probe. Each
//! [need](super::needs) that the worker has found it cannot meet has a circuit breaker.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::needs::Need;
use super::unsent::{NextStep, Unsent};
use crate::Retry;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::store::Lane;
use crate::mail::transport::{QUICK_PROBE, probe_backoff};
use crate::mail::{Job, codes};
use crate::worker::{Breaker, Circuit, Pass};

/// If a need's probe has been due for this long, no job has that need any more, and its breaker is
/// dropped.
const FORGET_AFTER: Duration = Duration::from_secs(3600);

/// The right to hold the worker's one probe: a job that is claimed to see whether a fault has ended.
pub(super) type Probe = OwnedSemaphorePermit;

#[derive(Default)]
pub(super) struct OpenLanes {
    pub lanes: Vec<Lane>,
    /// If this is present, the claim is a probe and takes only one job.
    pub probe: Option<Probe>,
    /// When the next probe is due.
    pub again_at: Option<Timestamp>,
}

pub(super) struct Probes {
    /// The breaker of each unmet need, by the need's tag.
    unmet: Mutex<HashMap<String, Breaker<Unsent>>>,
    /// One permit, for the job that is claimed as a probe.
    permit: Arc<Semaphore>,
    /// Whether the store has a lane for each need.
    has_lanes: bool,
    operator_delay: Duration,
}

impl Probes {
    pub fn new(has_lanes: bool, operator_delay: Duration) -> Self {
        let permit = Arc::new(Semaphore::new(1));
        Self { unmet: Mutex::default(), permit, has_lanes, operator_delay }
    }

    /// Chooses the lanes that a claim may take from, and whether the claim is a probe. `transport`
    /// must be `Closed` or `ProbeDue`.
    pub fn open_lanes(&self, due: Vec<Lane>, transport: Circuit, now: Timestamp) -> OpenLanes {
        let mut open = Vec::new();
        let mut to_probe = Vec::new();
        let mut waits = Vec::new();
        for lane in due {
            match lane.need.as_ref().map_or(Circuit::Closed, |need| self.circuit(need, now)) {
                Circuit::Closed => open.push(lane),
                Circuit::ProbeDue => to_probe.push(lane),
                Circuit::Waiting(until) => waits.push(until),
                Circuit::Probing => {}
            }
        }
        let is_up = transport == Circuit::Closed;
        let wants_probe = !is_up || !to_probe.is_empty();
        let probe = wants_probe.then(|| self.permit.clone().try_acquire_owned().ok()).flatten();
        let lanes = match probe {
            // Probe a transport with mail that has no unmet need. Other mail might fail for its own
            // reasons, and so hide that the transport is back.
            Some(_) if !is_up && !open.is_empty() => open,
            Some(_) => to_probe,
            None if is_up => open,
            None => return OpenLanes::default(),
        };
        OpenLanes { lanes, probe, again_at: waits.into_iter().min() }
    }

    /// Holds back a mail that the provider is likely to refuse, unless a probe is due. That is a
    /// mail which was refused before and whose need is still unmet, or any other mail whose
    /// sender's or tenant's gate is shut (see [`super::needs`]).
    pub fn check_needs(&self, job: &Job, sender: &str, now: Timestamp) -> Result<(), Unsent> {
        let blocking_cause = |need: Need| self.blocking_cause(&need, now);
        let own = [Need::evidence(), Need::sender(sender)].into_iter().find(|it| it.is_of(job));
        let cause = match own {
            Some(need) => blocking_cause(need),
            None => Need::gates(sender, job.tenant.as_deref()).find_map(blocking_cause),
        };
        cause.map_or(Ok(()), Err)
    }

    /// Opens and closes breakers by how an attempt at `job` has ended.
    pub fn note_needs(&self, job: &Job, unsent: Option<&Unsent>, now: Timestamp) {
        if unsent.is_some_and(|unsent| unsent.code == codes::EXPIRED) {
            return;
        }
        let mut unmet = Vec::new();
        if let Some(unsent @ Unsent { next: NextStep::Await(need), .. }) = unsent {
            unmet.push(need);
            // Shut the gate only when the job first gets this need. A repeated refusal says nothing
            // new about the mails that have not been tried.
            unmet.extend(need.gate.as_deref().filter(|_| !need.is_of(job)));
            // If the store has no lanes by need, the worker cannot skip the jobs that have one, so
            // each job is tried by itself. Only `Need::evidence` still gets a breaker, so that all
            // the jobs that are set aside share one probe.
            unmet.retain(|need| self.has_lanes || need.tag == Need::evidence().tag);
            for need in &unmet {
                self.note_unmet(need, unsent, now);
            }
        }
        if let Some(earlier) = &job.progress.need
            && !unmet.iter().any(|need| need.is_of(job))
        {
            self.note_met(earlier);
        }
    }

    /// How long to delay a job whose need this worker cannot meet. With lanes by need there is no
    /// delay, because the worker skips the lane. Without them the job must be delayed, but not for
    /// so long that it expires before another worker has tried it.
    pub fn wait_for(&self, need: &Need, job: &Job, now: Timestamp) -> Duration {
        if self.has_lanes {
            return Duration::ZERO;
        }
        let left =
            job.expires_at.map_or(Duration::MAX, |expiry| Timestamp::from(expiry).since(now));
        let longest = if need.tag == Need::evidence().tag {
            self.backoff_for(need).delay(u32::MAX)
        } else {
            self.operator_delay
        };
        longest.min((left / 8).max(Duration::from_secs(1)))
    }

    fn backoff_for(&self, need: &Need) -> Retry {
        let longest = self.operator_delay;
        if need.is_gate {
            return Retry::fixed(QUICK_PROBE);
        }
        if need.is_providers {
            return probe_backoff(longest);
        }
        Retry::exponential(Duration::from_secs(30).min(longest), longest)
    }

    fn circuit(&self, tag: &str, now: Timestamp) -> Circuit {
        lock(&self.unmet).get(tag).map_or(Circuit::Closed, |breaker| breaker.circuit(now))
    }

    /// How the last job with this need failed, if the need is still unmet.
    pub fn cause(&self, tag: &str) -> Option<Unsent> {
        Some(lock(&self.unmet).get(tag)?.outage()?.1.clone())
    }

    /// Like [`Self::cause`], but `None` while a probe is due, so that a job can go through as the
    /// probe.
    fn blocking_cause(&self, need: &Need, now: Timestamp) -> Option<Unsent> {
        self.cause(&need.tag).filter(|_| self.circuit(&need.tag, now) != Circuit::ProbeDue)
    }

    /// Opens the need's breaker, or keeps it open. If a probe was due, this failure counts as the
    /// probe's, whether or not the job was claimed as one.
    fn note_unmet(&self, need: &Need, unsent: &Unsent, now: Timestamp) {
        let tag = need.tag.as_str();
        let mut needs = lock(&self.unmet);
        if !needs.contains_key(tag) {
            needs.retain(|_, breaker| breaker.circuit(now - FORGET_AFTER) != Circuit::ProbeDue);
        }
        let breaker =
            needs.entry(tag.into()).or_insert_with(|| Breaker::new(self.backoff_for(need)));
        let pass = breaker.admit(now).unwrap_or(Pass::Normal);
        let next = NextStep::Await(Need { gate: None, ..need.clone() });
        breaker.fail(pass, now, Unsent { next, ..unsent.clone() }, Duration::ZERO);
    }

    pub fn note_met(&self, tag: &str) {
        lock(&self.unmet).remove(tag);
    }
}
