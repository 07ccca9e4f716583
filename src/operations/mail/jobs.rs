//! Selecting, listing and showing mail. The comments on the selection are the command's help.

use std::collections::HashMap;

use serde::Deserialize;

use crate::common::payload::named;
use crate::mail::audit::About;
use crate::mail::{Job, JobState, Jobs, Outbox, Scope};
use crate::operations::admin::RELATED;
use crate::operations::input::Paging;
use crate::operations::time::in_filter;
use crate::operations::views::{ExplainedJob, JobView, ObstacleView, PageView, PausedMail, each};
use crate::operations::{Admin, Answer};
use crate::{Error, Result};

/// Which mail.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct JobSelection {
    /// Only in this state: queued, sending, failed, delivery_unknown, accepted or cancelled
    #[cfg_attr(feature = "cli", arg(long))]
    pub state: Option<String>,
    /// Only this tenant's mail
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
    /// Only mail whose latest failure has this code, such as transport.auth
    #[cfg_attr(feature = "cli", arg(long))]
    pub code: Option<String>,
    /// Only mail that finished, or else was enqueued, from this time on: 2030-01-31T09:00:00Z, or 2h
    /// for two hours ago
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub since: Option<String>,
    /// Only mail from before this time
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub until: Option<String>,
    /// The command has a flag of its own for this.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub queue: Option<String>,
}

impl JobSelection {
    /// The state has no default, since what a repair risks depends on it.
    pub fn filter(self) -> Result<Jobs> {
        let Some(state) = self.state else {
            let problem = "name a state, such as queued, failed or delivery_unknown";
            return Err(Error::invalid("selection", problem));
        };
        let mut filter = Jobs::in_state(named::<JobState>("state", &state)?);
        if let Some(tenant) = self.tenant {
            filter = filter.tenant(tenant);
        }
        if let Some(code) = self.code {
            filter = filter.failure_code(code);
        }
        if let Some(since) = in_filter("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = in_filter("until", self.until)? {
            filter = filter.until(until);
        }
        if filter.since.zip(filter.until).is_some_and(|(since, until)| since > until) {
            return Err(Error::invalid("time range", "`since` is after `until`; swap them"));
        }
        Ok(filter)
    }
}

impl<S: Send + 'static> Admin<S> {
    pub async fn jobs(&self, selection: JobSelection, paging: Paging) -> Answer<PageView<JobView>> {
        let outbox = self.outbox()?;
        let listed = paging.of(outbox.list(selection.filter()?)).await?;
        let mut items = with_data(outbox, &listed.items).await?;
        let event_ids = items.iter().filter_map(|job| job.event_id.clone()).collect();
        let keys = match &self.operator {
            Some(operator) => operator.keys_of(event_ids).await?,
            None => HashMap::new(),
        };
        for job in &mut items {
            job.key = Some(job.event_id.as_ref().and_then(|id| keys.get(id)).cloned());
        }
        Ok(PageView { items, next: listed.next })
    }

    /// A job with its obstacles and its audit trail.
    pub async fn job(&self, id: &str) -> Answer<ExplainedJob> {
        let outbox = self.outbox()?;
        let job = outbox.require(&id.into()).await?;
        Ok(explained(outbox, &job, job.clone().into()).await?)
    }
}

/// The view of each job, with what it shows of the job's data, which a listing leaves out. The data
/// holds bodies and attachments, so only a few jobs have theirs loaded at a time.
pub(super) async fn with_data<S: Send + 'static>(
    outbox: &Outbox<S>,
    jobs: &[Job],
) -> Result<Vec<JobView>> {
    let mut views = Vec::new();
    for page in jobs.chunks(RELATED) {
        let mut loaded = outbox.with_data(page).await?;
        for mut job in page.iter().cloned() {
            if let Some(whole) = loaded.iter_mut().find(|whole| whole.id == job.id) {
                job.data = whole.data.take();
            }
            views.push(job.into());
        }
    }
    Ok(views)
}

/// Adds the job's obstacles and its audit trail to its `view`.
pub(super) async fn explained<S: Send + 'static>(
    outbox: &Outbox<S>,
    job: &Job,
    view: JobView,
) -> Result<ExplainedJob> {
    let mut obstacles: Vec<ObstacleView> = each(outbox.why(job).await?);
    // The detail of a pause is the name of what is paused.
    let name_of = |tenant: &Option<String>| {
        outbox.name_of(&tenant.clone().map_or(Scope::Queue, Scope::Tenant))
    };
    for obstacle in &mut obstacles {
        let mut tenants = [None, job.tenant.clone()].into_iter();
        let paused = tenants.find(|tenant| obstacle.detail == Some(name_of(tenant)));
        obstacle.pause = paused.map(|tenant| PausedMail { tenant });
    }
    let audit = each(outbox.trail(About::Job(job.id.clone())).await?);
    Ok(ExplainedJob { job: view, obstacles, audit })
}
