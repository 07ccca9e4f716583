//! Subscriptions, and the workers that serve them.

use serde::{Deserialize, Serialize};

use crate::Rate;
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::worker::Heartbeat;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Subscription {
    pub id: String,
    /// Names and patterns.
    pub types: Vec<String>,
    /// Types that an operator removed. What is still published for them is cancelled.
    pub removed_types: Vec<String>,
    /// An operator removed the whole subscriber. The entry is kept, so that deliveries which are
    /// still published for it can be recognised and cleaned up.
    pub removed: bool,
    pub hold_key_when_dead: bool,
    pub registered_at: Timestamp,
    /// When it last had a worker, to within a few minutes.
    pub served_at: Option<Timestamp>,
    pub pauses: Vec<Pause>,
    /// The latest pause that a handler asked for. It stays stored after it has ended.
    pub handler_pause: Option<HandlerPause>,
    pub gate: Option<ReplayGate>,
    /// How often it has been rerun.
    pub generation: u32,
    /// Whether its due rows go into their tenants' lanes. It is never turned off again, since
    /// nothing would move the rows back out of those lanes.
    pub by_tenant: bool,
    /// The rate limits that the subscriber's code declares.
    pub rates: Rates,
    /// The rate limits that an operator has set, which override those of the code.
    pub operator_rates: Rates,
    /// How often an operator has changed a tenant's pause or rate.
    pub tenant_changes: u64,
}

/// A subscriber's rate limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Rates {
    pub all: Option<Rate>,
    pub each_tenant: Option<Rate>,
}

impl Subscription {
    pub fn has_removed(&self, event_type: &str) -> bool {
        self.removed || self.removed_types.iter().any(|name| name == event_type)
    }

    /// Whether workers may start events of this type. A subscription that is missing from the store
    /// has an empty id. It may have been paused, so nothing starts until it is restored.
    pub fn is_open_for(&self, event_type: &str) -> bool {
        !self.id.is_empty()
            && self.gate.is_none()
            && self.pause_of(event_type).is_none()
            && !self.has_removed(event_type)
    }

    /// The limits in force.
    pub fn rates_in_force(&self) -> Rates {
        let pick = |of: fn(Rates) -> Option<Rate>| {
            of(self.operator_rates).or(of(self.rates)).filter(|rate| *rate != Rate::UNLIMITED)
        };
        Rates { all: pick(|it| it.all), each_tenant: pick(|it| it.each_tenant) }
    }

    /// The type names and patterns whose deliveries may be started by a process with handlers for
    /// `handled`. That includes the names that other code has registered and that a pattern in
    /// `handled` covers.
    pub fn open_among(&self, handled: &[String]) -> Vec<String> {
        let covered = self
            .types
            .iter()
            .filter(|it| !handled.contains(it) && pattern::any_covers(handled, it));
        handled.iter().chain(covered).filter(|name| self.is_open_for(name)).cloned().collect()
    }

    /// Whether a process with handlers for `handled` can claim the deliveries that are stored under
    /// the type name or pattern `name`.
    pub fn is_handled_by(&self, handled: &[String], name: &str) -> bool {
        let lists = |names: &[String]| names.iter().any(|it| it == name);
        lists(handled) || lists(&self.types) && pattern::any_covers(handled, name)
    }

    /// Whether events of this type still reach it, by their name or by a pattern.
    pub fn covers(&self, event_type: &str) -> bool {
        pattern::any_covers(&self.types, event_type)
    }

    /// The narrowest pattern through which the subscriber gets this type. `None` if it subscribes
    /// to the type by name, or not at all.
    pub fn pattern_for(&self, event_type: &str) -> Option<String> {
        let narrowest = pattern::narrowest(self.types.iter().map(String::as_str), event_type);
        narrowest.filter(|it| pattern::is_pattern(it)).map(Into::into)
    }

    pub fn handler_pause_at(&self, now: Timestamp) -> Option<&HandlerPause> {
        self.handler_pause.as_ref().filter(|pause| pause.until > now)
    }

    pub fn pause_of(&self, event_type: &str) -> Option<&Pause> {
        self.pauses.iter().find(|it| it.event_type.as_ref().is_none_or(|name| name == event_type))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pause {
    /// Absent if every type is paused.
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub at: Timestamp,
}

/// A pause of the whole subscriber that its downstream has asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct HandlerPause {
    pub at: Timestamp,
    /// It is `NEVER` for a pause that only an operator ends.
    pub until: Timestamp,
    /// It must contain no event data, since erasures do not cover this field.
    pub reason: String,
}

/// Keeps workers from claiming, and purges from running, until a replay has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplayGate {
    pub at: Timestamp,
    /// Absent until a replay begins.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<ReplayPlan>,
}

/// What a replay is to do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ReplayPlan {
    pub id: String,
    pub since: Timestamp,
    pub rerun: bool,
    pub effects: bool,
    /// Whether the replay delivers the events that were missed while the subscription was lost.
    /// Workers run such a replay by themselves, and its deliveries are not marked as replayed.
    #[serde(default, rename = "catchUp")]
    pub is_catch_up: bool,
}

/// How far a replay has come.
#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct ReplayCursor {
    pub plan: String,
    /// The event types that it has dealt with.
    pub types: Vec<String>,
    /// The time and the id of the last event that it has dealt with.
    pub at: Timestamp,
    pub event: String,
    pub added: u64,
    pub reset: u64,
    #[serde(default)]
    pub erased: u64,
    pub done: bool,
    /// The session of its transactions.
    #[serde(default, deserialize_with = "crate::mongo::optional_uuid")]
    pub session: Option<uuid::Uuid>,
}

/// An operator's change to a subscription.
#[derive(Clone)]
pub(crate) enum Amendment {
    /// Adds a pause, unless there is one for the same type, or likewise for the whole subscriber.
    Pause(Pause),
    /// Stores a handler's pause, unless one that lasts longer is already stored.
    PauseForHandler(HandlerPause),
    /// Ends the pause of one type, or those of the whole subscriber.
    Resume(Option<String>),
    ResumeAll,
    RemoveType(String),
    /// Removes the subscriber, which has these types.
    Remove(Vec<String>),
    /// Closes the gate with this plan, unless a replay is under way. A rerun begins a new
    /// generation.
    BeginReplay(Timestamp, ReplayPlan),
    /// Opens the gate, if it is this plan's.
    EndReplay(String),
    /// Opens the gate, unless a replay has begun.
    SkipReplay,
    ServeByTenant,
    /// Makes workers drop their cached pauses and rates of tenants.
    NoteTenantChange,
    SetRate(Option<Rate>),
    SetTenantRate(Option<Rate>),
}

pub(crate) type BusHeartbeat = Heartbeat<BusStatus>;

/// What a worker of the bus says in its heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct BusStatus {
    /// Identifies the change stream of the worker's process. It is set only while that stream
    /// reports new deliveries promptly.
    pub stream: Option<String>,
    pub subscribers: Vec<Served>,
}

/// A subscriber as one worker runs it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Served {
    pub id: String,
    /// The event types that it can handle.
    pub types: Vec<String>,
    pub completed_per_second: f64,
    pub failed_per_second: f64,
    pub outage: Option<DownstreamOutage>,
}

/// A handler has said that its downstream is away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct DownstreamOutage {
    pub since: Timestamp,
    pub code: String,
}
