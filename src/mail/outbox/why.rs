//! What holds up a mail.

use super::Outbox;
use super::stats::{are_all_blocked, outages_of, pauses_of};
use crate::common::clock::{TimeSource, Timestamp};
use crate::mail::{Job, JobState, MailPause, Scope, codes};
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
                Ok((gates, o.store.heartbeats(&o.queue, now.into()).await?))
            })
            .await?;
        let obstacle = |kind, since, until| Obstacle::new(kind, job.id.as_str(), since, until);
        let caused = |kind, since, until, failure: &Failure| Obstacle {
            detail: Some(failure.to_string()),
            ..obstacle(kind, since, until)
        };
        let due_at = Timestamp::from(job.progress.due_at);
        let later = (due_at > now).then_some(due_at);

        let mut obstacles = Vec::new();
        for MailPause { scope, since, until } in pauses_of(gates) {
            if scope.covers(job.tenant.as_deref()) {
                let since = since.unwrap_or(job.enqueued_at).into();
                let paused = obstacle(ObstacleKind::MailPaused, since, until.map(Into::into));
                obstacles.push(Obstacle { detail: Some(self.name_of(&scope)), ..paused });
            }
        }
        match (job.failure(), lasting_kind(job)) {
            (Some(failure), Some(kind)) => {
                obstacles.push(caused(kind, failure.at.into(), later, failure))
            }
            _ if later.is_none() => {}
            (Some(failure), None) => {
                obstacles.push(caused(
                    ObstacleKind::MailRetrying,
                    failure.at.into(),
                    later,
                    failure,
                ));
            }
            (None, _) => {
                obstacles.push(obstacle(ObstacleKind::MailScheduled, job.enqueued_at.into(), later))
            }
        }
        if later.is_none() && are_all_blocked(&workers) {
            for outage in outages_of(&workers) {
                obstacles.push(caused(
                    ObstacleKind::MailTransportDown,
                    outage.since.into(),
                    None,
                    &outage.failure,
                ));
            }
        }
        if obstacles.is_empty() {
            obstacles.push(obstacle(ObstacleKind::MailDue, due_at, None));
        }
        Ok(obstacles)
    }

    pub(crate) fn name_of(&self, scope: &Scope) -> String {
        match scope {
            Scope::Queue => format!("the whole queue `{}`", self.queue()),
            Scope::Tenant(tenant) => format!("the tenant `{tenant}`"),
        }
    }
}

/// What holds a queued mail up even once it is due.
fn lasting_kind(job: &Job) -> Option<ObstacleKind> {
    if job.progress.need.is_none() || job.progress.suspect {
        return job.progress.is_in_doubt().then_some(ObstacleKind::MailRepeating);
    }
    Some(match job.failure()?.code.as_str() {
        codes::SENDER => ObstacleKind::MailSenderRefused,
        code if code.starts_with("transport.") => ObstacleKind::MailTransportDown,
        _ => ObstacleKind::MailNeedsWorker,
    })
}
