//! Storing a worker's subscriptions, and storing them again if they get lost.
//!
//! After a dropped collection or a partial restore, publishers find no subscription, and commit
//! events without deliveries. A worker that notices stores the subscription again as it last saw
//! it, with a closed gate and a *catch-up* plan. A catch-up is a replay that any worker of the
//! subscriber runs. It delivers the missed events before any later one. `mongo::damage` tests this.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use super::{RelayBus, Retention};
use crate::common::clock::Timestamp;
use crate::common::retention::RENEWAL;
use crate::common::task::{DATABASE_WAIT, detached, retry_idempotent};
use crate::store::{
    Amendment, DeliveryState, EventPlace, EventQuery, Listing, ReplayGate, ReplayPlan, RowKind,
    Subscription,
};
use crate::worker::{Control, WorkerPart};
use crate::{Error, Result, limits};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A catch-up begins this long before the subscription was last known to exist. Around the time of
/// the loss, some publishers still have the subscription cached and others do not, so there is no
/// exact point from which events were missed.
const MARGIN: Duration = Duration::from_secs(60);

/// What a worker has stored, or is to store.
pub(super) struct Registration<S> {
    pub bus: RelayBus<S>,
    pub subscriptions: Vec<Subscription>,
    pub retention: Retention,
    pub program: String,
}

/// Watches over a registration that has been stored.
struct RegistrationMonitor<S> {
    registration: Registration<S>,
    /// When the registration completed. The subscribers must get every event from this time on.
    registered_at: Timestamp,
    /// For each subscription, when it was last seen in the store, and its state at that time.
    seen: tokio::sync::Mutex<Vec<(Timestamp, Subscription)>>,
}

impl<S: Send + 'static> Registration<S> {
    /// Stores the registration, and returns the worker part that restores it if it gets lost.
    pub async fn store(self) -> Result<Arc<dyn WorkerPart>> {
        let bus = self.bus.clone();
        self.store_retention().await?;
        let mut stored = Vec::new();
        if !self.subscriptions.is_empty() {
            self.restore_if_lost_earlier().await?;
            bus.retry(self.subscriptions.clone(), |bus, all| bus.store().register(all)).await?;
            self.keep_tenant_lanes_served().await?;
            stored = bus.operator().peek().await?;
            // Wait even if this call changed nothing. Another process may have stored the same
            // subscription a moment ago, and publishers' caches may not have it yet.
            bus.wait_for_cache_expiry().await;
        }
        let registered_at = bus.backend().clock.now();
        let seen = self.subscriptions.iter().map(|ours| {
            (registered_at, stored.iter().find(|it| it.id == ours.id).unwrap_or(ours).clone())
        });
        let seen = Vec::from_iter(seen).into();
        Ok(Arc::new(RegistrationMonitor { registration: self, registered_at, seen }))
    }

    async fn store_retention(&self) -> Result<()> {
        let ids = Vec::from_iter(self.subscriptions.iter().map(|it| it.id.clone()));
        self.bus.operator().register_retention(&self.retention, &ids, &self.program).await
    }

    /// Restores the subscriptions that were lost while no worker was running. The sign of that is a
    /// subscriber that has deliveries but no subscription.
    async fn restore_if_lost_earlier(&self) -> Result<()> {
        let stored = self.bus.operator().peek().await?;
        for ours in self.subscriptions.iter().filter(|it| stored.iter().all(|s| s.id != it.id)) {
            let bus = self.bus.clone();
            let any = Listing::of(&ours.id, &DeliveryState::ALL, 1);
            let rows =
                async move { bus.store().list(&mut bus.session().await?.conn()?, &any).await };
            if let Some(row) = detached(DATABASE_WAIT, rows).await?.pop() {
                let since = self.last_served(ours).await?.unwrap_or(row.created_at);
                self.restore(Subscription { gate: None, ..ours.clone() }, &ours.types, since)
                    .await?;
            }
        }
        Ok(())
    }

    /// Turns `by_tenant` on for each subscriber that has rows in tenant lanes. A subscription that
    /// was lost, or restored from a backup, may lack the flag, and those rows would then never be
    /// claimed.
    async fn keep_tenant_lanes_served(&self) -> Result<()> {
        let others = self.subscriptions.iter().filter(|it| !it.by_tenant);
        let ids = Vec::from_iter(others.map(|it| it.id.clone()));
        let amend = |bus: RelayBus<S>, mut ids: Vec<String>| async move {
            let mut session = bus.session().await?;
            let conn = &mut session.conn()?;
            let row_kind = RowKind::InTenantLanes { types: None };
            while let Some(owner) =
                bus.store().subscribers_with(conn, &ids, row_kind, 1).await?.pop()
            {
                bus.store().amend(&owner, &Amendment::ServeByTenant).await?;
                ids.retain(|id| *id != owner);
            }
            Ok(())
        };
        retry_idempotent(DATABASE_WAIT, || amend(self.bus.clone(), ids.clone())).await
    }

    /// Where a catch-up should begin: the time of an event that has a delivery for the subscriber,
    /// and is at least `MARGIN` older than the latest such event. If none is that old, it is the
    /// time of the earliest one.
    async fn last_served(&self, subscription: &Subscription) -> Result<Option<Timestamp>> {
        let types = Some(subscription.types.clone());
        let mut query = EventQuery { types, ..EventQuery::latest(limits::PAGE_ITEMS) };
        let mut latest = None;
        let mut earliest = None;
        loop {
            let events = self.bus.operator().search(query.clone()).await?;
            for event in events.iter().filter(|it| it.subscribers.contains(&subscription.id)) {
                earliest = Some(event.at);
                if latest.get_or_insert(event.at).since(event.at) >= MARGIN {
                    return Ok(earliest);
                }
            }
            let Some(last) = events.last() else { return Ok(earliest) };
            query.after = Some(EventPlace::of(last));
        }
    }

    /// Stores a subscription again. One that awaited a replay goes on awaiting it, and any other
    /// catches up from `since`.
    async fn restore(
        &self,
        mut subscription: Subscription,
        lost_types: &[String],
        since: Timestamp,
    ) -> Result<()> {
        tracing::error!(
            part = subscription.id,
            "the subscription is missing from the store; registering again, and catching up on the \
             events in between. After a drop or a partial restore, run `relaybus doctor`"
        );
        let now = self.bus.backend().clock.synced().await?;
        let id = Uuid::new_v4().to_string();
        let plan = ReplayPlan { id, since, rerun: false, effects: true, is_catch_up: true };
        subscription.gate.get_or_insert(ReplayGate { at: now, plan: Some(plan) });
        subscription.registered_at = now;
        let context = (subscription, lost_types.to_vec());
        self.bus
            .retry(context, |bus, (it, lost_types)| bus.store().restore(it, lost_types))
            .await?;
        self.bus.wait_for_cache_expiry().await;
        Ok(())
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for RegistrationMonitor<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let Registration { bus, subscriptions, retention, program } = &self.registration;
        if subscriptions.is_empty() {
            let renewal = || bus.operator().renew_retention(retention, program);
            while let Some(renewed) = control.stop.run_until_cancelled(renewal()).await {
                if let Err(error) = renewed {
                    control.report_error("worker", "register", &error);
                }
                if !control.rest(RENEWAL).await {
                    break;
                }
            }
            return Ok(());
        }
        // A catch-up that shutdown cuts off is stored, and the next worker goes on with it.
        while let Some(checked) = control.stop.run_until_cancelled(self.check(&control)).await {
            match checked {
                Err(error) if error.is_fatal() || control.draining => return Err(error),
                Err(error) => control.report_error("worker", "register", &error),
                Ok(()) => {}
            }
            if !control.rest(CHECK_INTERVAL).await {
                break;
            }
        }
        Ok(())
    }
}

