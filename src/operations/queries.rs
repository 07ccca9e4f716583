//! What an operator can ask.

use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};

use super::admin::{READS_AT_ONCE, RELATED};
use super::input::{EventSelection, Paging, Selection};
use super::search::{FoundMail, MailSearch};
use super::views::{
    self, DeadLetterGroups, DeliveryView, EventDetails, ListedEvent, Overview, PageView,
    SubscriberView,
};
use super::{Admin, Answer, Refusal};
use crate::{DeliveryState, Error, Events};

/// The timeout of the check whether the store answers.
const PATIENCE: Duration = Duration::from_secs(3);

impl<S: Send + 'static> Admin<S> {
    pub async fn stats(&self, only: Option<String>) -> Answer<Overview> {
        let is_of_all = only.is_none();
        let ids = match (only, &self.operator) {
            (Some(id), _) => vec![id],
            (None, Some(operator)) => operator.subscribers_with_removed().await?,
            (None, None) => Vec::new(),
        };
        let subscribers = stream::iter(ids).map(|id| self.subscriber(id)).buffered(READS_AT_ONCE);
        let mut subscribers: Vec<SubscriberView> = subscribers.try_collect().await?;
        subscribers.retain(|it| !is_of_all || !it.removed || it.dead > 0 || it.held > 0);
        let mut queues = self.mail_stats().await?.into_iter();
        let (mut intake, mut timer_waits) = (None, Vec::new());
        if let Ok(operator) = self.operator() {
            intake = Some(operator.intake(None).await?.into());
            timer_waits =
                views::waits(operator.firing_waits().await?, operator.now().await?.into());
        }
        let (mail, other_mail) = (queues.next(), queues.collect());
        let count_limit = self.count_limit;
        Ok(Overview { subscribers, intake, timer_waits, mail, other_mail, count_limit })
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

    async fn subscriber(&self, id: String) -> Answer<SubscriberView> {
        let operator = self.operator()?;
        let stats = operator.stats(&id).await?;
        Ok(SubscriberView::new(id, stats, operator.now().await?.into()))
    }

    pub async fn deliveries(
        self,
        selection: Selection,
        paging: Paging,
    ) -> Answer<PageView<DeliveryView>> {
        Ok(paging.of(self.operator()?.list(&selection.filter()?)).await?.into())
    }

    pub async fn dead_letters(self, selection: Selection) -> Answer<DeadLetterGroups> {
        let is_alive =
            |state: &DeliveryState| ![DeliveryState::Dead, DeliveryState::Held].contains(state);
        if selection.states()?.iter().any(is_alive) {
            let problem = "a dead letter is `dead` or `held`; list any other state as deliveries";
            return Err(Error::invalid("state", problem).into());
        }
        let groups = self.operator()?.dead_letters(&selection.filter()?).await?;
        Ok(DeadLetterGroups { groups: views::each(groups) })
    }

    pub async fn events(
        self,
        search: EventSelection,
        paging: Paging,
    ) -> Answer<PageView<ListedEvent>> {
        Ok(paging.of(self.operator()?.events(&search.filter()?)).await?.into())
    }

    /// An event with its deliveries, the events that it caused, and its mail.
    pub async fn event(&self, id: &str) -> Answer<EventDetails> {
        let operator = self.operator()?;
        let missing =
            || Refusal::NotFound(format!("there is no event {id:?}; it may have been purged"));
        let event = operator.event(id).await?.ok_or_else(missing)?;
        let caused = operator.events(&Events::all().caused_by(id)).limit(RELATED).await?;
        let (event_ids, latest) = (&[id.to_owned()], std::slice::from_ref(&event));
        let FoundMail { mail, mut notes, .. } =
            self.find_mail(MailSearch { event_ids, latest, ..MailSearch::default() }).await?;
        if caused.next.is_some() {
            notes.push(format!("It has caused more than these {RELATED} events. List the events by their cause to see all."));
        }
        Ok(EventDetails { event: event.into(), caused: caused.into(), mail, notes })
    }
}
