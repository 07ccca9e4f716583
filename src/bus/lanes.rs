//! Moving deliveries between lanes.
//!
//! A claim does not see the parked lane, so the head of a key must not stay parked. One process may
//! finish a head while another parks its followers. If each read the key before it wrote, neither
//! would see a reason to unpark, and the key would stop. So each reads the key *after* its own
//! write, and at least one sees the other's write. [`FreedKeys`] tracks the keys that still need
//! this read, and a sweep makes up for a process that died before it. `faults::parking` tests these
//! races.

use std::sync::Arc;

use super::RelayBus;
use super::wakes::Signals;
use crate::Result;
use crate::common::session::Conn;
use crate::store::{
    Change, DeliveryLane, DeliveryState, Effect, FreedKeys, Guard, Hint, Listing, Route, Row,
    Target, UpTo,
};

/// The lanes of one subscriber.
pub(super) struct Lanes<S> {
    bus: RelayBus<S>,
    subscriber: String,
    signals: Arc<Signals>,
}

impl<S: Send + 'static> Lanes<S> {
    pub fn of(bus: &RelayBus<S>, subscriber: &str) -> Self {
        Self {
            bus: bus.clone(),
            subscriber: subscriber.into(),
            signals: bus.0.wakes.of(subscriber),
        }
    }

    /// Creates the set in which a write that finishes deliveries records their keys.
    pub fn freed_keys(&self) -> FreedKeys {
        FreedKeys::new(self.signals.wants_sweep.clone())
    }

    /// Parks these followers, and counts them.
    pub async fn park(&self, conn: &mut Conn<'_, S>, followers: Vec<Target>) -> Result<usize> {
        let mut keys = self.freed_keys();
        for follower in &followers {
            keys.add(&follower.route);
        }
        let parked = self.change_pending(conn, followers, Effect::Park).await;
        // A head may have finished meanwhile, and a write that failed may have landed.
        if self.unpark_heads(conn, &keys.routes()).await? > 0 {
            tracing::debug!("a head finished while its followers were being parked");
        }
        keys.all_clear();
        parked
    }

    /// Moves those of these rows that are still due into their tenants' lanes, and counts them.
    pub async fn sort(&self, conn: &mut Conn<'_, S>, rows: &[&Row]) -> Result<usize> {
        let sorting = |row: &&Row| {
            (row.target.clone(), Guard::Due { suspect: row.suspect }, Effect::MoveToTenantLane)
        };
        self.bus.apply(conn, &Change::group(rows.iter().map(sorting))).await
    }

    /// After a write that has finished deliveries: moves the new heads to the ready lane, and tells
    /// the workers of this process about them.
    pub async fn unpark(&self, conn: &mut Conn<'_, S>, freed: FreedKeys) -> Result<()> {
        self.unpark_heads(conn, &freed.routes()).await?;
        freed.all_clear();
        Ok(())
    }

    /// Like [`Self::unpark`], for a transaction that finishes `row` and cannot read again after its
    /// commit. It moves the key's next row to the ready lane and locks it, so that parking it must
    /// wait for the commit. If there is no next row, it locks the key's counter, so that a
    /// publisher must wait.
    pub async fn unpark_next(
        &self,
        conn: &mut Conn<'_, S>,
        row: &Row,
        freed: FreedKeys,
    ) -> Result<()> {
        if let Some(key) = row.route().key() {
            let listing = Listing {
                route: Some(row.route().clone()),
                after: Some((row.route().clone(), row.sequence)),
                ..Listing::of(&self.subscriber, &[DeliveryState::Pending], 1)
            };
            match self.bus.store().list(conn, &listing).await?.pop() {
                None => self.bus.store().touch_key(conn, key).await?,
                Some(next) => {
                    for effect in [Effect::Unpark, Effect::Touch] {
                        self.change_pending(conn, vec![next.target.clone()], effect).await?;
                    }
                }
            }
        }
        freed.all_clear();
        Ok(())
    }

    /// Reads the head of each of these keys, and tells this process's workers of those that are
    /// pending. Moves the parked ones to the ready lane, and counts them.
    pub async fn unpark_heads(&self, conn: &mut Conn<'_, S>, keys: &[&Route]) -> Result<usize> {
        let keys = Vec::from_iter(keys.iter().copied().map(UpTo::end));
        let heads = self.bus.store().heads(conn, &self.subscriber, &keys).await?;
        self.unpark_these(conn, &heads).await
    }

    /// Like [`Self::unpark_heads`], for heads that the caller has already read after its write.
    pub async fn unpark_these(&self, conn: &mut Conn<'_, S>, heads: &[Row]) -> Result<usize> {
        let parked = heads.iter().filter(|head| head.is_in(DeliveryLane::Parked));
        let parked = parked.map(|head| head.target.clone());
        let unparked = self.change_pending(conn, parked.collect(), Effect::Unpark).await?;
        for head in heads.iter().filter(|head| head.state == DeliveryState::Pending) {
            self.signals.hint(Hint::of(head));
        }
        Ok(unparked)
    }

    async fn change_pending(
        &self,
        conn: &mut Conn<'_, S>,
        targets: Vec<Target>,
        effect: Effect,
    ) -> Result<usize> {
        let change = Change { targets, guard: Guard::In(DeliveryState::Pending), effect };
        self.bus.apply(conn, &[change]).await
    }
}
