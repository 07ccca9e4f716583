//! What an operator types, as flags or into a form. The comments here are the command's help.

use serde::{Deserialize, Serialize};

use super::time::in_filter;
use crate::common::payload::named;
use crate::{Cursor, Deliveries, DeliveryState, Events, List, Result};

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

/// Which timers, or which documents of the intake.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct OfKey {
    /// Only of this key
    #[cfg_attr(feature = "cli", arg(long))]
    pub key: Option<String>,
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

#[cfg(feature = "cli")]
#[derive(clap::Args)]
pub(crate) struct Paged<F: clap::Args> {
    #[command(flatten)]
    pub filter: F,
    #[command(flatten)]
    pub paging: Paging,
}

/// A subscriber, or one of its event types or tenants.
#[derive(Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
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

impl Selection {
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
        if let Some(since) = in_filter("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = in_filter("until", self.until)? {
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
        if let Some(since) = in_filter("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = in_filter("until", self.until)? {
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
