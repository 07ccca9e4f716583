//! Deciding by hand about a mail that failed, or may have gone out.

use super::{Outbox, warn_unrecorded};
use crate::clock::{TimeSource, Timestamp};
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{Guard, Update};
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

impl<S: Send + 'static> Outbox<S> {
    /// Decides about a job that is `failed` or `delivery_unknown`.
    pub async fn resolve(&self, id: impl Into<JobId>, resolution: Resolution) -> Result<()> {
        let job = self.require(&id.into()).await?;
        self.resolve_job(job, resolution).await
    }

    /// The same, unless the job has changed since it had this [`revision`](Progress::revision). Pass
    /// the one that the operator saw, so that no decision rests on a state that is gone.
    pub async fn resolve_unchanged(
        &self,
        id: impl Into<JobId>,
        revision: &str,
        resolution: Resolution,
    ) -> Result<()> {
        let job = self.require(&id.into()).await?;
        if job.progress.revision != revision {
            let problem = format!(
                "has changed since you saw it, and is now {}; look at it again",
                job.state()
            );
            return Err(Error::Job { job: job.id.to_string(), problem });
        }
        self.resolve_job(job, resolution).await
    }

    async fn resolve_job(&self, job: Job, resolution: Resolution) -> Result<()> {
        let id = &job.id;
        let refuse = |problem: &str| Error::Job { job: id.to_string(), problem: problem.into() };
        let now = self.0.synced().await?;
        if !matches!(job.state(), JobState::Failed | JobState::DeliveryUnknown) {
            return Err(refuse(&format!(
                "is {}; only failed and delivery_unknown jobs can be resolved",
                job.state()
            )));
        }
        if resolution == Resolution::SendAgain && job.data.is_none() {
            return Err(refuse(
                "has had its data dropped; enqueue the mail anew, under another key",
            ));
        }
        if resolution == Resolution::SendAgain && job.is_expired_at(now) {
            return Err(refuse("has expired; enqueue the mail anew, under another key"));
        }
        let guard = Guard::Revision(job.progress.revision.clone());
        let mut update =
            Update::new(id.clone(), guard, resolved(job.progress.clone(), resolution, now));
        update.drop_data = self.0.retention.drops_data(update.progress.state);
        let mut entry = Entry::new(
            &job,
            Stage::reaching(update.progress.state),
            job.progress.attempts,
            now.into(),
        );
        entry.failure =
            update.progress.failures.last().filter(|_| resolution == Resolution::Failed).cloned();
        if self.call(|o| async move { o.store.update(&[update]).await }).await? != [true] {
            return Err(refuse("changed in the meantime; look at it again"));
        }
        self.record(vec![entry]).await.unwrap_or_else(warn_unrecorded);
        Ok(())
    }
}

fn resolved(mut progress: Progress, resolution: Resolution, now: Timestamp) -> Progress {
    use RecipientState::{Accepted, Pending, Rejected, Unknown};
    match resolution {
        Resolution::SendAgain => {
            progress.move_recipients(&[Rejected, Unknown], Pending);
            queued_afresh(progress, now)
        }
        Resolution::Accepted => {
            progress.move_recipients(&[Unknown], Accepted);
            if progress.state == JobState::DeliveryUnknown && progress.recipients.contains(&Pending)
            {
                return queued_afresh(progress, now);
            }
            progress.finished(JobState::Accepted, now.into())
        }
        Resolution::Failed => {
            progress.move_recipients(&[Unknown], Pending);
            progress.record(Failure::new(
                codes::RESOLVED,
                "an operator declared that it did not go out",
                now,
            ));
            progress.finished(JobState::Failed, now.into())
        }
    }
}

fn queued_afresh(progress: Progress, now: Timestamp) -> Progress {
    let now = now.into();
    Progress { attempts: 0, crashes: 0, queued_at: now, due_at: now, ..progress.waiting() }
}
