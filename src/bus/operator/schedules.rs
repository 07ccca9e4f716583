//! Looking at schedules, and changing them.

use std::time::{Duration, SystemTime};

use futures::FutureExt;

use super::Operator;
use crate::bus::publish::Firing;
use crate::bus::schedule::{Calendar, check_name, check_terms};
use crate::common::clock::Timestamp;
use crate::common::task::{handling, nesting};
use crate::store::{Origin, Recurrence, ScheduleTerms, StoredSchedule};
use crate::{Error, List, Missed, Result, Schedule, limits};

/// A stored schedule.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ScheduleRecord {
    /// Its name.
    pub name: String,
    /// Its cron expression, unless it has an interval.
    pub cron: Option<String>,
    /// The time zone of that expression.
    pub zone: Option<String>,
    /// Its interval, unless it has a cron expression.
    pub every: Option<Duration>,
    /// What it publishes after downtime.
    pub missed: Missed,
    /// The type of its ticks.
    pub event_type: String,
    /// The key of its ticks.
    pub key: String,
    /// The planned time of its latest tick.
    pub last_tick: Option<SystemTime>,
    /// The time of its next tick, unless it is paused.
    pub next_tick: Option<SystemTime>,
    /// Whether a worker's code declares the schedule. Such a worker stores it again when it
    /// registers, even if it has been removed.
    pub is_declared: bool,
}

impl From<StoredSchedule> for ScheduleRecord {
    fn from(StoredSchedule { terms, next_at, last_at, declarations, .. }: StoredSchedule) -> Self {
        let (cron, zone, every) = match terms.recurrence {
            Recurrence::Cron { expression, zone } => (Some(expression), Some(zone), None),
            Recurrence::Every(interval) => (None, None, Some(interval)),
        };
        Self {
            name: terms.name,
            cron,
            zone,
            every,
            missed: terms.missed,
            event_type: terms.event.event_type,
            key: terms.event.key,
            last_tick: last_at.map(Into::into),
            next_tick: next_at.map(Into::into),
            is_declared: !declarations.is_empty(),
        }
    }
}

/// What an operator does to a schedule.
enum Edit {
    Pause,
    Resume,
    RunNow,
}

impl<S: Send + 'static> Operator<S> {
    /// The schedules, by name.
    pub fn schedules(&self) -> List<'_, ScheduleRecord> {
        self.list_schedules(None)
    }

    /// The schedules whose ticks have this key, by name.
    pub fn schedules_of(&self, key: &str) -> List<'_, ScheduleRecord> {
        self.list_schedules(Some(key.into()))
    }

    fn list_schedules(&self, key: Option<String>) -> List<'_, ScheduleRecord> {
        let read = |limit, after: Option<String>| {
            self.call(move |bus, mut session| async move {
                key.iter().try_for_each(|key| limits::check_id("key", key, limits::ID_BYTES))?;
                let (conn, after) = (&mut session.conn()?, after.unwrap_or_default());
                let schedules = bus.store().schedules(conn, key.as_deref(), &after, limit).await?;
                Ok(schedules.into_iter().map(ScheduleRecord::from).collect())
            })
        };
        List::new(read, |it| it.name.clone())
    }

    /// Stores a schedule, or replaces its terms. If a worker's code declares the schedule, the new
    /// terms stay in force until that declaration changes.
    ///
    /// It commits by itself, so it is refused inside a transaction and in a handler that a replay has muted. Use
    /// [`Tx::set_schedule`](crate::Tx::set_schedule) there.
    pub async fn set_schedule(&self, schedule: Schedule) -> Result<ScheduleRecord> {
        self.set_schedule_terms(schedule.into_terms()?).await
    }

    pub(crate) async fn set_schedule_terms(&self, terms: ScheduleTerms) -> Result<ScheduleRecord> {
        refuse_in_transaction("set_schedule")?;
        check_terms(&terms)?;
        let name = terms.name.clone();
        let stored = self.transact(terms, |terms, tx| tx.store_schedule(terms.clone()).boxed());
        let stored = stored.await?.ok_or_else(|| unknown(&name))?;
        self.bus.0.wakes.firing(Origin::Schedules).notify_one();
        Ok(stored.into())
    }

    /// Stops a schedule's ticks, also across deploys.
    pub async fn pause_schedule(&self, name: &str) -> Result<ScheduleRecord> {
        self.edit_schedule(name, Edit::Pause).await
    }

    /// Resumes a schedule at its next tick after now. The ticks that fell in the pause are not
    /// published.
    pub async fn resume_schedule(&self, name: &str) -> Result<ScheduleRecord> {
        self.edit_schedule(name, Edit::Resume).await
    }

    /// Publishes one further tick now, even during a pause. The next one comes as planned.
    pub async fn run_schedule_now(&self, name: &str) -> Result<ScheduleRecord> {
        self.edit_schedule(name, Edit::RunNow).await
    }

    /// Deletes a schedule. The ticks that it has published stay. Like
    /// [`set_schedule`](Self::set_schedule), it is refused inside a transaction and in a handler
    /// that a replay has muted.
    pub async fn remove_schedule(&self, name: &str) -> Result<()> {
        refuse_in_transaction("remove_schedule")?;
        let removed = self.transact(name.to_owned(), |name, tx| tx.remove_schedule(name));
        removed.await?.then_some(()).ok_or_else(|| unknown(name))
    }

    async fn edit_schedule(&self, name: &str, edit: Edit) -> Result<ScheduleRecord> {
        check_name(name)?;
        let context = (name.to_owned(), edit, self.now().await?);
        let edited = self.transact(context, |(name, edit, now), tx| {
            async move {
                let bus = tx.bus();
                let conn = &mut tx.session.conn()?;
                let stored =
                    bus.store().schedule(conn, name).await?.ok_or_else(|| unknown(name))?;
                let schedule = edit.apply(stored, *now)?;
                bus.store().put_schedule(conn, &schedule).await?;
                if matches!(edit, Edit::RunNow) {
                    let event = schedule.terms.event.clone();
                    tx.fire(&[Firing { event, planned_at: *now, timer: None }]).await?;
                }
                Ok(schedule.into())
            }
            .boxed()
        });
        edited.await.inspect(|_| self.bus.0.wakes.firing(Origin::Schedules).notify_one())
    }
}

impl Edit {
    fn apply(&self, stored: StoredSchedule, now: Timestamp) -> Result<StoredSchedule> {
        Ok(match self {
            Self::Pause => StoredSchedule { next_at: None, is_parked: false, ..stored },
            Self::Resume => {
                let from = now.max(stored.last_at.unwrap_or(now));
                let next_at = Calendar::new(&stored.terms.recurrence)?.next_after(from);
                StoredSchedule { next_at: stored.next_at.or(next_at), ..stored }
            }
            Self::RunNow => StoredSchedule { last_at: Some(now), ..stored },
        })
    }
}

fn refuse_in_transaction(call: &str) -> Result<()> {
    let consequence = if nesting::is_in_transaction() {
        "outlast a rollback of the transaction that it is called in"
    } else if handling::is_muted() {
        "be repeated by the replay that is running this handler"
    } else {
        return Ok(());
    };
    let problem = format!(
        "`Operator::{call}` would {consequence}; call `tx.{call}` in a transaction instead"
    );
    Err(Error::invalid("request", problem))
}

fn unknown(name: &str) -> Error {
    let problem = format!("there is no schedule `{name}`; list them to see their names");
    Error::invalid("schedule name", problem)
}
