//! What an operator can ask.

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::input::{EventSelection, Paging, Selection};
use super::{Admin, Answer, Refusal, timers, views};
use crate::Events;

/// Half of the driver's default pool.
const SUBSCRIBERS_AT_ONCE: usize = 5;
/// How many of a key's events and timers `why` shows, and how many of an event's consequences are shown.
pub(super) const RELATED: usize = 20;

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
        let mail = self.mail_stats().await?;
        let intake = match &self.operator {
            Some(_) => Some(views::intake(&self.operator()?.intake(None).await?)),
            None => None,
        };
        Ok(
            json!({ "subscribers": subscribers, "intake": intake, "mail": mail, "countLimit": self.count_limit }),
        )
    }

    async fn subscriber(&self, id: String) -> Answer {
        Ok(views::subscriber(&id, &self.operator()?.stats(&id).await?))
    }

    pub async fn deliveries(&self, selection: Selection, paging: Paging) -> Answer {
        let operator = self.operator()?;
        let filter = selection.filter()?;
        Ok(views::page(&paging.of(operator.list(&filter)).await?, views::delivery))
    }

    pub async fn dead_letters(&self, selection: Selection) -> Answer {
        let groups = self.operator()?.dead_letters(&selection.filter()?).await?;
        Ok(json!({ "groups": views::each(&groups, views::dead_letters) }))
    }

    pub async fn events(&self, search: EventSelection, paging: Paging) -> Answer {
        let operator = self.operator()?;
        let filter = search.filter()?;
        Ok(views::page(&paging.of(operator.events(&filter)).await?, views::event))
    }

    /// An event with its deliveries, the events that it caused, and its mail.
    pub async fn event(&self, id: &str) -> Answer {
        let operator = self.operator()?;
        let missing =
            || Refusal::NotFound(format!("there is no event {id:?}; it may have been purged"));
        let event = operator.event(id).await?.ok_or_else(missing)?;
        let caused = operator.events(&Events::all().caused_by(id)).limit(RELATED).await?;
        let mut view = views::event(&event);
        view["caused"] = views::page(&caused, views::event);
        view["mail"] = self.mail_of_event(id).await?;
        Ok(view)
    }

    /// What holds up a key, for one subscriber or each, and what became of its latest events.
    pub async fn why(&self, only: Option<String>, key: &str) -> Answer {
        let operator = self.operator()?;
        let events = operator.events(&Events::all().key(key)).limit(RELATED).await?.items;
        let mail = self.mail_of_key(&events, only.as_deref()).await?;
        let ids = match only {
            Some(id) => vec![id],
            None => operator.subscribers().await?,
        };
        let timers = operator.timers(Some(key)).limit(RELATED).await?.items;
        let mut subscribers = Vec::new();
        for id in ids {
            let it = operator.why(&id, key).await?;
            subscribers.push(json!({
                "id": id,
                "head": it.head.as_ref().map(views::delivery),
                "obstacles": views::each(&it.obstacles, views::obstacle),
                "deadLetters": views::each(&it.dead_letters, views::delivery),
            }));
        }
        Ok(json!({
            "key": key,
            "mailQueue": self.mail_queue(),
            "subscribers": subscribers,
            "intake": views::intake(&operator.intake(Some(key)).await?),
            "timers": views::each(&timers, timers::timer),
            "events": views::each(&events, views::event),
            "mail": mail,
        }))
    }
}
