//! A schedule, as code describes it.

use std::time::Duration;

use super::Calendar;
use crate::store::{Missed, Recurrence, ScheduleTerms};
use crate::{Draft, Error, IntoDraft, Result, limits};

/// An event that is published again and again. Declare it with
/// [`WorkerBuilder::schedule`](crate::WorkerBuilder::schedule).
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
    recurrence: Recurrence,
    zone: Option<String>,
    missed: Missed,
    event: Draft,
}

impl Schedule {
    /// Ticks as `expression` would in a crontab. A sixth field, at its start, gives the seconds.
    pub fn cron<M>(name: impl Into<String>, expression: &str, event: impl IntoDraft<M>) -> Self {
        Self::new(name.into(), Recurrence::cron(expression, "UTC"), event.into_draft())
    }

    /// Ticks at each multiple of `interval` since 1970, so an hourly one on the hour.
    pub fn every<M>(name: impl Into<String>, interval: Duration, event: impl IntoDraft<M>) -> Self {
        Self::new(name.into(), Recurrence::Every(interval), event.into_draft())
    }

    /// The time zone of a cron expression, such as `Europe/Berlin`. The default is UTC.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// What to publish after downtime. The default is the latest missed tick.
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    fn new(name: String, recurrence: Recurrence, event: Draft) -> Self {
        Self { name, recurrence, zone: None, missed: Missed::default(), event }
    }

    pub(crate) fn default_key(name: &str) -> String {
        format!("schedule:{name}")
    }

    pub(in crate::bus) fn into_terms(self) -> Result<ScheduleTerms> {
        let Self { name, recurrence, zone, missed, event } = self;
        let recurrence = match (recurrence, zone) {
            (recurrence, None) => recurrence,
            (Recurrence::Cron { expression, .. }, Some(zone)) => {
                Recurrence::cron(&expression, &zone)
            }
            (Recurrence::Every(_), Some(_)) => {
                let problem = "an interval has none; drop it, or use a cron expression";
                return Err(Error::invalid("time zone", problem));
            }
        };
        let event = event.into_template(Some(Self::default_key(&name)))?;
        let terms = ScheduleTerms { name, recurrence, missed, event };
        check_terms(&terms).map(|()| terms)
    }
}

pub(crate) fn check_terms(terms: &ScheduleTerms) -> Result<()> {
    limits::check_name("schedule name", &terms.name)?;
    limits::check_name("event type", &terms.event.event_type)?;
    limits::check_id("key", &terms.event.key, limits::ID_BYTES)?;
    if let Some(tenant) = &terms.event.tenant {
        limits::check_id("tenant", tenant, limits::ID_BYTES)?;
    }
    limits::check_range("bytes of payload", terms.event.payload.len(), 1..=limits::PAYLOAD_BYTES)?;
    Calendar::new(&terms.recurrence).map(drop)
}
