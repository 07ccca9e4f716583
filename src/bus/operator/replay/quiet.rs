//! What a replay waits for, once its gate is closed.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Operator, refusal};
use crate::Result;
use crate::store::{Change, Effect, Guard, Listing, State, Subscription};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// By default, MongoDB lets a transaction live for a minute and looks at that twice a minute.
const TRANSACTION_LIFE: Duration = Duration::from_secs(90);
const LEASE_WAIT: Duration = Duration::from_secs(600);
const PAGE_ROWS: usize = 512;

impl<S: Send + 'static> Operator<S> {
    pub(super) async fn await_quiet(&self, subscription: &Subscription) -> Result<()> {
        self.await_publishers(subscription).await?;
        let started = Instant::now();
        while self.has_leases(&subscription.id).await? {
            if started.elapsed() > LEASE_WAIT {
                let problem = "has waited ten minutes for handlers to end; run it again to go on";
                return Err(refusal(&subscription.id, problem));
            }
            sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    /// A publish that began before the subscriber came has no delivery for it. If it was quick, it
    /// has reached the server after the first wait here. If it was slow, it checks for itself.
    async fn await_publishers(&self, subscription: &Subscription) -> Result<()> {
        if self.now().await?.since(subscription.registered_at) > 2 * TRANSACTION_LIFE {
            return Ok(());
        }
        sleep(self.bus.slow_publish()).await;
        let started = Instant::now();
        while started.elapsed() < TRANSACTION_LIFE {
            let age = started.elapsed();
            let look = |bus: crate::RelayBus<S>, _| async move {
                bus.store().has_transaction_older_than(age).await
            };
            match self.call(look).await? {
                Some(false) => break,
                Some(true) => sleep(LOOK_INTERVAL).await,
                None => sleep(TRANSACTION_LIFE).await,
            }
        }
        Ok(())
    }

    /// It takes back expired leases, under which a frozen worker could still settle.
    async fn has_leases(&self, subscriber: &str) -> Result<bool> {
        let (listing, now) =
            (Listing::of(subscriber, &[State::Running], PAGE_ROWS), self.now().await?);
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let rows = bus.store().list(conn, &listing).await?;
            let expired = rows.iter().filter(|row| !row.is_live(now));
            let expired = Vec::from_iter(expired.filter_map(|row| Some((&row.target, row.lease?))));
            let sessions = Vec::from_iter(expired.iter().filter_map(|(_, lease)| lease.session));
            bus.backend().own.kill(&sessions).await?;
            let changes = Change::group(expired.into_iter().map(|(target, lease)| {
                (target.clone(), Guard::ExpiredHolder(lease.token), Effect::Recover { crash: None })
            }));
            match bus.store().apply(conn, &changes, now).await {
                Err(error) if !error.waited_too_long() => Err(error),
                _ => Ok(!rows.is_empty()),
            }
        })
        .await
    }
}
