//! Pausing, resuming and removing subscribers.

use super::{Deliveries, Operator};
use crate::common::pattern;
use crate::store::{Amendment, News, Pause, Subscription};
use crate::{Changed, Error, Result, limits};

impl<S: Send + 'static> Operator<S> {
    /// The ids of all subscribers, in order.
    pub async fn subscribers(&self) -> Result<Vec<String>> {
        let all = self.peek().await?;
        let mut ids = Vec::from_iter(all.iter().filter(|it| !it.removed).map(|it| it.id.clone()));
        ids.sort();
        Ok(ids)
    }

    /// Like `subscribers`, but includes removed subscribers, which may still have deliveries.
    pub(crate) async fn subscribers_with_removed(&self) -> Result<Vec<String>> {
        let mut ids = Vec::from_iter(self.peek().await?.into_iter().map(|it| it.id));
        ids.sort();
        Ok(ids)
    }

    /// Stops every worker from claiming for a subscriber. Its deliveries keep collecting, and what
    /// is already claimed still runs.
    pub async fn pause(&self, subscriber: &str) -> Result<()> {
        let pause = Pause { event_type: None, at: self.now().await? };
        self.amend(subscriber, Amendment::Pause(pause)).await
    }

    /// Like [`pause`](Self::pause), but for one event type or pattern, written as it was subscribed
    /// to. Each key stops at its first event of that type.
    pub async fn pause_event_type(&self, subscriber: &str, event_type: &str) -> Result<()> {
        self.check_type(subscriber, event_type).await?;
        let pause = Pause { event_type: Some(event_type.into()), at: self.now().await? };
        self.amend(subscriber, Amendment::Pause(pause)).await
    }

    /// Ends every pause of a subscriber, also those of its event types and tenants.
    pub async fn resume(&self, subscriber: &str) -> Result<()> {
        self.resume_tenants(subscriber).await?;
        self.amend(subscriber, Amendment::ResumeAll).await
    }

    /// Ends the pause of the whole subscriber, but none of an event type or a tenant.
    pub async fn resume_keeping_type_pauses(&self, subscriber: &str) -> Result<()> {
        self.amend(subscriber, Amendment::Resume(None)).await
    }

    /// Ends the pause of one event type, but not one of the whole subscriber.
    pub async fn resume_event_type(&self, subscriber: &str, event_type: &str) -> Result<()> {
        self.check_type(subscriber, event_type).await?;
        self.amend(subscriber, Amendment::Resume(Some(event_type.into()))).await
    }

    /// Removes a subscriber, and cancels its unfinished deliveries.
    ///
    /// Deliveries that are running, or whose publish has not committed yet, are cancelled later, by
    /// the subscriber's workers or by the next purge. A process that registers the subscriber
    /// brings it back, so take it out of the code first.
    pub async fn remove(&self, subscriber: &str) -> Result<Changed> {
        let types = self.subscription(subscriber).await?.types;
        self.resume_tenants(subscriber).await?;
        self.amend(subscriber, Amendment::Remove(types)).await?;
        self.cancel_removed(Deliveries::of(subscriber)).await
    }

    /// Like [`remove`](Self::remove), but for one event type or pattern of a subscriber. Deliveries
    /// that another of its types or patterns covers are kept. Deliveries that cannot be cancelled
    /// at once are cancelled later by the subscriber's workers, and not by a purge.
    pub async fn remove_event_type(&self, subscriber: &str, event_type: &str) -> Result<Changed> {
        self.check_type(subscriber, event_type).await?;
        self.amend(subscriber, Amendment::RemoveType(event_type.into())).await?;
        self.cancel_removed(Deliveries::of(subscriber).event_type(event_type)).await
    }

    /// Refuses an event type that is not among the subscriber's current or removed types and has no
    /// pending deliveries, since it is probably a typo.
    async fn check_type(&self, subscriber: &str, event_type: &str) -> Result<()> {
        pattern::check(event_type)?;
        let it = self.subscription(subscriber).await?;
        if it.types.iter().chain(&it.removed_types).any(|name| name == event_type)
            || self.soonest(subscriber).await?.iter().any(|it| it.event_type == event_type)
        {
            return Ok(());
        }
        let problem = format!("`{subscriber}` has no `{event_type}`; it has {:?}", it.types);
        Err(Error::invalid("event type", problem))
    }

    /// Changes a subscription, and waits until no process uses a cached copy from before the
    /// change.
    pub(super) async fn amend(&self, subscriber: &str, amendment: Amendment) -> Result<()> {
        self.store_amendment(subscriber, amendment).await?;
        self.bus.wait_for_cache_expiry().await;
        self.bus.0.wakes.tell(News::Subscriber(subscriber));
        Ok(())
    }

    pub(super) async fn store_amendment(
        &self,
        subscriber: &str,
        amendment: Amendment,
    ) -> Result<()> {
        let is_removal = matches!(amendment, Amendment::Remove(_));
        if self.subscription(subscriber).await?.removed && !is_removal {
            return Err(Error::UnknownSubscriber { id: subscriber.into() });
        }
        let context = (subscriber.to_owned(), amendment);
        self.bus.retry(context, |bus, (id, amendment)| bus.store().amend(id, amendment)).await
    }

    /// A subscription, even one that has been removed: its deliveries can still be looked at.
    pub(super) async fn subscription(&self, subscriber: &str) -> Result<Subscription> {
        limits::check_name("subscriber id", subscriber)?;
        let found = self.peek().await?.into_iter().find(|it| it.id == subscriber);
        found.ok_or_else(|| Error::UnknownSubscriber { id: subscriber.into() })
    }

    pub(in crate::bus) async fn peek(&self) -> Result<Vec<Subscription>> {
        self.bus.retry((), |bus, ()| bus.store().peek()).await
    }

    pub(super) async fn subscribers_in(&self, filter: &Deliveries) -> Result<Vec<String>> {
        match &filter.subscriber {
            Some(subscriber) => Ok(vec![self.subscription(subscriber).await?.id]),
            None => self.subscribers_with_removed().await,
        }
    }
}
