//! A schedule, as code describes it, and the instants at which it ticks.

mod calendar;
mod spelling;
mod terms;

use std::time::Duration;

pub(crate) use self::calendar::Calendar;
#[cfg(feature = "cli")]
pub(crate) use self::spelling::interval_of;
pub(crate) use self::spelling::recurrence_of;
pub(super) use self::terms::with_terms;
use crate::store::{Missed, ScheduleTerms};
use crate::{Draft, Error, IntoDraft, Result, limits};

/// An event that is published again and again. Declare it with
/// [`WorkerBuilder::schedule`](crate::WorkerBuilder::schedule), or store one for each customer with
/// [`Tx::set_schedule`](crate::Tx::set_schedule).
///
/// Its ticks have the event's key, or else the key `schedule:` and its name, so they do not overlap.
/// [`Context::planned_at`](crate::Context::planned_at) tells which tick an event is.
///
/// ```no_run
/// # use relaybus::{Draft, Schedule};
/// # async fn run(bus: relaybus::RelayBus) -> relaybus::Result<()> {
/// let nightly = Schedule::cron("digest", "0 2 * * *", Draft::json("digest.due", "{}"));
/// let worker = bus.worker().schedule(nightly.zone("Europe/Berlin")).register().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Schedule {
    name: String,
    rule: Rule,
    zone: Option<String>,
    missed: Missed,
    event: Draft,
}

/// When a schedule ticks, as it was written.
#[derive(Clone, Debug)]
enum Rule {
    Cron(String),
    Every(Duration),
}

impl Schedule {
    /// Ticks as `expression` would in a crontab. A sixth field, at its start, gives the seconds.
    pub fn cron<M>(name: impl Into<String>, expression: &str, event: impl IntoDraft<M>) -> Self {
        Self::new(name.into(), Rule::Cron(expression.into()), event.into_draft())
    }

    /// Ticks at each multiple of `interval` since 1970, so an hourly one on the hour.
    pub fn every<M>(name: impl Into<String>, interval: Duration, event: impl IntoDraft<M>) -> Self {
        Self::new(name.into(), Rule::Every(interval), event.into_draft())
    }

    /// The time zone of a cron expression, such as `Europe/Berlin`. The default is UTC.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// What to publish after downtime. The default is the latest missed tick.
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    fn new(name: String, rule: Rule, event: Draft) -> Self {
        Self { name, rule, zone: None, missed: Missed::default(), event }
    }

    pub(crate) fn default_key(name: &str) -> String {
        format!("schedule:{name}")
    }

    pub(in crate::bus) fn into_terms(self) -> Result<ScheduleTerms> {
        let Self { name, rule, zone, missed, event } = self;
        check_name(&name)?;
        let recurrence = match rule {
            Rule::Cron(expression) => recurrence_of(&expression, zone.as_deref())?,
            Rule::Every(interval) => spelling::every(interval, zone.as_deref())?,
        };
        let event = event.into_template(Some(Self::default_key(&name)))?;
        let terms = ScheduleTerms { name, recurrence, missed, event };
        check_terms(&terms).map(|()| terms)
    }
}

/// A schedule's name often contains a customer's id, so it has the same limits as a key.
pub(super) fn check_name(name: &str) -> Result<()> {
    limits::check_id("schedule name", name, limits::ID_BYTES)
}

pub(crate) fn check_terms(terms: &ScheduleTerms) -> Result<()> {
    check_name(&terms.name)?;
    limits::check_name("event type", &terms.event.event_type)?;
    if terms.event.key.len() > limits::ID_BYTES
        && terms.event.key == Schedule::default_key(&terms.name)
    {
        let problem =
            "it is too long to make a key of; shorten it, or give the event a key of its own";
        return Err(Error::invalid("schedule name", problem));
    }
    limits::check_id("key", &terms.event.key, limits::ID_BYTES)?;
    if let Some(tenant) = &terms.event.tenant {
        limits::check_id("tenant", tenant, limits::ID_BYTES)?;
    }
    limits::check_range("bytes of payload", terms.event.payload.len(), 1..=limits::PAYLOAD_BYTES)?;
    Calendar::new(&terms.recurrence).map(drop)
}
