//! What an operator types, as flags or into a form. The comments here are the command's help.

use std::time::SystemTime;

use serde::Deserialize;

use crate::common::payload::named;
use crate::{Cursor, Deliveries, DeliveryState, Error, Events, List, Result};

/// Which deliveries.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct Selection {
    /// Only this subscriber's deliveries
    #[cfg_attr(feature = "cli", arg(value_name = "ID"))]
    pub subscriber: Option<String>,
    /// Only in these states, with commas: pending, running, held, completed, cancelled, dead
    #[cfg_attr(feature = "cli", arg(long))]
    pub state: Option<String>,
    /// Only of this event
    #[cfg_attr(feature = "cli", arg(long, value_name = "ID"))]
    pub event: Option<String>,
    /// Only of this key
    #[cfg_attr(feature = "cli", arg(long))]
    pub key: Option<String>,
    /// Only of this tenant
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
    /// Only of this event type, or of those that a prefix such as 'order.*' covers
    #[cfg_attr(feature = "cli", arg(long = "type", value_name = "NAME"))]
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    /// Only those whose latest failure has this code, such as timeout
    #[cfg_attr(feature = "cli", arg(long))]
    pub code: Option<String>,
    /// Only of events published from this time on: 2030-01-31T09:00:00Z, or 2h for two hours ago
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub since: Option<String>,
    /// Only of events published before this time
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub until: Option<String>,
}

/// Which events.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct EventSelection {
    /// Only of this key
    #[cfg_attr(feature = "cli", arg(long))]
    key: Option<String>,
    /// Only of this tenant
    #[cfg_attr(feature = "cli", arg(long))]
    tenant: Option<String>,
    /// Only of this event type, or of those that a prefix such as 'order.*' covers
    #[cfg_attr(feature = "cli", arg(long = "type", value_name = "NAME"))]
    #[serde(rename = "type")]
    event_type: Option<String>,
    /// Only those that this event caused
    #[cfg_attr(feature = "cli", arg(long, value_name = "ID"))]
    caused_by: Option<String>,
    /// Only those with this correlation id
    #[cfg_attr(feature = "cli", arg(long, value_name = "ID"))]
    correlation: Option<String>,
    /// Only those published from this time on: 2030-01-31T09:00:00Z, or 2h for two hours ago
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    since: Option<String>,
    /// Only those published before this time
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    until: Option<String>,
}

/// Which page.
#[cfg_attr(feature = "cli", derive(clap::Args))]
pub(crate) struct Paging {
    /// The most items on the page
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", default_value_t = Paging::LIMIT))]
    pub limit: usize,
    /// Go on from where an earlier page ended
    #[cfg_attr(feature = "cli", arg(long, value_name = "CURSOR"))]
    pub after: Option<String>,
}

/// A subscriber, or one of its event types or tenants.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct PauseTarget {
    /// The subscriber
    #[cfg_attr(feature = "cli", arg(value_name = "ID"))]
    pub subscriber: String,
    /// Only this event type of it
    #[cfg_attr(feature = "cli", arg(long = "type", value_name = "NAME"))]
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    /// Only this tenant of it
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RepairKind {
    Requeue,
    Bury,
    RunNow,
    Cancel,
}

impl Selection {
    /// The filter for a repair. An empty selection is refused unless `all` is set, since it is more
    /// often a mistake than a wish to change everything.
    pub fn filter_to_change(self, kind: RepairKind, all: bool) -> Result<Deliveries> {
        if self == Self::default() && !all {
            return Err(Error::invalid(
                "selection",
                "it is empty; name a subscriber or a filter, or ask for `all`",
            ));
        }
        kind.check_takes_all(&self.states()?)?;
        self.filter()
    }

    /// The states that the selection names.
    pub fn states(&self) -> Result<Vec<DeliveryState>> {
        self.state.iter().flat_map(|names| names.split(',')).map(|it| named("state", it)).collect()
    }

    pub fn filter(self) -> Result<Deliveries> {
        let states = self.states()?;
        let mut filter = self.subscriber.map_or_else(Deliveries::all, Deliveries::of);
        if !states.is_empty() {
            filter = filter.states(&states);
        }
        if let Some(event) = self.event {
            filter = filter.event(event);
        }
        if let Some(key) = self.key {
            filter = filter.key(key);
        }
        if let Some(tenant) = self.tenant {
            filter = filter.tenant(tenant);
        }
        if let Some(event_type) = self.event_type {
            filter = filter.event_type(event_type.trim());
        }
        if let Some(code) = self.code {
            filter = filter.failure_code(code);
        }
        if let Some(since) = time("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = time("until", self.until)? {
            filter = filter.until(until);
        }
        Ok(filter)
    }
}

impl EventSelection {
    pub fn filter(self) -> Result<Events> {
        let mut filter = Events::all();
        if let Some(key) = self.key {
            filter = filter.key(key);
        }
        if let Some(tenant) = self.tenant {
            filter = filter.tenant(tenant);
        }
        if let Some(event_type) = self.event_type {
            filter = filter.event_type(event_type.trim());
        }
        if let Some(caused_by) = self.caused_by {
            filter = filter.caused_by(caused_by);
        }
        if let Some(id) = self.correlation {
            filter = filter.correlation_id(id);
        }
        if let Some(since) = time("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = time("until", self.until)? {
            filter = filter.until(until);
        }
        Ok(filter)
    }
}

impl Paging {
    pub const LIMIT: usize = 50;

    pub fn of<'a, T: 'a>(self, list: List<'a, T>) -> List<'a, T> {
        list.limit(self.limit).after(self.after.map(Cursor::from))
    }
}

/// A time, a day, or a duration before now.
pub(crate) fn time(what: &'static str, text: Option<String>) -> Result<Option<SystemTime>> {
    text.map(|text| super::time::in_filter(what, &text)).transpose()
}
