//! The questions that a store answers.

use std::cmp::Ordering;
use std::ops::{Bound, Range};

use serde::Deserialize;

use super::{DeliveryState, Route, Row, StoredEvent};
use crate::common::clock::Timestamp;
use crate::common::pattern;

/// For up to this many keys, `prefixes` gives every row that its span allows.
pub(crate) const EXACT_PREFIXES: usize = 16;

/// How many events to read at once with their payloads. This many events of the maximum size fill a
/// 16 MiB batch.
pub(crate) const PAYLOADS_AT_ONCE: usize = 64;

pub(crate) struct Scan<'a> {
    pub subscriber: &'a str,
    pub types: &'a [String],
    pub with_suspects: bool,
    pub due_by: Timestamp,
    pub limit: usize,
}

/// A scan of the lanes of some tenants, in the order of their names.
pub(crate) struct TenantScan<'a> {
    pub subscriber: &'a str,
    pub types: &'a [String],
    pub with_suspects: bool,
    pub tenants: (Bound<&'a str>, Bound<&'a str>),
    pub except: &'a [&'a str],
    pub limit: usize,
}

/// A key's rows up to a sequence.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UpTo<'a> {
    pub route: &'a Route,
    pub sequence: i64,
}

impl<'a> UpTo<'a> {
    pub fn row(row: &'a Row) -> Self {
        Self { route: row.route(), sequence: row.sequence }
    }

    pub fn end(route: &'a Route) -> Self {
        Self { route, sequence: i64::MAX }
    }

    /// The lowest bound of each key among `rows`.
    pub fn first_of(rows: impl IntoIterator<Item = &'a Row>) -> Vec<Self> {
        let keyed = rows.into_iter().filter(|row| row.route().is_keyed());
        let mut keys = Vec::from_iter(keyed.map(Self::row));
        keys.sort_unstable();
        keys.dedup_by_key(|key| key.route);
        keys
    }
}

/// One row for each of some routes, in their order.
pub(crate) struct RoutePage {
    pub rows: Vec<Row>,
    /// Whether no route follows.
    pub is_last: bool,
}

/// A kind of row to look for, or to count.
#[derive(Clone, Copy)]
pub(crate) enum RowKind<'a> {
    Ready {
        types: &'a [String],
        due_by: Timestamp,
    },
    /// Of these types, or of any. Only a row that is due gets into these lanes.
    InTenantLanes {
        types: Option<&'a [String]>,
    },
    Expired {
        by: Timestamp,
    },
    Parked,
    In(DeliveryState),
    /// Pending after a failed attempt.
    Retrying,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Listing {
    pub subscriber: String,
    pub states: Vec<DeliveryState>,
    pub route: Option<Route>,
    pub tenant: Option<String>,
    /// Names and patterns.
    pub types: Option<Vec<String>>,
    /// When their events were published.
    pub published: Option<Range<Timestamp>>,
    /// The code of their last failure.
    pub failure_code: Option<String>,
    pub after: Option<(Route, i64)>,
    pub limit: usize,
}

impl Listing {
    pub fn of(subscriber: &str, states: &[DeliveryState], limit: usize) -> Self {
        Self { subscriber: subscriber.into(), states: states.into(), limit, ..Self::default() }
    }

    pub fn matches(&self, row: &Row) -> bool {
        let after = self.after.as_ref().map(|(route, sequence)| (route, *sequence));
        let code = row.failures.last().map(|failure| &failure.code);
        row.subscriber == self.subscriber
            && self.states.contains(&row.state)
            && self.route.as_ref().is_none_or(|route| route == row.route())
            && (self.tenant.is_none() || self.tenant == row.tenant)
            && self.types.as_ref().is_none_or(|types| pattern::any_covers(types, &row.event_type))
            && self.published.as_ref().is_none_or(|times| times.contains(&row.created_at))
            && (self.failure_code.is_none() || self.failure_code.as_ref() == code)
            && Some((row.route(), row.sequence)) > after
    }
}

/// When the first pending row of a type is due.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Soonest {
    #[serde(rename = "_id")]
    pub event_type: String,
    pub due_at: Timestamp,
}

/// A search among events. Those of one key go by sequence, and any others by time and id.
#[derive(Clone, Debug, Default)]
pub(crate) struct EventQuery {
    /// Names and patterns.
    pub types: Option<Vec<String>>,
    pub key: Option<String>,
    pub tenant: Option<String>,
    /// At most [`PAYLOADS_AT_ONCE`] causation ids.
    pub causes: Option<Vec<String>>,
    /// At most [`PAYLOADS_AT_ONCE`] labels. An event matches if its lineage has any of them.
    pub labels: Option<Vec<String>>,
    pub correlation: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
    pub oldest_first: bool,
    pub after: Option<EventPlace>,
    pub limit: usize,
}

impl EventQuery {
    /// The newest of all events.
    pub fn latest(limit: usize) -> Self {
        Self { until: Timestamp::NEVER, limit, ..Self::default() }
    }

    pub fn order(&self, a: &EventPlace, b: &EventPlace) -> Ordering {
        let order = match self.key {
            Some(_) => a.sequence.cmp(&b.sequence),
            None => (a.at, &a.id).cmp(&(b.at, &b.id)),
        };
        if self.oldest_first { order } else { order.reverse() }
    }

    pub fn keep_first(&self, events: &mut Vec<StoredEvent>) {
        events.sort_by(|a, b| self.order(&EventPlace::of(a), &EventPlace::of(b)));
        events.truncate(self.limit);
    }
}

#[derive(Clone, Debug)]
pub(crate) struct EventPlace {
    pub at: Timestamp,
    pub id: String,
    pub sequence: i64,
}

impl EventPlace {
    pub fn of(event: &StoredEvent) -> Self {
        Self { at: event.at, id: event.id.clone(), sequence: event.sequence }
    }
}
