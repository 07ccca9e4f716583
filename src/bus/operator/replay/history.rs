//! Lets a subscriber that registered with history start without a replay, if there are no earlier
//! events for it.

use super::Operator;
use super::pages::{CLOCK_MARGIN, PAGE_EVENTS};
use crate::Result;
use crate::store::{Amendment, EventPlace, EventQuery, Subscription};

impl<S: Send + 'static> Operator<S> {
    /// Opens the subscriber's gate if it cannot have missed any event, and returns whether that is
    /// the case.
    pub(in crate::bus) async fn start_if_no_history(
        &self,
        subscription: &Subscription,
    ) -> Result<bool> {
        if self.may_have_history(subscription).await? {
            return Ok(false);
        }
        // A transaction that began before the subscriber registered may still commit an event that
        // has no delivery for it.
        self.await_publishers(subscription).await?;
        if self.may_have_history(subscription).await? {
            return Ok(false);
        }
        self.amend(&subscription.id, Amendment::SkipReplay).await.map(|()| true)
    }

    /// Whether the subscriber may have missed an event. The answer is yes once any event of its
    /// types has been purged.
    async fn may_have_history(&self, subscription: &Subscription) -> Result<bool> {
        let mut query = EventQuery {
            types: Some(subscription.types.clone()),
            until: subscription.registered_at + CLOCK_MARGIN,
            oldest_first: true,
            ..EventQuery::latest(PAGE_EVENTS)
        };
        loop {
            let events = self.search(query.clone()).await?;
            if events.iter().any(|it| !it.cancelled && !it.subscribers.contains(&subscription.id)) {
                return Ok(true);
            }
            let Some(last) = events.last() else { break };
            query.after = Some(EventPlace::of(last));
        }
        Ok(self.purged_through(&subscription.types).await?.is_some())
    }
}
