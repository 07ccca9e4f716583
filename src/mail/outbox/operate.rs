//! Looking at jobs, and pausing them.

use std::time::{Duration, SystemTime};

use super::Outbox;
use crate::clock::{TimeSource, Timestamp};
use crate::mail::audit::{About, Entry};
use crate::mail::store::Count;
use crate::mail::{Job, JobId, JobState, Scope};
use crate::{Error, List, Result, limits};

/// A queue's numbers. They are read one after another, not at one instant.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MailStats {
    /// Jobs whose time has come, and that wait for a worker.
    pub due: u64,
    /// Jobs that wait for their scheduled time or their retry.
    pub delayed: u64,
    /// Jobs that a worker holds.
    pub running: u64,
    /// Accepted jobs that have not been purged.
    pub accepted: u64,
    /// Failed jobs that have not been purged.
    pub failed: u64,
    /// Jobs that wait for an operator's decision.
    pub delivery_unknown: u64,
    /// How long the oldest due job has been due. This is the lag to alert on.
    pub oldest_due: Option<Duration>,
    /// What is paused.
    pub pauses: Vec<MailPause>,
}

/// A pause of a queue or a tenant.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailPause {
    /// What is paused.
    pub scope: Scope,
    /// When it ends by itself.
    pub until: Option<SystemTime>,
}

impl<S: Send + 'static> Outbox<S> {
    /// The queue's name.
    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// One job of this queue.
    pub async fn get(&self, id: impl Into<JobId>) -> Result<Option<Job>> {
        let id = id.into();
        limits::check_id("job id", id.as_str(), limits::NAME_BYTES)?;
        let job = self.call(|o| async move { o.store.get(&id).await }).await?;
        Ok(job.filter(|job| job.queue == self.0.queue))
    }

    pub(crate) async fn require(&self, id: &JobId) -> Result<Job> {
        let unknown = || Error::UnknownJob { job: id.to_string(), queue: self.0.queue.clone() };
        self.get(id).await?.ok_or_else(unknown)
    }

    /// Lists the jobs that are `failed`, `delivery_unknown` or `accepted`, latest first.
    pub fn list(&self, state: JobState) -> List<'_, Job> {
        let read = move |limit, after: Option<(i64, JobId)>| {
            let after = after.map(|(time, id)| (Timestamp(time).into(), id));
            self.call(move |o| async move {
                if matches!(state, JobState::Queued | JobState::Sending) {
                    let problem = "only finished jobs are listed; `stats` counts the others";
                    return Err(Error::invalid("state", problem));
                }
                o.store.finished(&o.queue, state, after, limit).await
            })
        };
        List::new(read, |job| {
            (job.progress.finished_at.map_or(0, |at| Timestamp::from(at).0), job.id.clone())
        })
    }

    /// The jobs that mail subscribers made of these events, a thousand at most.
    pub async fn of_events(&self, event_ids: &[&str]) -> Result<Vec<Job>> {
        limits::check_range("number of events", event_ids.len(), 0..=limits::PAGE_ITEMS)?;
        event_ids.iter().try_for_each(|id| limits::check_id("event id", id, limits::ID_BYTES))?;
        let ids = Vec::from_iter(event_ids.iter().map(|id| id.to_string()));
        let jobs = self
            .call(|o| async move { o.store.of_events(&o.queue, &ids, limits::PAGE_ITEMS).await });
        let mut jobs = jobs.await?;
        jobs.sort_by_key(|job| job.enqueued_at);
        Ok(jobs)
    }

    /// The latest thousand audit entries about a job or a correlation id, oldest first. The
    /// [state](crate::mail::audit::Stage::state) of the last one is the mail's, even after its job has been
    /// purged. A key that is used again after that gets no second entry for its enqueue.
    pub async fn trail(&self, about: About) -> Result<Vec<Entry>> {
        let Some(sink) = self.0.audit.clone() else { return Ok(Vec::new()) };
        self.call(|_| async move { sink.trail(&about, limits::PAGE_ITEMS).await }).await
    }

    /// Counts the queue's jobs. Each count stops at [`limits::COUNT`].
    pub async fn stats(&self) -> Result<MailStats> {
        self.stats_up_to(limits::COUNT).await
    }

    pub(crate) async fn stats_up_to(&self, limit: u64) -> Result<MailStats> {
        self.call(|o| async move {
            let now = SystemTime::from(o.synced().await?);
            let count = |which| o.store.count(&o.queue, which, limit);
            let mut pauses = o.store.gates(&o.queue, now).await?.pauses;
            pauses.sort();
            let soonest =
                o.store.lanes(&o.queue).await?.into_iter().map(|(_, due_at)| due_at).min();
            Ok(MailStats {
                due: count(Count::Due(now)).await?,
                delayed: count(Count::Delayed(now)).await?,
                running: count(Count::Leased).await?,
                accepted: count(Count::In(JobState::Accepted)).await?,
                failed: count(Count::In(JobState::Failed)).await?,
                delivery_unknown: count(Count::In(JobState::DeliveryUnknown)).await?,
                oldest_due: soonest.and_then(|due_at| now.duration_since(due_at).ok()),
                pauses: pauses
                    .into_iter()
                    .map(|(scope, until)| MailPause {
                        scope,
                        until: (until < SystemTime::from(Timestamp::NEVER)).then_some(until),
                    })
                    .collect(),
            })
        })
        .await
    }

    /// Whether no worker holds a job, and none is due that is not paused.
    pub async fn is_idle(&self) -> Result<bool> {
        self.call(|o| async move {
            let has_due = async || {
                let now = SystemTime::from(o.synced().await?);
                let (gates, lanes) =
                    (o.store.gates(&o.queue, now).await?, o.store.lanes(&o.queue).await?);
                Ok::<_, Error>(
                    lanes.iter().any(|(lane, due_at)| *due_at <= now && !gates.is_paused(lane)),
                )
            };
            // Asked twice, since a job can move either way between two looks.
            Ok(!has_due().await?
                && o.store.count(&o.queue, Count::Leased, 1).await? == 0
                && !has_due().await?)
        })
        .await
    }

    /// Stops every worker from claiming these jobs, until [`resume`](Self::resume). What is already
    /// claimed still goes out.
    pub async fn pause(&self, scope: Scope) -> Result<()> {
        self.set_pause(scope, Some(Timestamp::NEVER)).await
    }

    /// The same for a limited time. It does not shorten a longer pause.
    pub async fn pause_for(&self, scope: Scope, span: Duration) -> Result<()> {
        let until = self.0.synced().await? + span;
        self.set_pause(scope, Some(until.min(Timestamp::NEVER))).await
    }

    /// Ends a pause, whoever began it.
    pub async fn resume(&self, scope: Scope) -> Result<()> {
        self.set_pause(scope, None).await
    }

    async fn set_pause(&self, scope: Scope, until: Option<Timestamp>) -> Result<()> {
        if let Scope::Tenant(tenant) = &scope {
            limits::check_id("tenant", tenant, limits::ID_BYTES)?;
        }
        self.call(
            |o| async move { o.store.set_pause(&o.queue, &scope, until.map(Into::into)).await },
        )
        .await
    }
}
