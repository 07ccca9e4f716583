//! What one write stores about a run, and the guarded changes that it consists of.

use super::leases::RunLease;
use super::run::Item;
use crate::Report;
use crate::common::clock::Timestamp;
use crate::common::outcome::Outcome;
use crate::store::{
    Change, DeadEnd, DeliveryState, Effect, FinalState, FreedKeys, Guard, PutOff, PutOffCause,
    Target,
};

/// The delivery at which a run stops, with its outcome.
#[derive(Clone)]
pub(super) struct RunStop {
    pub target: Target,
    pub outcome: Outcome,
    pub first_due_at: Timestamp,
    /// What the delivery does with its key, if its outcome makes it a dead letter.
    pub dead_end: DeadEnd,
}

impl RunStop {
    /// The same outcome for another delivery.
    pub fn at(&self, item: &Item) -> Self {
        Self { target: item.row.target.clone(), ..self.clone() }
    }

    fn effect(&self, freed: &mut FreedKeys) -> Effect {
        let put_off = |cause| PutOff::new(cause, self.first_due_at);
        match self.outcome.clone() {
            Outcome::Done => freed.finish(&self.target, FinalState::Complete),
            Outcome::Retry { due_at, failure } => {
                let put_off = put_off(PutOffCause::Retry);
                Effect::Reschedule { due_at, failure: Some(failure), put_off }
            }
            Outcome::Defer { due_at, reason, is_outage } => {
                let cause = if is_outage { PutOffCause::Outage } else { PutOffCause::Deferred };
                let put_off = PutOff { answer: Some(reason), ..put_off(cause) };
                Effect::Reschedule { due_at, failure: None, put_off }
            }
            Outcome::Dead(failure) => {
                freed.finish(&self.target, FinalState::Fail { end: self.dead_end, failure })
            }
            Outcome::Interrupted => Effect::Release,
        }
    }
}

/// What becomes of a prefix of a run, which begins at the row with the lease. A settlement that
/// names no delivery gives the lease back.
pub(super) struct Settlement {
    pub lease: RunLease,
    pub completed: Vec<Target>,
    /// The delivery after the completed ones, if the run stops there.
    pub stop: Option<RunStop>,
    /// The lease on the delivery after the completed ones, if the run goes on.
    pub moved: Option<RunLease>,
}

impl Settlement {
    /// Completes the deliveries in `done`, and ends the lease.
    pub fn new(lease: &RunLease, done: &[Item]) -> Self {
        let completed = done.iter().map(|item| item.row.target.clone()).collect();
        Self { lease: lease.clone(), completed, stop: None, moved: None }
    }

    /// The guarded changes of several settlements, and how many rows they must match.
    pub fn changes<'a>(
        all: impl IntoIterator<Item = &'a Self>,
        freed: &mut FreedKeys,
    ) -> (Vec<Change>, usize) {
        let singles = Vec::from_iter(all.into_iter().flat_map(|it| it.row_changes(freed)));
        let rows = singles.len();
        (Change::group(singles), rows)
    }

    /// The change of each row. The first is guarded by the lease's token. The others carry no
    /// lease, and must still be pending.
    pub fn row_changes(&self, freed: &mut FreedKeys) -> Vec<(Target, Guard, Effect)> {
        assert!(self.stop.is_none() || self.moved.is_none(), "a run goes on only after a success");
        let done = self.completed.iter().map(|it| (it, freed.finish(it, FinalState::Complete)));
        let mut effects = Vec::from_iter(done);
        effects.extend(self.stop.as_ref().map(|stop| (&stop.target, stop.effect(freed))));
        if let Some(RunLease { target, mark }) = &self.moved {
            freed.remove(&target.route);
            effects.push((target, Effect::Lease(*mark)));
        }
        if effects.is_empty() {
            effects.push((&self.lease.target, Effect::Release));
        }
        assert!(*effects[0].0 == self.lease.target, "a settlement begins at its lease");
        let of_followers = std::iter::repeat(Guard::In(DeliveryState::Pending));
        let guards = [Guard::Holder(self.lease.mark.token)].into_iter().chain(of_followers);
        let guarded = effects.into_iter().zip(guards);
        guarded.map(|((target, effect), guard)| (target.clone(), guard, effect)).collect()
    }

    pub fn has_followers(&self) -> bool {
        self.completed.len() + usize::from(self.stop.is_some() || self.moved.is_some()) > 1
    }

    /// Whether the settlement leaves a row pending. No hint announces such a row, so a scan is
    /// needed.
    pub fn puts_back(&self) -> bool {
        if self.stop.is_some() { !self.makes_dead_letter() } else { self.completed.is_empty() }
    }

    pub fn makes_dead_letter(&self) -> bool {
        matches!(self.stop, Some(RunStop { outcome: Outcome::Dead(_), .. }))
    }

    pub fn count(&self, is_stored: bool, report: &mut Report) {
        // If the progress of a run was not stored, its final settlement stores and counts that.
        if is_stored || self.moved.is_none() {
            report.count(&Outcome::Done, is_stored, self.completed.len());
        }
        if let Some(stop) = &self.stop {
            report.count(&stop.outcome, is_stored, 1);
        }
    }
}
