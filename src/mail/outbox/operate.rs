//! Looking at jobs, and pausing them.

use std::time::Duration;

use super::Outbox;
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::mail::audit::{About, Entry};
use crate::mail::{Job, JobId, Jobs, Scope};
use crate::{Error, List, Result, limits};

/// Where a job stands in a list: its finishing time, and its id.
pub(super) type ListPosition = (i64, JobId);

pub(super) fn position_of(job: &Job) -> ListPosition {
    (job.progress.finished_at.map_or(0, |at| Timestamp::from(at).0), job.id.clone())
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
        Ok(self.get_all(vec![id]).await?.pop().filter(|job| job.queue == self.0.queue))
    }

    /// Those of the listed jobs that are still there, as they are now and with their data.
    pub(crate) async fn with_data(&self, listed: &[Job]) -> Result<Vec<Job>> {
        self.get_all(listed.iter().map(|job| job.id.clone()).collect()).await
    }

    /// The jobs with these ids, whichever queue of the store they are in.
    pub(crate) async fn get_all(&self, ids: Vec<JobId>) -> Result<Vec<Job>> {
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        self.call(|o| async move { o.store.get(&ids).await }).await
    }

    #[cfg(feature = "dashboard")]
    pub(crate) async fn now(&self) -> Result<std::time::SystemTime> {
        Ok(self.0.synced().await?.into())
    }

    /// Succeeds if the store answers.
    pub(crate) async fn ping(&self) -> Result<()> {
        self.get_all(vec!["-".into()]).await.map(drop)
    }

    pub(crate) async fn require(&self, id: &JobId) -> Result<Job> {
        let unknown = || Error::UnknownJob { job: id.to_string(), queue: self.0.queue.clone() };
        self.get(id).await?.ok_or_else(unknown)
    }

    /// Lists the jobs of a [`JobState`](crate::mail::JobState) or of a [`Jobs`] filter. Finished ones come latest first, and
    /// others in descending order of their ids. Their data may be left out.
    pub fn list(&self, filter: impl Into<Jobs>) -> List<'_, Job> {
        let filter = filter.into();
        let read = move |limit, after| async move { self.find(&filter, after, limit).await };
        List::new(read, position_of)
    }

    /// The first `limit` jobs that the filter selects, starting after the cursor `after`.
    pub(super) async fn find(
        &self,
        filter: &Jobs,
        mut after: Option<ListPosition>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        filter.check()?;
        let mut found = Vec::new();
        loop {
            let asked = filter.clone();
            let start = after.map(|(time, id)| (Timestamp(time).into(), id));
            let page = self
                .call(|o| async move { o.store.find(&o.queue, &asked, start, limit).await })
                .await?;
            let oldest = page.last().and_then(|job| job.progress.finished_at);
            let is_past_range = oldest.is_some() && oldest < filter.since;
            let is_last = page.len() < limit || is_past_range;
            after = page.last().map(position_of);
            found.extend(page.into_iter().filter(|job| filter.includes(job)));
            if is_last || found.len() >= limit {
                found.truncate(limit);
                return Ok(found);
            }
        }
    }

    /// The jobs that handlers made of these events, a thousand at most.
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

    /// Stops every worker from claiming these jobs, until [`resume`](Self::resume). What is already
    /// claimed still goes out.
    pub async fn pause(&self, scope: Scope) -> Result<()> {
        self.set_pause(scope, Some(Timestamp::NEVER)).await
    }

    /// Like [`pause`](Self::pause), for a limited time. It does not shorten a longer pause.
    pub async fn pause_for(&self, scope: Scope, span: Duration) -> Result<()> {
        let until = self.0.synced().await? + span;
        self.set_pause(scope, Some(until.min(Timestamp::NEVER))).await
    }

    /// Ends a pause, whoever began it.
    pub async fn resume(&self, scope: Scope) -> Result<()> {
        self.set_pause(scope, None).await
    }

    pub(in crate::mail) fn check_tenants_can_pause(&self) -> Result<()> {
        let problem = "this outbox's store cannot pause one tenant; pause the queue, or give the \
             tenant a queue of its own";
        let can = self.0.store.has_lanes();
        can.then_some(()).ok_or_else(|| Error::invalid("pause", problem))
    }

    async fn set_pause(&self, scope: Scope, until: Option<Timestamp>) -> Result<()> {
        if let Scope::Tenant(tenant) = &scope {
            limits::check_id("tenant", tenant, limits::ID_BYTES)?;
            self.check_tenants_can_pause()?;
        }
        let write = || {
            let (o, scope) = (self.0.clone(), scope.clone());
            async move { o.store.set_pause(&o.queue, &scope, until.map(Into::into)).await }
        };
        retry_idempotent(DATABASE_WAIT, write).await
    }
}
