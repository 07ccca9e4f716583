//! What an operator can ask about mail, and pausing it. `without_mail.rs` stands in for this module
//! in a build without mail.

mod repair;
pub(crate) mod views;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::repair::{JobSelection, MailAction, ResolutionName};
use super::input::Paging;
use super::queries::RELATED;
use super::views::{each, obstacle, page};
use super::{Admin, Answer, Refusal};
use crate::mail::audit::About;
use crate::mail::{Job, Outbox, Scope};
use crate::{EventRecord, Obstacle, limits};

/// The mail queue, or one tenant's part of it.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct Tenant {
    /// Only this tenant's mail
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
}

impl<S: Send + 'static> Admin<S> {
    pub fn outbox(&self) -> Answer<&Outbox<S>> {
        let missing = "there is no outbox here; check the database and the collection prefix";
        self.outbox.as_ref().ok_or_else(|| Refusal::NotFound(missing.into()))
    }

    #[cfg(feature = "cli")]
    pub fn of_mail_only(self) -> Self {
        Self { operator: None, ..self }
    }

    pub fn mail_queue(&self) -> Option<&str> {
        self.outbox.as_ref().map(Outbox::queue)
    }

    pub(super) async fn mail_stats(&self) -> Answer {
        let Some(outbox) = &self.outbox else { return Ok(Value::Null) };
        Ok(views::queue(outbox.queue(), &outbox.stats_up_to(self.count_limit).await?))
    }

    pub(super) async fn mail_of_event(&self, event_id: &str) -> Answer {
        let mut mail = Vec::new();
        for job in self.jobs_of(&[event_id]).await?.iter().take(RELATED) {
            mail.push(self.job(job.id.as_str()).await?);
        }
        Ok(mail.into())
    }

    /// The latest mail that these events have led to, perhaps through one subscriber only. Or else one job.
    pub(super) async fn mail_of_key(
        &self,
        events: &[EventRecord],
        subscriber: Option<&str>,
        job: Option<&str>,
    ) -> Answer {
        let ids = Vec::from_iter(events.iter().map(|event| event.id.as_str()));
        let mut jobs = match job {
            Some(id) => Vec::from_iter(self.outbox()?.get(id).await?),
            None => self.jobs_of(&ids).await?,
        };
        jobs.retain(|job| subscriber.is_none() || job.subscriber.as_deref() == subscriber);
        jobs.reverse();
        jobs.truncate(RELATED);
        let mut mail = Vec::new();
        for job in &self.with_data(jobs).await? {
            mail.push(self.explained(job).await?);
        }
        Ok(mail.into())
    }

    /// The trails of purged mail that may belong to one of these events, or of this one job.
    pub(super) async fn purged_mail(&self, events: &[EventRecord], job: Option<&str>) -> Answer {
        let Some(outbox) = self.outbox.as_ref().filter(|it| it.can_search()) else {
            return Ok(json!([]));
        };
        let correlations = BTreeSet::from_iter(events.iter().map(|it| it.correlation_id.clone()));
        let trails = match job {
            Some(id) => vec![About::Job(id.into())],
            None => correlations.into_iter().map(About::Correlation).collect(),
        };
        let mut by_job = BTreeMap::<_, Vec<_>>::new();
        for about in trails {
            let is_theirs =
                |id: &String| job.is_some() || events.iter().any(|event| event.id == *id);
            let trail = outbox.trail(about).await?.into_iter();
            for entry in trail.filter(|entry| entry.event_id.as_ref().is_none_or(is_theirs)) {
                by_job.entry(entry.job.clone()).or_default().push(entry);
            }
        }
        let mut purged = Vec::new();
        for (id, trail) in by_job.into_iter().take(RELATED) {
            if outbox.get_all(vec![id.clone()]).await?.is_empty() {
                purged.push(json!({ "id": id, "audit": each(&trail, views::audit_entry) }));
            }
        }
        Ok(purged.into())
    }

    /// If there is or was such a job, the id of the event that it is known to answer.
    pub(super) async fn event_of_mail(&self, id: &str) -> Answer<Option<Option<String>>> {
        let Some(outbox) = self.outbox.as_ref().filter(|_| id.len() <= limits::NAME_BYTES) else {
            return Ok(None);
        };
        Ok(match outbox.get(id).await? {
            Some(job) => Some(job.event_id),
            None => outbox.trail(About::Job(id.into())).await?.first().map(|_| None),
        })
    }

    pub(super) async fn mail_time(&self) -> Answer<SystemTime> {
        let Some(outbox) = &self.outbox else { return Ok(SystemTime::now()) };
        outbox.ping().await?;
        Ok(outbox.now().await?)
    }

    pub async fn set_mail_paused(&self, of: &Tenant, paused: bool) -> Answer {
        let outbox = self.outbox()?;
        let scope = of.tenant.clone().map_or(Scope::Queue, Scope::Tenant);
        if paused {
            outbox.pause(scope).await?
        } else {
            outbox.resume(scope).await?
        }
        Ok(json!({ "queue": outbox.queue(), "tenant": of.tenant, "paused": paused }))
    }

    pub async fn jobs(&self, selection: JobSelection, paging: Paging) -> Answer {
        let list = self.outbox()?.list(selection.filter()?);
        let mut listed = paging.of(list).await?;
        listed.items = self.with_data(listed.items).await?;
        let event_ids = listed.items.iter().filter_map(|job| job.event_id.clone()).collect();
        let keys = match &self.operator {
            Some(operator) => operator.keys_of(event_ids).await?,
            None => HashMap::new(),
        };
        Ok(page(&listed, |job| {
            let mut view = views::job(job);
            view["key"] = json!(job.event_id.as_ref().and_then(|id| keys.get(id)));
            view
        }))
    }

    /// A list leaves out what its mails say. This brings that, without their bodies and attachments.
    async fn with_data(&self, mut jobs: Vec<Job>) -> Answer<Vec<Job>> {
        for page in jobs.chunks_mut(RELATED) {
            for whole in self.outbox()?.with_data(page).await? {
                let listed = page.iter_mut().filter(|job| job.id == whole.id);
                listed.for_each(|job| job.data = views::gist(&whole));
            }
        }
        Ok(jobs)
    }

    /// A job with its obstacles and its audit trail.
    pub async fn job(&self, id: &str) -> Answer {
        let job = self.outbox()?.require(&id.into()).await?;
        self.explained(&job).await
    }

    async fn explained(&self, job: &Job) -> Answer {
        let outbox = self.outbox()?;
        let scopes = [Some(Scope::Queue), job.tenant.clone().map(Scope::Tenant)];
        let view_of = |it: &Obstacle| {
            let mut view = obstacle(it);
            let is_meant = |scope: &&Scope| it.detail == Some(outbox.name_of(scope));
            if let Some(scope) = scopes.iter().flatten().find(is_meant) {
                view["pause"] = json!({ "tenant": views::tenant_of(scope) });
            }
            view
        };
        let mut view = views::job(job);
        view["obstacles"] = each(&outbox.why(job).await?, view_of);
        view["audit"] = each(&outbox.trail(About::Job(job.id.clone())).await?, views::audit_entry);
        Ok(view)
    }

    async fn jobs_of(&self, event_ids: &[&str]) -> Answer<Vec<Job>> {
        let Some(outbox) = &self.outbox else { return Ok(Vec::new()) };
        Ok(outbox.of_events(event_ids).await?)
    }
}
