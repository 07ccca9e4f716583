//! Deciding by hand about one mail.

use super::{Outbox, warn_unrecorded};
use crate::common::clock::{TimeSource, Timestamp};
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{JobGuard, Update};
use crate::mail::{Job, JobId, JobState, Progress, RecipientState, codes};
use crate::{Error, Failure, Result};

/// An operator's decision about a job that is `failed` or `delivery_unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resolution {
    /// Queues it again with fresh attempts, for every recipient who is not known to have it.
    SendAgain,
    /// It did go out. If only some recipients were in doubt, it is queued for those still waiting.
    Accepted,
    /// It did not go out, and shall not.
    Failed,
}

/// What an operator can do to a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobAction {
    Resolve(Resolution),
    Cancel,
    RunNow,
}

impl<S: Send + 'static> Outbox<S> {
    /// Decides about a job that is `failed` or `delivery_unknown`.
    pub async fn resolve(&self, id: impl Into<JobId>, resolution: Resolution) -> Result<()> {
        self.repair(id.into(), None, JobAction::Resolve(resolution)).await
    }

    /// Like [`resolve`](Self::resolve), but fails if the job has changed since it had this
    /// [`revision`](Progress::revision). Pass the revision that the operator saw, so that no
    /// decision rests on an outdated state.
    pub async fn resolve_unchanged(
        &self,
        id: impl Into<JobId>,
        revision: &str,
        resolution: Resolution,
    ) -> Result<()> {
        self.repair(id.into(), Some(revision), JobAction::Resolve(resolution)).await
    }

    /// Cancels a queued mail for good, or dismisses a failed one. Its idempotency key stays taken.
    ///
    /// A worker that is preparing the mail does not hand it over. One that may have gone out is refused.
    pub async fn cancel(&self, id: impl Into<JobId>) -> Result<()> {
        self.repair(id.into(), None, JobAction::Cancel).await
    }

    /// Like [`cancel`](Self::cancel), but fails if the job has changed since it had this
    /// [`revision`](Progress::revision).
    pub async fn cancel_unchanged(&self, id: impl Into<JobId>, revision: &str) -> Result<()> {
        self.repair(id.into(), Some(revision), JobAction::Cancel).await
    }

    /// Ends a queued mail's wait for its scheduled time or its retry. Pauses still hold.
    pub async fn run_now(&self, id: impl Into<JobId>) -> Result<()> {
        self.repair(id.into(), None, JobAction::RunNow).await
    }

    /// Repairs one job. If the operator has `seen` a revision, the job must still have it.
    async fn repair(&self, id: JobId, seen: Option<&str>, action: JobAction) -> Result<()> {
        let job = self.require(&id).await?;
        let refuse = |problem: String| Error::Job { job: id.to_string(), problem };
        if seen.is_some_and(|seen| seen != job.progress.revision) {
            let problem = format!("has changed since you saw it, and is now {}", job.state());
            return Err(refuse(problem + "; look at it again"));
        }
        let now = self.0.synced().await?;
        let progress = action.applied_to(&job, now).map_err(refuse)?;
        if self.store_repairs(vec![(job, progress)], action, now).await? == 0 {
            return Err(refuse("changed in the meantime; look at it again".into()));
        }
        Ok(())
    }

    /// Stores each job's new progress, unless the job has changed since it was read. Returns how
    /// many were stored.
    pub(super) async fn store_repairs(
        &self,
        repairs: Vec<(Job, Progress)>,
        action: JobAction,
        now: Timestamp,
    ) -> Result<u64> {
        let keep_data = self.call(|o| async move { o.keep_data(None).await }).await?;
        let update = |(job, progress): &(Job, Progress)| {
            let guard = JobGuard::Revision(job.progress.revision.clone());
            let update = Update::new(job.id.clone(), guard, progress.clone());
            Update { drop_data: keep_data.drops(progress.state), ..update }
        };
        let updates = Vec::from_iter(repairs.iter().map(update));
        let applied = self.call(|o| async move { o.store.update(&updates).await }).await?;
        let stored = repairs.iter().zip(applied).filter(|(_, applied)| *applied);
        let entry = |((job, progress), _): (&(Job, Progress), bool)| {
            let stage = Stage::reaching(progress.state);
            let entry = Entry::new(job, stage, job.progress.attempts, now.into());
            let is_failure = action == JobAction::Resolve(Resolution::Failed);
            let failure = progress.failures.last().filter(|_| is_failure).cloned();
            Entry { failure, by_operator: true, ..entry }
        };
        let entries = Vec::from_iter(stored.map(entry));
        let count = entries.len() as u64;
        if let Err(error) = self.record(entries).await {
            warn_unrecorded(error);
        }
        Ok(count)
    }
}

