//! What a replay waits for, once its gate is closed.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Operator;
use super::pages::{TRANSACTION_LIFE, refusal};
use crate::Result;
use crate::bus::expiry::{TakenBack, portions, session_of};
use crate::store::{DeliveryState, Effect, Listing, Subscription};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(600);
/// This long after a subscriber's `registered_at`, its registration has returned, and the fast
/// publishes that did not know of it have reached the server.
const REGISTRATION_TIME: Duration = Duration::from_secs(20);
const PAGE_ROWS: usize = 512;

impl<S: Send + 'static> Operator<S> {
    pub(super) async fn await_quiet(&self, subscription: &Subscription) -> Result<()> {
        self.await_publishers(subscription).await?;
        let started = Instant::now();
        while self.has_leases(&subscription.id).await? {
            if started.elapsed() > PATIENCE {
                let problem = "has waited ten minutes for handlers to end; resume it";
                return Err(refusal(&subscription.id, problem));
            }
            sleep(LOOK_INTERVAL).await;
        }
        Ok(())
    }

    /// Waits until no publish that began before the subscriber registered can still commit. Such a
    /// publish writes no delivery for the subscriber.
    ///
    /// A fast publish has reached the server by the end of the sleep, so the wait for open
    /// transactions covers it. A publish that takes longer than `slow_publish` checks the
    /// subscriptions again by itself.
    pub(super) async fn await_publishers(&self, subscription: &Subscription) -> Result<()> {
        let registered = self.now().await?.since(subscription.registered_at);
        let quiet_for = registered.saturating_sub(REGISTRATION_TIME);
        if quiet_for.is_zero() {
            sleep(self.bus.slow_publish()).await;
        }
        if self.await_transactions(quiet_for).await? {
            return Ok(());
        }
        let problem =
            "has waited ten minutes for an old transaction to end; end that, and resume it";
        Err(refusal(&subscription.id, problem))
    }

    /// Waits until every transaction that is older than `age` at the time of the call has ended.
    /// Returns false if that takes longer than `PATIENCE`.
    pub(in crate::bus::operator) async fn await_transactions(&self, age: Duration) -> Result<bool> {
        let started = Instant::now();
        while started.elapsed() < PATIENCE {
            let age = age + started.elapsed();
            let look = self.query(age, |bus, _, age| bus.store().has_transaction_older_than(*age));
            match look.await? {
                Some(true) => sleep(LOOK_INTERVAL).await,
                Some(false) => return Ok(true),
                None if age >= TRANSACTION_LIFE => return Ok(true),
                None => sleep(TRANSACTION_LIFE - age).await,
            }
        }
        Ok(false)
    }

    /// Whether any delivery of the subscriber is leased. It also takes back expired leases, since a
    /// frozen worker could otherwise wake up and still settle under one.
    async fn has_leases(&self, subscriber: &str) -> Result<bool> {
        let listing = Listing::of(subscriber, &[DeliveryState::Running], PAGE_ROWS);
        let now = self.now().await?;
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let rows = bus.store().list(conn, &listing).await?;
            let expired = Vec::from_iter(rows.iter().filter(|row| !row.is_live(now)));
            let sessions = Vec::from_iter(expired.iter().copied().filter_map(session_of));
            bus.backend().own.kill(&sessions).await?;
            for heads in portions(expired) {
                let recover = |_: &_, _: &mut _| Effect::Recover { crash: None };
                match bus.take_back(conn, &heads, now, recover, &mut TakenBack::default()).await {
                    Err(error) if error.waited_too_long() => break,
                    taken => taken?,
                }
            }
            Ok(!rows.is_empty())
        })
        .await
    }
}
