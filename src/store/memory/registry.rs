//! Subscriptions and workers in memory.

use std::time::Duration;

use async_trait::async_trait;

use super::{ONLY, Step, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::retention::Settings;
use crate::store::{
    Amendment, BusHeartbeat, EventRetention, RegistryQueries, ReplayGate, STALENESS, Subscription,
};

#[async_trait]
impl RegistryQueries for Tables {
    /// Caching the subscriptions is useful only if reads take time, as on a simulated network.
    fn staleness(&self) -> Duration {
        if self.client.network.is_some() { STALENESS } else { Duration::ZERO }
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        let write = |db: &mut Step<'_>| Ok(db.all(self.subscriptions).cloned().collect());
        self.client.write_alone("subscriptions", write).await
    }

    async fn peek(&self) -> Result<Vec<Subscription>> {
        self.client.read_alone("peek", |db| db.all(self.subscriptions).cloned().collect()).await
    }

    async fn register(&self, subscriptions: &[Subscription]) -> Result<()> {
        let write = |db: &mut Step<'_>| {
            subscriptions.iter().try_for_each(|new| {
                let old = db.get(self.subscriptions, &new.id).cloned();
                let merged = old.map_or_else(|| new.clone(), |old| merge(old, new));
                db.put(self.subscriptions, &new.id, merged)
            })
        };
        self.client.write_alone("register", write).await
    }

    /// Does nothing, since the memory store cannot lose a subscription.
    async fn restore(&self, _: &Subscription, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<()> {
        let amended = |old: &Subscription| {
            let mut new = Some(old.clone()).filter(|it| !it.removed)?;
            amend(&mut new, amendment.clone());
            Some(new)
        };
        let write = |db: &mut Step<'_>| db.edit(self.subscriptions, subscriber, amended).map(drop);
        self.client.write_alone("amend", write).await
    }

    async fn beat(&self, heartbeat: &BusHeartbeat, now: Timestamp) -> Result<()> {
        self.workers.beat(&self.client, "", heartbeat, now).await
    }

    async fn note_served(&self, subscribers: &[String], now: Timestamp) -> Result<()> {
        let served = |it: &Subscription| {
            Some(Subscription { served_at: it.served_at.max(Some(now)), ..it.clone() })
        };
        let write = |db: &mut Step<'_>| {
            subscribers.iter().try_for_each(|id| db.edit(self.subscriptions, id, served).map(drop))
        };
        self.client.write_alone("note_served", write).await
    }

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<BusHeartbeat>> {
        self.workers.live(&self.client, "", now).await
    }

    /// Nothing is sealed in memory.
    async fn renew_key_check(&self) -> Result<()> {
        Ok(())
    }

    async fn retention(&self) -> Result<EventRetention> {
        let stored =
            self.client.read_alone("retention", |db| db.get(self.retention, ONLY).cloned());
        let default = EventRetention { revision: 0, retentions: Settings::of_new_store() };
        Ok(stored.await?.unwrap_or(default))
    }

    async fn replace_retention(&self, retention: &EventRetention) -> Result<bool> {
        let write = |db: &mut Step<'_>| db.replace(self.retention, ONLY, retention);
        self.client.write_alone("set_retention", write).await
    }
}

fn merge(mut old: Subscription, new: &Subscription) -> Subscription {
    if std::mem::take(&mut old.removed) {
        old.gate.clone_from(&new.gate);
    }
    old.hold_key_when_dead = new.hold_key_when_dead;
    old.registered_at = new.registered_at;
    old.rates = new.rates;
    old.by_tenant |= new.by_tenant;
    old.removed_types.retain(|name| !new.types.contains(name));
    old.types.retain(|name| !new.types.contains(name));
    old.types.extend_from_slice(&new.types);
    old
}

fn amend(it: &mut Subscription, amendment: Amendment) {
    let plan = it.gate.as_ref().and_then(|gate| gate.plan.as_ref());
    match amendment {
        Amendment::Pause(pause) => {
            if it.pauses.iter().all(|other| other.event_type != pause.event_type) {
                it.pauses.push(pause);
            }
        }
        Amendment::PauseForHandler(pause) => {
            if it.handler_pause.as_ref().is_none_or(|stored| stored.until < pause.until) {
                it.handler_pause = Some(pause);
            }
        }
        Amendment::Resume(name) => {
            it.handler_pause.take_if(|_| name.is_none());
            it.pauses.retain(|pause| pause.event_type != name);
        }
        Amendment::ResumeAll => {
            it.handler_pause = None;
            it.pauses.clear();
        }
        Amendment::RemoveType(removed) => {
            it.types.retain(|name| *name != removed);
            it.pauses.retain(|pause| pause.event_type.as_ref() != Some(&removed));
            it.removed_types.retain(|name| *name != removed);
            it.removed_types.push(removed);
        }
        Amendment::Remove(types) => {
            it.removed_types.extend(types);
            it.removed = true;
            it.types = Vec::new();
            it.pauses = Vec::new();
            it.handler_pause = None;
            it.gate = None;
        }
        Amendment::BeginReplay(at, new) if plan.is_none() => {
            it.generation += u32::from(new.rerun);
            it.gate = Some(ReplayGate {
                at: it.gate.as_ref().map_or(at, |gate| gate.at),
                plan: Some(new),
            });
        }
        Amendment::EndReplay(id) if plan.is_some_and(|plan| plan.id == id) => it.gate = None,
        Amendment::SkipReplay if plan.is_none() => it.gate = None,
        Amendment::BeginReplay(..) | Amendment::EndReplay(_) | Amendment::SkipReplay => {}
        Amendment::ServeByTenant => it.by_tenant = true,
        Amendment::NoteTenantChange => it.tenant_changes += 1,
        Amendment::SetRate(rate) => it.operator_rates.all = rate,
        Amendment::SetTenantRate(rate) => it.operator_rates.each_tenant = rate,
    }
}
