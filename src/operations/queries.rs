//! What an operator can ask.

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::input::{EventSelection, Paging, Selection};
use super::{Admin, Answer, Refusal, views};
use crate::{Error, Events};

/// How long the question whether the store answers may take.
const PATIENCE: Duration = Duration::from_secs(3);
/// Half of the driver's default pool.
const SUBSCRIBERS_AT_ONCE: usize = 5;
/// How many of a key's events and timers `why` shows, and how many of an event's consequences are shown.
pub(super) const RELATED: usize = 20;

impl<S: Send + 'static> Admin<S> {
    pub async fn stats(&self, only: Option<String>) -> Answer {
        let is_of_all = only.is_none();
        let ids = match (only, &self.operator) {
            (Some(id), _) => vec![id],
            (None, Some(operator)) => operator.subscribers_with_removed().await?,
            (None, None) => Vec::new(),
        };
        let subscribers =
            stream::iter(ids).map(|id| self.subscriber(id)).buffered(SUBSCRIBERS_AT_ONCE);
        let mut subscribers: Vec<_> = subscribers.try_collect().await?;
        subscribers.retain(|it| {
            !is_of_all || it["removed"] == false || it["dead"] != 0 || it["held"] != 0
        });
        let mail = self.mail_stats().await?;
        let intake = match &self.operator {
            Some(_) => Some(views::intake(&self.operator()?.intake(None).await?)),
            None => None,
        };
        Ok(
            json!({ "subscribers": subscribers, "intake": intake, "mail": mail, "countLimit": self.count_limit }),
        )
    }

    /// The store's time, once the store has answered.
    pub async fn now(&self) -> Answer<SystemTime> {
        let asking = async {
            match &self.operator {
                Some(operator) => {
                    operator.subscribers().await?;
                    Ok(operator.now().await?.into())
                }
                None => self.mail_time().await,
            }
        };
        let answer = tokio::time::timeout(PATIENCE, asking).await;
        answer.map_err(|_| Error::Timeout { limit: PATIENCE })?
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
        view["purgedMail"] = self.purged_mail(std::slice::from_ref(&event), None).await?;
        Ok(view)
    }
}
