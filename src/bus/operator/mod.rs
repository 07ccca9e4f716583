//! Looking at deliveries and repairing them. None of it needs the application's event types.

mod filter;
mod list;
mod purge;
mod repair;
mod stats;

use mongodb::ClientSession;

pub use self::filter::Deliveries;
pub use self::list::{Cursor, Delivery, List, Page};
pub use self::purge::{Purged, Retention};
pub use self::repair::Changed;
pub use self::stats::Stats;
use super::RelayBus;
use crate::store::{Amendment, Subscription};
use crate::task::{DATABASE_WAIT, detached};
use crate::{Error, Result, limits};

/// Inspects and repairs a bus. It is cheap to clone.
pub struct Operator<S = ClientSession>(RelayBus<S>);

impl<S: Send + 'static> RelayBus<S> {
    /// The calls for inspecting and repairing this bus.
    pub fn operator(&self) -> Operator<S> {
        Operator(self.clone())
    }
}

impl<S: Send + 'static> Operator<S> {
    /// The ids of all registered subscribers, in order.
    pub async fn subscribers(&self) -> Result<Vec<String>> {
        let mut ids: Vec<_> = self.0.subscriptions().await?.iter().map(|s| s.id.clone()).collect();
        ids.sort();
        Ok(ids)
    }

    /// Stops every worker from claiming for a subscriber. Its deliveries keep collecting, and what
    /// is already claimed still runs.
    pub async fn pause(&self, subscriber: &str) -> Result<()> {
        self.amend(subscriber, Amendment::Pause(true)).await
    }

    /// Ends a pause.
    pub async fn resume(&self, subscriber: &str) -> Result<()> {
        self.amend(subscriber, Amendment::Pause(false)).await?;
        self.0.0.wakes.wake(Some(subscriber));
        Ok(())
    }

    async fn amend(&self, subscriber: &str, amendment: Amendment) -> Result<()> {
        limits::check_name("subscriber id", subscriber)?;
        let (store, id) = (self.0.backend().store.clone(), subscriber.to_owned());
        if !detached(DATABASE_WAIT, async move { store.amend(&id, &amendment).await }).await? {
            return Err(Error::UnknownSubscriber { id: subscriber.into() });
        }
        self.0.outwait_copies().await;
        Ok(())
    }

    async fn subscription(&self, subscriber: &str) -> Result<Subscription> {
        limits::check_name("subscriber id", subscriber)?;
        let found = self.0.subscriptions().await?.iter().find(|s| s.id == subscriber).cloned();
        found.ok_or_else(|| Error::UnknownSubscriber { id: subscriber.into() })
    }
}

impl<S> Clone for Operator<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

opaque_debug!(Operator<S>);