impl JobAction {
    /// Fails with an explanation if the action does not apply to jobs in this state.
    pub fn check_state(self, state: JobState) -> Result<(), String> {
        use JobState::{DeliveryUnknown, Failed, Queued};
        let rule = match (self, state) {
            (Self::Resolve(_), Failed | DeliveryUnknown)
            | (Self::Cancel, Queued | Failed)
            | (Self::RunNow, Queued) => return Ok(()),
            (Self::Resolve(_), _) => "only failed and delivery_unknown jobs can be resolved",
            (Self::Cancel, _) => "only queued and failed jobs can be cancelled",
            (Self::RunNow, _) => "only queued jobs can be run now",
        };
        Err(format!("is {state}; {rule}"))
    }

    /// The job's progress afterwards, or what stands in the way.
    pub fn applied_to(self, job: &Job, now: Timestamp) -> Result<Progress, String> {
        self.check_state(job.state())?;
        let progress = job.progress.clone();
        let obstacle = match self {
            Self::Resolve(Resolution::SendAgain) if is_withdrawn(job) => {
                "was withdrawn after it had failed; enqueue the mail anew, under another key"
            }
            Self::Resolve(Resolution::SendAgain) if job.data.is_none() => {
                "has had its data dropped; enqueue the mail anew, under another key"
            }
            Self::Resolve(Resolution::SendAgain) if job.is_expired_at(now) => {
                "has expired; enqueue the mail anew, under another key"
            }
            Self::Resolve(resolution) => return Ok(resolved(progress, resolution, now)),
            Self::Cancel if progress.is_in_doubt() => {
                "may have gone out, and its provider is being asked again; wait for the answer"
            }
            // This takes the token away, so a worker that holds the job cannot store its checkpoint,
            // and hands nothing over. `contract::mail::repair::a_withdrawal_wins_until_the_checkpoint`
            // stages this.
            Self::Cancel => return Ok(progress.finished(JobState::Cancelled, now.into())),
            Self::RunNow if !progress.is_waiting() => "is with a worker already",
            Self::RunNow => {
                let due_at = progress.due_at.min(now.into());
                return Ok(Progress {
                    due_at,
                    queued_at: progress.queued_at.min(due_at),
                    ..progress
                });
            }
        };
        Err(obstacle.into())
    }
}

pub(super) fn is_withdrawn(job: &Job) -> bool {
    job.progress.failures.iter().any(|failure| failure.code == codes::WITHDRAWN)
}

fn resolved(mut progress: Progress, resolution: Resolution, now: Timestamp) -> Progress {
    use RecipientState::{Accepted, Pending, Rejected, Unknown};
    match resolution {
        Resolution::SendAgain => {
            progress.move_recipients(&[Rejected, Unknown], Pending);
            queued_afresh(progress, now)
        }
        Resolution::Accepted if progress.state == JobState::DeliveryUnknown => {
            progress.move_recipients(&[Unknown], Accepted);
            if progress.recipients.contains(&Pending) {
                return queued_afresh(progress, now);
            }
            progress.finished(JobState::Accepted, now.into())
        }
        Resolution::Accepted => {
            // The operator's decision applies to the pending recipients, and rejected ones stay
            // rejected. If none is pending, it can only mean the rejected ones.
            let meant = if progress.recipients.contains(&Pending) { Pending } else { Rejected };
            progress.move_recipients(&[meant], Accepted);
            progress.finished(JobState::Accepted, now.into())
        }
        Resolution::Failed => {
            progress.move_recipients(&[Unknown, Pending], Rejected);
            let message = "an operator declared that it did not go out";
            progress.record(Failure::new(codes::RESOLVED, message, now));
            progress.finished(JobState::Failed, now.into())
        }
    }
}

fn queued_afresh(progress: Progress, now: Timestamp) -> Progress {
    let now = now.into();
    Progress { attempts: 0, crashes: 0, queued_at: now, due_at: now, ..progress.waiting() }
}
