//! What an operator can ask about mail, and pausing it. `without_mail.rs` stands in for this module
//! in a build without mail.

mod find;
mod repair;
pub(crate) mod views;

use std::collections::HashMap;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::repair::{JobSelection, MailAction, ResolutionName};
use super::input::Paging;
use super::queries::{READS_AT_ONCE, RELATED};
use super::views::{each, obstacle, page};
use super::{Admin, Answer, Refusal, with_notes};
use crate::mail::audit::About;
use crate::mail::{Job, Outbox, Scope};
use crate::{Obstacle, Result};

/// The mail queue, or one tenant's part of it.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct Tenant {
    /// Only this tenant's mail
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
    /// The command has a flag of its own for this.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub queue: Option<String>,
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

    /// Switches to the store's queue with this name, if a name is given.
    pub async fn in_queue(self, name: Option<&str>) -> Answer<Self> {
        let Some(name) = name.filter(|name| Some(*name) != self.mail_queue()) else {
            return Ok(self);
        };
        let found = self.outbox()?.every_queue().await?.into_iter().find(|it| it.queue() == name);
        let missing =
            || Refusal::NotFound(format!("the queue {name:?} has no mail; check its name"));
        Ok(Self { outbox: Some(found.ok_or_else(missing)?), ..self })
    }

    /// Switches to the queue that has this job.
    pub async fn in_queue_of(self, job: &str) -> Answer<Self> {
        let found = self.outbox()?.get_all(vec![job.into()]).await?.pop();
        self.in_queue(found.as_ref().map(|job| job.queue.as_str())).await
    }

    /// The stats of the selected queue, followed by those of the store's other queues.
    pub(super) async fn mail_stats(&self) -> Answer<Vec<Value>> {
        let Some(outbox) = &self.outbox else { return Ok(Vec::new()) };
        let limit = self.count_limit;
        let view = |queue: Outbox<S>| async move {
            Ok(views::queue(queue.queue(), &queue.stats_up_to(limit).await?, queue.now().await?))
        };
        stream::iter(outbox.every_queue().await?)
            .map(view)
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await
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
        let answer = json!({ "queue": outbox.queue(), "tenant": of.tenant, "paused": paused });
        let others = if paused { Vec::new() } else { outbox.stats_up_to(1).await?.pauses };
        let notes = others.iter().map(|it| format!("Still paused: {}.", outbox.name_of(&it.scope)));
        Ok(with_notes(answer, notes.collect()))
    }

    pub async fn jobs(&self, selection: JobSelection, paging: Paging) -> Answer {
        let list = self.outbox()?.list(selection.filter()?);
        let mut listed = paging.of(list).await?;
        listed.items = with_data(self.outbox()?, listed.items).await?;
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

    /// A job with its obstacles and its audit trail.
    pub async fn job(&self, id: &str) -> Answer {
        let outbox = self.outbox()?;
        Ok(explained(outbox, &outbox.require(&id.into()).await?).await?)
    }
}

/// Loads the jobs' data, which a listing leaves out. It keeps only what `views::job` shows, and so
/// drops bodies and attachments.
async fn with_data<S: Send + 'static>(outbox: &Outbox<S>, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
    for page in jobs.chunks_mut(RELATED) {
        for whole in outbox.with_data(page).await? {
            let listed = page.iter_mut().filter(|job| job.id == whole.id);
            listed.for_each(|job| job.data = views::gist(&whole));
        }
    }
    Ok(jobs)
}

async fn explained<S: Send + 'static>(outbox: &Outbox<S>, job: &Job) -> Result<Value> {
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
