//! What holds up a mail.

use std::time::SystemTime;

use super::Outbox;
use crate::common::clock::{TimeSource, Timestamp};
use crate::mail::store::MailStatus;
use crate::mail::{Job, JobState, MailPause, Outage, Scope, codes};
use crate::worker::Heartbeat;
use crate::{Failure, Obstacle, ObstacleKind, Result};

impl<S: Send + 'static> Outbox<S> {
    /// Tells why a mail has not gone out, since when, and what would send it. An accepted or
    /// cancelled one has no obstacle.
    pub async fn why(&self, job: &Job) -> Result<Vec<Obstacle>> {
        let progress = &job.progress;
        let kind = match job.state() {
            JobState::Accepted | JobState::Cancelled => return Ok(Vec::new()),
            JobState::Failed => ObstacleKind::MailFailed,
            JobState::DeliveryUnknown => ObstacleKind::MailDeliveryUnknown,
            _ if progress.is_waiting() => return self.why_it_waits(job).await,
            _ => ObstacleKind::MailSending,
        };
        let since = progress.finished_at.unwrap_or(progress.due_at);
        let obstacle = Obstacle::new(kind, job.id.as_str(), since.into(), None);
        let cause = job.failure().filter(|_| job.state().is_finished());
        Ok(vec![Obstacle { detail: cause.map(Failure::to_string), ..obstacle }])
    }

    async fn why_it_waits(&self, job: &Job) -> Result<Vec<Obstacle>> {
        let now = self.0.synced().await?;
        let (gates, workers) = self
            .call(|o| async move {
                let gates = o.store.gates(&o.queue, now.into()).await?;
                Ok((gates, o.live_workers(now.into()).await?))
            })
            .await?;
        let obstacle = |kind, since, until| Obstacle::new(kind, job.id.as_str(), since, until);
        let due_at = Timestamp::from(job.progress.due_at);
        let later = (due_at > now).then_some(due_at);

        let mut obstacles = Vec::new();
        for MailPause { scope, since, until } in gates.pauses {
            if scope.covers(job.tenant.as_deref()) {
                let since = since.unwrap_or(job.enqueued_at).into();
                let paused = obstacle(ObstacleKind::MailPaused, since, until.map(Into::into));
                obstacles.push(Obstacle { detail: Some(self.name_of(&scope)), ..paused });
            }
        }
        // An earlier failure is still an obstacle only if the job has a need, is in doubt, or is
        // not due yet. Any other job is sent as soon as a worker reaches it.
        let progress = &job.progress;
        let lasts = (progress.need.is_some() && !progress.suspect) || progress.is_in_doubt();
        match put_off_obstacle(job, now.into()) {
            Some(put_off) if lasts || later.is_some() => obstacles.push(put_off),
            _ if later.is_none() => {}
            _ => {
                obstacles.push(obstacle(ObstacleKind::MailScheduled, job.enqueued_at.into(), later))
            }
        }
        if later.is_none() && are_all_blocked(&workers) {
            for outage in outages_of(&workers) {
                let down = outage_obstacle(job.id.as_str(), &outage);
                if obstacles.iter().all(|it| (it.kind, &it.detail) != (down.kind, &down.detail)) {
                    obstacles.push(down);
                }
            }
        }
        if obstacles.is_empty() {
            obstacles.push(obstacle(ObstacleKind::MailDue, due_at, None));
        }
        Ok(obstacles)
    }

    pub(crate) fn name_of(&self, scope: &Scope) -> String {
        scope.name_in(self.queue())
    }
}

/// Why a job that a worker has tried is still unsent. The obstacle dates from when the job was
/// first due.
pub(super) fn put_off_obstacle(job: &Job, now: SystemTime) -> Option<Obstacle> {
    let progress = &job.progress;
    let until = (progress.due_at > now).then(|| progress.due_at.into());
    let obstacle =
        Obstacle::new(progress.put_off_by()?, job.id.as_str(), progress.queued_at.into(), until);
    Some(Obstacle { detail: job.failure().map(Failure::to_string), ..obstacle })
}

pub(super) fn outage_obstacle(id: &str, Outage { since, failure, .. }: &Outage) -> Obstacle {
    let kind = match failure.code.as_str() {
        codes::RATE_LIMITED => ObstacleKind::MailThrottled,
        _ => ObstacleKind::MailTransportDown,
    };
    Obstacle { detail: Some(failure.to_string()), ..Obstacle::new(kind, id, (*since).into(), None) }
}

pub(super) fn are_all_blocked(workers: &[Heartbeat<MailStatus>]) -> bool {
    !workers.is_empty() && workers.iter().all(|worker| worker.status.is_blocked)
}

/// One outage for each transport and code, however many workers report it.
pub(super) fn outages_of(workers: &[Heartbeat<MailStatus>]) -> Vec<Outage> {
    let mut outages = Vec::from_iter(workers.iter().flat_map(|it| it.status.outages.clone()));
    outages.sort_by_key(|it| (it.transport, it.failure.code.clone(), it.since));
    outages.dedup_by_key(|it| (it.transport, it.failure.code.clone()));
    outages
}
