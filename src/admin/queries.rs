//! What an operator can ask.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::input::{Paging, Search, Selection};
use super::mail::JobSelection;
use super::{Admin, Answer, Refusal, views};
use crate::mail::audit::About;
use crate::mail::{Job, Outbox};
use crate::{EventRecord, Events};

/// Half of the driver's default pool.
const SUBSCRIBERS_AT_ONCE: usize = 5;
/// How many of a key's events `why` shows, and how many of an event's consequences are shown.
const RELATED: usize = 20;

impl<S: Send + 'static> Admin<S> {
    pub async fn stats(&self, only: Option<String>) -> Answer {
        let ids = match (only, &self.operator) {
            (Some(id), _) => vec![id],
            (None, Some(operator)) => operator.subscribers().await?,
            (None, None) => Vec::new(),
        };
        let subscribers =
            stream::iter(ids).map(|id| self.subscriber(id)).buffered(SUBSCRIBERS_AT_ONCE);
        let subscribers: Vec<_> = subscribers.try_collect().await?;
        let mail = match &self.outbox {
            Some(it) => views::queue(it.queue(), &it.stats_up_to(self.count_limit).await?),
            None => Value::Null,
        };
        Ok(json!({ "subscribers": subscribers, "mail": mail, "countLimit": self.count_limit }))
    }

    async fn subscriber(&self, id: String) -> Answer {
        Ok(views::subscriber(&id, &self.operator()?.stats(&id).await?))
    }

    pub async fn deliveries(&self, selection: Selection, paging: Paging) -> Answer {
        let (operator, filter) = (self.operator()?, selection.filter()?);
        Ok(views::page(&paging.of(operator.list(&filter)).await?, views::delivery))
    }

    pub async fn dead_letters(&self, selection: Selection) -> Answer {
        let groups = self.operator()?.dead_letters(&selection.filter()?).await?;
        Ok(json!({ "groups": views::each(&groups, views::dead_letters) }))
    }

    pub async fn events(&self, search: Search, paging: Paging) -> Answer {
        let (operator, filter) = (self.operator()?, search.filter()?);
        Ok(views::page(&paging.of(operator.events(&filter)).await?, views::event))
    }

    /// An event with its deliveries, the events that it caused, and its mail.
    pub async fn event(&self, id: &str) -> Answer {
        let operator = self.operator()?;
        let missing =
            || Refusal::NotFound(format!("there is no event {id:?}; it may have been purged"));
        let event = operator.event(id).await?.ok_or_else(missing)?;
        let caused = operator.events(&Events::all().caused_by(id)).limit(RELATED).await?;
        let (mut view, mut mail) = (views::event(&event), Vec::new());
        for job in self.jobs_of(&[event]).await?.iter().take(RELATED) {
            mail.push(self.job(job.id.as_str()).await?);
        }
        (view["caused"], view["mail"]) = (views::page(&caused, views::event), mail.into());
        Ok(view)
    }

    /// What holds up a key, for one subscriber or each, and what became of its latest events.
    pub async fn why(&self, only: Option<String>, key: &str) -> Answer {
        let operator = self.operator()?;
        let events = operator.events(&Events::all().key(key)).limit(RELATED).await?.items;
        let mut jobs = self.jobs_of(&events).await?;
        jobs.retain(|job| only.is_none() || job.subscriber == only);
        let (mut subscribers, mut mail) = (Vec::new(), Vec::new());
        for id in if let Some(id) = only { vec![id] } else { operator.subscribers().await? } {
            let it = operator.why(&id, key).await?;
            subscribers.push(json!({
                "id": id,
                "head": it.head.as_ref().map(views::delivery),
                "obstacles": views::each(&it.obstacles, views::obstacle),
                "deadLetters": views::each(&it.dead_letters, views::delivery),
            }));
        }
        for job in jobs.iter().rev().take(RELATED) {
            mail.push(self.explained(job).await?);
        }
        let events = views::each(&events, views::event);
        let queue = self.outbox.as_ref().map(Outbox::queue);
        Ok(
            json!({ "key": key, "mailQueue": queue, "subscribers": subscribers, "events": events, "mail": mail }),
        )
    }

    pub async fn jobs(&self, selection: JobSelection, paging: Paging) -> Answer {
        let list = self.outbox()?.list(selection.filter()?);
        Ok(views::page(&paging.of(list).await?, views::job))
    }

    /// A job with its obstacles and its audit trail.
    pub async fn job(&self, id: &str) -> Answer {
        let outbox = self.outbox()?;
        let job = outbox.require(&id.into()).await?;
        let mut view = self.explained(&job).await?;
        view["audit"] = views::each(&outbox.trail(About::Job(job.id)).await?, views::audit_entry);
        Ok(view)
    }

    async fn explained(&self, job: &Job) -> Answer {
        let mut view = views::job(job);
        view["obstacles"] = views::each(&self.outbox()?.why(job).await?, views::obstacle);
        Ok(view)
    }

    async fn jobs_of(&self, events: &[EventRecord]) -> Answer<Vec<Job>> {
        let Some(outbox) = &self.outbox else { return Ok(Vec::new()) };
        Ok(outbox.of_events(&Vec::from_iter(events.iter().map(|it| it.id.as_str()))).await?)
    }
}
