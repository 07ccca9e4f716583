//! Choosing a mail queue, counting its jobs, and pausing it.

use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::mail::{Outbox, Scope};
use crate::operations::admin::READS_AT_ONCE;
use crate::operations::views::{MailQueueView, PauseView};
use crate::operations::{Admin, Answer, Refusal};

/// The mail queue, or one tenant's part of it.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct MailPauseTarget {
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
    pub async fn mail_stats(&self) -> Answer<Vec<MailQueueView>> {
        let Some(outbox) = &self.outbox else { return Ok(Vec::new()) };
        let limit = self.count_limit;
        let view = |queue: Outbox<S>| async move {
            Ok(MailQueueView::new(
                queue.queue(),
                queue.stats_up_to(limit).await?,
                queue.now().await?,
            ))
        };
        stream::iter(outbox.every_queue().await?)
            .map(view)
            .buffered(READS_AT_ONCE)
            .try_collect()
            .await
    }

    pub async fn mail_time(&self) -> Answer<SystemTime> {
        let Some(outbox) = &self.outbox else { return Ok(SystemTime::now()) };
        outbox.ping().await?;
        Ok(outbox.now().await?)
    }

    pub async fn set_mail_paused(
        &self,
        of: MailPauseTarget,
        paused: bool,
    ) -> Answer<PauseView<MailPauseTarget>> {
        let outbox = self.outbox()?;
        let scope = of.tenant.clone().map_or(Scope::Queue, Scope::Tenant);
        if paused {
            outbox.pause(scope).await?
        } else {
            outbox.resume(scope).await?
        }
        let target = MailPauseTarget { queue: Some(outbox.queue().into()), ..of };
        let others = if paused { Vec::new() } else { outbox.stats_up_to(1).await?.pauses };
        let notes = others.iter().map(|it| format!("Still paused: {}.", outbox.name_of(&it.scope)));
        Ok(PauseView { target, paused, notes: notes.collect() })
    }
}
