//! Why a timer or a schedule that is due has not fired.

use std::time::{Duration, SystemTime};

use super::Timer;
use crate::bus::fire::{intake_since, waits_for_intake};
use crate::common::clock::Timestamp;
use crate::store::{DueOrder, DueQuery, Origin, Route, UpTo};
use crate::{Obstacle, ObstacleKind, Operator, Result};

/// A timer or a schedule that is late without any fault is reported only once it is this late.
const PATIENCE: Duration = Duration::from_secs(60);

impl<S: Send + 'static> Operator<S> {
    /// What holds up a timer or a schedule of a key, if it is due. For a timer, `first` is the
    /// key's earliest timer: whatever blocks that one also blocks the key's later timers.
    pub(crate) async fn why_unfired(
        &self,
        (name, key): (&str, &str),
        due_at: SystemTime,
        first: Option<&Timer>,
    ) -> Result<Vec<Obstacle>> {
        let (now, due_at) = (self.now().await?, Timestamp::from(due_at));
        if due_at > now {
            return Ok(Vec::new());
        }
        let obstacle = |kind| Obstacle::new(kind, name, due_at, None);
        let mut obstacles = Vec::new();
        if self.live_workers(now).await?.is_empty() {
            obstacles.push(obstacle(ObstacleKind::TimerNoWorker));
        }
        if self.is_locked(key).await? {
            obstacles.push(obstacle(ObstacleKind::KeyLocked));
        }
        if let Some(Timer { key, set_by: Some(subscriber), .. }) = first.cloned() {
            let detail = Some(format!("`{subscriber}` has not finished the key {key:?}"));
            let heads = self.call(|bus, mut session| async move {
                let route = Route::of_key(&key);
                bus.store().heads(&mut session.conn()?, &subscriber, &[UpTo::end(&route)]).await
            });
            if !heads.await?.is_empty() {
                obstacles.push(Obstacle { detail, ..obstacle(ObstacleKind::TimerBlocked) });
            }
        }
        if let Some(Timer { key, set_by, .. }) = first.cloned() {
            let since = self.call(|bus, mut session| async move {
                Ok(intake_since(&bus, &mut session.conn()?, &[&key]).await?.remove(&key))
            });
            if waits_for_intake(due_at, set_by.is_some(), since.await?) {
                obstacles.push(obstacle(ObstacleKind::TimerBehindIntake));
            }
        }
        if obstacles.is_empty() {
            obstacles.push(obstacle(ObstacleKind::TimerDue));
        }
        Ok(obstacles)
    }

    /// Whether a worker reports that it cannot fire for this key, because an open transaction keeps
    /// the key locked.
    pub(in crate::bus::operator) async fn is_locked(&self, key: &str) -> Result<bool> {
        let (now, route) = (self.now().await?, Route::of_key(key));
        let leases = self.query((), |bus, _, ()| bus.store().firing_leases()).await?;
        Ok(leases.all.iter().any(|lease| lease.until > now && lease.locked.contains(&route)))
    }

    /// What holds up the timer and the schedule that have been due longest: for each cause, the wait
    /// that began first.
    pub(crate) async fn firing_waits(&self) -> Result<Vec<Obstacle>> {
        let now = self.now().await?;
        let mut waits = Vec::new();
        if let Some(timer) = self.timers(None).limit(1).await?.items.first() {
            waits.extend(
                self.why_unfired((&timer.name, &timer.key), timer.due_at, Some(timer)).await?,
            );
        }
        for order in [DueOrder::Oldest { from: None }, DueOrder::Parked { after: None }] {
            let due = self.call(|bus, mut session| async move {
                let origin = Origin::Schedules;
                let query = DueQuery { origin, order, due_by: now, except: &[], limit: 1 };
                bus.store().due(&mut session.conn()?, &query).await
            });
            let Some(item) = due.await?.pop() else { continue };
            let name = item.id.value().unwrap_or_default();
            let names = (name.as_str().unwrap_or_default(), item.route.key().unwrap_or_default());
            waits.extend(self.why_unfired(names, item.moment.at.into(), None).await?);
        }
        waits.retain(|wait| wait.is_fault() || now.since(wait.since.into()) >= PATIENCE);
        Ok(Obstacle::first_of_each_kind(waits))
    }
}
