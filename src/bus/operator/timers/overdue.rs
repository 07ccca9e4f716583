//! Why a timer or a schedule that is due has not fired.

use std::time::{Duration, SystemTime};

use super::Timer;
use crate::common::clock::Timestamp;
use crate::store::{Route, UpTo};
use crate::{Obstacle, ObstacleKind, Operator, Result};
#[cfg(feature = "dashboard")]
use crate::{Schedule, ScheduleRecord};

/// A live worker may be this late before it is worth a word.
const PATIENCE: Duration = Duration::from_secs(60);

impl<S: Send + 'static> Operator<S> {
    /// What holds up a timer or a schedule, if it is due. A timer waits behind its key's `first`.
    pub(crate) async fn why_unfired(
        &self,
        name: &str,
        due_at: SystemTime,
        first: Option<&Timer>,
    ) -> Result<Vec<Obstacle>> {
        let (now, due_at) = (self.now().await?, Timestamp::from(due_at));
        if due_at > now {
            return Ok(Vec::new());
        }
        let obstacle = |kind| Obstacle::new(kind, name, due_at, None);
        let mut obstacles = Vec::new();
        if self.call(|bus, _| async move { bus.store().live_workers(now).await }).await?.is_empty()
        {
            obstacles.push(obstacle(ObstacleKind::TimerNoWorker));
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
        if obstacles.is_empty() {
            obstacles.push(obstacle(ObstacleKind::TimerDue));
        }
        Ok(obstacles)
    }

    /// What holds up the timer and the schedule that have been due longest: for each cause, the wait
    /// that began first.
    pub(crate) async fn firing_waits(&self) -> Result<Vec<Obstacle>> {
        let now = self.now().await?;
        let mut waits = Vec::new();
        if let Some(timer) = self.timers(None).limit(1).await?.items.first() {
            waits.extend(self.why_unfired(&timer.name, timer.due_at, Some(timer)).await?);
        }
        let due = self.call(|bus, mut session| async move {
            bus.store().due_schedules(&mut session.conn()?, now, 1).await
        });
        if let Some((name, due_at)) = due.await?.pop() {
            waits.extend(self.why_unfired(&name, due_at.into(), None).await?);
        }
        waits.retain(|wait| wait.is_fault() || now.since(wait.since.into()) >= PATIENCE);
        Ok(Obstacle::first_of_each_kind(waits))
    }

    /// The schedule that ticks under this key by default.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn schedule_of_key(&self, key: &str) -> Result<Option<ScheduleRecord>> {
        let Some(name) = key.strip_prefix(&Schedule::default_key("")).map(String::from) else {
            return Ok(None);
        };
        let stored = self.call(|bus, mut session| async move {
            bus.store().schedule(&mut session.conn()?, &name).await
        });
        Ok(stored.await?.map(ScheduleRecord::from).filter(|schedule| schedule.key == key))
    }
}
