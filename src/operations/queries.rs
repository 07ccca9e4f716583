//! What an operator can ask.

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use super::input::{EventSelection, Paging, Selection};
use super::search::MailSearch;
use super::{Admin, Answer, Refusal, views, with_notes};
use crate::{DeliveryState, Error, Events};

/// The timeout of the check whether the store answers.
const PATIENCE: Duration = Duration::from_secs(3);
/// The most reads that one answer runs concurrently: half of the driver's default connection pool.
pub(super) const READS_AT_ONCE: usize = 5;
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
        let subscribers = stream::iter(ids).map(|id| self.subscriber(id)).buffered(READS_AT_ONCE);
        let mut subscribers: Vec<_> = subscribers.try_collect().await?;
        subscribers.retain(|it| {
            !is_of_all || it["removed"] == false || it["dead"] != 0 || it["held"] != 0
        });
        let mut queues = self.mail_stats().await?.into_iter();
        let (mut intake, mut timer_waits) = (None, json!([]));
        if let Ok(operator) = self.operator() {
            intake = Some(views::intake(&operator.intake(None).await?));
            timer_waits =
                views::waits(&operator.firing_waits().await?, operator.now().await?.into());
        }
        Ok(json!({
            "subscribers": subscribers,
            "intake": intake,
            "timerWaits": timer_waits,
            "mail": queues.next(),
            "otherMail": Vec::from_iter(queues),
            "countLimit": self.count_limit,
        }))
    }

    /// The store's time. It makes a query first, so it fails if the store does not answer.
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
        let operator = self.operator()?;
        Ok(views::subscriber(&id, &operator.stats(&id).await?, operator.now().await?.into()))
    }

    pub async fn deliveries(&self, selection: Selection, paging: Paging) -> Answer {
        let operator = self.operator()?;
        let filter = selection.filter()?;
        Ok(views::page(&paging.of(operator.list(&filter)).await?, views::delivery))
    }

    pub async fn dead_letters(&self, selection: Selection) -> Answer {
        let is_alive =
            |state: &DeliveryState| ![DeliveryState::Dead, DeliveryState::Held].contains(state);
        if selection.states()?.iter().any(is_alive) {
            let problem = "a dead letter is `dead` or `held`; list any other state as deliveries";
            return Err(Error::invalid("state", problem).into());
        }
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
        let (event_ids, latest) = (&[id.to_owned()], &[event]);
        let mut mail =
            self.find_mail(MailSearch { event_ids, latest, ..MailSearch::default() }).await?;
        view["mail"] = mail.jobs.into();
        view["purgedMail"] = mail.purged.into();
        if caused.next.is_some() {
            mail.notes.push(format!("It has caused more than these {RELATED} events. List the events by their cause to see all."));
        }
        Ok(with_notes(view, mail.notes))
    }
}
