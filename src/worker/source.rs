//! What the loop needs from a source of work, and its calls to one: a claim with its wait for the
//! worker's capacity, a renewal, and giving back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;

use super::capacity::Grant;
use super::{
    Admission, Circuit, Control, Headroom, Lease, Leased, LeasedWork, Slot, SourceSettings,
};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, attached, detached};
use crate::{Error, Result};

/// What identifies a lease in the store of the source `S`.
pub(super) type LeaseIdOf<S> = <<S as Source>::Run as LeasedWork>::LeaseId;

/// Lends runs to the loop.
#[async_trait]
pub(crate) trait Source: Send + Sync + 'static {
    type Run: LeasedWork;

    fn settings(&self) -> &SourceSettings;

    /// Present if its handlers may use the connections that its leases depend on.
    fn headroom(&self) -> Option<&Arc<Headroom>> {
        None
    }

    /// Leases the due work that is admitted. It must give back any lease that it does not return.
    async fn claim(
        &self,
        admission: Admission,
        control: &Arc<Control>,
    ) -> Result<Claimed<Self::Run>>;

    /// Extends the leases that have not expired. Returns for each lease whether it is still held,
    /// or `None` if it could not be written.
    async fn renew(
        &self,
        lease_ids: &[LeaseIdOf<Self>],
        until: Timestamp,
    ) -> Result<Vec<Option<bool>>>;

    /// Runs and settles a slice of runs. It may free its slot before it settles.
    async fn run(self: Arc<Self>, slice: Vec<Leased<Self::Run>>, slot: Slot);

    /// Ends leases at no cost to their work.
    async fn give_back(&self, lease_ids: &[LeaseIdOf<Self>]) -> Result<()>;

    /// Repairs one page of what crashes left behind, independently of claims. Returns whether it
    /// did anything.
    async fn recover(&self, control: &Control) -> Result<bool>;
}

/// What a claim brought.
pub(crate) struct Claimed<R: LeasedWork> {
    pub runs: Vec<Leased<R>>,
    /// Whether it left due work behind.
    pub backlog: bool,
    /// When to look again, if that is sooner than the next poll.
    pub again_in: Option<Duration>,
    /// Whether due work waits for a rate limit.
    pub is_limited: bool,
    /// Whether the source only guesses that it has left no due work behind.
    pub is_unsure: bool,
}

impl<R: LeasedWork> Claimed<R> {
    pub fn nothing() -> Self {
        Self {
            runs: Vec::new(),
            backlog: false,
            again_in: None,
            is_limited: false,
            is_unsure: false,
        }
    }

    /// For a source that cannot be sure whether due work is left. With `seem_all`, the runs are
    /// probably all that was due.
    pub fn of(runs: Vec<Leased<R>>, seem_all: bool) -> Self {
        Self { runs, backlog: !seem_all, is_unsure: seem_all, ..Self::nothing() }
    }

    /// An empty claim, because a rate limit allows nothing for the next `wait`.
    pub fn limited(wait: Duration) -> Self {
        Self { again_in: Some(wait), is_limited: true, ..Self::nothing() }
    }
}

pub(super) struct ClaimResult<S: Source> {
    pub claimed: Result<Claimed<S::Run>>,
    pub grant: Grant,
    /// How long the claim took, without the wait for capacity.
    pub took: Duration,
}

/// Returns `None` if the worker stops while the claim waits for capacity.
pub(super) async fn claim<S: Source>(
    source: Arc<S>,
    turn: impl Future<Output = Grant>,
    admission: Admission,
    control: Arc<Control>,
) -> Option<ClaimResult<S>> {
    let grant = control.stop.run_until_cancelled(turn).await?;
    let started = Instant::now();
    let admission = admission.granted(grant.budget);
    let claiming = async move {
        let settings = source.settings();
        let admission = match settings.downstream.circuit() {
            Circuit::Closed => admission,
            Circuit::ProbeDue => admission.for_probe(),
            // The end of the probe wakes the loop.
            Circuit::Probing => return Ok(Claimed::nothing()),
            Circuit::Waiting(until) => {
                let again_in = Some(until.since(settings.clock.now()));
                return Ok(Claimed { again_in, ..Claimed::nothing() });
            }
        };
        let claimed = source.claim(admission, &control).await?;
        // A claim keeps running after the loop's wait for it has timed out, and nobody would run
        // what it leased. So a claim that ends too late gives its runs back.
        if started.elapsed() < DATABASE_WAIT.mul_f32(0.9) {
            return Ok(claimed);
        }
        give_back(source, claimed.runs).await?;
        Err(Error::Timeout { limit: DATABASE_WAIT })
    };
    let claimed = attached(DATABASE_WAIT, claiming).await;
    Some(ClaimResult { claimed, grant, took: started.elapsed() })
}

pub(super) async fn give_back<S: Source>(source: Arc<S>, runs: Vec<Leased<S::Run>>) -> Result<()> {
    let mut lease_ids = Vec::with_capacity(runs.len());
    for run in runs {
        lease_ids.push(run.lease.pin().await.clone());
    }
    source.give_back(&lease_ids).await
}

/// Renews, in one write, those leases that have used up a quarter of their time.
pub(super) async fn renew<S: Source>(
    source: Arc<S>,
    leases: Vec<Weak<Lease<LeaseIdOf<S>>>>,
) -> Result<()> {
    let SourceSettings { timing, clock, .. } = source.settings();
    let length = timing.lease;
    let is_due = |left: Duration| !left.is_zero() && left <= length * 3 / 4;
    let due: Vec<_> = (leases.iter().filter_map(Weak::upgrade))
        .filter(|lease| is_due(lease.remaining()))
        .filter_map(|lease| Some((lease.try_pin()?, lease)))
        .collect();
    if due.is_empty() {
        return Ok(());
    }
    let lease_ids: Vec<_> =
        due.iter().map(|(lease_id, _)| LeaseIdOf::<S>::clone(lease_id)).collect();
    let clock = clock.clone();
    let source = source.clone();
    // A renewal that hangs must leave time for another on a fresh connection.
    let (held, until) = detached((length / 3).min(DATABASE_WAIT), async move {
        let until = clock.synced().await? + length;
        Ok((source.renew(&lease_ids, until).await?, until))
    })
    .await?;
    for ((_, lease), held) in due.iter().zip(held) {
        if let Some(held) = held {
            lease.renewed(held, until);
        }
    }
    Ok(())
}
