//! Timers and schedules.

use serde::Deserialize;

use super::input::{OfKey, Paging};
use super::views::{PageView, ScheduleView, TimerChange, TimerView, UtcTime};
use super::{Admin, Answer, Refusal};
use crate::CancelOutcome;

/// One timer.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct WhichTimer {
    /// The timer's name
    name: String,
    /// Its key
    key: String,
    /// The time that the user saw it set for.
    #[cfg_attr(feature = "cli", arg(skip))]
    due_at: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ScheduleAction {
    Pause,
    Resume,
    RunNow,
}

impl<S: Send + 'static> Admin<S> {
    pub async fn timers(self, of: OfKey, paging: Paging) -> Answer<PageView<TimerView>> {
        Ok(paging.of(self.operator()?.timers(of.key.as_deref())).await?.into())
    }

    pub async fn fire_timer(self, which: WhichTimer) -> Answer<TimerChange> {
        self.check_as_seen(&which).await?;
        let has_fired = self.operator()?.fire_timer(&which.name, &which.key).await?;
        has_fired.then_some(TimerChange::Fired).ok_or_else(|| which.missing())
    }

    pub async fn cancel_timer(self, which: WhichTimer) -> Answer<TimerChange> {
        self.check_as_seen(&which).await?;
        match self.operator()?.cancel_timer(&which.name, &which.key).await? {
            CancelOutcome::Cancelled => Ok(TimerChange::Cancelled),
            CancelOutcome::TooLate => Ok(TimerChange::TooLate),
            _ => Err(which.missing()),
        }
    }

    async fn check_as_seen(&self, which: &WhichTimer) -> Answer<()> {
        let Some(seen) = &which.due_at else { return Ok(()) };
        let current = self.operator()?.timer(&which.name, &which.key).await?;
        let is_same = current.is_some_and(|timer| UtcTime(timer.due_at).to_string() == *seen);
        if is_same { Ok(()) } else { Err(Refusal::Stale("timer")) }
    }

    pub async fn schedules(
        &self,
        key: Option<String>,
        paging: Paging,
    ) -> Answer<PageView<ScheduleView>> {
        let operator = self.operator()?;
        let list = key.map_or_else(|| operator.schedules(), |key| operator.schedules_of(&key));
        Ok(paging.of(list).await?.into())
    }

    pub async fn change_schedule(
        &self,
        name: &str,
        action: ScheduleAction,
    ) -> Answer<ScheduleView> {
        let operator = self.operator()?;
        Ok(ScheduleView::from(match action {
            ScheduleAction::Pause => operator.pause_schedule(name).await?,
            ScheduleAction::Resume => operator.resume_schedule(name).await?,
            ScheduleAction::RunNow => operator.run_schedule_now(name).await?,
        }))
    }
}

impl WhichTimer {
    fn missing(&self) -> Refusal {
        let Self { name, key, .. } = self;
        Refusal::NotFound(format!("the key {key:?} has no timer {name:?}; it may have fired"))
    }
}