impl<S: Send + 'static> RegistrationMonitor<S> {
    async fn check(&self, control: &Control) -> Result<()> {
        let Registration { bus, subscriptions, .. } = &self.registration;
        let now = bus.backend().clock.now();
        let stored = bus.subscriptions().await?;
        for (ours, (seen_at, seen)) in subscriptions.iter().zip(&mut *self.seen.lock().await) {
            let current = stored.iter().find(|it| it.id == ours.id).cloned().unwrap_or_default();
            let is_lost =
                |name: &&String| !current.types.contains(name) && !current.has_removed(name);
            let lost_types = Vec::from_iter(ours.types.iter().filter(is_lost).cloned());
            if lost_types.is_empty() {
                *seen_at = now;
                *seen = current;
            } else if lost_types.iter().any(|name| !seen.has_removed(name)) {
                let problem = format!("the subscription of `{}` had gone missing", ours.id);
                control.report_error(&ours.id, "register", &Error::Schema { problem });
                let since = (*seen_at - MARGIN).max(self.registered_at).max(seen.registered_at);
                self.registration.store_retention().await?;
                self.registration.restore(seen.clone(), &lost_types, since).await?;
            }
        }
        // Catch-ups run only after all subscriptions are restored, so that no subscriber's
        // registration waits for another's catch-up.
        for stored in bus.subscriptions().await?.iter() {
            let plan = stored.gate.as_ref().and_then(|gate| gate.plan.as_ref());
            let is_ours = subscriptions.iter().any(|ours| ours.id == stored.id);
            if is_ours && plan.is_some_and(|plan| plan.is_catch_up) {
                let events = bus.operator().resume_replay(&stored.id).await?.added;
                tracing::warn!(part = stored.id, events, "caught up after a lost subscription");
                control.note_progress();
            }
        }
        Ok(())
    }
}
