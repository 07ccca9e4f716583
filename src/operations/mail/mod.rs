//! What an operator can ask about mail, and pausing it. `without_mail.rs` stands in for this module
//! in a build without mail.

mod repair;
pub(crate) mod views;

use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::repair::{JobSelection, MailAction, ResolutionName};
use super::input::Paging;
use super::queries::RELATED;
use super::views::{each, obstacle, page};
use super::{Admin, Answer, Refusal};
use crate::EventRecord;
use crate::mail::audit::About;
use crate::mail::{Job, Outbox, Scope};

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

    /// The latest mail that a key's events have led to, perhaps through one subscriber only.
    pub(super) async fn mail_of_key(
        &self,
        events: &[EventRecord],
        subscriber: Option<&str>,
    ) -> Answer {
        let ids = Vec::from_iter(events.iter().map(|event| event.id.as_str()));
        let mut jobs = self.jobs_of(&ids).await?;
        jobs.retain(|job| subscriber.is_none() || job.subscriber.as_deref() == subscriber);
        let mut mail = Vec::new();
        for job in jobs.iter().rev().take(RELATED) {
            mail.push(self.explained(job).await?);
        }
        Ok(mail.into())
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
        Ok(page(&paging.of(list).await?, views::job))
    }

    /// A job with its obstacles and its audit trail.
    pub async fn job(&self, id: &str) -> Answer {
        let outbox = self.outbox()?;
        let job = outbox.require(&id.into()).await?;
        let mut view = self.explained(&job).await?;
        view["audit"] = each(&outbox.trail(About::Job(job.id)).await?, views::audit_entry);
        Ok(view)
    }

    async fn explained(&self, job: &Job) -> Answer {
        let mut view = views::job(job);
        view["obstacles"] = each(&self.outbox()?.why(job).await?, obstacle);
        Ok(view)
    }

    async fn jobs_of(&self, event_ids: &[&str]) -> Answer<Vec<Job>> {
        let Some(outbox) = &self.outbox else { return Ok(Vec::new()) };
        Ok(outbox.of_events(event_ids).await?)
    }
}
