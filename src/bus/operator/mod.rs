//! Looking at deliveries and repairing them. None of it needs the application's event types.

mod deliveries;
mod erase;
mod events;
mod filter;
mod gauges;
mod intake;
mod purge;
mod rebuild;
mod repair;
mod replay;
mod reseal;
mod retention;
mod schedules;
mod stats;
mod subscribers;
mod tenants;
mod timers;
mod waits;
mod why;

use std::sync::Arc;

use futures::future::BoxFuture;
use mongodb::ClientSession;

pub use self::deliveries::{DeadLetters, Delivery};
pub use self::events::EventRecord;
pub use self::filter::{Deliveries, Events};
pub use self::intake::{Intake, SetAside, SetAsideFilter};
pub use self::purge::{Purge, Purged, Retained};
pub use self::rebuild::Damage;
pub use self::replay::{Replay, ReplayProgress};
pub use self::reseal::Resealed;
pub use self::retention::{Retention, StoredRetention};
pub use self::schedules::ScheduleRecord;
pub use self::stats::Stats;
pub use self::tenants::{RateScope, TenantStats};
pub use self::timers::Timer;
pub use self::why::Explanation;
use super::RelayBus;
use crate::common::clock::Timestamp;
use crate::common::session::{Attempts, Conn, Session};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::store::{Home, Row, Sealer};
use crate::{Result, Tx, limits};

/// Inspects and repairs a bus. It is cheap to clone.
///
/// ```no_run
/// # async fn run(bus: relaybus::RelayBus) -> relaybus::Result<()> {
/// let operator = bus.operator();
/// for obstacle in operator.why("warehouse", "o1").await?.obstacles {
///     println!("{} {}", obstacle.kind.reason(), obstacle.kind.remedy());
/// }
/// operator.requeue(&relaybus::Deliveries::of("warehouse").key("o1")).await?;
/// # Ok(()) }
/// ```
pub struct Operator<S = ClientSession> {
    bus: RelayBus<S>,
    count_limit: u64,
    /// Decrypts sealed contents for display. It has no key if the operator must not show them.
    sealer: Arc<Sealer>,
}

type Work<'a, T> = BoxFuture<'a, Result<T>>;

/// Work on the store. It runs in a task of its own, so it borrows what it needs from a context.
type Query<S, C, T> = for<'a> fn(&'a RelayBus<S>, &'a mut Conn<'_, S>, &'a C) -> Work<'a, T>;

/// A callback that receives the progress of a long operation.
type OnProgress<'a, P> = Box<dyn FnMut(&P) + Send + 'a>;

impl<S: Send + 'static> RelayBus<S> {
    /// The calls for inspecting and repairing this bus.
    pub fn operator(&self) -> Operator<S> {
        Operator {
            bus: self.clone(),
            count_limit: limits::COUNT,
            sealer: self.backend().sealer.clone(),
        }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Sets the number at which each count stops, which bounds its cost. The default is
    /// [`limits::COUNT`].
    #[must_use]
    pub fn count_up_to(self, limit: u64) -> Self {
        Self { count_limit: limit.clamp(1, u32::MAX.into()), ..self }
    }

    /// Sets whether the operator decrypts sealed contents for display, provided that its bus has
    /// the key. By default it does.
    #[cfg(feature = "dashboard")]
    pub(crate) fn opening_sealed(self, opens: bool) -> Self {
        Self {
            sealer: if opens { self.bus.backend().sealer.clone() } else { Arc::default() },
            ..self
        }
    }

    /// Prepares a row for display. Its sealed failure texts are decrypted, or hidden if that is not
    /// possible.
    async fn shown(&self, mut row: Row) -> Row {
        let _ = self.sealer.open_failures(&mut row).await;
        row
    }

    #[cfg(feature = "mail")]
    pub(crate) fn sealer(&self) -> &Sealer {
        self.bus.sealer()
    }

    pub(crate) fn home(&self) -> &Home {
        &self.bus.backend().home
    }

    pub(crate) async fn now(&self) -> Result<Timestamp> {
        self.bus.backend().clock.synced().await
    }

    /// Runs calls on the store in a task and a session of their own, under a deadline.
    async fn call<T: Send + 'static, Fut>(
        &self,
        calls: impl FnOnce(RelayBus<S>, Session<S>) -> Fut,
    ) -> Result<T>
    where
        Fut: Future<Output = Result<T>> + Send + 'static,
    {
        detached(2 * DATABASE_WAIT, calls(self.bus.clone(), self.bus.session().await?)).await
    }

    /// Like `call`, for work that needs only a connection.
    async fn query<C: Send + Sync + 'static, T: Send + 'static>(
        &self,
        context: C,
        work: Query<S, C, T>,
    ) -> Result<T> {
        self.call(
            |bus, mut session| async move { work(&bus, &mut session.conn()?, &context).await },
        )
        .await
    }

    /// Like `query`, in a transaction.
    async fn atomically<C: Send + Sync + 'static, T: Send + 'static>(
        &self,
        context: C,
        work: Query<S, C, T>,
    ) -> Result<T> {
        self.call(|bus, mut session| async move {
            let all = (bus, context, work);
            let done = session.transact(&all, |(bus, context, work), session| {
                Box::pin(async move { work(bus, &mut session.conn()?, context).await })
            });
            done.await
        })
        .await
    }

    /// Like `call`, but runs `work` in a transaction that may publish.
    async fn transact<C: Send + Sync + 'static, T: Send + 'static>(
        &self,
        context: C,
        work: impl for<'a> Fn(&'a C, &'a mut Tx<S>) -> Work<'a, T> + Send + Sync + 'static,
    ) -> Result<T> {
        self.call(|bus, session| async move {
            Tx::new(&bus, session).run(&mut Attempts::within(DATABASE_WAIT), &context, work).await
        })
        .await
    }
}

impl<S> Clone for Operator<S> {
    fn clone(&self) -> Self {
        Self { bus: self.bus.clone(), count_limit: self.count_limit, sealer: self.sealer.clone() }
    }
}

opaque_debug!(Operator<S>);
