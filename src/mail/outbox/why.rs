//! What holds up a mail.

use super::Outbox;
use crate::clock::{TimeSource, Timestamp};
use crate::mail::store::Lane;
use crate::mail::{Job, JobState};
use crate::{Obstacle, ObstacleKind, Result};

impl<S: Send + 'static> Outbox<S> {
    /// Tells why a mail has not gone out, since when, and what would send it. An accepted one has
    /// no obstacle.
    pub async fn why(&self, job: &Job) -> Result<Vec<Obstacle>> {
        let progress = &job.progress;
        let (due_at, ended_at) = (Timestamp::from(progress.due_at), progress.finished_at);
        let ended_at = ended_at.map_or(due_at, Timestamp::from);
        let obstacle = |kind, since, until| Obstacle::new(kind, job.id.as_str(), since, until);
        match job.state() {
            JobState::Accepted => return Ok(Vec::new()),
            JobState::Failed => {
                return Ok(vec![obstacle(ObstacleKind::MailFailed, ended_at, None)]);
            }
            JobState::DeliveryUnknown => {
                return Ok(vec![obstacle(ObstacleKind::MailDeliveryUnknown, ended_at, None)]);
            }
            _ if !progress.is_waiting() => {
                return Ok(vec![obstacle(ObstacleKind::MailSending, due_at, None)]);
            }
            _ => {}
        }
        let now = self.0.synced().await?;
        let gates = self.call(|o| async move { o.store.gates(&o.queue, now.into()).await }).await?;
        let pause = gates.paused_until(&Lane::of(job)).map(|until| {
            let until = Some(until.into()).filter(|until| *until < Timestamp::NEVER);
            obstacle(ObstacleKind::MailPaused, job.enqueued_at.into(), until)
        });
        let wait = match job.failure() {
            _ if due_at <= now => {
                pause.is_none().then(|| obstacle(ObstacleKind::MailDue, due_at, None))
            }
            Some(failure) => {
                Some(obstacle(ObstacleKind::MailRetrying, failure.at.into(), Some(due_at)))
            }
            None => {
                Some(obstacle(ObstacleKind::MailScheduled, job.enqueued_at.into(), Some(due_at)))
            }
        };
        Ok(pause.into_iter().chain(wait).collect())
    }
}
