//! Which due lanes a claim may take from, given what is down and what this worker lacks.

use tokio::sync::OwnedSemaphorePermit;

use super::source::MailSource;
use crate::common::clock::Timestamp;
use crate::mail::store::Lane;
use crate::worker::Circuit;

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

impl<S: Send + 'static> MailSource<S> {
    /// Chooses the lanes that a claim may take from, and whether the claim is a probe. `transport`
    /// must be `Closed` or `ProbeDue`.
    pub(super) fn open_lanes(
        &self,
        due: Vec<Lane>,
        transport: Circuit,
        now: Timestamp,
    ) -> OpenLanes {
        let mut open = Vec::new();
        let mut to_probe = Vec::new();
        let mut waits = Vec::new();
        for lane in due {
            match lane.need.as_ref().map_or(Circuit::Closed, |need| self.needs.circuit(need, now)) {
                Circuit::Closed => open.push(lane),
                Circuit::ProbeDue => to_probe.push(lane),
                Circuit::Waiting(until) => waits.push(until),
                Circuit::Probing => {}
            }
        }
        let again_at = waits.into_iter().min();
        if transport == Circuit::Closed && to_probe.is_empty() {
            return OpenLanes { lanes: open, probe: None, again_at };
        }
        match self.probe.clone().try_acquire_owned() {
            // Probe a transport with mail that has no unmet need. Other mail might fail for its own
            // reasons, and so hide that the transport is back.
            Ok(probe) if transport != Circuit::Closed && !open.is_empty() => {
                OpenLanes { lanes: open, probe: Some(probe), again_at }
            }
            Ok(probe) => OpenLanes { lanes: to_probe, probe: Some(probe), again_at },
            Err(_) if transport == Circuit::Closed => {
                OpenLanes { lanes: open, probe: None, again_at }
            }
            Err(_) => OpenLanes::default(),
        }
    }
}
