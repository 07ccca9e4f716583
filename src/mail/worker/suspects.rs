//! Passing a claim of mail through [`Admission`].
//!
//! A store finds and leases jobs in one call, so admission cannot look at single jobs before they
//! are leased. It decides instead how many jobs the claim may take from each lane. Recovery
//! therefore moves each suspect to a separate lane for its [`Suspicion`], by giving the job a
//! special need.

use std::iter::repeat_n;

use crate::Result;
use crate::mail::store::{JobGuard, Lane, Update};
use crate::mail::{Job, Outbox, Progress};
use crate::worker::{Admission, Admitted, Candidate, Permit, SourceSettings, Suspicion};

/// The need tags of the suspects' lanes. Every other tag is a hex hash, so none can collide with
/// these.
const SLIGHT: &str = "suspect";
const STRONG: &str = "crashed";

pub(super) fn suspicion_of_job(progress: &Progress) -> Suspicion {
    Suspicion::of(progress.suspect, progress.crashes)
}

pub(super) fn suspicion_of_lane(lane: &Lane) -> Suspicion {
    match lane.need.as_deref() {
        Some(SLIGHT) => Suspicion::Slight,
        Some(STRONG) => Suspicion::Strong,
        _ => Suspicion::None,
    }
}

/// Reduces the number of jobs to claim from each lane to what admission allows.
pub(super) fn admit_shares(
    admission: &Admission,
    shares: &[(Lane, usize)],
) -> (Vec<(Lane, usize)>, Option<Permit>) {
    let places = shares.iter().flat_map(|(lane, count)| repeat_n(lane, *count));
    let candidates =
        places.map(|lane| Candidate { item: lane, bytes: 0, suspicion: suspicion_of_lane(lane) });
    let Admitted { items, permit, .. } = admission.admit(candidates, usize::MAX);
    let shares = items.chunk_by(PartialEq::eq).map(|places| (places[0].clone(), places.len()));
    (shares.collect(), permit)
}

/// The update that queues a suspect, in the lane for its suspicion if the store has such lanes.
pub(super) fn queue_suspect(
    job: &Job,
    guard: JobGuard,
    progress: Progress,
    has_lanes: bool,
) -> Update {
    let mut update = Update::new(job.id.clone(), guard, progress.waiting());
    if has_lanes {
        let is_strong = suspicion_of_job(&update.progress) == Suspicion::Strong;
        let need = Some(if is_strong { STRONG } else { SLIGHT }.to_owned());
        update.progress.need.clone_from(&need);
        update.lane = Some(Lane { need, ..Lane::of(job) });
    }
    update
}

/// Admits the suspects that were leased from an ordinary lane. That happens in a store without
/// lanes by need, and for suspects that were stored in format 1. A suspect that may not start
/// is given back, into a suspects' lane or with a delay, so that it does not block other mail.
pub(super) async fn admit_unsorted<S: Send + 'static>(
    outbox: &Outbox<S>,
    settings: &SourceSettings,
    admission: &Admission,
    jobs: &mut Vec<Job>,
    token: &str,
) -> Result<Option<Permit>> {
    let is_unsorted = |job: &mut Job| {
        job.progress.suspect && suspicion_of_lane(&Lane::of(job)) == Suspicion::None
    };
    let mut unsorted = Vec::from_iter(jobs.extract_if(.., is_unsorted));
    let candidates = unsorted.iter().map(|job| Candidate {
        item: job.id.clone(),
        bytes: 0,
        suspicion: suspicion_of_job(&job.progress),
    });
    let admitted = admission.admit(candidates, usize::MAX);
    jobs.extend(unsorted.extract_if(.., |job| admitted.items.contains(&job.id)));
    if !unsorted.is_empty() {
        let has_lanes = outbox.0.store.has_lanes();
        let put_back = |job: &Job| {
            let mut progress = job.progress.clone();
            if !has_lanes {
                progress.due_at = (settings.clock.now() + settings.timing.poll).into();
            }
            queue_suspect(job, JobGuard::Token(token.into()), progress, has_lanes)
        };
        let updates = Vec::from_iter(unsorted.iter().map(put_back));
        outbox.0.store.update(&updates).await?;
    }
    Ok(admitted.permit)
}
