//! One claim of the loop, from the wait for its turn to its answer.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::capacity::Grant;
use super::{Admission, Circuit, Claimed, Control, Leased, Source, Vacancies};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::{Error, Result};

const STUCK_AFTER: Duration = Duration::from_secs(1);

pub(super) struct ClaimResult<S: Source> {
    pub claimed: Result<Claimed<S>>,
    pub grant: Grant,
    /// Without the wait for its turn.
    pub took: Duration,
}

/// Gives nothing if the worker stops before the claim's turn has come.
pub(super) async fn claim<S: Source>(
    source: Arc<S>,
    turn: impl Future<Output = Grant>,
    vacancies: Vacancies,
    claim_time: Duration,
    control: Arc<Control>,
) -> Option<ClaimResult<S>> {
    let mut grant = control.stop.run_until_cancelled(turn).await?;
    let started = Instant::now();
    let admission =
        Admission::new(grant.budget, control.probation.clone()).expecting(vacancies, claim_time);
    let mut claiming = pin!(detached(DATABASE_WAIT, claim_in_time(source, admission, control)));
    let claimed = match timeout(STUCK_AFTER, &mut claiming).await {
        Ok(claimed) => claimed,
        Err(_) => {
            grant.stand_aside();
            claiming.await
        }
    };
    Some(ClaimResult { claimed, grant, took: started.elapsed() })
}

/// A claim that outlasts the wait for it goes on, and nobody would run what it brings.
async fn claim_in_time<S: Source>(
    source: Arc<S>,
    admission: Admission,
    control: Arc<Control>,
) -> Result<Claimed<S>> {
    let started = Instant::now();
    let settings = source.settings();
    let admission = match settings.downstream.circuit() {
        Circuit::Closed => admission,
        Circuit::ProbeDue => admission.for_probe(),
        Circuit::Probing => return Ok(Claimed::nothing()),
        Circuit::Waiting(until) => {
            let again_in = Some(until.since(settings.clock.now()));
            return Ok(Claimed { again_in, ..Claimed::nothing() });
        }
    };
    let claimed = source.claim(admission, &control).await?;
    if started.elapsed() < DATABASE_WAIT.mul_f32(0.9) {
        return Ok(claimed);
    }
    give_back(source, claimed.runs).await?;
    Err(Error::Timeout { limit: DATABASE_WAIT })
}

pub(super) async fn give_back<S: Source>(source: Arc<S>, runs: Vec<Leased<S>>) -> Result<()> {
    let mut lease_ids = Vec::with_capacity(runs.len());
    for run in runs {
        lease_ids.push(run.lease.pin().await.clone());
    }
    source.give_back(&lease_ids).await
}
