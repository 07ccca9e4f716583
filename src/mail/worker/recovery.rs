//! Taking back the jobs whose worker died or froze.
//!
//! Before the checkpoint, the [crash rule](crate::worker::Suspicion::after_expiry) of all sources
//! applies. After it, the mail may have gone out.

use super::suspects::{queue_suspect, suspicion_of_job};
use crate::common::clock::Timestamp;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{JobGuard, Update};
use crate::mail::{Job, JobState, Outbox, Progress, codes};
use crate::worker::{Control, MAX_CRASHES, SourceSettings};
use crate::{Failure, Result};

const RECOVERY_PAGE: usize = 512;

/// Recovers a page of jobs, and says whether there were any.
pub(super) async fn take_back_expired<S: Send + 'static>(
    outbox: &Outbox<S>,
    settings: &SourceSettings,
    control: &Control,
) -> Result<bool> {
    let now = settings.clock.synced().await?;
    let jobs = outbox.0.store.expired(&outbox.0.queue, now.into(), RECOVERY_PAGE).await?;
    if jobs.is_empty() {
        return Ok(false);
    }
    let keep_data = outbox.0.keep_data(None).await?;
    // A worker that was only slow may store its checkpoint after this read, and hand the mail over.
    // Queueing the job again would send it twice, so the guard is the revision that was read.
    // `outbox_contract::check` holds each store to that guard.
    let recovery = |job: &Job| {
        let guard = JobGuard::Revision(job.progress.revision.clone());
        let progress = after_expiry(job, now);
        if progress.state == JobState::Queued {
            return queue_suspect(job, guard, progress, outbox.0.store.has_lanes());
        }
        let drop_data = keep_data.drops(progress.state);
        Update { drop_data, ..Update::new(job.id.clone(), guard, progress) }
    };
    let updates: Vec<_> = jobs.iter().map(recovery).collect();
    let applied = outbox.0.store.update(&updates).await?;
    let mut entries = Vec::new();
    for ((job, Update { progress, .. }), _) in
        jobs.iter().zip(updates).zip(&applied).filter(|(_, applied)| **applied)
    {
        tracing::warn!(job = %job.id, state = %progress.state, "took back a mail whose lease had expired");
        if progress.state != JobState::Queued {
            control.count(&settings.meter, |report| report.dead += 1);
            let entry =
                Entry::new(job, Stage::reaching(progress.state), progress.attempts, now.into());
            entries.push(Entry { failure: progress.failures.last().cloned(), ..entry });
        }
    }
    if let Err(error) = outbox.record(entries).await {
        control.report_error(&settings.name, "audit", &error);
    }
    Ok(applied.contains(&true))
}

/// What becomes of a job whose lease has expired.
fn after_expiry(job: &Job, now: Timestamp) -> Progress {
    let mut progress = job.progress.clone();
    if progress.state == JobState::Sending {
        progress.attempts = progress.attempts.saturating_add(1);
        progress.record(Failure::new(
            codes::ABORTED,
            "its worker died or froze while handing it over",
            now,
        ));
        return progress.unanswered(now.into());
    }
    let after = suspicion_of_job(&progress).after_expiry(progress.crashes);
    progress.crashes = after.crashes;
    if after.is_given_up {
        let problem = format!("{MAX_CRASHES} workers in a row died before they could hand it over");
        progress.record(Failure::new(codes::REDELIVERY_EXHAUSTED, problem, now));
        progress.given_up(now.into())
    } else {
        Progress { suspect: true, ..progress }
    }
}
