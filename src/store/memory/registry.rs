//! Subscriptions and workers in memory.

use std::time::Duration;

use async_trait::async_trait;

use super::Tables;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::store::{
    Amendment, RegistryQueries, ReplayGate, RetentionPolicy, RetentionSetting, Subscription,
    WorkerHeartbeat,
};

#[async_trait]
impl RegistryQueries for Tables {
    fn staleness(&self) -> Duration {
        Duration::ZERO
    }

    async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        Ok(lock(&self.subscriptions).clone())
    }

    async fn peek(&self) -> Result<Vec<Subscription>> {
        self.subscriptions().await
    }

    async fn register(&self, subscriptions: &[Subscription]) -> Result<()> {
        let mut stored = lock(&self.subscriptions);
        for new in subscriptions {
            let Some(old) = stored.iter_mut().find(|old| old.id == new.id) else {
                stored.push(new.clone());
                continue;
            };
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
        }
        Ok(())
    }

    /// Nothing can be lost here.
    async fn restore(&self, _: &Subscription, _: &[String]) -> Result<()> {
        Ok(())
    }

    async fn amend(&self, subscriber: &str, amendment: &Amendment) -> Result<()> {
        let mut stored = lock(&self.subscriptions);
        if let Some(found) = stored.iter_mut().find(|it| it.id == subscriber && !it.removed) {
            amend(found, amendment.clone());
        }
        Ok(())
    }

    async fn beat(&self, heartbeat: &WorkerHeartbeat, now: Timestamp) -> Result<()> {
        let mut workers = lock(&self.workers);
        workers.retain(|other| other.worker != heartbeat.worker);
        workers.push(heartbeat.clone());
        workers.retain(|worker| worker.until > now);
        Ok(())
    }

    async fn note_served(&self, subscribers: &[String], now: Timestamp) -> Result<()> {
        for it in lock(&self.subscriptions).iter_mut().filter(|it| subscribers.contains(&it.id)) {
            it.served_at = it.served_at.max(Some(now));
        }
        Ok(())
    }

    async fn live_workers(&self, now: Timestamp) -> Result<Vec<WorkerHeartbeat>> {
        Ok(lock(&self.workers).iter().filter(|worker| worker.until > now).cloned().collect())
    }

    async fn retention(&self) -> Result<RetentionPolicy> {
        Ok(RetentionPolicy { default_applies: true, settings: lock(&self.retention).clone() })
    }

    async fn set_retention(
        &self,
        owners: &[String],
        setting: &RetentionSetting,
        replaces_all: bool,
    ) -> Result<()> {
        let mut settings = lock(&self.retention);
        if replaces_all {
            settings.clear();
        }
        settings.extend(owners.iter().map(|owner| (owner.clone(), setting.clone())));
        Ok(())
    }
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
            if it.handler_pause_at(pause.until).is_none() {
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
